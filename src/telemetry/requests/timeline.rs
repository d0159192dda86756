//! What is remembered of one request. None of it is text from a prompt or an answer.

use std::{
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use http::Method;
use parking_lot::Mutex;
use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use super::trace::Trace;
use crate::{
    fleet::{Role, Target},
    protocol::{Route, Usage},
    schedule::DEFAULT_TENANT,
    schedule::SplitReason,
};

/// A request for many sequences has more steps than anyone would read.
const MAX_STEPS: usize = 32;
const MAX_TEXT_BYTES: usize = 256;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(into = "&'static str")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    ClientError,
    /// A 429 or a 503, whether Baton's or an engine's.
    Rejected,
    Failed,
    ClientLeft,
    Stopped,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Running,
    Stopped,
    Succeeded,
    Failed,
}

impl FromStr for Status {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "pending, running, stopped, succeeded or failed";
        variant_named(text).ok_or_else(|| format!("unknown status {text:?}: expected {expected}"))
    }
}

/// In any letter case, and with any space around it.
pub fn variant_named<T: VariantArray + Copy + Into<&'static str>>(name: &str) -> Option<T> {
    let mut variants = T::VARIANTS.iter().copied();
    variants.find(|&variant| variant.into().eq_ignore_ascii_case(name.trim()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(into = "&'static str")]
#[strum(serialize_all = "snake_case")]
pub enum LegResult {
    Succeeded,
    Failed,
    Cancelled,
    Running,
}

impl LegResult {
    pub const ENDED: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Cancelled];
}

#[derive(Clone, Debug)]
pub struct Leg {
    pub target: Arc<Target>,
    pub attempt: u32,
    pub result: LegResult,
    pub error: Option<Box<str>>,
}

/// The scheduler's choice for one attempt.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub attempt: u32,
    pub is_pair: bool,
    pub reason: &'static str,
    pub split_reason: SplitReason,
    pub prompt_tokens: u32,
    pub predicted_cached: u32,
    /// Whether that is in the engine's tokens, and not on the scale of the estimate.
    pub is_counted: bool,
}

#[derive(Clone, Debug)]
pub enum StepKind {
    Queue,
    Placed(Choice),
    Leg(Leg),
    Retry(&'static str),
    /// By this method.
    Resume(&'static str),
}

#[derive(Clone, Debug)]
pub struct Step {
    pub kind: StepKind,
    pub start: Instant,
    pub end: Option<Instant>,
}

#[derive(Clone, Debug)]
pub struct Ending {
    pub at: Instant,
    pub outcome: Outcome,
    /// Absent when the client left, since it may have seen any status or none.
    pub http_status: Option<u16>,
    pub error: Option<Box<str>>,
}

/// The content events that have been relayed.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub first: Instant,
    pub last: Instant,
    pub events: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub model: Option<Arc<str>>,
    pub tenant: Option<Arc<str>>,
    /// Its tenant's own target for the first token.
    pub ttft_target: Option<Duration>,
    pub streaming: bool,
    pub steps: Vec<Step>,
    pub omitted_steps: u32,
    /// Since when it has been waiting, and the step that says so.
    pub waiting: Option<(Instant, Option<usize>)>,
    pub waited: Duration,
    pub choice: Option<Choice>,
    pub retries: u32,
    pub resumes: u32,
    pub not_resumed: Option<&'static str>,
    pub output: Option<Output>,
    pub usage: Usage,
    /// It has been told to stop, and may not have ended yet.
    pub is_stopping: bool,
    pub is_over_quota: bool,
    pub ending: Option<Ending>,
}

impl Timeline {
    pub fn tenant(&self) -> &str {
        self.tenant.as_deref().unwrap_or(DEFAULT_TENANT)
    }

