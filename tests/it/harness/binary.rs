//! The real `baton` binary, as a child process.

use std::{
    net::SocketAddr,
    process::{ExitStatus, Stdio},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::{Child, Command},
    sync::{Semaphore, mpsc},
};

use super::within;

/// The binary with these arguments, and none of the caller's `BATON_*` variables.
pub fn baton(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_baton"));
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("BATON_") {
            command.env_remove(name);
        }
    }
    command.args(args).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A running child. Dropping it kills it.
pub struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
    /// The lines of standard output and error that have been read so far.
    pub output: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::reading_ahead(command, Semaphore::MAX_PERMITS)
    }

    /// Its pipes fill up, except while the test waits for a line.
    pub fn spawn_unread(command: &mut Command) -> Self {
        Self::reading_ahead(command, 1)
    }

    fn reading_ahead(command: &mut Command, lines: usize) -> Self {
        let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.kill_on_drop(true).spawn().unwrap();
        let (sender, lines) = mpsc::channel(lines);
        tokio::spawn(forward(child.stdout.take().unwrap(), sender.clone()));
        tokio::spawn(forward(child.stderr.take().unwrap(), sender));
        Self {
            child,
            lines,
            output: String::new(),
        }
    }

    /// Reads on to the next line that holds `text`.
    pub async fn line_with(&mut self, text: &str) -> String {
        while let Some(line) = within(self.lines.recv()).await {
            self.output += &format!("{line}\n");
            if line.contains(text) {
                return line;
            }
        }
        panic!("it ended without printing {text:?}:\n{}", self.output)
    }

    /// For a line that may have come before those that have been read.
    pub async fn until_printed(&mut self, text: &str) {
        if !self.output.contains(text) {
            self.line_with(text).await;
        }
    }

    /// Reads on to the next line that holds `text`, and returns the loopback addresses in it.
    pub async fn addresses_in_line_with(&mut self, text: &str) -> Vec<SocketAddr> {
        let line = self.line_with(text).await;
        let words = line.split(|letter: char| !letter.is_ascii_digit() && !".:".contains(letter));
        words.filter_map(|word| word.parse().ok()).collect()
    }

    /// `name` is as `kill` takes it, such as `TERM`.
    pub async fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.child.id().unwrap());
        let status = Command::new("sh").args(["-c", &script]).status().await;
        assert!(status.unwrap().success());
    }

    /// Waits for the exit, and reads the rest of the output.
    pub async fn exit(&mut self) -> ExitStatus {
        while let Some(line) = within(self.lines.recv()).await {
            self.output += &format!("{line}\n");
        }
        self.exit_unread().await
    }

    pub async fn exit_unread(&mut self) -> ExitStatus {
        within(self.child.wait()).await.unwrap()
    }
}

async fn forward(pipe: impl AsyncRead + Unpin, lines: mpsc::Sender<String>) {
    let mut pipe = BufReader::new(pipe).lines();
    while let Ok(Some(line)) = pipe.next_line().await {
        lines.send(line).await.ok();
    }
}
