//! Continues an answer that was cut, from the text that has been delivered.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::timeout;

use super::{
    answer::{Content, Whole},
    client::{Head, Reuse},
    config::in_bytes,
    course::Course,
    failure::{Failure, Fault, Retry},
    job::Job,
    upstream::Upstream,
};
use crate::{
    fleet::Target,
    protocol::{Event, Protocol, Sequence, Usage, continuation::Delivered, read_answer},
    schedule::{Admission, Demand, Legs, Shape},
    wire::Json,
};

const MARK: &[u8] = b": baton resumed this stream on another engine\n\n";
const TOKENIZE_DEADLINE: Duration = Duration::from_secs(2);

fn continues(target: &Target) -> bool {
    target.engine.continues() || target.protocol == Some(Protocol::VllmLayerwise)
}

pub struct Resumer {
    delivered: Delivered,
    /// Whether engine failures are resumed. An answer that D ends as `recomputed` always is.
    follows_failures: bool,
    resumes_left: u32,
    /// The size of the text at the last resume.
    resumed_at: Option<usize>,
    max_text: usize,
}

pub struct Resumed {
    pub events: Bytes,
    /// Absent if nothing was left to generate, so that `events` end the stream.
    pub upstream: Option<Box<Upstream>>,
    pub usage: Usage,
}

impl Resumer {
    /// `None` if this stream could never be resumed, so that nothing need be kept for it.
    pub fn new(
        job: &Job,
        sequence: &Sequence,
        upstream: &Upstream,
        is_only_sequence: bool,
    ) -> Option<Self> {
        let (config, target) = (&job.shared.config, upstream.leg.target());
        let follows_failures = config.retry.resume && is_only_sequence;
        if !continues(target)
            || !(follows_failures || target.protocol == Some(Protocol::VllmLayerwise))
        {
            return None;
        }
        Some(Self {
            delivered: Delivered::of(sequence, upstream.prefill.known.usage.prompt)?,
            follows_failures,
            resumes_left: config.retry.attempts,
            resumed_at: None,
            max_text: in_bytes(config.limits.reply),
        })
    }

    /// Notes an event that the client gets, and says whether the stream can still be resumed.
    pub fn note(&mut self, event: &Event<'_>, data: &[u8]) -> bool {
        if !event.terminal {
            self.delivered.note(event, data);
        }
        !event.opaque && self.delivered.text_size() <= self.max_text
    }

    /// `None` until the stream has been resumed.
    pub fn restyle(&self, events: &[u8]) -> Option<Bytes> {
        self.resumed_at
            .map(|_| self.delivered.restyle_events(events).into())
    }

    /// Uses up one resume, unless D only gave way and had made progress: a request that kills
    /// engines must not be carried through the whole fleet.
    pub fn may_follow(&mut self, failure: &Failure) -> bool {
        let was_preempted = failure.fault == Fault::Preempted;
        if failure.retry == Retry::Never || !(was_preempted || self.follows_failures) {
            return false;
        }
        if was_preempted && Some(self.delivered.text_size()) > self.resumed_at {
            return true;
        }
        self.resumes_left
            .checked_sub(1)
            .inspect(|&left| self.resumes_left = left)
            .is_some()
    }

    pub async fn resume(&mut self, course: &mut Course) -> Option<Resumed> {
        let job = course.job.clone();
        course.only = Some(continues);
        self.resumed_at = Some(self.delivered.text_size());
        if let Ok(Some(count)) = timeout(TOKENIZE_DEADLINE, self.count_tokens(course)).await {
            self.delivered.count_at_least(count);
        }
        let (events, upstream) = match self.delivered.rest() {
            None => (self.delivered.closing_events()?.into(), None),
            Some(rest) => match course.run(&rest).await.ok()?.into_body() {
                Content::Events(mut upstream) => {
                    // Its prompt is not the client's, so what its P knows does not carry over.
                    upstream.prefill.known = Default::default();
                    job.record.resumed();
                    (Bytes::from_static(MARK), Some(upstream))
                }
                Content::Whole(_) | Content::Unread(_) => return None,
            },
        };
        Some(Resumed {
            events,
            upstream,
            usage: self.delivered.usage(),
        })
    }

    /// An event may hold several tokens, so an engine is asked how many the text has.
    async fn count_tokens(&self, course: &Course) -> Option<u32> {
        let job = &course.job;
        let scheduler = &job.shared.scheduler;
        let demand = Demand {
            shape: Shape::OneLeg,
            only: course.only,
            avoid: course.avoided().to_vec(),
            ..Demand::new(
                job.model.clone(),
                scheduler.prompt(&job.model, &[], &[]),
                job.arrived,
            )
        };
        let Ok(Admission::Placed(placement)) = scheduler.submit(demand) else {
            return None;
        };
        let Legs::Alone(lease) = placement.legs else {
            return None;
        };
        let address = &lease.target().address;
        let mut head = Head::new(&Method::POST, address, "/tokenize");
        head.lines.push("content-type", b"application/json");
        head.lines.extend(&job.wishes.forwarded);
        let body = self.delivered.tokenize_request(&job.model).into();
        let mut reply = job
            .shared
            .client
            .send(address, head, body, Reuse::Never, || {})
            .await
            .ok()?;
        let counted = reply
            .whole(self.max_text)
            .await
            .ok()
            .filter(|_| reply.status.is_success())?;
        Json::parse(&counted)?.get("count")?.as_count()
    }
}

/// Completes a whole answer that D ended as `recomputed`.
pub async fn complete(
    course: &mut Course,
    sequence: &Sequence,
    mut part: Whole,
) -> Result<Whole, Failure> {
    let cut = || {
        let message =
            "the decode engine was preempted, and this kind of answer cannot be continued";
        Failure::new(
            Fault::Preempted,
            StatusCode::BAD_GATEWAY,
            "answer_cut",
            message,
        )
    };
    let job = course.job.clone();
    let mut delivered = Delivered::of(sequence, part.usage.prompt).ok_or_else(cut)?;
    let mut idle_rounds = 0;
    loop {
        let read = read_answer(
            job.route,
            Json::parse(&part.body).ok_or_else(cut)?.members(),
        );
        idle_rounds += u32::from(read.text.is_none());
        if read.opaque || (part.is_recomputed && idle_rounds >= job.shared.config.retry.attempts) {
            return Err(cut());
        }
        delivered.note(&read, &part.body);
        let Some(rest) = part.is_recomputed.then(|| delivered.rest()).flatten() else {
            let body = delivered.with_all_text(&part.body).ok_or_else(cut)?;
            return Ok(Whole {
                body,
                usage: delivered.usage(),
                is_recomputed: false,
            });
        };
        let Content::Whole(next) = course.run(&rest).await?.into_body() else {
            return Err(cut());
        };
        job.record.resumed();
        part = Whole {
            body: delivered.restyle_answer(next.body).ok_or_else(cut)?,
            ..next
        };
    }
}
