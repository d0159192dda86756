//! Running totals for each model, which requests add to without a lock or a label.

use std::{
    collections::BTreeMap,
    ops::Index,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::{
    Outcome,
    histogram::{COARSE, Distribution, FINE, Histogram},
};
use crate::fleet::{FleetReadiness, Role};

/// Further models are counted with the requests that have none.
const MAX_MODELS: usize = 512;
/// This many models have series before their first request, so that `rate()` sees that request.
const MODELS_SHOWN_UNUSED: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Count {
    Arrived,
    Succeeded,
    ClientErrors,
    Rejected,
    Failed,
    ClientLeft,
    Stopped,
    /// Requests that could be compared with the latency targets.
    Judged,
    WithinTargets,
    /// Streams that got a first token, or gave up past the target.
    FirstTokens,
    PastTtftTarget,
    /// Requests whose mean token gap is known.
    Paced,
    PastItlTarget,
    Prefills,
    /// Prefills that ended past the target for the first token.
    LatePrefills,
    Retries,
    Resumes,
    Handoffs,
    HandoffsMissing,
    Prompts,
    PromptTokens,
    /// The part of `PromptTokens` for which an engine said how much was cached.
    ReportedTokens,
    CachedTokens,
    PredictedCachedTokens,
    /// Successes whose length is known, and the sum of those lengths.
    Answers,
    AnswerTokens,
    /// Tokens as they are relayed, whatever becomes of their request.
    OutputTokens,
    /// Once-a-second samples at which the model had requests in flight.
    ActiveSeconds,
    /// The sum over those samples of the share of P endpoints with work, in thousandths.
    PrefillBusyPermille,
}

const COUNTS: usize = Count::PrefillBusyPermille as usize + 1;

impl From<Outcome> for Count {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Succeeded => Self::Succeeded,
            Outcome::ClientError => Self::ClientErrors,
            Outcome::Rejected => Self::Rejected,
            Outcome::Failed => Self::Failed,
            Outcome::ClientLeft => Self::ClientLeft,
            Outcome::Stopped => Self::Stopped,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Timing {
    FirstToken,
    TokenGap,
    Request,
    Queue,
    Leg(Role),
}

const TIMING_BOUNDS: [&[u64]; 8] = [FINE, FINE, COARSE, COARSE, COARSE, COARSE, COARSE, COARSE];

impl Timing {
    fn slot(self) -> usize {
        match self {
            Self::FirstToken => 0,
            Self::TokenGap => 1,
            Self::Request => 2,
            Self::Queue => 3,
            Self::Leg(role) => 4 + role as usize,
        }
    }
}

/// A tally at one moment, or its growth between two.
#[derive(Clone, Debug, Default)]
pub struct ModelCounts {
    counts: [u64; COUNTS],
    timings: [Distribution; TIMING_BOUNDS.len()],
}

impl ModelCounts {
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, merge: fn(u64, u64) -> u64) {
        for (own, &other) in self.counts.iter_mut().zip(&other.counts) {
            *own = merge(*own, other);
        }
        for (own, other) in self.timings.iter_mut().zip(&other.timings) {
            own.combine(other, merge);
        }
    }

    pub fn timing(&self, timing: Timing) -> &Distribution {
        &self.timings[timing.slot()]
    }

    pub fn finished(&self) -> u64 {
        Outcome::ALL
            .iter()
            .map(|&outcome| self[outcome.into()])
            .sum()
    }

    pub fn active(&self) -> u64 {
        self[Count::Arrived].saturating_sub(self.finished())
    }

    pub fn ratio(&self, part: Count, whole: Count) -> Option<f64> {
        (self[whole] > 0).then(|| self[part] as f64 / self[whole] as f64)
    }
}

impl Index<Count> for ModelCounts {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.counts[count as usize]
    }
}

pub struct ModelTally {
    /// Empty for the tally of requests that have no known model.
    pub name: Arc<str>,
    counts: [AtomicU64; COUNTS],
    timings: [Histogram; TIMING_BOUNDS.len()],
    retries: Mutex<BTreeMap<&'static str, u64>>,
    /// The reading at the last call of `take_growth`.
    taken: Mutex<ModelCounts>,
}

