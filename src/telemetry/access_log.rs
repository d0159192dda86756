//! One JSON line per request, written in batches away from the runtime's threads.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    RequestView, TelemetryError,
    outbox::{BATCH, Outbox},
    timeline::Entry,
};

pub struct AccessLog {
    pub outbox: Outbox,
    path: PathBuf,
    /// Whether the last write failed. The lock keeps batches in order.
    is_failing: tokio::sync::Mutex<bool>,
}

impl AccessLog {
    pub fn open(path: &Path) -> Result<Self, TelemetryError> {
        let path = path.to_owned();
        match open(&path) {
            Err(cause) => Err(TelemetryError::AccessLog { path, cause }),
            Ok(_) => Ok(Self {
                outbox: Outbox::default(),
                path,
                is_failing: tokio::sync::Mutex::default(),
            }),
        }
    }

    pub async fn flush(&self) {
        let mut is_failing = self.is_failing.lock().await;
        let (entries, path) = (self.outbox.take(), self.path.clone());
        let count = entries.len();
        if count == 0 {
            return;
        }
        let written = tokio::task::spawn_blocking(move || append(&path, &entries)).await;
        let error = written.unwrap_or_else(|error| Err(error.into())).err();
        if let Some(error) = &error {
            self.outbox.count_dropped(count);
            if !*is_failing {
                tracing::warn!(%error, path = %self.path.display(), "cannot write the access log");
            }
        }
        *is_failing = error.is_some();
    }
}

/// The file is opened for each batch, so rotating it needs no signal.
fn open(path: &Path) -> io::Result<Box<dyn Write>> {
    if path == "-" {
        return Ok(Box::new(io::stdout()));
    }
    Ok(Box::new(
        File::options().append(true).create(true).open(path)?,
    ))
}

fn append(path: &Path, entries: &[Arc<Entry>]) -> io::Result<()> {
    let mut log = open(path)?;
    for batch in entries.chunks(BATCH) {
        let mut lines = Vec::new();
        for entry in batch {
            serde_json::to_writer(&mut lines, &RequestView::of(entry))?;
            lines.push(b'\n');
        }
        log.write_all(&lines)?;
    }
    log.flush()
}
