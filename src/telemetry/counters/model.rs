//! One model's counters and histograms. A request holds them, so it never looks a label up.

use std::{ops::Index, sync::Arc};

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, core::Collector,
    proto::MetricFamily,
};
use strum::{EnumCount, EnumMessage, IntoStaticStr, VariantArray};

use super::histogram::{Distribution, FineHistogram, Mean, published_bounds};
use crate::{fleet::Role, telemetry::requests::timeline::Outcome};

const VALID: &str = "metric names and labels are constants";

/// A count with a metric's name is published under it, with its comment for help.
#[derive(Clone, Copy, Debug, EnumCount, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Count {
    Arrived,
    /// Requests that an alias gave to another model, and those that it gave to this one.
    GivenAway,
    TakenOver,
    Succeeded,
    ClientErrors,
    Rejected,
    Failed,
    ClientLeft,
    Stopped,
    /// Rejected requests whose tenant was over its quota.
    #[strum(serialize = "baton_quota_refusals_total")]
    OverQuota,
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
    /// Streams continued on another engine after a failure.
    #[strum(serialize = "baton_resumes_total")]
    Resumes,
    /// Hand-offs passed from prefill to decode.
    #[strum(serialize = "baton_handoffs_total")]
    Handoffs,
    /// Prefills that returned no hand-off.
    #[strum(serialize = "baton_handoffs_missing_total")]
    HandoffsMissing,
    Prompts,
    /// Prompt tokens of requests that succeeded.
    #[strum(serialize = "baton_prompt_tokens_total")]
    PromptTokens,
    /// The part of `PromptTokens` for which an engine said how much was cached.
    ReportedTokens,
    /// Prompt tokens that engines found in their cache.
    #[strum(serialize = "baton_cached_tokens_total")]
    CachedTokens,
    /// The sum of each request's difference between the cached tokens predicted and reported.
    #[strum(serialize = "baton_mispredicted_cached_tokens_total")]
    MispredictedTokens,
    /// Prompt tokens that Baton expected to be cached.
    #[strum(serialize = "baton_predicted_cached_tokens_total")]
    PredictedCachedTokens,
    /// Successes whose length is known, and the sum of those lengths.
    Answers,
    AnswerTokens,
    /// Tokens relayed to clients.
    #[strum(serialize = "baton_output_tokens_total")]
    OutputTokens,
    /// Once-a-second samples at which the model had requests in flight.
    ActiveSeconds,
    /// The sum over those samples of the share of P endpoints with work, in thousandths.
    PrefillBusyPermille,
}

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

/// A model's counters at one moment, or their increase between two.
#[derive(Clone, Debug)]
pub struct ModelCounts {
    counts: [u64; Count::COUNT],
    pub first_token: Distribution,
    pub token_gap: Distribution,
    pub request_duration: Mean,
    pub queue_wait: Mean,
    pub prefill_duration: Mean,
}

impl Default for ModelCounts {
    fn default() -> Self {
        Self {
            counts: [0; Count::COUNT],
            first_token: Distribution::default(),
            token_gap: Distribution::default(),
            request_duration: Mean::default(),
            queue_wait: Mean::default(),
            prefill_duration: Mean::default(),
        }
    }
}

