//! Runs the scenarios of `tests/browser/` in Chromium.

use tokio::process::Command;

use super::{PROJECT, output_of};

async fn run_scenarios(file: &str) {
    let report = output_of(
        Command::new("node")
            .args(["--test", "--test-timeout=600000", file])
            .env("BATON_BINARY", env!("CARGO_BIN_EXE_baton"))
            .current_dir(format!("{PROJECT}/tests/browser")),
    )
    .await;
    println!("{report}");
}

#[tokio::test]
#[ignore = "needs Chromium, and `npm ci` in tests/browser"]
async fn an_operator_can_see_and_steer_in_a_real_browser() {
    run_scenarios("dashboard.test.js").await;
}

#[tokio::test]
#[ignore = "needs Chromium, and `npm ci` in tests/browser"]
async fn only_pages_of_the_listed_origins_can_call() {
    run_scenarios("cors.test.js").await;
}
