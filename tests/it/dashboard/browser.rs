//! Runs the scenarios of `tests/browser/` in Chromium.

use tokio::process::Command;

use super::{PROJECT, output_of};

#[tokio::test]
#[ignore = "needs Chromium, and `npm ci` in tests/browser"]
async fn an_operator_can_see_and_steer_in_a_real_browser() {
    let report = output_of(
        Command::new("node")
            .args(["--test", "--test-timeout=600000", "dashboard.test.js"])
            .env("BATON_BINARY", env!("CARGO_BIN_EXE_baton"))
            .current_dir(format!("{PROJECT}/tests/browser")),
    )
    .await;
    println!("{report}");
}
