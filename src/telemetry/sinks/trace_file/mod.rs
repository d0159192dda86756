//! Records traffic for `baton replay`: one line for each request, written away from the runtime's threads.

mod block_ids;
mod file;
mod line;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use prometheus::IntCounterVec;

use self::line::Describer;
pub use self::{file::check_writable, line::Asked};
use super::queue::{BATCH, SinkQueue};
use crate::{
    schedule::Scheduler,
    telemetry::{blocking::run_blocking, requests::timeline::RequestState},
};

const WRITE_EVERY: Duration = Duration::from_millis(250);
/// The file and its predecessor stay within a gibibyte.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// 32 MiB of hashes may wait for a slow disk.
const MAX_QUEUED_STEPS: usize = 4 << 20;

pub struct TraceFile {
    /// Absent while nothing is recorded.
    path: ArcSwapOption<PathBuf>,
    queue: SinkQueue<(Arc<RequestState>, Box<Asked>)>,
    queued_steps: AtomicUsize,
    /// The lock keeps batches in order.
    describer: Mutex<Describer>,
}

impl TraceFile {
    pub fn new(scheduler: Scheduler, dropped: &IntCounterVec) -> Self {
        Self {
            path: ArcSwapOption::empty(),
            queue: SinkQueue::new("trace_file", dropped),
            queued_steps: AtomicUsize::new(0),
            describer: Mutex::new(Describer::new(scheduler)),
        }
    }

    /// A path that cannot be written is no reason to stop serving, and each batch tries it again.
    pub fn set_path(&self, path: Option<&Path>) {
        self.path.store(path.map(|path| Arc::new(path.to_owned())));
        if let Some(path) = path
            && let Err(error) = check_writable(path)
        {
            warn_of(path, &error);
        }
    }

    pub fn is_on(&self) -> bool {
        self.path.load().is_some()
    }

    pub fn push(&self, request: &Arc<RequestState>, asked: Box<Asked>) {
        let steps = asked.outline.steps.len();
        if self.queued_steps.fetch_add(steps, Relaxed) > MAX_QUEUED_STEPS {
            self.queue.count_dropped();
        } else if self.queue.push((request.clone(), asked)) {
            return;
        }
        self.queued_steps.fetch_sub(steps, Relaxed);
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.queue.wait(WRITE_EVERY).await;
            self.flush().await;
        }
    }

    /// A write that has begun is finished, even if this future is dropped.
    pub async fn flush(self: &Arc<Self>) {
        let trace = self.clone();
        run_blocking(move || trace.write_queued()).await;
    }

    fn write_queued(&self) {
        let mut describer = self.describer.lock();
        let requests = self.queue.take();
        let steps = requests.iter().map(|(_, asked)| asked.outline.steps.len());
        self.queued_steps.fetch_sub(steps.sum(), Relaxed);
        let Some(path) = self.path.load_full() else {
            return;
        };
        for batch in requests.chunks(BATCH) {
            let lines = batch.iter();
            let lines = Vec::from_iter(lines.filter_map(|(it, asked)| describer.line(it, asked)));
            match file::append(&path, &lines, MAX_FILE_BYTES) {
                Ok(()) => self.queue.delivered(),
                Err(error) if self.queue.lost(lines.len()) => warn_of(&path, &error),
                Err(_) => {}
            }
        }
    }
}

fn warn_of(path: &Path, error: &std::io::Error) {
    tracing::warn!(
        %error,
        path = %path.display(),
        "cannot write telemetry.trace_file: requests are served, but not recorded"
    );
}
