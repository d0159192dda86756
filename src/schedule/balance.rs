//! The evidence that a team of Ps and Ds would do better with one engine on the other side.
//!
//! Each side's demand is counted in whole engines. A move gains what it takes off the busier side,
//! and the gain adds up over time: a large imbalance pays for a move soon, and a small one never.
//! Times are in targets for the first token, so the rules hold on any hardware.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::{config::LatencyTargets, load::endpoint::EndpointLoad, order::BaseModelId};
use crate::{fleet::Role, protocol::Protocol};

/// How long demand is averaged over: to see that a side needs an engine, and that it can spare one.
const RECENT: f64 = 2.0;
const USUAL: f64 = 24.0;
/// The side that gives an engine up should have this much more than it has needed.
const SPARE_MARGIN: f64 = 1.1;
/// Busy Ps make only the longest prompts late, while full Ds hold up every request.
const PREFILL_WEIGHT: f64 = 0.75;
/// A smaller gain counts as none.
const LEAST_GAIN: f64 = 0.03;
/// The gain over time that pays for a move, apart from its cache.
const MOVE_PRICE: f64 = 0.2;
/// A move that undoes one as recent as this costs [`REVERSAL_FACTOR`] times as much as that one.
const REVERSAL_WITHIN: f64 = 30.0;
const REVERSAL_FACTOR: f64 = 3.0;
const MOST_REVERSALS: i32 = 6;

/// Names the Ps and Ds that can pair with each other.
pub type TeamId = (BaseModelId, Protocol, Option<Arc<str>>);

pub fn team_of(load: &EndpointLoad) -> Option<TeamId> {
    let target = &load.target;
    target.role.opposite()?;
    Some((load.base_model, target.protocol?, target.group.clone()))
}

/// A figure for the Ps and one for the Ds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sides {
    pub prefill: f64,
    pub decode: f64,
}

impl Sides {
    fn move_towards(&mut self, other: Self, weight: f64) {
        self.prefill += (other.prefill - self.prefill) * weight;
        self.decode += (other.decode - self.decode) * weight;
    }
}

impl Index<Role> for Sides {
    type Output = f64;

    fn index(&self, role: Role) -> &f64 {
        match role {
            Role::Prefill => &self.prefill,
            _ => &self.decode,
        }
    }
}

impl IndexMut<Role> for Sides {
    fn index_mut(&mut self, role: Role) -> &mut f64 {
        match role {
            Role::Prefill => &mut self.prefill,
            _ => &mut self.decode,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Direction {
    pub from: Role,
    pub to: Role,
}

impl Direction {
    pub const BOTH: [Self; 2] = [
        Self {
            from: Role::Decode,
            to: Role::Prefill,
        },
        Self {
            from: Role::Prefill,
            to: Role::Decode,
        },
    ];
}

#[derive(Debug, Default)]
pub struct Balances {
    pub teams: BTreeMap<TeamId, Balance>,
    /// Set while another replica decides.
    pub is_follower: bool,
    pub last_tick: f64,
}

impl Balances {
    /// A prefill on a D is the Ps' demand only if it `is_relief` for them.
    pub fn note_prefill(&mut self, load: &EndpointLoad, work: f64, is_relief: bool) {
        if load.target.role == Role::Decode
            && let Some(balance) = team_of(load).and_then(|team| self.teams.get_mut(&team))
        {
            const KEEP: f64 = 1.0 - 1.0 / 32.0;
            balance.relief_work = balance.relief_work * KEEP + work * f64::from(is_relief);
            balance.work_on_decodes = balance.work_on_decodes * KEEP + work;
        }
    }
}

#[derive(Debug, Default)]
pub struct Balance {
    pub recent_demand: Sides,
    usual_demand: Sides,
    /// The weight of the samples in `usual_demand`, which is low soon after the start.
    usual_weight: f64,
    /// The gain so far of a move to each side, in seconds.
    evidence: Sides,
    relief_work: f64,
    work_on_decodes: f64,
    last_move: Option<(Role, f64)>,
    /// How many moves in a row have undone the one before.
    reversals: i32,
}

impl Balance {
    /// The share of the Ds' prefills that they did because the Ps were too busy.
    pub fn relief_share(&self) -> f64 {
        self.relief_work / self.work_on_decodes.max(f64::MIN_POSITIVE)
    }

    pub fn add_sample(&mut self, demand: Sides, seconds: f64, targets: LatencyTargets) {
        self.recent_demand
            .move_towards(demand, targets.weight_of(seconds, RECENT));
        let weight = targets.weight_of(seconds, USUAL);
        self.usual_weight += (1.0 - self.usual_weight) * weight;
        self.usual_demand
            .move_towards(demand, weight / self.usual_weight.max(f64::MIN_POSITIVE));
    }

    /// What moving `size` of these `engines` would gain, from 1 down.
    pub fn gain(&self, engines: Sides, Direction { from, to }: Direction, size: f64) -> f64 {
        let (mut demand, mut after) = (self.recent_demand, engines);
        demand[from] = demand[from].max(self.usual_demand[from]) * SPARE_MARGIN;
        (after[from], after[to]) = (after[from] - size, after[to] + size);
        // Requests are seldom late until a side is nearly full.
        let strain = |engines: Sides| {
            let prefill = PREFILL_WEIGHT * demand.prefill / engines.prefill;
            prefill.max(demand.decode / engines.decode).min(2.0).powi(3)
        };
        if after[from] < 1.0 {
            0.0
        } else if engines[to] == 0.0 {
            1.0
        } else {
            (strain(engines) - strain(after)).min(1.0)
        }
    }

    /// Returns the seconds of gain beyond the price of a move, which are left to pay for its cache.
    pub fn add_evidence(
        &mut self,
        to: Role,
        gain: f64,
        seconds: f64,
        now: f64,
        target: f64,
    ) -> f64 {
        self.evidence[to] = (self.evidence[to] + (gain - LEAST_GAIN) * seconds).max(0.0);
        let reversals = self.reversals_after(to, now, target);
        self.evidence[to] - MOVE_PRICE * target * REVERSAL_FACTOR.powi(reversals)
    }

    pub fn forget_evidence(&mut self) {
        self.evidence = Sides::default();
    }

    pub fn note_move(&mut self, to: Role, now: f64, target: f64) {
        self.reversals = self.reversals_after(to, now, target);
        self.last_move = Some((to, now));
        self.forget_evidence();
    }

    fn reversals_after(&self, to: Role, now: f64, target: f64) -> i32 {
        let within = REVERSAL_WITHIN * target * 2f64.powi(self.reversals);
        match self.last_move {
            Some((last, at)) if last != to && now - at < within => {
                (self.reversals + 1).min(MOST_REVERSALS)
            }
            _ => 0,
        }
    }
}
