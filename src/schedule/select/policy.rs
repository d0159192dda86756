//! The policies. Everything in which one differs from another is in its [`Rules`].

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::cost::{Contender, CostModel, MISS_WEIGHT_BUSY};
use crate::fleet::{Role, Workload};

/// The prefill work that one token of KV is worth, on an endpoint that decodes.
const WORK_PER_KV: f64 = 0.05;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr,
)]
#[serde(into = "&'static str", try_from = "String")]
#[strum(serialize_all = "kebab-case")]
pub enum Policy {
    RoundRobin,
    LoadBalance,
    #[default]
    CacheAware,
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::RoundRobin, Self::LoadBalance, Self::CacheAware];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub(in crate::schedule) fn rules(self) -> &'static Rules {
        match self {
            Self::RoundRobin => &ROUND_ROBIN,
            Self::LoadBalance => &LOAD_BALANCE,
            Self::CacheAware => &CACHE_AWARE,
        }
    }
}

/// The least cost wins, and equal costs take turns. Costs are asked under the scheduler's lock, once
/// for each candidate.
pub struct Rules {
    /// Whether prompts are hashed and looked up in the prefix index.
    pub reads_prefixes: bool,
    /// Whether it goes by what it has learned of the endpoints: it schedules to the targets, holds
    /// requests for busy engines, avoids stalled ones, and may ask for [`CostModel::prefill_cost`].
    pub predicts_prefills: bool,
    /// Whether every endpoint must get its turn, however large the fleet.
    pub takes_turns: bool,
    /// The policy for a request that generates nothing.
    pub without_output: Policy,
    /// The cost of a P, or of an endpoint that serves the request alone.
    pub first_leg_cost: fn(&CostModel, &Contender) -> f64,
    /// The cost of a D, which a pair adds to its P's.
    pub decode_cost: fn(Workload) -> f64,
    /// The cost of an E, given the tokens of media that it has not seen.
    pub encode_cost: fn(Workload, u32) -> f64,
    /// The `reason` in a request's record, given the tokens that its endpoint has cached.
    pub reason: fn(u32) -> &'static str,
}

const ROUND_ROBIN: Rules = Rules {
    reads_prefixes: false,
    predicts_prefills: false,
    takes_turns: true,
    without_output: Policy::RoundRobin,
    first_leg_cost: |_, _| 0.0,
    decode_cost: |_| 0.0,
    encode_cost: |_, _| 0.0,
    reason: |_| "turn",
};

const LOAD_BALANCE: Rules = Rules {
    reads_prefixes: false,
    predicts_prefills: false,
    takes_turns: false,
    without_output: Policy::LoadBalance,
    first_leg_cost: |_, endpoint| match endpoint.load.target.role {
        // A P's `kv` is overstated while answers are not streamed, so it is left out.
        Role::Encode | Role::Prefill => endpoint.workload.tokens as f64,
        Role::Decode | Role::Hybrid => tokens_and_kv(endpoint.workload),
    },
    decode_cost: tokens_and_kv,
    encode_cost: tokens_and_unseen_media,
    reason: |_| "load",
};

const CACHE_AWARE: Rules = Rules {
    reads_prefixes: true,
    predicts_prefills: true,
    takes_turns: false,
    without_output: Policy::LoadBalance,
    first_leg_cost: |model, endpoint| {
        let decodes_too = f64::from(!endpoint.hands_off);
        model.prefill_cost(endpoint) + decodes_too * kv_as_work(endpoint.workload)
    },
    decode_cost: kv_as_work,
    encode_cost: tokens_and_unseen_media,
    reason: |cached| if cached > 0 { "cache" } else { "load" },
};

pub fn tokens_and_kv(workload: Workload) -> f64 {
    workload.tokens as f64 + workload.kv as f64
}

fn tokens_and_unseen_media(workload: Workload, unseen: u32) -> f64 {
    workload.tokens as f64 + MISS_WEIGHT_BUSY * f64::from(unseen)
}

fn kv_as_work(workload: Workload) -> f64 {
    workload.kv as f64 * WORK_PER_KV
}
