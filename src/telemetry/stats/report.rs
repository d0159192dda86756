//! The body of `/stats`: figures over the sliding window for the fleet, each model and each instance.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::{diagnosis::Diagnosis, findings::Finding, history::HistoryPoint, shortage::Suggestion};
use crate::{
    fleet::{InstanceId, Role, State, Workload},
    telemetry::{
        clock::millis,
        counters::{
            instances::InstanceCounts,
            model::{Count, ModelCounts},
        },
        snapshot::{FleetSnapshot, InstanceGroup, InstanceSnapshot},
        state::TelemetryState,
    },
};

/// Which of the large parts a reader wants.
#[derive(Clone, Copy, Debug)]
pub struct StatsParts {
    pub history: bool,
    pub models: bool,
}

#[derive(Debug, Serialize)]
pub struct Stats {
    version: &'static str,
    uptime_seconds: f64,
    window_seconds: f64,
    targets: Targets,
    #[serde(flatten)]
    fleet: Figures,
    findings: Vec<Finding>,
    models: BTreeMap<Arc<str>, Figures>,
    instances: BTreeMap<InstanceId, InstanceFigures>,
    history: Vec<HistoryPoint>,
}

#[derive(Debug, Serialize)]
struct Targets {
    ttft_ms: f64,
    itl_ms: f64,
}

#[derive(Clone, Debug, Serialize)]
struct Figures {
    queue_depth: usize,
    active_requests: u64,
    kv_cache_occupancy: Option<f64>,
    requests: Option<u64>,
    request_arrival_rate: Option<f64>,
    throughput_tps: Option<f64>,
    prompt_tps: Option<f64>,
    mean_prompt_length: Option<f64>,
    mean_output_length: Option<f64>,
    p50_ttft_ms: Option<f64>,
    p90_ttft_ms: Option<f64>,
    p99_ttft_ms: Option<f64>,
    p50_itl_ms: Option<f64>,
    p90_itl_ms: Option<f64>,
    p99_itl_ms: Option<f64>,
    mean_queue_ms: Option<f64>,
    mean_duration_ms: Option<f64>,
    slo_compliance_rate: Option<f64>,
    error_rate: Option<f64>,
    cache_hit_rate: Option<f64>,
    predicted_cache_hit_rate: Option<f64>,
    cache_prediction_error: Option<f64>,
    preemptions: Option<u64>,
    speculative_acceptance_rate: Option<f64>,
    estimated_cost_per_1k: Option<f64>,
    #[serde(flatten)]
    suggestion: Suggestion,
    totals: Value,
}

#[derive(Debug, Serialize)]
struct InstanceFigures {
    role: Role,
    serving_as: Role,
    state: State,
    load: Workload,
    legs: u64,
    failed_legs: u64,
    handoffs_missing: u64,
    mean_prefill_ms: Option<f64>,
    mean_itl_ms: Option<f64>,
    kv_cache_occupancy: Option<f64>,
    engine_running: Option<u64>,
    engine_waiting: Option<u64>,
    preemptions: Option<u64>,
}

/// The measurements of the whole fleet, or of one model.
struct Scope<'a> {
    group: &'a InstanceGroup<'a>,
    recent: &'a ModelCounts,
    totals: &'a ModelCounts,
    queue_depth: usize,
    active_requests: u64,
    suggestion: Suggestion,
    hourly_cost: Option<f64>,
}

/// The fleet and the window at one moment.
struct Reading<'a> {
    state: &'a TelemetryState,
    diagnosis: Diagnosis<'a>,
    /// The tokens that each instance wrote, taking a model's as evenly spread over its instances.
    written: FxHashMap<&'a InstanceId, f64>,
}

impl Stats {
    pub(in crate::telemetry) fn of_fleet(
        state: &TelemetryState,
        fleet: &FleetSnapshot,
        parts: StatsParts,
    ) -> Self {
        let reading = Reading::new(state, Diagnosis::of(state, fleet, None));
        let models = fleet.readiness.models.keys().filter(|_| parts.models);
        let models = models
            .map(|name| (name.clone(), reading.model(name)))
            .collect();
        let whole = reading.whole_fleet();
        let mut stats = reading.into_stats(whole, models);
        stats.history = history(state, None, parts);
        stats
    }

