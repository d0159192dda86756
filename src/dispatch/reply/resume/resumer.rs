//! Keeps what it takes to resume one stream, and tries each method in turn when that is cut.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;

use super::{
    continuation::Continuation,
    prepare::{Prepared, Sequel, prefill, prepare},
};
use crate::{
    dispatch::{
        config::in_bytes,
        failure::{Failure, Fault},
        read::kept::Kept,
        reply::{
            answer::Content,
            stream::{EngineStream, Progress},
        },
        retry::Retries,
    },
    fleet::Target,
    protocol::{
        Event, Protocol, Sequence,
        resume::{Finish, Method, NotResumed, Transcript, best_method, text},
    },
};

const MARK: &[u8] = b": baton resumed this stream on another engine\n\n";
/// A smaller request is prefilled so quickly that doing it ahead of a move gains nothing.
const WORTH_WARMING_UP: usize = 4096;

pub struct Resumer {
    pub retries: Retries,
    /// What the client has. It is kept up only while the stream can be resumed, or has been.
    pub transcript: Box<Transcript>,
    /// The body gives way if memory runs short.
    request: Result<Box<Kept<Sequence>>, NotResumed>,
    /// The engine that began the answer.
    origin: Arc<Target>,
    /// Why only an answer that D ends as `recomputed` is continued.
    only_preempted: Option<NotResumed>,
    resumes_left: u32,
    /// The size of the transcript when the stream was last resumed.
    resumed_at: Option<usize>,
}

/// The first that the client gets of a continuation.
pub struct Resumed {
    pub events: Bytes,
    pub progress: Progress,
    /// Absent if nothing was left to generate.
    pub continuation: Option<Box<Continuation>>,
}

/// Why one method came to nothing.
enum Setback {
    /// The next method may do better.
    Unsuitable(NotResumed),
    /// The new engine failed too.
    Cut(Failure),
    NoEngine,
}

impl Resumer {
    pub fn new(
        retries: Retries,
        request: &Sequence,
        stream: &EngineStream,
        is_only_sequence: bool,
    ) -> Self {
        let (state, origin) = (&retries.context.state, stream.leg.target().clone());
        let only_preempted = match (state.config.retry.resume, is_only_sequence) {
            (false, _) => Some(NotResumed::Disabled),
            (true, false) => Some(NotResumed::UnsupportedRequest),
            (true, true) => None,
        };
        let kept = match only_preempted {
            Some(why) if !origin.protocol.is_some_and(Protocol::preempts) => Err(why),
            _ if best_method(request).is_none() => Err(NotResumed::UnsupportedRequest),
            _ => Ok(state.uploads.kept.keep(request.size(), request.clone())),
        };
        Self {
            transcript: Box::new(Transcript::new(
                request.route(),
                stream.prefill.result.usage,
            )),
            request: kept.map(Box::new),
            origin,
            only_preempted,
            resumes_left: state.config.retry.attempts,
            resumed_at: None,
            retries,
        }
    }

    /// Notes an event of the first engine that the client gets.
    pub fn note(&mut self, event: &Event<'_>, data: &[u8]) {
        if self.request.is_err() {
            self.transcript.token_ids.clear();
        } else if !event.terminal {
            self.transcript.note(event, data);
            if self.transcript.is_opaque() {
                self.request = Err(NotResumed::UnsupportedOutput);
            } else if self.transcript.size()
                > in_bytes(self.retries.context.state.config.limits.reply)
            {
                self.request = Err(NotResumed::TooLong);
            }
        }
    }

    fn request(&self) -> Result<Sequence, NotResumed> {
        let kept = self.request.as_ref().map_err(|why| *why)?;
        (kept.with(|request| request.clone())).ok_or(NotResumed::RequestDropped)
    }

    pub fn may_move(&self) -> bool {
        self.request().is_ok()
            && self.only_preempted.is_none()
            && self.transcript.finish().is_none()
            && !self.retries.is_pinned()
    }

    /// Uses up one resume, unless D only gave way and had made progress: a request that kills
    /// engines must not be carried through the whole fleet.
    pub fn allow_for(&mut self, failure: &Failure) -> Result<(), NotResumed> {
        self.request()?;
        let was_preempted = failure.fault == Fault::Preempted;
        if let Some(why) = self.only_preempted.filter(|_| !was_preempted) {
            return Err(why);
        } else if !failure.is_transient() {
            return Err(NotResumed::PermanentError);
        }
        let size = Some(self.transcript.size());
        let has_progressed = size > std::mem::replace(&mut self.resumed_at, size);
        if !(was_preempted && has_progressed) {
            let left = self.resumes_left.checked_sub(1);
            self.resumes_left = left.ok_or(NotResumed::OutOfAttempts)?;
        }
        Ok(())
    }

