//! Requests that wait for a place.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use super::{Placement, Refusal};

/// A place in the queue. Dropping it leaves the queue.
#[derive(Debug)]
pub struct Ticket(oneshot::Receiver<Result<Placement, Refusal>>);

impl Future for Ticket {
    type Output = Result<Placement, Refusal>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|answer| answer.unwrap_or(Err(Refusal::NoInstances)))
    }
}
