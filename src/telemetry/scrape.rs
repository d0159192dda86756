//! The Prometheus collector for every series that belongs to a model, an instance or a tenant.
//!
//! Each scrape starts from a snapshot of the fleet, so no series outlives its model or instance.

use std::sync::Arc;

use prometheus::{
    core::{Collector, Desc},
    proto::{self, LabelPair, Metric, MetricFamily, MetricType},
};
use strum::VariantArray;

use super::{
    clock::unix_time,
    counters::histogram::Distribution,
    requests::timeline::{LegResult, Outcome},
    snapshot::FleetSnapshot,
    state::TelemetryState,
    stats::{diagnosis::Diagnosis, findings::FindingKind},
};
use crate::{
    fleet::{Readiness, Role, State},
    schedule::CacheView,
};

pub struct FleetCollector {
    state: Arc<TelemetryState>,
    start_time_seconds: u64,
}

impl Collector for FleetCollector {
    /// None, because which metrics exist depends on the fleet.
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let fleet = self.state.sync_with_fleet();
        let mut families = self.requests(&fleet);
        families.extend(self.router());
        families.extend(readiness(&fleet));
        families.extend(advice(&Diagnosis::of(&self.state, &fleet, None)));
        families.extend(self.tenants());
        families.extend(self.instances(&fleet));
        families.extend(self.endpoints(&fleet));
        families
    }
}

impl FleetCollector {
    pub fn new(state: Arc<TelemetryState>) -> Self {
        Self {
            start_time_seconds: unix_time(state.started).as_secs(),
            state,
        }
    }

    fn router(&self) -> [MetricFamily; 2] {
        let mut build = Family::gauge(
            "baton_build_info",
            "Always 1; the label gives Baton's version.",
        );
        let mut start = Family::gauge(
            "baton_start_time_seconds",
            "When the router started, in Unix time.",
        );
        build.add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        start.add(&[], self.start_time_seconds as f64);
        [build.0, start.0]
    }

    fn requests(&self, fleet: &FleetSnapshot) -> Vec<MetricFamily> {
        let mut active = Family::gauge(
            "baton_active_requests",
            "Requests that are queued or running.",
        );
        let mut first_token = Family::histogram(
            "baton_time_to_first_token_seconds",
            "From a stream's arrival to its first content.",
        );
        let mut token_gap = Family::histogram(
            "baton_time_between_tokens_seconds",
            "Between a stream's content events.",
        );
        let mut models = self.state.models.all();
        models.retain(|model| {
            model.name.is_empty() || fleet.readiness.models.contains_key(&model.name)
        });
        let mut families = Vec::new();
        for model in &models {
            let labels = [("model", &*model.name)];
            // The histograms for no model are nearly always empty, and stand in only for an empty fleet.
            let shows_empty = !model.name.is_empty() || models.len() == 1;
            families.extend(model.collect(shows_empty));
            active.add(&labels, model.read_counts().active() as f64);
            for (family, latency) in [
                (&mut first_token, model.first_token.read()),
                (&mut token_gap, model.token_gap.read()),
            ] {
                if shows_empty || latency.count() > 0 {
                    family.add_histogram(&labels, &latency);
                }
            }
        }
        families.extend([active.0, first_token.0, token_gap.0]);
        families
    }

    fn tenants(&self) -> [MetricFamily; 2] {
        let mut requests = Family::counter(
            "baton_tenant_requests_total",
            "The tenant's finished requests.",
        );
        let mut tokens = Family::counter(
            "baton_tenant_tokens_total",
            "Tokens that the tenant has used. The cached ones are part of the prompt ones.",
        );
        for usage in self.state.tenants.usage() {
            let tenant = ("tenant", &*usage.name);
            for (outcome, count) in Outcome::VARIANTS.iter().zip(usage.by_outcome) {
                requests.add(&[tenant, ("outcome", outcome.name())], count as f64);
            }
            for (kind, count) in [
                ("prompt", usage.prompt_tokens),
                ("cached", usage.cached_tokens),
                ("output", usage.output_tokens),
            ] {
                tokens.add(&[tenant, ("kind", kind)], count as f64);
            }
        }
        [requests.0, tokens.0]
    }

    fn instances(&self, fleet: &FleetSnapshot) -> [MetricFamily; 5] {
        let mut serving_as = Family::gauge(
            "baton_instance_serving_as",
            "Always 1; the label gives the role that the instance serves in.",
        );
        let mut moves = Family::counter(
            "baton_role_moves_total",
            "Moves of a movable instance to each role.",
        );
        let mut states = Family::gauge(
            "baton_instance_state",
            "1 for the instance's state, 0 for the others.",
        );
        let mut seconds = Family::counter(
            "baton_instance_state_seconds_total",
            "Time that the instance has spent in each state.",
        );
        let mut legs = Family::counter(
            "baton_instance_legs_total",
            "Calls to the instance that have ended.",
        );
        for instance in &fleet.instances {
            let id = ("instance_id", &*instance.id);
            let role = ("role", instance.role.name());
            serving_as.add(&[id, role, ("serving_as", instance.serving_as.name())], 1.0);
            for (to, count) in instance.moves.into_iter().flatten() {
                moves.add(&[id, role, ("to", to.name())], count as f64);
            }
            let totals = self.state.instances.totals(&instance.id);
            for state in State::ALL {
                let labels = [id, role, ("state", state.name())];
                states.add(&labels, (state == instance.state).into());
                seconds.add(&labels, totals.in_state[state as usize].as_secs_f64());
            }
            for result in LegResult::ENDED {
                let labels = [id, role, ("result", result.into())];
                legs.add(&labels, totals.legs[result as usize] as f64);
            }
        }
        [serving_as.0, moves.0, states.0, seconds.0, legs.0]
    }

