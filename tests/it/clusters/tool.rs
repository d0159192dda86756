//! Running an operator's tools.

use std::process::Stdio;

use tokio::{io::AsyncWriteExt, process::Command};

use crate::harness::within;

/// A variable that `script` exports.
pub fn exported(name: &str, script: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("first run: eval \"$({script} up)\""))
}

pub fn project_file(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Feeds `input` to a command that must succeed, and returns what it printed.
pub async fn run(command: &mut Command, input: &str) -> String {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .await
        .unwrap();
    let output = within(child.wait_with_output()).await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    printed
}
