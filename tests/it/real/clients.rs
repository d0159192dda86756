//! Drives `tests/real/clients.py`.

use std::process::Stdio;

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::published;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/clients.py");

/// A call at temperature 0.
#[derive(Clone, Debug, Serialize)]
pub struct Ask {
    pub api: &'static str,
    /// The turns of a chat, or the prompts of a completion.
    pub prompts: Vec<String>,
    pub stream: bool,
    pub max_tokens: u32,
    pub n: u32,
}

impl Ask {
    pub fn new(api: &'static str, prompt: String, stream: bool) -> Self {
        Self {
            api,
            prompts: vec![prompt],
            stream,
            max_tokens: 12,
            n: 1,
        }
    }
}

#[derive(Debug, Deserialize)]
pub struct Answer {
    pub texts: Vec<String>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

pub struct Clients {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Clients {
    pub fn start() -> Self {
        let mut command = Command::new(published("BATON_TEST_PYTHON"));
        command
            .arg(SCRIPT)
            .env("NO_PROXY", "*")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, answers }
    }

    /// The script bounds each call in time.
    pub async fn ask(&mut self, url: &str, ask: &Ask) -> Answer {
        let mut call = serde_json::to_value(ask).unwrap();
        (call["url"], call["model"]) = (url.into(), published("BATON_TEST_MODEL").into());
        let input = self.child.stdin.as_mut().unwrap();
        input
            .write_all(format!("{call}\n").as_bytes())
            .await
            .unwrap();
        let line = self.answers.next_line().await.unwrap();
        serde_json::from_str(&line.unwrap_or_else(|| panic!("the client failed on {call}")))
            .unwrap()
    }
}
