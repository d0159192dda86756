//! The handle through which dispatch reports one request's life. This is telemetry's hot path.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use http::Method;
use parking_lot::MutexGuard;

use super::{
    clock::now,
    counters::{
        instances::TokenTime,
        model::{Count, ModelCounters},
        tenants::{SettledTokens, TenantCounters},
    },
    requests::timeline::{
        Choice, Ending, Leg, LegResult, Outcome, Output, RequestState, StepKind, Timeline, excerpt,
    },
    scoring,
    sinks::trace_file::Asked,
    state::TelemetryState,
};
use crate::{
    fleet::{Role, Target},
    protocol::{Route, Usage},
    schedule::{Legs, Placement},
};

/// What is known of a request before its body is read.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// The client's `x-request-id`.
    pub client_id: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub method: &'a Method,
    pub route: Route,
    pub at: Instant,
}

/// Several sequences may report through clones at once. Reports after [`Record::finish`] are
/// ignored, and a record that is dropped unfinished means that the client left.
#[derive(Clone)]
pub struct Record(Arc<SharedRecord>);

struct SharedRecord {
    state: Arc<TelemetryState>,
    request: Arc<RequestState>,
    model: OnceLock<Arc<ModelCounters>>,
    /// Takes the place of `model` once an alias has given the request to another.
    fallback: OnceLock<Arc<ModelCounters>>,
    tenant: OnceLock<Arc<TenantCounters>>,
    /// Only while traffic is recorded. It is too large to stay with the finished request.
    asked: OnceLock<Box<Asked>>,
}

impl Record {
    pub(super) fn new(state: Arc<TelemetryState>, request: Arc<RequestState>) -> Self {
        Self(Arc::new(SharedRecord {
            state,
            request,
            model: OnceLock::new(),
            fallback: OnceLock::new(),
            tenant: OnceLock::new(),
            asked: OnceLock::new(),
        }))
    }

    pub fn id(&self) -> &str {
        &self.0.request.id
    }

    /// Tells this request from any other that has, or had, the same id.
    pub fn key(&self) -> u64 {
        self.0.request.key
    }

    /// Without this call, the request is the default tenant's. `name` becomes a label.
    pub fn tenant(&self, name: &Arc<str>, ttft_target: Option<Duration>) {
        self.0.while_live(|timeline, _| {
            (timeline.tenant, timeline.ttft_target) = (Some(name.clone()), ttft_target);
            self.0.tenant.get_or_init(|| self.0.state.tenants.of(name));
        });
    }

    /// Charges the tenant. To be called once, however the request ends; it counts after `finish` too.
    pub fn settled(&self, tokens: SettledTokens) {
        self.0.tenant().add(tokens);
    }

    /// The request is about to be rejected for its tenant's quota, which is no fault of the fleet.
    pub fn over_quota(&self) {
        self.0
            .while_live(|timeline, _| timeline.is_over_quota = true);
    }

    /// `model` becomes a label, so it must be one that the fleet serves.
    pub fn identify(&self, model: &Arc<str>, streaming: bool) {
        self.0.while_live(|timeline, _| {
            (timeline.model, timeline.streaming) = (Some(model.clone()), streaming);
            self.0.model.get_or_init(|| {
                let counters = self.0.state.models.of(model);
                counters.count(Count::Arrived);
                counters
            });
        });
    }

    /// `describe` is called only while traffic is recorded. A request without this call is not.
    pub fn asks_for(&self, describe: impl FnOnce() -> Asked) {
        if self.0.state.trace_file.is_on() {
            self.0.asked.get_or_init(|| Box::new(describe()));
        }
    }

    /// The retry counts for the first model, and all that follows for `model`.
    pub fn fell_back(&self, cause: &'static str, model: &Arc<str>) {
        self.retried(cause);
        self.0.while_live(|timeline, first| {
            timeline.model = Some(model.clone());
            first.count(Count::GivenAway);
            let next = (self.0.fallback).get_or_init(|| self.0.state.models.of(model));
            next.count(Count::TakenOver);
        });
    }

    pub fn queued(&self, now: Instant) {
        self.0.while_live(|timeline, _| {
            if timeline.waiting.is_none() {
                timeline.waiting = Some((now, timeline.open(StepKind::Queue, now)));
            }
        });
    }

