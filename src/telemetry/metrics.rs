//! The Prometheus page, built at scrape time from the tallies and a snapshot of the fleet.
//!
//! No series is stored, so none can outlive its instance or its model.

use std::sync::Arc;

use prometheus::{
    TextEncoder,
    proto::{self, LabelPair, Metric, MetricFamily, MetricType},
};
use rustc_hash::FxHashMap;

use super::{
    Outcome, Stats,
    findings::FindingKind,
    histogram::{COARSE, Distribution},
    hub::Hub,
    models::{Count, ModelCounts, ModelTally, Timing},
    snapshot::{EndpointCopy, FleetSnapshot},
    timeline::LegResult,
};
use crate::fleet::{ModelReadiness, Readiness, Role, State};

const MODEL_COUNTERS: [(&str, Count, &str); 7] = [
    (
        "resumes_total",
        Count::Resumes,
        "Streams continued on another engine after a failure.",
    ),
    (
        "handoffs_total",
        Count::Handoffs,
        "Hand-offs passed from prefill to decode.",
    ),
    (
        "handoffs_missing_total",
        Count::HandoffsMissing,
        "Prefills that returned no hand-off.",
    ),
    (
        "prompt_tokens_total",
        Count::PromptTokens,
        "Prompt tokens of requests that succeeded.",
    ),
    (
        "cached_tokens_total",
        Count::CachedTokens,
        "Prompt tokens that engines found in their cache.",
    ),
    (
        "predicted_cached_tokens_total",
        Count::PredictedCachedTokens,
        "Prompt tokens that Baton expected to be cached.",
    ),
    (
        "output_tokens_total",
        Count::OutputTokens,
        "Tokens relayed to clients.",
    ),
];

const MODEL_HISTOGRAMS: [(&str, Timing, &str); 4] = [
    (
        "time_to_first_token_seconds",
        Timing::FirstToken,
        "From a stream's arrival to its first content.",
    ),
    (
        "time_between_tokens_seconds",
        Timing::TokenGap,
        "Between a stream's content events.",
    ),
    (
        "request_duration_seconds",
        Timing::Request,
        "From arrival to the end of a successful answer.",
    ),
    (
        "queue_wait_seconds",
        Timing::Queue,
        "Time in Baton's queue; zero for a request placed at once.",
    ),
];

pub fn render(hub: &Hub, fleet: &FleetSnapshot) -> String {
    let mut page = Page::default();
    router(&mut page, hub);
    readiness(&mut page, fleet);
    let is_shown = |tally: &Arc<ModelTally>| {
        tally.name.is_empty() || fleet.readiness.models.contains_key(&tally.name)
    };
    let tallies = hub.models.all().into_iter().filter(is_shown);
    let models: Vec<_> = tallies.map(|tally| (tally.read(), tally)).collect();
    requests(&mut page, fleet, &models);
    latencies(&mut page, &models);
    advice(&mut page, &Stats::of(hub, fleet));
    instances(&mut page, hub, fleet);
    endpoints(&mut page, hub, fleet);
    page.write(&hub.registry.gather());
    page.text
}

fn router(page: &mut Page, hub: &Hub) {
    page.gauge(
        "build_info",
        "Always 1; the label gives Baton's version.",
        |series| {
            series.add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        },
    );
    page.gauge(
        "start_time_seconds",
        "When the router started, in Unix time.",
        |series| {
            series.add(&[], hub.started_unix.as_secs() as f64);
        },
    );
    page.counter(
        "telemetry_dropped_total",
        "Requests that a sink could not take.",
        |series| {
            for (sink, dropped) in hub.dropped() {
                series.add(&[("sink", sink)], dropped as f64);
            }
        },
    );
}

fn readiness(page: &mut Page, fleet: &FleetSnapshot) {
    let known = fleet.readiness.models.iter();
    let mut models: Vec<(&str, &ModelReadiness)> =
        known.map(|(name, model)| (&**name, model)).collect();
    if models.is_empty() {
        models.push(("", &fleet.readiness.best));
    }
    page.gauge(
        "readiness",
        "1 for the model's readiness state, 0 for the others.",
        |series| {
            for (name, model) in &models {
                for state in Readiness::ALL {
                    series.add(
                        &[("model", name), ("state", state.name())],
                        (model.state == state).into(),
                    );
                }
            }
        },
    );
    page.gauge(
        "runnable",
        "Whether requests for the model can be served.",
        |series| {
            for (name, model) in &models {
                series.add(&[("model", name)], model.runnable.into());
            }
        },
    );
}

