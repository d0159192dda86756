//! The P side of an attempt, from its call until D has the KV.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;

use super::{
    Shared,
    attempt::Attempt,
    body::json_response,
    callback::Expected,
    failure::Failure,
    leg::{Cause, Leg},
};
use crate::{
    protocol::{Cut, Event, PrefillDetails, Protocol, Usage, read_answer, read_event},
    telemetry::Record,
    wire::{Json, sse_events},
};

/// How long D's whole answer waits for details from a P that should have answered before it.
const DETAILS_GRACE: Duration = Duration::from_millis(100);

/// What P's reply tells about the prompt.
#[derive(Default)]
pub struct Prefilled {
    pub usage: Usage,
    pub details: Option<PrefillDetails>,
}

impl Prefilled {
    /// Reads a reply that came with a 200: a whole answer, or the short stream of an SGLang P.
    pub fn read(attempt: &Attempt, protocol: Protocol, reply: &Bytes) -> Result<Self, Cause> {
        let route = attempt.job.route;
        if let Some(answer) = Json::parse(reply) {
            return Self::from_answer(
                attempt,
                protocol,
                &read_answer(route, answer.members()),
                reply,
            );
        }
        let mut usage = Usage::default();
        let mut answer = None;
        for event in sse_events(reply) {
            let Some(data) = event.data() else { continue };
            let read = read_event(route, &data);
            usage = checked_usage(attempt, &read, &data)?.or(usage);
            if read.output || read.finished {
                answer.get_or_insert_with(|| Bytes::copy_from_slice(&data));
            }
        }
        Ok(Self::new(
            attempt,
            protocol,
            usage,
            &answer.unwrap_or_default(),
        ))
    }

    pub fn from_answer(
        attempt: &Attempt,
        protocol: Protocol,
        read: &Event<'_>,
        answer: &Bytes,
    ) -> Result<Self, Cause> {
        Ok(Self::new(
            attempt,
            protocol,
            checked_usage(attempt, read, answer)?,
            answer,
        ))
    }

    fn new(attempt: &Attempt, protocol: Protocol, usage: Usage, answer: &Bytes) -> Self {
        Self {
            usage,
            details: Some(PrefillDetails::new(
                protocol,
                &attempt.sequence,
                usage,
                answer,
            )),
        }
    }
}

fn checked_usage(attempt: &Attempt, read: &Event<'_>, data: &[u8]) -> Result<Usage, Cause> {
    match read.cut {
        Some(Cut::Error(status)) => Err(error_under_ok(status, data)),
        Some(cut) => Err(Cause::Cut(cut)),
        None => Ok(read.counts(attempt.job.route)),
    }
}

/// An error that came under a 200, as the response that it should have been.
pub fn error_under_ok(status: StatusCode, json: &[u8]) -> Cause {
    let response = json_response(status, Bytes::copy_from_slice(json));
    Cause::Refused(status, Box::new(response))
}

/// Empty when one engine serves the whole request.
#[derive(Default)]
pub struct Prefill {
    /// Until D has the KV.
    leg: Option<Leg>,
    /// P's call, while it runs beside D's.
    running: Option<BoxFuture<'static, Result<Prefilled, Cause>>>,
    pub answers_after_transfer: bool,
    /// Whether D's answer needs P's details, however long they take.
    pub is_awaited: bool,
    /// Keeps a callback open for as long as D may still make it.
    callback: Option<Expected>,
    pub known: Prefilled,
}

impl Prefill {
    pub fn answered(leg: Leg, known: Prefilled) -> Self {
        Self {
            leg: Some(leg),
            known,
            ..Self::default()
        }
    }

    pub fn running(
        leg: Leg,
        callback: Option<Expected>,
        call: impl Future<Output = Result<Prefilled, Cause>> + Send + 'static,
    ) -> Self {
        Self {
            leg: Some(leg),
            running: Some(Box::pin(call)),
            callback,
            ..Self::default()
        }
    }

    /// Runs D's `work`, but gives up at once if P fails: D could otherwise wait for minutes.
    pub async fn beside<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Failure> {
        poll_fn(|cx| {
            self.poll(cx)?;
            work.as_mut().poll(cx).map(Ok)
        })
        .await
    }

    /// Moves P's call along. Once D has the KV, P's failure no longer matters.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        let Some(Poll::Ready(result)) = self.running.as_mut().map(|call| call.as_mut().poll(cx))
        else {
            return Ok(());
        };
        self.running = None;
        match (result, &mut self.leg) {
            (Ok(known), leg) => {
                if let Some(leg) = leg {
                    leg.prefilled(known.usage);
                    leg.answered();
                }
                self.known = known;
                if self.answers_after_transfer {
                    self.release();
                }
            }
            (Err(cause), Some(leg)) => return Err(leg.fail(cause)),
            (Err(_), None) => {}
        }
        Ok(())
    }

    /// Waits until P has answered.
    pub async fn finished(&mut self) -> Result<(), Failure> {
        poll_fn(|cx| {
            self.poll(cx)?;
            if self.running.is_some() {
                Poll::Pending
            } else {
                Poll::Ready(Ok(()))
            }
        })
        .await
    }

    /// Gives a P that is only just behind D a moment to supply its details.
    pub async fn catch_up(&mut self) {
        if self.running.is_some() && !self.answers_after_transfer {
            drop(tokio::time::timeout(DETAILS_GRACE, self.finished()).await);
        }
    }

    /// D has begun to answer, so it has the KV or never wanted it.
    pub fn collected(&mut self, record: &Record) {
        let was_never_asked = self
            .callback
            .take()
            .is_some_and(|callback| callback.is_unanswered());
        match self.leg.take_if(|_| was_never_asked) {
            Some(unused) => {
                record.handoff_missing(unused.target());
                self.running = None;
            }
            None if self.known.details.is_some() || self.running.is_some() => record.handed_off(),
            None => {}
        }
        self.release();
    }

    fn release(&mut self) {
        if let Some(mut leg) = self.leg.take() {
            leg.prefilled(self.known.usage);
            leg.served(self.known.usage);
        }
    }

    /// D has finished. Closing P's connection now would abort a request that is about to end well.
    pub fn let_finish(&mut self, shared: &Shared) {
        if let Some(call) = self.running.take() {
            shared.spawn_chore(call);
        }
    }
}