    /// Attempts count from 1.
    pub fn placed(&self, placement: &Placement, attempt: u32, now: Instant) {
        let choice = Choice {
            attempt,
            is_pair: matches!(placement.legs, Legs::Pair { .. }),
            reason: placement.reason,
            split_reason: placement.split_reason,
            prompt_tokens: placement.prompt_tokens,
            predicted_cached: placement
                .counted_cached
                .unwrap_or(placement.predicted_cached),
            is_counted: placement.counted_cached.is_some(),
        };
        self.0.while_live(|timeline, counters| {
            let wait = timeline.stop_waiting(now).unwrap_or_default();
            counters.queue_wait.observe(wait.as_secs_f64());
            timeline.choice = Some(choice);
            timeline.mark(StepKind::Placed(choice), now);
        });
    }

    pub fn leg(&self, target: &Arc<Target>, attempt: u32, now: Instant) -> LegRecord {
        let leg = Leg {
            target: target.clone(),
            attempt,
            result: LegResult::Running,
            error: None,
        };
        let timeline = self.0.live();
        LegRecord {
            step: timeline.and_then(|mut timeline| timeline.open(StepKind::Leg(leg), now)),
            record: self.0.clone(),
            target: target.clone(),
            started: now,
            has_ended: false,
        }
    }

    /// Content events of a stream that were relayed together. The first is its first token.
    pub fn tokens(&self, events: u32, now: Instant) {
        if events == 0 {
            return;
        }
        self.0.while_live(|timeline, counters| {
            counters.add(Count::OutputTokens, events);
            if let Some(output) = &mut timeline.output {
                // Events that arrive together share the time since the ones before.
                counters.token_gap.observe(now - output.last, events.into());
                output.last = output.last.max(now);
                output.events = output.events.saturating_add(events);
            } else {
                let wait = now - self.0.request.arrived;
                counters.first_token.observe(wait, 1);
                counters.count(Count::FirstTokens);
                counters.add(Count::PastTtftTarget, wait > self.0.ttft_target(timeline));
                counters
                    .token_gap
                    .observe(Duration::ZERO, u64::from(events - 1));
                let (first, last) = (now, now);
                timeline.output = Some(Output {
                    first,
                    last,
                    events,
                });
            }
        });
    }

    /// Each count that is given replaces the one before.
    pub fn usage(&self, usage: Usage) {
        self.0.while_live(|Timeline { usage: known, .. }, _| {
            known.prompt = usage.prompt.or(known.prompt);
            known.cached = usage.cached.or(known.cached);
            known.completion = usage.completion.or(known.completion);
        });
    }

    pub fn retried(&self, cause: &'static str) {
        self.0.while_live(|timeline, counters| {
            counters.count_retry(cause);
            timeline.retries = timeline.retries.saturating_add(1);
            timeline.mark(StepKind::Retry(cause), now());
        });
    }

    pub fn resumed(&self, method: &'static str) {
        self.0.while_live(|timeline, counters| {
            counters.count(Count::Resumes);
            timeline.resumes = timeline.resumes.saturating_add(1);
            timeline.mark(StepKind::Resume(method), now());
        });
    }

    /// The stream was cut, and is about to end with an error.
    pub fn not_resumed(&self, reason: &'static str) {
        self.0.while_live(|timeline, counters| {
            counters.not_resumed.with_label_values(&[reason]).inc();
            timeline.not_resumed = Some(reason);
        });
    }

    pub fn handed_off(&self) {
        self.0.counters().count(Count::Handoffs);
    }

    /// P answered without a hand-off, so D has to compute the prompt again.
    pub fn handoff_missing(&self, prefill: &Target) {
        self.0.counters().count(Count::HandoffsMissing);
        let instances = &self.0.state.instances;
        if instances.count_missing_handoff(&prefill.instance, now()) {
            tracing::warn!(
                instance = %prefill.instance,
                "prefill returned no hand-off, so decode computes the prompt again: check the engine's KV connector and the protocol"
            );
        }
    }

    /// `error` must be in Baton's own words: an engine's may quote the prompt.
    pub fn finish(&self, outcome: Outcome, status: u16, error: Option<&str>, now: Instant) {
        self.0.finish(Ending {
            at: now,
            outcome,
            http_status: Some(status),
            error: error.map(excerpt),
        });
    }

    /// Ends a request that got no complete answer, and so has no HTTP status to show.
    pub fn end_unanswered(&self, outcome: Outcome) {
        self.0.end_unanswered(outcome);
    }

    /// The request has been told to stop. It shows as stopped from here on.
    pub fn stopping(&self) {
        self.0.while_live(|timeline, _| timeline.is_stopping = true);
    }
}

impl SharedRecord {
    fn counters(&self) -> &ModelCounters {
        (self.fallback.get().or(self.model.get()))
            .map_or(self.state.models.unnamed(), |counters| counters)
    }