    fn endpoints(&self, fleet: &FleetSnapshot) -> [MetricFamily; 7] {
        let mut cache_view = Family::gauge(
            "baton_endpoint_kv_events",
            "1 while the endpoint's cache is known from its KV events, 0 while it is predicted.",
        );
        let mut messages = Family::counter(
            "baton_kv_event_messages_total",
            "Messages of KV events that were read, or dropped as malformed or oversized.",
        );
        let mut requests = Family::gauge("baton_endpoint_requests", "Leases held on the endpoint.");
        let mut tokens = Family::gauge(
            "baton_endpoint_tokens",
            "Estimated tokens of work that the endpoint has to do.",
        );
        let mut kv_tokens = Family::gauge(
            "baton_endpoint_kv_tokens",
            "Estimated tokens of KV that the endpoint holds.",
        );
        let mut kv_usage = Family::gauge(
            "baton_endpoint_kv_usage_ratio",
            "The share of its KV cache that the engine says is in use.",
        );
        let mut speed = Family::gauge(
            "baton_endpoint_prefill_tokens_per_second",
            "The prefill speed that Baton has learned.",
        );
        let endpoints = fleet.instances.iter().flat_map(|instance| {
            let own = fleet.endpoints_of(instance).iter();
            own.map(|endpoint| (instance.role, endpoint))
        });
        for (role, endpoint) in endpoints {
            let target = &endpoint.target;
            let rank = target.rank.map(|rank| rank.to_string()).unwrap_or_default();
            let labels = [
                ("instance_id", &*target.instance),
                ("role", role.name()),
                ("endpoint", &target.address.to_string()),
                ("rank", &rank),
            ];
            requests.add(&labels, endpoint.load.requests as f64);
            tokens.add(&labels, endpoint.load.tokens as f64);
            kv_tokens.add(&labels, endpoint.load.kv as f64);
            cache_view.add(
                &labels,
                (endpoint.cache.cache_view == CacheView::Events).into(),
            );
            if let Some(stream) = &endpoint.cache.kv_events {
                for (result, count) in [("read", stream.messages), ("dropped", stream.dropped)] {
                    messages.add(&[&labels[..], &[("result", result)]].concat(), count as f64);
                }
            }
            if let Some(usage) = endpoint.gauges.kv_usage {
                kv_usage.add(&labels, usage);
            }
            if let Some(learned) = endpoint.estimate.prefill_speed {
                speed.add(&labels, learned);
            }
        }
        [
            requests.0,
            tokens.0,
            kv_tokens.0,
            kv_usage.0,
            speed.0,
            cache_view.0,
            messages.0,
        ]
    }
}

fn readiness(fleet: &FleetSnapshot) -> [MetricFamily; 3] {
    let mut states = Family::gauge(
        "baton_readiness",
        "1 for the model's readiness state, 0 for the others.",
    );
    let mut runnable = Family::gauge(
        "baton_runnable",
        "Whether requests for the model can be served.",
    );
    let mut queued = Family::gauge("baton_queue_depth", "Sequences waiting in Baton's queue.");
    let known = &fleet.readiness.models;
    let stand_in = known.is_empty().then_some(("", &fleet.readiness.best));
    let models = known.iter().map(|(name, model)| (&**name, model));
    for (name, model) in models.chain(stand_in) {
        for state in Readiness::ALL {
            let labels = [("model", name), ("state", state.name())];
            states.add(&labels, (model.state == state).into());
        }
        runnable.add(&[("model", name)], model.runnable.into());
    }
    for name in known.keys() {
        queued.add(&[("model", name)], fleet.queue_depth(name) as f64);
    }
    [states.0, runnable.0, queued.0]
}

fn advice(diagnosis: &Diagnosis) -> [MetricFamily; 2] {
    let mut suggested = Family::gauge(
        "baton_suggested_instances",
        "How many instances the recent load calls for.",
    );
    let mut findings = Family::gauge("baton_findings", "How many findings /stats has now.");
    for (model, suggestion) in &diagnosis.suggestions {
        for (role, count) in [
            (Role::Prefill, suggestion.prefill),
            (Role::Decode, suggestion.decode),
            (Role::Hybrid, suggestion.hybrid),
        ] {
            if let Some(count) = count {
                suggested.add(&[("model", model), ("role", role.name())], count as f64);
            }
        }
    }
    for &kind in FindingKind::VARIANTS {
        let found = diagnosis
            .findings
            .iter()
            .filter(|finding| finding.kind == kind);
        findings.add(&[("kind", kind.into())], found.count() as f64);
    }
    [suggested.0, findings.0]
}

/// A metric whose values are read at scrape time.
struct Family(MetricFamily);

impl Family {
    fn gauge(name: &str, help: &str) -> Self {
        Self::new(MetricType::GAUGE, name, help)
    }

    fn counter(name: &str, help: &str) -> Self {
        Self::new(MetricType::COUNTER, name, help)
    }

    fn histogram(name: &str, help: &str) -> Self {
        Self::new(MetricType::HISTOGRAM, name, help)
    }

    fn new(kind: MetricType, name: &str, help: &str) -> Self {
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        Self(family)
    }

    fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        let mut metric = labelled(labels);
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.0.mut_metric().push(metric);
    }

    fn add_histogram(&mut self, labels: &[(&str, &str)], distribution: &Distribution) {
        let mut metric = labelled(labels);
        metric.set_histogram(distribution.to_prometheus());
        self.0.mut_metric().push(metric);
    }
}

fn labelled(labels: &[(&str, &str)]) -> Metric {
    let pairs = labels.iter().map(|&(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    });
    Metric::from_label(pairs.collect())
}
