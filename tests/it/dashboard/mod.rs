//! `baton demo`, the dashboard, and the monitoring files in `deploy/`.

mod browser;
mod demo;
mod monitoring;
mod page;

use std::process::Output;

use tokio::process::Command;

use crate::harness::{Http, Process, baton};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// `baton demo` on free ports, once it has said that it is ready.
struct Demo {
    process: Process,
    curl_line: String,
    admin: Http,
}

impl Demo {
    async fn start(flags: &[&str]) -> Self {
        let mut command = baton(&[
            "demo",
            "--listen",
            "127.0.0.1:0",
            "--admin-listen",
            "127.0.0.1:0",
        ]);
        let mut process = Process::spawn(command.args(flags).current_dir(std::env::temp_dir()));
        let curl_line = process.line_with("curl ").await;
        let admin = Http(process.addresses_in_line_with("Dashboard").await[0]);
        Self {
            process,
            curl_line,
            admin,
        }
    }
}

/// Runs a program that must succeed, and returns all that it printed.
async fn output_of(command: &mut Command) -> String {
    let ran = command.kill_on_drop(true).output().await;
    let Output {
        status,
        stdout,
        stderr,
    } = ran.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{command:?} failed:\n{printed}");
    printed
}
