//! Finished requests on their way to a sink that may be slow. A full queue drops, and counts.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec};
use tokio::sync::Notify;

use crate::telemetry::requests::timeline::RequestState;

const CAPACITY: usize = 8192;
pub const BATCH: usize = 512;

pub struct SinkQueue<T = Arc<RequestState>> {
    requests: Mutex<Vec<T>>,
    batch_ready: Notify,
    dropped: IntCounter,
    is_failing: AtomicBool,
}

impl<T> SinkQueue<T> {
    pub fn new(sink: &str, dropped: &IntCounterVec) -> Self {
        Self {
            requests: Mutex::default(),
            batch_ready: Notify::new(),
            dropped: dropped.with_label_values(&[sink]),
            is_failing: AtomicBool::new(false),
        }
    }

    /// Whether there was room.
    pub fn push(&self, request: T) -> bool {
        let mut requests = self.requests.lock();
        if requests.len() == CAPACITY {
            self.count_dropped();
            return false;
        }
        requests.push(request);
        if requests.len() == BATCH {
            self.batch_ready.notify_one();
        }
        true
    }

    pub fn count_dropped(&self) {
        self.dropped.inc();
    }

    /// Waits for a whole batch, or for less once `patience` has passed.
    pub async fn wait(&self, patience: Duration) {
        loop {
            _ = tokio::time::timeout(patience, self.batch_ready.notified()).await;
            if !self.requests.lock().is_empty() {
                return;
            }
        }
    }

    pub fn take(&self) -> Vec<T> {
        mem::take(&mut self.requests.lock())
    }

    pub fn delivered(&self) {
        self.is_failing.store(false, Relaxed);
    }

    /// True for the first loss since a delivery, which alone is worth a warning.
    pub fn lost(&self, requests: usize) -> bool {
        self.dropped.inc_by(requests as u64);
        !self.is_failing.swap(true, Relaxed)
    }
}