    /// With one model's figures, findings and history in place of the fleet's.
    pub(in crate::telemetry) fn of_model(
        state: &TelemetryState,
        fleet: &FleetSnapshot,
        model: &str,
        parts: StatsParts,
    ) -> Option<Self> {
        let (name, _) = fleet.readiness.models.get_key_value(model)?;
        let reading = Reading::new(state, Diagnosis::of(state, fleet, Some(name)));
        let figures = reading.model(name);
        let models = BTreeMap::from_iter(parts.models.then(|| (name.clone(), figures.clone())));
        let mut stats = reading.into_stats(figures, models);
        stats.history = history(state, Some(model), parts);
        Some(stats)
    }
}

fn history(state: &TelemetryState, model: Option<&str>, parts: StatsParts) -> Vec<HistoryPoint> {
    let window = state.window.as_ref().filter(|_| parts.history);
    window.map_or_else(Vec::new, |window| window.lock().history.points(model))
}

impl<'a> Reading<'a> {
    fn new(state: &'a TelemetryState, diagnosis: Diagnosis<'a>) -> Self {
        let mut written = FxHashMap::default();
        for (model, counts) in &diagnosis.increase.models {
            let instances = diagnosis.fleet.serving(model).instances;
            for instance in &instances {
                *written.entry(&instance.id).or_default() +=
                    counts[Count::OutputTokens] as f64 / instances.len() as f64;
            }
        }
        Self {
            state,
            diagnosis,
            written,
        }
    }

    fn into_stats(self, top: Figures, models: BTreeMap<Arc<str>, Figures>) -> Stats {
        let (state, fleet) = (self.state, self.diagnosis.fleet);
        let instances = fleet.instances.iter();
        Stats {
            version: env!("CARGO_PKG_VERSION"),
            uptime_seconds: rounded((fleet.at - state.started).as_secs_f64()),
            window_seconds: rounded(self.diagnosis.span.unwrap_or_default().as_secs_f64()),
            targets: Targets {
                ttft_ms: millis(state.config.ttft_target),
                itl_ms: millis(state.config.itl_target),
            },
            fleet: top,
            models,
            instances: instances
                .map(|copy| (copy.id.clone(), self.instance(copy)))
                .collect(),
            findings: self.diagnosis.findings,
            history: Vec::new(),
        }
    }

    fn whole_fleet(&self) -> Figures {
        let fleet = self.diagnosis.fleet;
        let prices = fleet
            .instances
            .iter()
            .filter_map(|instance| instance.hourly_price);
        self.figures(Scope {
            group: &fleet.whole(),
            recent: &self.diagnosis.increase.of_all_models(),
            totals: &self.state.models.fleet_totals(),
            queue_depth: fleet.queue_depths.values().sum(),
            active_requests: self.state.requests.live_count() as u64,
            suggestion: self.diagnosis.suggestion_for_fleet(),
            hourly_cost: prices.reduce(|sum, price| sum + price),
        })
    }

    fn model(&self, model: &Arc<str>) -> Figures {
        let Diagnosis {
            fleet, increase, ..
        } = &self.diagnosis;
        let (group, nothing) = (&fleet.serving(model), ModelCounts::default());
        let recent = increase.models.get(model).unwrap_or(&nothing);
        let totals = &self.state.models.totals(model);
        // Models that share an instance, as adapters do, split its price by the tokens that they wrote.
        let tokens_on_each = recent[Count::OutputTokens] as f64 / group.instances.len() as f64;
        let costs = group.instances.iter().filter_map(|instance| {
            Some(instance.hourly_price? * tokens_on_each / self.written.get(&instance.id)?)
        });
        self.figures(Scope {
            group,
            recent,
            totals,
            queue_depth: fleet.queue_depth(model),
            active_requests: totals.active(),
            suggestion: self.diagnosis.suggestion(model),
            hourly_cost: costs.reduce(|sum, cost| sum + cost),
        })
    }