    fn tenant(&self) -> &TenantCounters {
        self.tenant.get().unwrap_or(&self.state.tenants.default)
    }

    fn ttft_target(&self, timeline: &Timeline) -> Duration {
        timeline
            .ttft_target
            .unwrap_or(self.state.config.ttft_target)
    }

    fn live(&self) -> Option<MutexGuard<'_, Timeline>> {
        Some(self.request.timeline.lock()).filter(|timeline| timeline.ending.is_none())
    }

    fn while_live(&self, report: impl FnOnce(&mut Timeline, &ModelCounters)) {
        if let Some(mut timeline) = self.live() {
            report(&mut timeline, self.counters());
        }
    }

    fn finish(&self, ending: Ending) {
        let Some(mut timeline) = self.live() else {
            return;
        };
        let (counters, outcome) = (self.counters(), ending.outcome);
        let (state, arrived) = (&self.state, self.request.arrived);
        if let Some(wait) = timeline.stop_waiting(ending.at) {
            counters.queue_wait.observe(wait.as_secs_f64());
        }
        counters.add(Count::Arrived, self.model.get().is_none());
        counters.count(outcome.into());
        counters.add(Count::OverQuota, timeline.is_over_quota);
        self.tenant().count(outcome);
        if outcome == Outcome::Succeeded {
            counters
                .request_duration
                .observe((ending.at - arrived).as_secs_f64());
            scoring::count_tokens(counters, &timeline);
            scoring::credit_answering_instance(&state.instances, &timeline, ending.at);
        }
        scoring::count_against_targets(
            counters,
            self.ttft_target(&timeline),
            state.config.itl_target,
            &timeline,
            outcome,
            arrived,
            ending.at,
        );
        timeline.ending = Some(ending);
        drop(timeline);
        self.state.requests.retire(&self.request, outcome);
    }

    fn end_unanswered(&self, outcome: Outcome) {
        self.finish(Ending {
            at: now(),
            outcome,
            http_status: None,
            error: None,
        });
    }
}

impl Drop for SharedRecord {
    fn drop(&mut self) {
        if self.live().is_some() {
            self.end_unanswered(Outcome::ClientLeft);
        }
        // Not at `finish`: a leg may end after its request.
        self.state.publish(&self.request);
        if let Some(asked) = self.asked.take() {
            self.state.trace_file.push(&self.request, asked);
        }
    }
}

/// One call to an engine. Dropping it before [`LegRecord::end`] means that the leg was cancelled.
pub struct LegRecord {
    record: Arc<SharedRecord>,
    target: Arc<Target>,
    started: Instant,
    step: Option<usize>,
    has_ended: bool,
}

impl LegRecord {
    /// The header for the engine. Absent when the request is not traced: pass the client's on.
    pub fn traceparent(&self) -> Option<String> {
        let trace = self.record.request.trace.as_ref()?;
        Some(trace.traceparent(self.step))
    }

    /// `error` must be in Baton's own words.
    pub fn end(mut self, error: Option<&str>, now: Instant) {
        let result = error.map_or(LegResult::Succeeded, |_| LegResult::Failed);
        self.close(result, error, now);
    }

    fn close(&mut self, result: LegResult, error: Option<&str>, now: Instant) {
        self.has_ended = true;
        let SharedRecord { state, request, .. } = &*self.record;
        let mut timeline = request.timeline.lock();
        if let Some(StepKind::Leg(leg)) = timeline.close(self.step, now) {
            (leg.result, leg.error) = (result, error.map(excerpt));
        }
        // A P that answers alone decodes too, and a resumed stream's prefill is late by nature.
        let is_plain_prefill = self.target.role == Role::Prefill
            && timeline.resumes == 0
            && timeline.choice.is_some_and(|choice| choice.is_pair);
        let uncached = timeline.uncached_tokens();
        let is_late = now - request.arrived > self.record.ttft_target(&timeline);
        drop(timeline);

        let (counters, duration) = (self.record.counters(), now - self.started);
        let mut prefill = TokenTime::default();
        if result == LegResult::Succeeded {
            counters
                .leg_duration(self.target.role)
                .observe(duration.as_secs_f64());
            if is_plain_prefill {
                prefill = TokenTime::of_one_leg(uncached, duration);
                counters.count(Count::Prefills);
                counters.add(Count::LatePrefills, is_late);
            }
        }
        state
            .instances
            .count_leg(&self.target.instance, result, prefill);
    }
}

impl Drop for LegRecord {
    fn drop(&mut self) {
        if !self.has_ended {
            self.close(LegResult::Cancelled, None, now());
        }
    }
}
