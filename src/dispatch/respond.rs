//! Response bodies that own a request after its status has gone out, and record how it ends.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::stream::unfold;
use http::StatusCode;
use tokio::time::timeout;

use super::{
    Reply, ReplyBody, TransportError,
    job::{Job, conclude},
    leg::{Cause, Leg, Phase},
    owner::Owner,
    relay::{Batch, Events},
};
use crate::protocol::{Usage, synthetic::error_event};

struct Streaming<E> {
    job: Arc<Job>,
    owner: Owner,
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
        let batch = self.owner.run(pin!(source.next())).await;
        let batch = batch.unwrap_or_else(|stopped| {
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

pub fn events(job: Arc<Job>, owner: Owner, source: impl Events) -> ReplyBody {
    let streaming = Box::new(Streaming {
        job,
        owner,
        source: Some(source),
        has_ended: false,
    });
    ReplyBody::stream(unfold(streaming, async |mut streaming| {
        Some((Ok(streaming.next().await?), streaming))
    }))
}

/// There is no way to say inside such a body that it was cut, so a failure aborts the connection.
pub fn unread(job: Arc<Job>, owner: Owner, reply: Reply, leg: Leg) -> ReplyBody {
    ReplyBody::stream(unfold(Some((job, owner, reply, leg)), async |state| {
        let (job, owner, mut reply, mut leg) = state?;
        let limit = job.shared.config.timeouts.stall;
        let read = owner.run(pin!(timeout(limit, reply.chunk()))).await;
        let failure = match read {
            Ok(Ok(Ok(Some(chunk)))) => return Some((Ok(chunk), Some((job, owner, reply, leg)))),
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