    fn figures(&self, scope: Scope) -> Figures {
        let Scope { group, recent, .. } = scope;
        let seconds = self.diagnosis.span.map(|span| span.as_secs_f64().max(1.0));
        let rate = |count| seconds.map(|seconds| recent[count] as f64 / seconds);
        let ratio = |part, whole| recent.ratio(part, whole).map(rounded);
        let (ttft, itl) = (&recent.first_token, &recent.token_gap);
        let engines = self.engines(group);
        let hourly_tokens = rate(Count::OutputTokens).map(|rate| rate * 3600.0);
        let unanswered = recent[Count::Failed] + recent[Count::Rejected];
        let preemptions = group.sum(|gauges| gauges.preemptions);
        let lifetime_acceptance = || {
            let accepted = group.sum(|gauges| gauges.accepted_tokens)?;
            share(accepted, group.sum(|gauges| gauges.draft_tokens)?)
        };
        Figures {
            queue_depth: scope.queue_depth,
            active_requests: scope.active_requests,
            kv_cache_occupancy: group.kv_occupancy().map(rounded),
            requests: self.diagnosis.span.map(|_| recent.finished()),
            request_arrival_rate: rate(Count::Arrived).map(rounded),
            throughput_tps: rate(Count::OutputTokens).map(rounded),
            prompt_tps: rate(Count::PromptTokens).map(rounded),
            mean_prompt_length: ratio(Count::PromptTokens, Count::Prompts),
            mean_output_length: ratio(Count::AnswerTokens, Count::Answers),
            p50_ttft_ms: ttft.quantile_ms(0.5),
            p90_ttft_ms: ttft.quantile_ms(0.9),
            p99_ttft_ms: ttft.quantile_ms(0.99),
            p50_itl_ms: itl.quantile_ms(0.5),
            p90_itl_ms: itl.quantile_ms(0.9),
            p99_itl_ms: itl.quantile_ms(0.99),
            mean_queue_ms: recent.queue_wait.ms(),
            mean_duration_ms: recent.request_duration.ms(),
            slo_compliance_rate: ratio(Count::WithinTargets, Count::Judged),
            error_rate: share(unanswered, recent.finished()),
            cache_hit_rate: ratio(Count::CachedTokens, Count::ReportedTokens),
            predicted_cache_hit_rate: ratio(Count::PredictedCachedTokens, Count::PromptTokens),
            cache_prediction_error: ratio(Count::MispredictedTokens, Count::ReportedTokens),
            preemptions: self
                .diagnosis
                .span
                .and(preemptions)
                .map(|_| engines.preemptions),
            speculative_acceptance_rate: share(engines.accepted_tokens, engines.draft_tokens)
                .or_else(lifetime_acceptance),
            estimated_cost_per_1k: scope
                .hourly_cost
                .zip(hourly_tokens.filter(|&tokens| tokens > 0.0))
                .map(|(cost, tokens)| cost / tokens * 1e3),
            suggestion: scope.suggestion,
            totals: totals(scope.totals, preemptions),
        }
    }

    fn engines(&self, group: &InstanceGroup) -> InstanceCounts {
        let mut sum = InstanceCounts::default();
        for instance in &group.instances {
            sum += self.diagnosis.increase.of_instance(&instance.id);
        }
        sum
    }

    fn instance(&self, instance: &InstanceSnapshot) -> InstanceFigures {
        let (group, counts) = (
            self.diagnosis.fleet.only(instance),
            self.diagnosis.increase.of_instance(&instance.id),
        );
        InstanceFigures {
            role: instance.role,
            serving_as: instance.serving_as,
            state: instance.state,
            load: group.endpoints().map(|copy| copy.load).sum(),
            legs: counts.legs,
            failed_legs: counts.failed_legs,
            handoffs_missing: counts.handoffs_missing,
            mean_prefill_ms: counts.prefill.ms_per_leg().map(rounded),
            mean_itl_ms: counts.decode.ms_per_token().map(rounded),
            kv_cache_occupancy: group.kv_usage(&Role::ALL).map(rounded),
            engine_running: group.sum(|gauges| gauges.running),
            engine_waiting: group.sum(|gauges| gauges.waiting),
            preemptions: group
                .sum(|gauges| gauges.preemptions)
                .map(|_| counts.preemptions),
        }
    }
}

/// Since the router started; `preemptions` since the engines did.
fn totals(counts: &ModelCounts, preemptions: Option<u64>) -> Value {
    json!({
        "served": counts[Count::Succeeded],
        "failed": counts[Count::Failed],
        "rejected": counts[Count::Rejected],
        "client_errors": counts[Count::ClientErrors],
        "client_left": counts[Count::ClientLeft],
        "stopped": counts[Count::Stopped],
        "past_ttft_target": counts[Count::PastTtftTarget],
        "past_itl_target": counts[Count::PastItlTarget],
        "retries": counts[Count::Retries],
        "resumes": counts[Count::Resumes],
        "handoffs": counts[Count::Handoffs],
        "handoffs_missing": counts[Count::HandoffsMissing],
        "prompt_tokens": counts[Count::PromptTokens],
        "output_tokens": counts[Count::OutputTokens],
        "preemptions": preemptions,
    })
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| rounded(part as f64 / whole as f64))
}

fn rounded(figure: f64) -> f64 {
    (figure * 1e4).round() / 1e4
}