impl ModelCounts {
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, merge: fn(u64, u64) -> u64) {
        for (own, &other) in self.counts.iter_mut().zip(&other.counts) {
            *own = merge(*own, other);
        }
        self.first_token.combine(&other.first_token, merge);
        self.token_gap.combine(&other.token_gap, merge);
        self.request_duration.combine(other.request_duration, merge);
        self.queue_wait.combine(other.queue_wait, merge);
        self.prefill_duration.combine(other.prefill_duration, merge);
    }

    pub fn finished(&self) -> u64 {
        Outcome::VARIANTS
            .iter()
            .map(|&outcome| self[outcome.into()])
            .sum()
    }

    pub fn active(&self) -> u64 {
        let entered = self[Count::Arrived] + self[Count::TakenOver];
        entered.saturating_sub(self.finished() + self[Count::GivenAway])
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

/// The model is a constant label of each metric, so dropping this removes all its series.
pub struct ModelCounters {
    /// Empty for the requests that have no known model.
    pub name: Arc<str>,
    pub first_token: FineHistogram,
    pub token_gap: FineHistogram,
    pub request_duration: Histogram,
    pub queue_wait: Histogram,
    /// By role.
    leg_durations: [Histogram; Role::ALL.len()],
    counts: [IntCounter; Count::COUNT],
    retries: IntCounterVec,
    pub not_resumed: IntCounterVec,
    /// What Prometheus sees of the three above.
    published: Vec<Box<dyn Collector>>,
    /// The reading at the last call of `take_increase`.
    taken: Mutex<ModelCounts>,
}

impl ModelCounters {
    pub fn new(model: Arc<str>) -> Arc<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).const_label("model", &*model);
        let by_label =
            |name, help, label| IntCounterVec::new(opts(name, help), &[label]).expect(VALID);
        let latency =
            |name, help| HistogramOpts::from(opts(name, help)).buckets(published_bounds());
        let histogram = |name, help| Histogram::with_opts(latency(name, help)).expect(VALID);

        let mut published: Vec<Box<dyn Collector>> = Vec::new();
        let mut counts: [IntCounter; Count::COUNT] = std::array::from_fn(|at| {
            let (name, help) = (
                Count::VARIANTS[at].into(),
                Count::VARIANTS[at].get_documentation(),
            );
            let counter = IntCounter::with_opts(opts(name, help.unwrap_or(name))).expect(VALID);
            if name.starts_with("baton_") {
                published.push(Box::new(counter.clone()));
            }
            counter
        });
        let requests = by_label("baton_requests_total", "Finished requests.", "outcome");
        for &outcome in Outcome::VARIANTS {
            counts[Count::from(outcome) as usize] = requests.with_label_values(&[outcome.name()]);
        }
        let late = by_label(
            "baton_requests_past_target_total",
            "Streams that missed a latency target.",
            "target",
        );
        counts[Count::PastTtftTarget as usize] = late.with_label_values(&["ttft"]);
        counts[Count::PastItlTarget as usize] = late.with_label_values(&["itl"]);
        let retries = by_label(
            "baton_retries_total",
            "Attempts after a request's first.",
            "cause",
        );
        let not_resumed = by_label(
            "baton_not_resumed_total",
            "Streams that were cut, and ended with an error.",
            "reason",
        );
        for family in [requests, late, retries.clone(), not_resumed.clone()] {
            published.push(Box::new(family));
        }

        let legs = latency(
            "baton_leg_duration_seconds",
            "Calls to engines that succeeded.",
        );
        let legs = HistogramVec::new(legs, &["role"]).expect(VALID);
        Arc::new(Self {
            first_token: FineHistogram::new(),
            token_gap: FineHistogram::new(),
            request_duration: histogram(
                "baton_request_duration_seconds",
                "From arrival to the end of a successful answer.",
            ),
            queue_wait: histogram(
                "baton_queue_wait_seconds",
                "Time in Baton's queue; zero for a request placed at once.",
            ),
            leg_durations: Role::ALL.map(|role| legs.with_label_values(&[role.name()])),
            counts,
            retries,
            not_resumed,
            published,
            taken: Mutex::default(),
            name: model,
        })
    }

    pub fn add(&self, count: Count, amount: impl Into<u64>) {
        let amount = amount.into();
        if amount > 0 {
            self.counts[count as usize].inc_by(amount);
        }
    }

    pub fn count(&self, count: Count) {
        self.counts[count as usize].inc();
    }

    pub fn count_retry(&self, cause: &'static str) {
        self.count(Count::Retries);
        self.retries.with_label_values(&[cause]).inc();
    }

    pub fn leg_duration(&self, role: Role) -> &Histogram {
        &self.leg_durations[role as usize]
    }

    /// Every metric but the two token latencies. A role that has had no leg has no series.
    pub fn collect(&self, with_empty_histograms: bool) -> Vec<MetricFamily> {
        let is_used = |histogram: &&Histogram| histogram.get_sample_count() > 0;
        let histograms = [&self.request_duration, &self.queue_wait]
            .into_iter()
            .filter(|histogram| with_empty_histograms || is_used(histogram))
            .chain(self.leg_durations.iter().filter(is_used));
        let counters = self.published.iter().flat_map(|counter| counter.collect());
        counters
            .chain(histograms.flat_map(Histogram::collect))
            .collect()
    }

    /// A reading without the histograms, which is far cheaper.
    pub fn read_counts(&self) -> ModelCounts {
        ModelCounts {
            counts: self.counts.each_ref().map(IntCounter::get),
            ..ModelCounts::default()
        }
    }

    fn read(&self) -> ModelCounts {
        ModelCounts {
            first_token: self.first_token.read(),
            token_gap: self.token_gap.read(),
            request_duration: Mean::of(&self.request_duration),
            queue_wait: Mean::of(&self.queue_wait),
            prefill_duration: Mean::of(self.leg_duration(Role::Prefill)),
            ..self.read_counts()
        }
    }

    /// What was added since the last call, if anything.
    pub fn take_increase(&self) -> Option<ModelCounts> {
        let mut taken = self.taken.lock();
        if self.read_counts().counts == taken.counts {
            return None;
        }
        let reading = self.read();
        let mut increase = reading.clone();
        increase.combine(&taken, u64::saturating_sub);
        *taken = reading;
        Some(increase)
    }
}
