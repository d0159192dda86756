//! What a finished request's line in the trace says.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use serde::Serialize;

use super::block_ids::BlockIds;
use crate::{
    protocol::Route,
    schedule::{Outline, Scheduler, expected_output},
    telemetry::{
        clock::{micros, unix_time},
        requests::timeline::{Outcome, RequestState, Timeline},
    },
};

const VERSION: u32 = 1;
const REMEMBERED_MODELS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A model's mean answer follows about this many of its latest.
const RECENT_ANSWERS: f64 = 100.0;
/// `baton replay` refuses a trace with a longer prompt or answer, whatever an engine has claimed.
const MAX_TOKENS: u32 = 10_000_000;

/// What a request asked for, beyond what its record holds.
pub struct Asked {
    pub outline: Outline,
    pub max_output: Option<u32>,
    /// How many answers it asks for. Its line holds their sum.
    pub choices: usize,
    pub session: Option<u64>,
}

/// Mooncake's keys, and some more.
#[derive(Serialize)]
pub struct Line {
    /// It comes first, so that a reader can tell a torn line of Baton's from a broken file.
    baton_trace: u32,
    /// Milliseconds since 1970, so that the lines of a restarted router follow on.
    timestamp: u64,
    input_length: u32,
    output_length: u32,
    model: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<u64>,
    outcome: Outcome,
    hash_ids: Vec<u64>,
}

#[derive(Default)]
struct MeanAnswer {
    tokens: f64,
    answers: f64,
}

/// Remembers what it takes to make lines agree with each other.
pub struct Describer {
    scheduler: Scheduler,
    ids: BlockIds,
    mean_answers: LruCache<Arc<str>, MeanAnswer>,
}

impl Describer {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            ids: BlockIds::new(),
            mean_answers: LruCache::new(REMEMBERED_MODELS),
        }
    }

    /// A mistaken request has none, since no fleet of any size would have served it.
    pub fn line(&mut self, request: &RequestState, asked: &Asked) -> Option<Line> {
        let timeline = request.timeline.lock().clone();
        let (model, outcome) = (timeline.model.clone()?, timeline.ending.as_ref()?.outcome);
        if outcome == Outcome::ClientError {
            return None;
        }
        let estimate = || asked.outline.estimated_tokens(&self.scheduler, &model);
        let input_length = timeline.usage.prompt.or_else(estimate)?;
        let output_length = match request.route {
            Route::OneLeg(..) => 0,
            _ => self.output_length(&model, &timeline, outcome, asked),
        };
        Some(Line {
            baton_trace: VERSION,
            timestamp: micros(unix_time(request.arrived)) / 1000,
            input_length: input_length.min(MAX_TOKENS),
            output_length: output_length.min(MAX_TOKENS),
            hash_ids: self.ids.of(&model, &asked.outline, input_length),
            model,
            tenant: timeline.tenant,
            session: asked.session.map(|session| self.ids.salted(session)),
            outcome,
        })
    }

    /// A request that the fleet let down is still demand, for an answer like its model's others.
    fn output_length(
        &mut self,
        model: &Arc<str>,
        timeline: &Timeline,
        outcome: Outcome,
        asked: &Asked,
    ) -> u32 {
        let mean = (self.mean_answers).get_or_insert_mut(model.clone(), MeanAnswer::default);
        match (outcome, timeline.output_tokens()) {
            (Outcome::Succeeded, Some(tokens)) => {
                mean.answers = (mean.answers + 1.0).min(RECENT_ANSWERS);
                let each = f64::from(tokens) / asked.choices.max(1) as f64;
                mean.tokens += (each - mean.tokens) / mean.answers;
                tokens
            }
            (Outcome::ClientLeft | Outcome::Stopped, Some(tokens @ 1..)) => tokens,
            (_, so_far) => {
                let usual = if mean.answers > 0.0 {
                    mean.tokens
                } else {
                    expected_output(None) as f64
                };
                let likely = (usual.round() as u32).min(asked.max_output.unwrap_or(u32::MAX));
                likely.max(so_far.unwrap_or(0))
            }
        }
    }
}
