//! Held by whoever owns a request: first its handler, then its response body.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
};

use tokio_util::sync::WaitForCancellationFutureOwned;

use super::failure::Failure;
use crate::telemetry::Record;

/// Dropping it before the request has ended records that the client left, at once and whatever
/// chores still hold the record.
pub struct Owner {
    record: Record,
    stopped: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Owner {
    pub fn new(record: &Record) -> Self {
        Self {
            record: record.clone(),
            stopped: Box::pin(record.stopped()),
        }
    }

    /// Runs `work`, unless an operator stops the request first.
    pub async fn run<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = pin!(work);
        poll_fn(|cx| match self.stopped.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Failure::stopped())),
            Poll::Pending => work.as_mut().poll(cx).map(Ok),
        })
        .await
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.record.abandon();
    }
}