    /// Opens a step, and says where it is if there was room.
    pub fn open(&mut self, kind: StepKind, start: Instant) -> Option<usize> {
        if self.steps.len() == MAX_STEPS {
            self.omitted_steps = self.omitted_steps.saturating_add(1);
            return None;
        }
        let end = None;
        self.steps.push(Step { kind, start, end });
        Some(self.steps.len() - 1)
    }

    pub fn close(&mut self, step: Option<usize>, end: Instant) -> Option<&mut StepKind> {
        let step = self.steps.get_mut(step?)?;
        step.end = Some(end);
        Some(&mut step.kind)
    }

    /// Adds a step that takes no time.
    pub fn mark(&mut self, kind: StepKind, at: Instant) {
        let step = self.open(kind, at);
        self.close(step, at);
    }

    /// Ends a wait in the queue, if there is one, and says how long it was.
    pub fn stop_waiting(&mut self, now: Instant) -> Option<Duration> {
        let (since, step) = self.waiting.take()?;
        self.close(step, now);
        self.waited += now - since;
        Some(now - since)
    }

    pub fn legs(&self) -> impl Iterator<Item = (&Step, &Leg)> {
        self.steps.iter().filter_map(|step| match &step.kind {
            StepKind::Leg(leg) => Some((step, leg)),
            _ => None,
        })
    }

    pub fn status(&self) -> Status {
        match self.ending.as_ref().map(|ending| ending.outcome) {
            Some(Outcome::Succeeded) => Status::Succeeded,
            Some(Outcome::ClientError | Outcome::Rejected | Outcome::Failed) => Status::Failed,
            Some(Outcome::ClientLeft | Outcome::Stopped) => Status::Stopped,
            None if self.is_stopping => Status::Stopped,
            None if self.choice.is_some() && self.waiting.is_none() => Status::Running,
            None if self.legs().any(|(step, _)| step.end.is_none()) => Status::Running,
            None => Status::Pending,
        }
    }

    /// The leg that wrote the answer, unless several had a hand in it.
    pub fn sole_answering_leg(&self) -> Option<(&Step, &Leg)> {
        let answers = |leg: &Leg| matches!(leg.target.role, Role::Decode | Role::Hybrid);
        let mut legs = self.legs().filter(|(_, leg)| answers(leg));
        legs.next().filter(|_| legs.next().is_none())
    }

    /// The engine's count where it gave one, else the number of content events.
    pub fn output_tokens(&self) -> Option<u32> {
        let events = self.output.map(|output| output.events);
        self.usage.completion.or(events)
    }

    pub fn uncached_tokens(&self) -> u32 {
        self.choice.map_or(0, |choice| {
            choice.prompt_tokens.saturating_sub(choice.predicted_cached)
        })
    }

    /// The number of gaps between a stream's tokens, and the time that they span.
    pub fn gaps(&self) -> Option<(u32, Duration)> {
        let output = self.output?;
        let gaps = self.output_tokens()?.saturating_sub(1);
        (gaps > 0).then(|| (gaps, output.last - output.first))
    }

    pub fn mean_gap(&self) -> Option<Duration> {
        self.gaps().map(|(gaps, time)| time / gaps)
    }
}

/// One request, live or finished.
pub struct RequestState {
    /// Unlike its name, this is never used again. A later request has a higher one.
    pub key: u64,
    pub id: Arc<str>,
    pub client_id: Option<Box<str>>,
    #[cfg_attr(
        not(feature = "otel"),
        expect(dead_code, reason = "only spans show it")
    )]
    pub method: Method,
    pub route: Route,
    pub arrived: Instant,
    pub trace: Option<Trace>,
    pub timeline: Mutex<Timeline>,
}

impl RequestState {
    pub fn duration(&self, timeline: &Timeline, now: Instant) -> Duration {
        timeline.ending.as_ref().map_or(now, |ending| ending.at) - self.arrived
    }
}

/// The start of a text, so that a record's size is bounded.
pub fn excerpt(text: &str) -> Box<str> {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}