impl ModelTally {
    fn new(name: Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            name,
            counts: Default::default(),
            timings: TIMING_BOUNDS.map(Histogram::new),
            retries: Mutex::default(),
            taken: Mutex::default(),
        })
    }

    pub fn add(&self, count: Count, amount: impl Into<u64>) {
        let amount = amount.into();
        if amount > 0 {
            self.counts[count as usize].fetch_add(amount, Relaxed);
        }
    }

    pub fn count(&self, count: Count) {
        self.add(count, 1_u64);
    }

    pub fn observe(&self, timing: Timing, duration: Duration) {
        self.timings[timing.slot()].observe(duration, 1);
    }

    /// Tokens that arrive together share the time since the ones before.
    pub fn observe_gaps(&self, elapsed: Duration, tokens: u32) {
        self.timings[Timing::TokenGap.slot()].observe(elapsed, tokens.into());
    }

    pub fn count_retry(&self, cause: &'static str) {
        self.count(Count::Retries);
        *self.retries.lock().entry(cause).or_default() += 1;
    }

    pub fn retries(&self) -> BTreeMap<&'static str, u64> {
        self.retries.lock().clone()
    }

    /// A reading without the histograms, which is far cheaper.
    pub fn read_counts(&self) -> ModelCounts {
        ModelCounts {
            counts: self.counts.each_ref().map(|count| count.load(Relaxed)),
            timings: Default::default(),
        }
    }

    pub fn read(&self) -> ModelCounts {
        ModelCounts {
            timings: self.timings.each_ref().map(Histogram::read),
            ..self.read_counts()
        }
    }

    /// What was added since the last call, if anything.
    pub fn take_growth(&self) -> Option<ModelCounts> {
        let mut taken = self.taken.lock();
        if self.read_counts().counts == taken.counts {
            return None;
        }
        let reading = self.read();
        let mut growth = reading.clone();
        growth.combine(&taken, u64::saturating_sub);
        *taken = reading;
        Some(growth)
    }
}

/// The tallies of the models that the fleet serves. A name that a client invents never gets one.
pub struct ModelTallies {
    named: RwLock<FxHashMap<Arc<str>, Arc<ModelTally>>>,
    unnamed: Arc<ModelTally>,
    /// The sum of the models that have gone, so that the fleet's totals never fall.
    retired: Mutex<ModelCounts>,
}

impl Default for ModelTallies {
    fn default() -> Self {
        Self {
            named: RwLock::default(),
            unnamed: ModelTally::new("".into()),
            retired: Mutex::default(),
        }
    }
}

impl ModelTallies {
    pub fn of(&self, model: &Arc<str>) -> Arc<ModelTally> {
        if let Some(tally) = self.named.read().get(model) {
            return tally.clone();
        }
        let mut named = self.named.write();
        if model.is_empty() || named.len() >= MAX_MODELS {
            return self.unnamed.clone();
        }
        let tally = named.entry(model.clone());
        tally
            .or_insert_with(|| ModelTally::new(model.clone()))
            .clone()
    }

    pub fn unnamed(&self) -> &ModelTally {
        &self.unnamed
    }

    /// In order of name, so the unnamed one is first.
    pub fn all(&self) -> Vec<Arc<ModelTally>> {
        let mut all = vec![self.unnamed.clone()];
        all.extend(self.named.read().values().cloned());
        all.sort_by(|one, other| one.name.cmp(&other.name));
        all
    }

    pub fn fleet_totals(&self) -> ModelCounts {
        let named = self.named.read();
        let mut totals = self.retired.lock().clone();
        for tally in named.values().chain([&self.unnamed]) {
            totals.add(&tally.read_counts());
        }
        totals
    }

    /// Retires the models that have left the fleet, once no request holds their tally.
    pub fn follow(&self, fleet: &FleetReadiness) {
        self.named.write().retain(|name, tally| {
            let stays = fleet.models.contains_key(name) || Arc::strong_count(tally) > 1;
            if !stays {
                self.retired.lock().add(&tally.read_counts());
            }
            stays
        });
        for model in fleet.models.keys().take(MODELS_SHOWN_UNUSED) {
            self.of(model);
        }
    }
}
