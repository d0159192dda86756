//! How many answers an endpoint has room for, in tokens of KV as the router counts them.

use rustc_hash::FxHashMap;

use super::{gap::TokenGap, slack::Slack, speed::PrefillSpeed};
use crate::{fleet::EngineGauges, schedule::order::TenantId};

/// Load is held a little short of the target gap, so that most answers meet it and not half.
const GAP_MARGIN: f64 = 0.95;
/// The target gap is not worth more of an engine's throughput than this.
const MOST_THROUGHPUT_GIVEN_UP: f64 = 0.5;
/// The requests that a new endpoint gets before it has answered any.
const FIRST_REQUESTS: u64 = 4;

/// The KV at which answers meet the target gap, if that is below `capacity` and worth keeping to.
pub fn kv_limit(gap: TokenGap, capacity: f64, target_gap: f64) -> Option<f64> {
    let least_throughput = (1.0 - MOST_THROUGHPUT_GIVEN_UP) * gap.throughput(capacity);
    let kv = gap.kv_within(target_gap * GAP_MARGIN)?;
    ((0.0..capacity).contains(&kv) && gap.throughput(kv) >= least_throughput).then_some(kv)
}

/// One tenant's answers on an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holding {
    pub requests: u64,
    pub kv: u64,
    pub limit: Option<ShareLimit>,
}

/// The most of an endpoint's room that a tenant may fill, while it has competitors.
#[derive(Clone, Copy, Debug)]
pub struct ShareLimit {
    pub share: f64,
    pub until: f64,
}

#[derive(Debug, Default)]
pub struct DecodeLoad {
    /// The KV of this replica's streams that have no token yet, and of those that have.
    pub starting_kv: u64,
    pub answering_kv: u64,
    pub holdings: FxHashMap<TenantId, Holding>,
    pub learned: Learned,
    /// Kept up only while splits are weighed.
    pub slack: Slack,
}

/// What is forgotten when the engine restarts.
#[derive(Debug, Default)]
pub struct Learned {
    pub gap: TokenGap,
    /// The gap of all the endpoints of its base model.
    pub usual_gap: TokenGap,
    /// The tokens that it fetched from a P, over the time until its first token.
    pub handoff_speed: PrefillSpeed,
    /// Its gap against that of endpoints like it.
    pub slowness: Option<f64>,
    pub answers_begun: u64,
    /// The capacity that the engine's gauges imply. It exceeds the reported one when answers share
    /// a prefix, or are shorter than their limits.
    implied_capacity: f64,
    last_gauges: EngineGauges,
    /// KV times the seconds for which it was reserved: during the prefill on a P, and in all.
    reserved_early: f64,
    reserved: f64,
}

impl DecodeLoad {
    /// Whether an answer of `kv` tokens fits beside the `held` KV of all replicas.
    pub fn fits(&self, kv: u64, held: u64, capacity: u64, target_gap: f64) -> bool {
        let running = self.running_limit(capacity, target_gap);
        // One request at a time may go beyond the limit. If it starts at once, the limit was too low.
        let needed = if self.starting_kv == 0 { 0 } else { kv };
        self.answering_kv as f64 <= running
            && held.saturating_add(needed) as f64 <= self.with_early_reservations(running)
    }

    /// The KV that may be reserved, given the `capacity` that the engine reports.
    pub fn limit(&self, capacity: u64, target_gap: f64) -> f64 {
        self.with_early_reservations(self.running_limit(capacity, target_gap))
    }

    /// The seconds between tokens while it holds `kv` and does not prefill.
    pub fn gap_at(&self, kv: u64) -> Option<f64> {
        let Learned { gap, usual_gap, .. } = self.learned;
        gap.at(kv as f64).or_else(|| usual_gap.at(kv as f64))
    }

    /// The same, with a guess until a gap has been learned.
    pub fn likely_gap(&self, kv: u64, target_gap: f64) -> f64 {
        self.gap_at(kv).unwrap_or(target_gap / 2.0)
    }

    /// The share of its best throughput within the target that answers of `kv` tokens take.
    pub fn utilisation(&self, kv: u64, capacity: Option<u64>, target_gap: f64) -> Option<f64> {
        let limit = match capacity {
            Some(capacity) => self.running_limit(capacity, target_gap),
            None => self.learned.gap.kv_within(target_gap)?,
        };
        let slowdown = self.gap_at(limit as u64).zip(self.gap_at(kv));
        let slowdown = slowdown.map_or(1.0, |(at_limit, now)| (at_limit / now).max(1.0));
        (limit > 0.0).then(|| kv as f64 / limit * slowdown)
    }

    /// The KV that answers may use at once.
    fn running_limit(&self, capacity: u64, target_gap: f64) -> f64 {
        let capacity = self.capacity(capacity);
        // An engine that runs more than it should be able to is trusted with as much again.
        kv_limit(self.learned.gap, capacity, target_gap)
            .unwrap_or(capacity.max(2.0 * self.answering_kv as f64 - capacity))
    }

    pub fn capacity(&self, reported: u64) -> f64 {
        self.learned.implied_capacity.max(reported as f64)
    }

    /// A request holds its place from the start of its prefill, during which other answers end.
    /// Only half of that is counted on, since a wrong guess leaves it waiting in the engine.
    fn with_early_reservations(&self, running: f64) -> f64 {
        let early = self.learned.reserved_early / self.learned.reserved.max(f64::MIN_POSITIVE);
        let early = early.min(0.9);
        running * (1.0 + 0.5 * early / (1.0 - early))
    }

    /// Whether a new endpoint has as many `requests` as its answers so far have earned it.
    pub fn is_warming_up(&self, requests: u64) -> bool {
        requests >= FIRST_REQUESTS + 2 * self.learned.answers_begun
    }

    /// The `held` KV, weighed so that a slow endpoint looks fuller to an answer of `kv` tokens.
    pub fn weighed(&self, held: u64, kv: u64) -> u64 {
        let weigh = |slowness: f64| (held.saturating_add(kv) as f64 * slowness.powi(2)) as u64;
        let slowness = self.learned.slowness;
        slowness.map_or(held, |slowness| weigh(slowness).saturating_sub(kv))
    }

    /// An answer held `kv` for `seconds`, of which its prefill elsewhere took `early_seconds`.
    pub fn note_reservation(&mut self, kv: u64, early_seconds: f64, seconds: f64) {
        const KEEP: f64 = 1.0 - 1.0 / 64.0;
        let learned = &mut self.learned;
        learned.reserved_early = learned.reserved_early * KEEP + kv as f64 * early_seconds;
        learned.reserved = learned.reserved * KEEP + kv as f64 * seconds;
    }

    /// Compares a new reading of the engine's gauges with the KV that the router counts as `held`.
    pub fn follow_gauges(&mut self, gauges: EngineGauges, held: u64) {
        if std::mem::replace(&mut self.learned.last_gauges, gauges) == gauges {
            return;
        }
        let started = held.saturating_sub(self.starting_kv) as f64;
        if let Some((capacity, usage)) = gauges.kv_capacity.zip(gauges.kv_usage)
            && started >= capacity as f64 / 4.0
        {
            // Requests that are not streamed count as started, even while they wait in the engine.
            let [running, waiting] =
                [gauges.running, gauges.waiting].map(|n| n.unwrap_or(0) as f64);
            let implied = started * (running + 1.0) / (running + waiting + 1.0) / usage.max(0.01);
            let is_beyond_noise = implied > 1.25 * capacity as f64;
            self.learned.implied_capacity = if is_beyond_noise { implied } else { 0.0 };
        }
    }
}
