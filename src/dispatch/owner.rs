//! Held by whoever owns a request: first its handler, then its response body.

use std::{future::poll_fn, pin::Pin, task::Poll};

use super::failure::Failure;
use crate::telemetry::Record;

/// Dropping it before the request has ended records that the client left, at once and whatever
/// chores still hold the record.
pub struct Owner(pub Record);

impl Owner {
    /// Runs `work`, unless an operator stops the request first.
    pub fn run<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> impl Future<Output = Result<T, Failure>> {
        poll_fn(move |cx| match self.0.poll_stopped(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Failure::stopped())),
            Poll::Pending => work.as_mut().poll(cx).map(Ok),
        })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
