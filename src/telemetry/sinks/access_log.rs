//! One JSON line per request, written in batches away from the runtime's threads.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use prometheus::IntCounterVec;

use super::queue::{BATCH, SinkQueue};
use crate::telemetry::{
    blocking::run_blocking,
    config::TelemetryError,
    requests::{timeline::RequestState, view::RequestView},
};

const WRITE_EVERY: Duration = Duration::from_millis(100);

pub struct AccessLog {
    queue: SinkQueue,
    /// The lock keeps batches in order.
    path: Mutex<PathBuf>,
}

impl AccessLog {
    pub fn open(path: &Path, dropped: &IntCounterVec) -> Result<Self, TelemetryError> {
        let path = path.to_owned();
        match open(&path) {
            Err(cause) => Err(TelemetryError::AccessLog { path, cause }),
            Ok(_) => Ok(Self {
                queue: SinkQueue::new("access_log", dropped),
                path: Mutex::new(path),
            }),
        }
    }

    pub fn push(&self, request: &Arc<RequestState>) {
        self.queue.push(request.clone());
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.queue.wait(WRITE_EVERY).await;
            self.flush().await;
        }
    }

    /// A write that has begun is finished, even if this future is dropped.
    pub async fn flush(self: &Arc<Self>) {
        let log = self.clone();
        run_blocking(move || log.write_queued()).await;
    }

    fn write_queued(&self) {
        let path = self.path.lock();
        let requests = self.queue.take();
        if requests.is_empty() {
            return;
        }
        match append(&path, &requests) {
            Ok(()) => self.queue.delivered(),
            Err(error) => {
                if self.queue.lost(requests.len()) {
                    tracing::warn!(%error, path = %path.display(), "cannot write the access log");
                }
            }
        }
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

fn append(path: &Path, requests: &[Arc<RequestState>]) -> io::Result<()> {
    let mut log = open(path)?;
    for batch in requests.chunks(BATCH) {
        let mut lines = Vec::new();
        for request in batch {
            serde_json::to_writer(&mut lines, &RequestView::of(request))?;
            lines.push(b'\n');
        }
        log.write_all(&lines)?;
    }
    log.flush()
}
