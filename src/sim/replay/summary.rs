//! The figures of one run.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use super::trace::Request;
use crate::schedule::DEFAULT_TENANT;

/// What a request should meet, in seconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Targets {
    pub ttft_seconds: f64,
    /// For the mean time between an answer's tokens.
    pub itl_seconds: f64,
}

/// A request that got its whole answer. Times are in seconds since the run began.
#[derive(Clone, Copy, Debug)]
pub(super) struct Served {
    /// Its place in the trace.
    pub id: usize,
    pub arrived: f64,
    pub first_token: f64,
    pub finished: f64,
    pub input: u32,
    pub cached: Option<u32>,
    pub output: u32,
    /// The longest time between two of its tokens.
    pub longest_stall: f64,
    /// Unknown for a live server.
    pub was_split: Option<bool>,
}

impl Served {
    fn ttft(&self) -> f64 {
        self.first_token - self.arrived
    }

    fn itl(&self) -> Option<f64> {
        (self.output > 1).then(|| (self.finished - self.first_token) / f64::from(self.output - 1))
    }

    pub fn is_within(&self, targets: Targets) -> bool {
        self.ttft() <= targets.ttft_seconds
            && self.itl().is_none_or(|itl| itl <= targets.itl_seconds)
    }
}

/// How much of some traffic was served, and how much of it well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Shares {
    pub served: usize,
    pub failed: usize,
    /// The share of all requests that met both targets.
    pub within_target: f64,
    /// The share of all prompt tokens that belong to requests that were served.
    pub prompt_tokens_served: f64,
}

impl Shares {
    fn of(outcomes: &[(&Request, Option<&Served>)], targets: Targets) -> Self {
        let served = outcomes.iter().filter_map(|(_, served)| *served);
        let within = served.clone().filter(|one| one.is_within(targets));
        let tokens = outcomes.iter().map(|(request, served)| {
            let tokens = f64::from(request.input);
            (served.map_or(0.0, |_| tokens), tokens)
        });
        Self {
            served: served.clone().count(),
            failed: outcomes.len() - served.count(),
            within_target: within.count() as f64 / outcomes.len().max(1) as f64,
            prompt_tokens_served: ratio(tokens).unwrap_or(0.0),
        }
    }
}

/// A part of a run, with the requests that arrived in it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Stretch {
    pub start_seconds: usize,
    pub requests_per_second: f64,
    pub instances: f64,
    pub within_target: Option<f64>,
}

/// Times cover the requests that were served, and are absent if none was.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub served: usize,
    pub failed: usize,
    pub mean_ttft_seconds: Option<f64>,
    pub p50_ttft_seconds: Option<f64>,
    pub p99_ttft_seconds: Option<f64>,
    pub mean_itl_seconds: Option<f64>,
    /// Percentiles of each answer's longest time between two tokens.
    pub p50_stall_seconds: Option<f64>,
    pub p99_stall_seconds: Option<f64>,
    /// The share of the served requests that went through a pair.
    pub split_share: Option<f64>,
    pub role_moves: u64,
    /// Those that are starting or draining count too. Unknown for a live server.
    pub mean_instances: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Stretch>>,
    /// The share of all requests that met both targets.
    pub within_target: f64,
    /// The share of all prompt tokens that belong to requests that were served.
    pub prompt_tokens_served: f64,
    /// The share of prompt tokens, where the engines report it.
    pub cache_hits: Option<f64>,
    pub requests_per_second: f64,
    pub output_tokens_per_second: f64,
    /// Empty unless the trace names tenants.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tenants: BTreeMap<Arc<str>, Shares>,
    /// Time to first token at each percentile from 0 to 100.
    #[serde(skip)]
    pub(super) ttft_percentiles: Vec<f64>,
}

impl Summary {
    pub(super) fn of(served: &[Served], sent: &[Request], targets: Targets) -> Self {
        let mut outcomes = Vec::from_iter(sent.iter().map(|request| (request, None)));
        for one in served {
            outcomes[one.id].1 = Some(one);
        }
        let mut by_tenant: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        if sent.iter().any(|request| request.tenant.is_some()) {
            for &outcome in &outcomes {
                let name = outcome.0.tenant.as_deref().unwrap_or(DEFAULT_TENANT);
                by_tenant.entry(name).or_default().push(outcome);
            }
        }
        let all = Shares::of(&outcomes, targets);
        let ttfts = Sorted::of(served.iter().map(Served::ttft));
        let stalls = Sorted::of(served.iter().map(|one| one.longest_stall));
        let splits = served.iter().filter_map(|one| one.was_split);
        let span = served
            .iter()
            .map(|one| one.finished)
            .fold(f64::MIN_POSITIVE, f64::max);
        Self {
            served: all.served,
            failed: all.failed,
            mean_ttft_seconds: ratio(ttfts.0.iter().map(|&ttft| (ttft, 1.0))),
            p50_ttft_seconds: ttfts.percentile(50),
            p99_ttft_seconds: ttfts.percentile(99),
            mean_itl_seconds: ratio(served.iter().filter_map(|one| Some((one.itl()?, 1.0)))),
            p50_stall_seconds: stalls.percentile(50),
            p99_stall_seconds: stalls.percentile(99),
            split_share: ratio(splits.map(|was_split| (was_split.into(), 1.0))),
            role_moves: 0,
            mean_instances: None,
            timeline: None,
            within_target: all.within_target,
            prompt_tokens_served: all.prompt_tokens_served,
            cache_hits: ratio(
                served
                    .iter()
                    .filter_map(|one| Some((one.cached?.into(), one.input.into()))),
            ),
            requests_per_second: served.len() as f64 / span,
            output_tokens_per_second: served
                .iter()
                .fold(0.0, |sum, one| sum + f64::from(one.output))
                / span,
            tenants: by_tenant
                .iter()
                .map(|(&name, own)| (name.into(), Shares::of(own, targets)))
                .collect(),
            ttft_percentiles: (0..=100).filter_map(|at| ttfts.percentile(at)).collect(),
        }
    }
}

struct Sorted(Vec<f64>);

impl Sorted {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    fn percentile(&self, percent: usize) -> Option<f64> {
        let at = self.0.len() * percent / 100;
        self.0.get(at).or(self.0.last()).copied()
    }
}

fn ratio(terms: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (above, below) = terms.fold((0.0, 0.0), |sum, term| (sum.0 + term.0, sum.1 + term.1));
    (below > 0.0).then(|| above / below)
}
