//! Response bodies that own a request after its status has gone out, and record how it ends.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
};

use bytes::Bytes;
use futures_util::stream::unfold;
use http::StatusCode;
use tokio::time::timeout;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::{
    Reply, ReplyBody, TransportError,
    failure::Failure,
    job::{Job, conclude},
    leg::{Cause, Leg, Phase},
    relay::{Batch, Events},
};
use crate::protocol::{Usage, synthetic::error_event};

/// An operator's order to stop a request.
pub struct Stop(pub Pin<Box<WaitForCancellationFutureOwned>>);

impl Stop {
    /// Runs `work`, unless the order comes first.
    pub async fn or<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = pin!(work);
        poll_fn(|cx| match self.0.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Failure::stopped())),
            Poll::Pending => work.as_mut().poll(cx).map(Ok),
        })
        .await
    }
}

struct Streaming<E> {
    job: Arc<Job>,
    stop: Stop,
    /// Gone once nothing more will be read from it.
    source: Option<E>,
    has_ended: bool,
}

impl<E: Events> Streaming<E> {
    async fn next(&mut self) -> Option<Bytes> {
        let source = self.source.as_mut()?;
        if self.has_ended {
            let trailing = source.trailing().await;
            self.source = None;
            return trailing;
        }
        let batch = self.stop.or(source.next()).await.unwrap_or_else(|stopped| {
            self.source = None;
            Batch {
                events: error_event(self.job.route, stopped.body()).into(),
                ending: Some(Err(stopped)),
            }
        });
        // Recorded before it is sent: clients hang up as soon as they have the last event.
        if let Some(ending) = &batch.ending {
            conclude(&self.job.record, StatusCode::OK, ending.as_ref().copied());
            self.has_ended = true;
        }
        Some(batch.events)
    }
}

pub fn events(job: Arc<Job>, stop: Stop, source: impl Events) -> ReplyBody {
    let streaming = Box::new(Streaming {
        job,
        stop,
        source: Some(source),
        has_ended: false,
    });
    ReplyBody::stream(unfold(streaming, async |mut streaming| {
        Some((Ok(streaming.next().await?), streaming))
    }))
}

/// There is no way to say inside such a body that it was cut, so a failure aborts the connection.
pub fn unread(job: Arc<Job>, stop: Stop, reply: Reply, leg: Leg) -> ReplyBody {
    ReplyBody::stream(unfold(Some((job, stop, reply, leg)), async |state| {
        let (job, mut stop, mut reply, mut leg) = state?;
        let limit = job.shared.config.timeouts.stall;
        let failure = match stop.or(timeout(limit, reply.chunk())).await {
            Ok(Ok(Ok(Some(chunk)))) => return Some((Ok(chunk), Some((job, stop, reply, leg)))),
            Ok(Ok(Ok(None))) => {
                leg.served(Usage::default());
                conclude(&job.record, reply.status, Ok(Usage::default()));
                return None;
            }
            Ok(Ok(Err(error))) => leg.fail(error.into()),
            Ok(Err(_)) => leg.fail(Cause::Late(Phase::Stall, limit)),
            Err(stopped) => stopped,
        };
        conclude(&job.record, reply.status, Err(&failure));
        Some((Err(TransportError::Closed), None))
    }))
}