fn requests(page: &mut Page, fleet: &FleetSnapshot, models: &[(ModelCounts, Arc<ModelTally>)]) {
    page.counter("requests_total", "Finished requests.", |series| {
        for (counts, tally) in models {
            for outcome in Outcome::ALL {
                let labels = [("model", &*tally.name), ("outcome", outcome.name())];
                series.add(&labels, counts[outcome.into()] as f64);
            }
        }
    });
    page.counter(
        "requests_past_target_total",
        "Streams that missed a latency target.",
        |series| {
            for (counts, tally) in models {
                for (target, count) in [
                    ("ttft", Count::PastTtftTarget),
                    ("itl", Count::PastItlTarget),
                ] {
                    series.add(
                        &[("model", &tally.name), ("target", target)],
                        counts[count] as f64,
                    );
                }
            }
        },
    );
    page.counter(
        "retries_total",
        "Attempts after a request's first.",
        |series| {
            for (_, tally) in models {
                for (cause, retries) in tally.retries() {
                    series.add(&[("model", &tally.name), ("cause", cause)], retries as f64);
                }
            }
        },
    );
    for (name, count, help) in MODEL_COUNTERS {
        page.counter(name, help, |series| {
            for (counts, tally) in models {
                series.add(&[("model", &tally.name)], counts[count] as f64);
            }
        });
    }
    page.gauge(
        "active_requests",
        "Requests that are queued or running.",
        |series| {
            for (counts, tally) in models {
                series.add(&[("model", &tally.name)], counts.active() as f64);
            }
        },
    );
    page.gauge(
        "queue_depth",
        "Sequences waiting in Baton's queue.",
        |series| {
            for model in fleet.readiness.models.keys() {
                series.add(&[("model", model)], fleet.queue_depth(model) as f64);
            }
        },
    );
}

fn latencies(page: &mut Page, models: &[(ModelCounts, Arc<ModelTally>)]) {
    for (name, timing, help) in MODEL_HISTOGRAMS {
        page.family(MetricType::HISTOGRAM, name, help, |series| {
            for (counts, tally) in models {
                // The unnamed tally's are nearly always empty, and stand in only for an empty fleet.
                let distribution = counts.timing(timing);
                if !tally.name.is_empty() || models.len() == 1 || distribution.count() > 0 {
                    series.add_histogram(&[("model", &tally.name)], distribution);
                }
            }
        });
    }
    let help = "Calls to engines that succeeded.";
    page.family(
        MetricType::HISTOGRAM,
        "leg_duration_seconds",
        help,
        |series| {
            for (counts, tally) in models {
                for role in Role::ALL {
                    let distribution = counts.timing(Timing::Leg(role));
                    if distribution.count() > 0 {
                        series.add_histogram(
                            &[("model", &tally.name), ("role", role.name())],
                            distribution,
                        );
                    }
                }
            }
        },
    );
}

fn advice(page: &mut Page, stats: &Stats) {
    page.gauge(
        "suggested_instances",
        "How many instances the recent load calls for.",
        |series| {
            for (model, figures) in &stats.models {
                let suggestion = figures.suggestion;
                for (role, count) in [
                    (Role::Prefill, suggestion.prefill),
                    (Role::Decode, suggestion.decode),
                ] {
                    if let Some(count) = count {
                        series.add(&[("model", model), ("role", role.name())], count as f64);
                    }
                }
            }
        },
    );
    page.gauge("findings", "How many findings /stats has now.", |series| {
        for kind in FindingKind::ALL {
            let found = stats.findings.iter().filter(|finding| finding.kind == kind);
            series.add(&[("kind", kind.into())], found.count() as f64);
        }
    });
}

