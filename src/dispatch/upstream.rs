//! One engine's stream of events, with the legs and the deadline that go with it.

use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{
    Reply, TransportError, after,
    attempt::Attempt,
    failure::Failure,
    job::Job,
    leg::{Cause, Leg, Phase},
    prefill::Prefill,
};
use crate::{
    protocol::{EventReader, Route, Usage, read_event},
    wire::SseFramer,
};

/// Cuts a reply's body into whole events.
pub struct EventSource {
    framer: SseFramer,
    pub reader: EventReader,
    /// Events that have been looked at, and are still to be relayed.
    held: Bytes,
    holds_content: bool,
}

impl EventSource {
    pub fn new(max_event: usize) -> Self {
        Self {
            framer: SseFramer::new(max_event),
            reader: EventReader::default(),
            held: Bytes::new(),
            holds_content: false,
        }
    }

    pub fn holding(self, held: Bytes, holds_content: bool) -> Self {
        Self {
            held,
            holds_content,
            ..self
        }
    }

    pub async fn next(&mut self, reply: &mut Reply) -> Result<Option<Bytes>, Cause> {
        poll_fn(|cx| self.poll_next(cx, reply)).await
    }

    fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
        reply: &mut Reply,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        if !self.held.is_empty() {
            return Poll::Ready(Ok(Some(mem::take(&mut self.held))));
        }
        while let Some(chunk) = ready!(reply.poll_chunk(cx))? {
            if let Some(events) = self.framer.push(chunk).map_err(Cause::EventTooLarge)? {
                return Poll::Ready(Ok(Some(events)));
            }
        }
        Poll::Ready(Ok(None))
    }

    /// The stream's last event, if only its closing blank line is missing.
    fn unclosed_ending(&mut self, route: Route) -> Option<Bytes> {
        let rest = self.framer.unfinished();
        let ending = read_event(route, &rest.data()?)
            .terminal
            .then(|| Bytes::copy_from_slice(rest.raw));
        self.framer = SseFramer::new(0);
        ending
    }
}

pub struct Upstream {
    reply: Reply,
    pub source: EventSource,
    pub leg: Leg,
    pub prefill: Prefill,
    phase: Phase,
    /// When the wait that `phase` limits began. Unset while the client is the one to wait for.
    waiting_since: Option<Instant>,
    /// It may be set early, and is moved only when it rings: that spares a timer per event.
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Upstream {
    pub fn new(
        attempt: &Attempt,
        reply: Reply,
        source: EventSource,
        leg: Leg,
        prefill: Prefill,
    ) -> Self {
        let waiting_since = Some(attempt.started);
        let mut upstream = Self {
            reply,
            source,
            leg,
            prefill,
            phase: Phase::FirstToken,
            waiting_since,
            alarm: None,
        };
        if upstream.source.holds_content {
            upstream.progressed(&attempt.job);
        }
        upstream
    }

    /// Notes that content has come. The first time, that ends prefill and the hand-off.
    pub fn progressed(&mut self, job: &Job) {
        self.waiting_since = None;
        if mem::replace(&mut self.phase, Phase::Stall) == Phase::FirstToken {
            self.alarm = None;
            self.prefill.collected(&job.record);
            self.leg.partner = None;
            self.leg.prefilled(Usage::default());
        }
    }

    pub fn has_begun(&self) -> bool {
        self.phase == Phase::Stall
    }

    /// The next whole events. A stream that ends here has ended too soon.
    pub async fn next(&mut self, job: &Job) -> Result<Bytes, Failure> {
        poll_fn(|cx| {
            self.prefill.poll(cx)?;
            let read = match self.source.poll_next(cx, &mut self.reply) {
                Poll::Ready(Ok(Some(events))) => Ok(events),
                Poll::Ready(Ok(None)) => self
                    .source
                    .unclosed_ending(job.route)
                    .ok_or(TransportError::Closed.into()),
                Poll::Ready(Err(cause)) => Err(cause),
                Poll::Pending => Err(ready!(self.poll_deadline(cx, job))),
            };
            Poll::Ready(read.map_err(|cause| self.leg.fail(cause)))
        })
        .await
    }

    /// What follows a stream's last event. Reading it lets the connection be used again.
    pub async fn trailing(&mut self) -> Option<Bytes> {
        self.source.next(&mut self.reply).await.ok()?
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>, job: &Job) -> Poll<Cause> {
        let limit = self.phase.limit(&job.shared.config.timeouts);
        let deadline = after(*self.waiting_since.get_or_insert_with(Instant::now), limit);
        let alarm = self
            .alarm
            .get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        loop {
            ready!(alarm.as_mut().poll(cx));
            if alarm.deadline() >= deadline {
                return Poll::Ready(Cause::Late(self.phase, limit));
            }
            alarm.as_mut().reset(deadline);
        }
    }
}
