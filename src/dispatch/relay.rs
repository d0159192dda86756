//! Passes one sequence's events on as they come, and sees to it that its stream ends honestly:
//! complete, continued on another pair, or with an error event.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use super::{
    course::Course,
    failure::Failure,
    leg::Cause,
    now,
    resume::{Resumed, Resumer},
    upstream::Upstream,
};
use crate::{
    protocol::{Cut, Sequence, Usage, synthetic::error_event},
    wire::{sse_events, write_event},
};

/// How long the end of the engine's response is awaited after its last event.
const LINGER: Duration = Duration::from_secs(1);
const MAX_TRAILING_BYTES: usize = 4096;

/// Whole events for the client.
pub struct Batch {
    pub events: Bytes,
    /// Set if these end the stream. After a failure they include its error event.
    pub ending: Option<Result<Usage, Failure>>,
}

/// A stream of events that says how it ended.
pub trait Events: Send + 'static {
    fn next(&mut self) -> impl Future<Output = Batch> + Send;

    /// Anything that the engine still sends after the ending.
    fn trailing(&mut self) -> impl Future<Output = Option<Bytes>> + Send {
        async { None }
    }
}

pub struct Relay {
    course: Course,
    /// Gone once it has failed.
    upstream: Option<Box<Upstream>>,
    resumer: Option<Resumer>,
    usage: Usage,
    /// A cut that was found after events which go out first, with the engine's own error events.
    cut: Option<(Failure, Option<Bytes>)>,
}

impl Relay {
    pub fn new(
        course: Course,
        sequence: &Sequence,
        upstream: Box<Upstream>,
        is_only_sequence: bool,
    ) -> Self {
        let resumer = Resumer::new(&course.job, sequence, &upstream, is_only_sequence);
        let usage = Usage {
            completion: None,
            ..upstream.prefill.known.usage
        };
        Self {
            course,
            upstream: Some(upstream),
            resumer,
            usage,
            cut: None,
        }
    }

    /// Looks at events without delaying them. They are rewritten only to add what P knows.
    fn inspect(&mut self, upstream: &mut Upstream, mut events: Bytes) -> Batch {
        let job = &*self.course.job;
        if let Some(restyled) = self
            .resumer
            .as_ref()
            .and_then(|resumer| resumer.restyle(&events))
        {
            events = restyled;
        }
        let (mut passed, mut outputs, mut is_complete) = (0, 0, false);
        let mut amended: Option<Vec<u8>> = None;
        for event in sse_events(&events) {
            let mut rewritten = None;
            if let Some(data) = event.data().filter(|_| !is_complete) {
                let read = upstream.source.reader.read(job.route, &data);
                if let Some(cut) = read.cut {
                    let told = matches!(cut, Cut::Error(_)).then(|| events.slice(passed..));
                    self.cut = Some((upstream.leg.fail(Cause::Cut(cut)), told));
                    break;
                }
                if read.is_content() || upstream.has_begun() {
                    upstream.progressed(job);
                }
                outputs += u32::from(read.output);
                is_complete = read.terminal;
                if let Some(usage) = read.usage {
                    let cached = upstream.prefill.known.usage.cached;
                    self.usage = Usage {
                        cached,
                        ..Usage::default()
                    }
                    .or(Usage::read(job.route, usage))
                    .or(self.usage);
                }
                job.shared
                    .stored
                    .remember(read.response_id, upstream.leg.target(), &job.model);
                self.resumer.take_if(|resumer| !resumer.note(&read, &data));
                rewritten = upstream
                    .prefill
                    .known
                    .details
                    .as_mut()
                    .and_then(|details| details.apply(&read, &data));
            }
            match (rewritten, &mut amended) {
                (Some(data), _) => {
                    let name = event.name().and_then(|name| str::from_utf8(name).ok());
                    write_event(
                        amended.get_or_insert_with(|| events[..passed].to_vec()),
                        name,
                        &data,
                    );
                }
                (None, Some(amended)) => amended.extend_from_slice(event.raw),
                (None, None) => {}
            }
            passed += event.raw.len();
        }
        if outputs > 0 {
            job.record.tokens(outputs, now());
        }
        if is_complete {
            upstream.leg.served(self.usage);
            upstream.prefill.let_finish(&job.shared);
        }
        if passed < events.len() {
            events.truncate(passed);
        }
        Batch {
            events: amended.map_or(events, Bytes::from),
            ending: is_complete.then_some(Ok(self.usage)),
        }
    }

    /// Continues the answer elsewhere if that is safe, and otherwise ends it with an error.
    async fn recover(&mut self, failure: Failure, told: Option<Bytes>) -> Batch {
        self.course.learn_from(&failure);
        self.resumer
            .take_if(|resumer| !resumer.may_follow(&failure));
        let Some(resumer) = &mut self.resumer else {
            match &mut self.upstream {
                // The engine's `[DONE]` may still follow its error.
                Some(upstream) if told.is_some() => upstream.prefill = Default::default(),
                upstream => *upstream = None,
            }
            return self.failed(failure, told);
        };
        self.upstream = None;
        match resumer.resume(&mut self.course).await {
            Some(Resumed {
                events,
                upstream,
                usage,
            }) => {
                let ending = upstream.is_none().then(|| Ok(usage.or(self.usage)));
                self.upstream = upstream;
                Batch { events, ending }
            }
            None => self.failed(failure, None),
        }
    }

    fn failed(&self, failure: Failure, told: Option<Bytes>) -> Batch {
        let events =
            told.unwrap_or_else(|| error_event(self.course.job.route, failure.body()).into());
        Batch {
            events,
            ending: Some(Err(failure)),
        }
    }
}

impl Events for Relay {
    async fn next(&mut self) -> Batch {
        loop {
            if let Some((failure, told)) = self.cut.take() {
                return Box::pin(self.recover(failure, told)).await;
            }
            let Some(mut upstream) = self.upstream.take() else {
                return Batch {
                    events: Bytes::new(),
                    ending: Some(Ok(self.usage)),
                };
            };
            match upstream.next(&self.course.job).await {
                Ok(events) => {
                    let batch = self.inspect(&mut upstream, events);
                    self.upstream = Some(upstream);
                    if !batch.events.is_empty() {
                        return batch;
                    }
                }
                Err(failure) => self.cut = Some((failure, None)),
            }
        }
    }

    async fn trailing(&mut self) -> Option<Bytes> {
        self.resumer = None;
        let mut upstream = self.upstream.take()?;
        let mut rest = Vec::new();
        let reading = async {
            while let Some(events) = upstream
                .trailing()
                .await
                .filter(|_| rest.len() < MAX_TRAILING_BYTES)
            {
                rest.extend_from_slice(&events);
            }
        };
        drop(timeout(LINGER, reading).await);
        (!rest.is_empty()).then(|| rest.into())
    }
}