fn instances(page: &mut Page, hub: &Hub, fleet: &FleetSnapshot) {
    let all = || {
        fleet.instances.iter().map(|instance| {
            let (id, role) = (
                ("instance_id", &*instance.id),
                ("role", instance.role.name()),
            );
            (id, role, instance.state, hub.instances.totals(&instance.id))
        })
    };
    page.gauge(
        "instance_state",
        "1 for the instance's state, 0 for the others.",
        |series| {
            for (id, role, current, _) in all() {
                for state in State::ALL {
                    series.add(
                        &[id, role, ("state", state.name())],
                        (state == current).into(),
                    );
                }
            }
        },
    );
    page.counter(
        "instance_state_seconds_total",
        "Time that the instance has spent in each state.",
        |series| {
            for (id, role, _, totals) in all() {
                for state in State::ALL {
                    series.add(
                        &[id, role, ("state", state.name())],
                        totals.time_in(state).as_secs_f64(),
                    );
                }
            }
        },
    );
    page.counter(
        "instance_legs_total",
        "Calls to the instance that have ended.",
        |series| {
            for (id, role, _, totals) in all() {
                for result in LegResult::ENDED {
                    series.add(
                        &[id, role, ("result", result.into())],
                        totals.legs(result) as f64,
                    );
                }
            }
        },
    );
}

fn endpoints(page: &mut Page, hub: &Hub, fleet: &FleetSnapshot) {
    let speeds: FxHashMap<_, _> = hub.scheduler.speeds().into_iter().collect();
    let mut gauge = |name, help, read: &dyn Fn(&EndpointCopy) -> Option<f64>| {
        page.gauge(name, help, |series| {
            for endpoint in &fleet.endpoints {
                let Some(value) = read(endpoint) else {
                    continue;
                };
                let target = &endpoint.target;
                let rank = target.rank.map(|rank| rank.to_string()).unwrap_or_default();
                let labels = [
                    ("instance_id", &*target.instance),
                    ("role", target.role.name()),
                    ("endpoint", &target.address.to_string()),
                    ("rank", &rank),
                ];
                series.add(&labels, value);
            }
        });
    };
    gauge(
        "endpoint_requests",
        "Leases held on the endpoint.",
        &|copy| Some(copy.load.requests as f64),
    );
    gauge(
        "endpoint_tokens",
        "Estimated tokens of work that the endpoint has to do.",
        &|copy| Some(copy.load.tokens as f64),
    );
    gauge(
        "endpoint_kv_tokens",
        "Estimated tokens of KV that the endpoint holds.",
        &|copy| Some(copy.load.kv as f64),
    );
    gauge(
        "endpoint_kv_usage_ratio",
        "The share of its KV cache that the engine says is in use.",
        &|copy| copy.gauges.kv_usage,
    );
    gauge(
        "endpoint_prefill_tokens_per_second",
        "The prefill speed that Baton has learned.",
        &|copy| speeds.get(&copy.target.key).copied(),
    );
}

/// Families are encoded one at a time, so that a large fleet's are never all in memory at once.
#[derive(Default)]
struct Page {
    text: String,
}

impl Page {
    fn gauge(&mut self, name: &str, help: &str, fill: impl FnOnce(&mut Series)) {
        self.family(MetricType::GAUGE, name, help, fill);
    }

    fn counter(&mut self, name: &str, help: &str, fill: impl FnOnce(&mut Series)) {
        self.family(MetricType::COUNTER, name, help, fill);
    }

    fn family(&mut self, kind: MetricType, name: &str, help: &str, fill: impl FnOnce(&mut Series)) {
        let mut series = Series(MetricFamily::default());
        series.0.set_name(format!("baton_{name}"));
        series.0.set_help(help.to_owned());
        series.0.set_field_type(kind);
        fill(&mut series);
        if !series.0.get_metric().is_empty() {
            self.write(&[series.0]);
        }
    }

    fn write(&mut self, families: &[MetricFamily]) {
        if let Err(error) = TextEncoder::new().encode_utf8(families, &mut self.text) {
            tracing::error!(%error, "cannot encode a metric");
        }
    }
}

struct Series(MetricFamily);

impl Series {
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
        let buckets = COARSE.iter().map(|&bound| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / 1e6);
            bucket.set_cumulative_count(distribution.count_up_to(bound));
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(distribution.count());
        histogram.set_sample_sum(distribution.sum_seconds());
        let mut metric = labelled(labels);
        metric.set_histogram(histogram);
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
