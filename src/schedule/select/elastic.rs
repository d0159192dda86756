//! What `elastic` weighs: which engines have a reason to serve a request whole, and what each leg
//! would do to the targets of this request and of the answers that are running.

use super::{
    cost::CostModel,
    room::capacity,
    split::{SHORT_PROMPT, SplitReason},
};
use crate::{
    fleet::Role,
    schedule::{
        demand::Demand,
        load::{endpoint::EndpointLoad, speed::handoff_work},
        state::SchedulerState,
    },
};

/// The answers that a prefill may make late, on average, if it could as well run elsewhere.
const BEARABLE: f64 = 0.5;
/// The Ps are behind once the best of them would use this share of the target on other prompts.
const PREFILL_BUSY: f64 = 0.2;
/// The Ds are full once the best of them is this close to one of its limits.
const DECODE_BUSY: f64 = 0.875;
/// Even an idle P is taken to be needed this often.
const LEAST_PREFILL_SHARE: f64 = 0.05;

/// What speaks for serving a request whole instead of on its best pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairOutlook {
    is_prefill_busy: bool,
    is_decode_busy: bool,
    decode_has_history: bool,
}

impl PairOutlook {
    pub const NO_PAIR: Self = Self {
        is_prefill_busy: true,
        is_decode_busy: true,
        decode_has_history: false,
    };
}

/// Costs are in prefill work, like the policy's, to which they are added.
pub struct TargetCosts<'a> {
    state: &'a SchedulerState,
    demand: &'a Demand,
    costs: &'a CostModel<'a>,
    /// Work per second.
    speed: f64,
    /// One request that misses a target costs as much as a wait of the whole target.
    miss: f64,
    /// Until the first token is late.
    seconds_left: f64,
    target_gap: f64,
}

impl<'a> TargetCosts<'a> {
    pub fn new(
        state: &'a SchedulerState,
        demand: &'a Demand,
        costs: &'a CostModel<'a>,
        speed: f64,
    ) -> Self {
        let target = demand.ttft_target(state.targets.ttft).as_secs_f64();
        Self {
            state,
            demand,
            costs,
            speed,
            miss: state.targets.ttft.as_secs_f64() * speed,
            seconds_left: state.time.seconds_at(demand.arrived) + target - state.time.now,
            target_gap: state.targets.itl.as_secs_f64().max(f64::MIN_POSITIVE),
        }
    }

    /// For the endpoint that prefills: a late first token, and the answers that it stalls.
    pub fn of_prefill(&self, load: &EndpointLoad) -> f64 {
        let work = self.costs.work_ahead(load) + self.costs.work_at(load);
        let is_late = work / self.speed > self.seconds_left;
        self.miss * (f64::from(is_late) + self.answers_made_late(load))
    }

    /// For the endpoint that answers, and so becomes the session's home: the risk of slow tokens,
    /// and on a P, the prefills that must keep away. Its answers share that cost.
    pub fn of_answer(&self, load: &EndpointLoad) -> f64 {
        let kept_away = match load.target.role {
            Role::Prefill => {
                let answers = &self.state.answers;
                let seconds = answers.likely_tokens(self.demand.expected_output()) * self.gap(load);
                (load.prefill_share + LEAST_PREFILL_SHARE) * seconds * self.speed
                    / (load.decode.slack.answers() + 1) as f64
            }
            _ => 0.0,
        };
        let risk = 0.5 * self.slowness(load).min(1.5).powi(3);
        risk * self.miss + kept_away + self.costs.eviction_of_sessions(load)
    }

    /// For a D that is handed the prompt: the time that takes, and the copy that it keeps.
    pub fn of_handoff(&self, load: &EndpointLoad) -> f64 {
        let work = handoff_work(self.costs.uncached(load));
        let speed = load.decode.learned.handoff_speed.per_second();
        let time = speed.map_or(0.0, |speed| work / speed * self.speed);
        time.max(SHORT_PROMPT.into()) + self.costs.eviction_of_sessions(load)
    }

    pub fn outlook(
        &self,
        prefill: &EndpointLoad,
        decode: &EndpointLoad,
        is_decode_full: bool,
    ) -> PairOutlook {
        let held = decode.workload(&self.state.registry).kv;
        let kv = held.saturating_add(self.demand.expected_kv());
        let capacity = capacity(self.state, decode);
        let used = decode.decode.utilisation(kv, capacity, self.target_gap);
        let fullness = (used.unwrap_or(0.0))
            .max(self.costs.session_fill(decode))
            .max(self.slowness(decode));
        PairOutlook {
            is_prefill_busy: self.costs.work_ahead(prefill) > PREFILL_BUSY * self.miss
                || self.answers_made_late(prefill) > BEARABLE,
            is_decode_busy: is_decode_full || fullness > DECODE_BUSY,
            decode_has_history: self.has_history(decode),
        }
    }

    /// The reason for which a P or a D may serve the request whole, given the best `pair`.
    pub fn reason_to_serve_whole(
        &self,
        load: &EndpointLoad,
        pair: PairOutlook,
    ) -> Option<SplitReason> {
        let is_decode = load.target.role == Role::Decode;
        // Leaving a history costs a whole prefill, so there the stall is weighed and not bounded.
        if self.has_history(load) && (is_decode || !pair.decode_has_history) {
            Some(SplitReason::History)
        } else if self.answers_made_late(load) > BEARABLE {
            None
        } else if !is_decode {
            pair.is_decode_busy.then_some(SplitReason::DecodeBusy)
        } else if self.costs.uncached(load) <= SHORT_PROMPT {
            Some(SplitReason::Short)
        } else {
            pair.is_prefill_busy.then_some(SplitReason::PrefillBusy)
        }
    }

    /// Why the request is split, given the Ds that can serve alone.
    pub fn reason_to_split<'b>(
        &self,
        decodes: impl Iterator<Item = &'b EndpointLoad>,
    ) -> SplitReason {
        match decodes.min_by_key(|load| self.costs.uncached(load)) {
            None => SplitReason::Required,
            Some(load) if !self.has_history(load) && self.costs.uncached(load) > SHORT_PROMPT => {
                SplitReason::Uncached
            }
            Some(load) if self.answers_made_late(load) > BEARABLE => SplitReason::Stall,
            Some(_) => SplitReason::Load,
        }
    }

    fn has_history(&self, load: &EndpointLoad) -> bool {
        self.costs.uncached(load) <= self.costs.tokens / 2
    }

    fn answers_made_late(&self, load: &EndpointLoad) -> f64 {
        let (ahead, own) = (self.costs.work_ahead(load), self.costs.work_at(load));
        let slack = &load.decode.slack;
        slack.made_late(ahead / self.speed, own / self.speed)
    }

    /// The seconds between the answer's tokens while the endpoint does not prefill.
    fn gap(&self, load: &EndpointLoad) -> f64 {
        let held = match load.target.role {
            Role::Prefill => load.decode.answering_kv + load.decode.starting_kv,
            _ => load.workload(&self.state.registry).kv,
        };
        let kv = held.saturating_add(self.demand.expected_kv());
        load.decode.likely_gap(kv, self.target_gap)
    }

    /// The answer's token gap, prefills included, where 1 is the target.
    fn slowness(&self, load: &EndpointLoad) -> f64 {
        self.gap(load) / (1.0 - load.prefill_share).max(0.05) / self.target_gap
    }
}
