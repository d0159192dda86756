//! Finished requests on their way to a sink that may be slow. A full outbox drops, and counts.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::timeline::Entry;

const CAPACITY: usize = 8192;
pub const BATCH: usize = 512;

#[derive(Default)]
pub struct Outbox {
    entries: Mutex<Vec<Arc<Entry>>>,
    batch_ready: Notify,
    dropped: AtomicU64,
}

impl Outbox {
    pub fn push(&self, entry: &Arc<Entry>) {
        let mut entries = self.entries.lock();
        if entries.len() == CAPACITY {
            return self.count_dropped(1);
        }
        entries.push(entry.clone());
        if entries.len() == BATCH {
            self.batch_ready.notify_one();
        }
    }

    /// Waits until there is a whole batch, or for `patience`.
    pub async fn wait(&self, patience: Duration) {
        _ = tokio::time::timeout(patience, self.batch_ready.notified()).await;
    }

    pub fn take(&self) -> Vec<Arc<Entry>> {
        mem::take(&mut self.entries.lock())
    }

    pub fn count_dropped(&self, requests: usize) {
        self.dropped.fetch_add(requests as u64, Relaxed);
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}