    /// Prefills a continuation while the first engine goes on, so that the move finds it cached.
    pub fn warm_up(&self) -> BoxFuture<'static, ()> {
        let (mut retries, transcript) = (self.retries.clone(), self.transcript.clone());
        retries.follow(&self.origin);
        let request = self.request().ok();
        Box::pin(async move {
            let Some(request) =
                request.filter(|it| it.size() + transcript.size() >= WORTH_WARMING_UP)
            else {
                return;
            };
            for method in Method::ALL {
                if let Some(Prepared::Request(sequel)) =
                    prepare(method, &mut retries, &request, &transcript).await
                {
                    prefill(&mut retries, &sequel.request).await;
                    return;
                }
            }
        })
    }

    /// After an error the client has had nothing more, so its first stream could still go on.
    pub async fn resume(&mut self) -> Result<Resumed, NotResumed> {
        let request = self.request()?;
        self.retries.follow(&self.origin);
        if let Some(finish) = self.transcript.finish().cloned() {
            // Only the usage is missing, and only an engine can count what it has not shown.
            if !self.transcript.count_finished(&request)
                && let Ok(resumed) = self.begin(Sequel::replay(&request, &self.transcript)).await
            {
                return Ok(self.announce(Method::Replay, resumed));
            }
            return self.close(&request, &finish).await;
        }
        let mut why = NotResumed::NoEngine;
        for method in Method::ALL {
            loop {
                let sequel =
                    match prepare(method, &mut self.retries, &request, &self.transcript).await {
                        None => break,
                        Some(Prepared::Request(sequel)) => sequel,
                        Some(Prepared::AtLimit(tokens)) => {
                            self.transcript.tokens = tokens;
                            // Any engine can count the prompt, not only those that the method needs.
                            self.retries.follow(&self.origin);
                            return self.close(&request, &Finish::at_limit()).await;
                        }
                    };
                if method == Method::Text && text::has_stop_strings(&request) {
                    // Baton may have to end the answer before the engine gives its counts.
                    self.count_prompt(&request).await;
                }
                match self.begin(*sequel).await {
                    Ok(resumed) => return Ok(self.announce(method, resumed)),
                    Err(Setback::NoEngine) => return Err(NotResumed::NoEngine),
                    Err(Setback::Unsuitable(reason)) => break why = reason,
                    Err(Setback::Cut(failure)) => {
                        self.retries.learn_from(&failure);
                        self.allow_for(&failure)?;
                    }
                }
            }
        }
        Err(why)
    }

    /// Runs a continuation until it has something for the client.
    async fn begin(&mut self, mut sequel: Sequel) -> Result<Resumed, Setback> {
        let (retries, client) = (&mut self.retries, &mut *self.transcript);
        let unsuitable = Setback::Unsuitable(NotResumed::NoEngine);
        if let Some(derender) = &mut sequel.derender {
            derender.send(retries);
            if derender.receive(&mut sequel.splice.source).await.is_none() {
                return Err(unsuitable);
            }
            derender.hurry();
        }
        let stream = match retries
            .run(&sequel.request)
            .await
            .map(|answer| answer.into_body())
        {
            Ok(Content::Events(stream)) => stream,
            Ok(Content::Whole(_) | Content::Passthrough(_)) => return Err(unsuitable),
            Err(failure) if failure.status == StatusCode::TOO_MANY_REQUESTS => {
                return Err(Setback::NoEngine);
            }
            Err(failure) if matches!(failure.fault, Fault::Client | Fault::Capacity) => {
                return Err(unsuitable);
            }
            Err(_) => return Err(Setback::NoEngine),
        };
        let mut continuation = Box::new(Continuation {
            stream,
            splice: sequel.splice,
            derender: sequel.derender,
        });
        loop {
            match continuation.next(retries, client).await {
                (events, progress) if !events.is_empty() => {
                    return Ok(Resumed {
                        events,
                        progress,
                        continuation: Some(continuation),
                    });
                }
                (_, Progress::Cut(failure, _))
                    if matches!(failure.fault, Fault::Baton | Fault::Client) =>
                {
                    return Err(Setback::Unsuitable(NotResumed::Diverged));
                }
                (_, Progress::Cut(failure, _)) => return Err(Setback::Cut(failure)),
                (_, Progress::Continuing | Progress::Complete) => {}
            }
        }
    }

    fn announce(&self, method: Method, resumed: Resumed) -> Resumed {
        let context = &self.retries.context;
        context.record.resumed(method.into());
        context.state.stored.forget(self.transcript.response_id());
        Resumed {
            events: [MARK, &resumed.events].concat().into(),
            ..resumed
        }
    }

    async fn count_prompt(&mut self, request: &Sequence) {
        if self.transcript.lacks_prompt_tokens(request) {
            self.transcript.prompt_tokens = prefill(&mut self.retries, request).await;
        }
    }

    /// Ends an answer that has nothing left to generate.
    async fn close(&mut self, request: &Sequence, finish: &Finish) -> Result<Resumed, NotResumed> {
        self.count_prompt(request).await;
        if self.transcript.lacks_prompt_tokens(request) {
            return Err(NotResumed::NoEngine);
        }
        let (context, mut events) = (&self.retries.context, Vec::new());
        let closed = self
            .transcript
            .close(&mut events, finish, request.wants_usage());
        closed.ok_or(NotResumed::UnsupportedOutput)?;
        context.state.stored.forget(self.transcript.response_id());
        (context.meter).answered(self.retries.index, self.transcript.usage());
        Ok(Resumed {
            events: events.into(),
            progress: Progress::Complete,
            continuation: None,
        })
    }
}
