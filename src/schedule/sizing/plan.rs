//! Divides each role's size between its pools, and picks the engines that can go.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::size::Size;
use crate::{
    fleet::{Instance, InstanceId, MoveCause, Role, State},
    schedule::{scheduler::Scheduler, settings::Split, state::SchedulerState},
};

/// A pool as it stands.
#[derive(Clone, Debug)]
pub struct PoolState {
    pub model: Arc<str>,
    pub role: Role,
    pub min: usize,
    pub max: usize,
    pub idle_after: Duration,
    /// Its engines that are starting or running, and are meant to stay.
    pub members: Vec<InstanceId>,
    /// Those that may still serve, but are about to end.
    pub leaving: Vec<InstanceId>,
    /// Whether only the last of `members` can be removed, as in a StatefulSet.
    pub shrinks_from_the_end: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolPlan {
    pub wanted: usize,
    /// The members to drain and stop.
    pub surplus: Vec<InstanceId>,
    pub reason: String,
}

/// The instances of one model in one role.
#[derive(Default)]
struct Side {
    count: usize,
    /// Those that belong to pools, each with its pool. The one that matters least is first.
    members: VecDeque<(usize, InstanceId)>,
}

impl Scheduler {
    /// A plan for each pool. Under `elastic`, it may first move a spare engine to another role.
    pub fn plan_pools(&self, pools: &[PoolState]) -> Vec<PoolPlan> {
        self.0.change(|state, _| {
            let unchanged = |pool: &PoolState| PoolPlan {
                wanted: pool.members.len(),
                ..PoolPlan::default()
            };
            let mut plans = Vec::from_iter(pools.iter().map(unchanged));
            for model in BTreeSet::from_iter(pools.iter().map(|pool| &pool.model)) {
                let mut planner = Planner {
                    model,
                    pools,
                    plans: &mut plans,
                    sides: BTreeMap::new(),
                    state,
                };
                planner.plan();
            }
            plans
        })
    }
}

struct Planner<'a> {
    state: &'a mut SchedulerState,
    model: &'a Arc<str>,
    pools: &'a [PoolState],
    plans: &'a mut [PoolPlan],
    sides: BTreeMap<Role, Side>,
}

impl<'a> Planner<'a> {
    fn own_pools(&self) -> impl Iterator<Item = (usize, &'a PoolState)> + use<'a> {
        let model = self.model;
        (self.pools.iter().enumerate()).filter(move |(_, pool)| pool.model == *model)
    }

    fn plan(&mut self) {
        self.count_sides();
        if self.state.settings.prefill_decode_split == Split::Elastic && self.move_a_spare() {
            self.count_sides();
        }
        let reasons = Role::ALL.map(|role| self.describe(role));
        for (at, pool) in self.own_pools() {
            let (least, most) = self.limits(pool);
            while self.plans[at].wanted > most && self.remove(|from, _| from == at) {}
            let missing = least.saturating_sub(self.plans[at].wanted);
            self.plans[at].wanted += missing;
            self.sides.entry(pool.role).or_default().count += missing;
        }
        for role in Role::ALL {
            let wanted = self.size(role).wanted(self.count(role));
            for (at, pool) in self.own_pools().filter(|(_, pool)| pool.role == role) {
                let room = self.limits(pool).1.saturating_sub(self.plans[at].wanted);
                let more = wanted.saturating_sub(self.count(role)).min(room);
                self.plans[at].wanted += more;
                self.sides.entry(role).or_default().count += more;
            }
            while self.count(role) > wanted && self.remove(|_, side| side == role) {}
        }
        for (at, pool) in self.own_pools() {
            let (wanted, count) = (self.plans[at].wanted, self.count(pool.role));
            let size = self.size(pool.role);
            let of_role = &reasons[pool.role as usize];
            self.plans[at].reason = if self.is_idle(pool) {
                let idle_after = humantime::format_duration(pool.idle_after);
                match self.last_used() {
                    Some(_) => format!("no request for {idle_after}"),
                    None => "no request yet".to_owned(),
                }
            } else if pool.max == 0 {
                "its max is 0".to_owned()
            } else if wanted == pool.max && count < size.needed {
                format!("at its max, although {of_role}")
            } else if wanted == pool.min && size.wanted(count) < count {
                format!("at its min, although {of_role}")
            } else {
                of_role.clone()
            };
        }
    }

    fn describe(&self, role: Role) -> String {
        let (size, count) = (self.size(role), self.count(role));
        let (load, wanted) = (size.load, size.wanted(count));
        match () {
            () if size == Size::UNKNOWN || role == Role::Encode => {
                "the model has requests".to_owned()
            }
            () if wanted > count && size.expected_load >= load + 0.1 => format!(
                "a {role} load of {load:.1} instances is rising to {:.1}, which needs {wanted}",
                size.expected_load
            ),
            () if wanted > count => format!("a {role} load of {load:.1} instances needs {wanted}"),
            () => format!("a {role} load of {load:.1} instances fits in {wanted}"),
        }
    }

    fn count(&self, role: Role) -> usize {
        self.sides.get(&role).map_or(0, |side| side.count)
    }

    fn size(&self, role: Role) -> Size {
        let sizing = self
            .state
            .sizing
            .models
            .get(&self.state.base_model(self.model));
        let size = sizing.map_or(Size::UNKNOWN, |sizing| sizing.size(role));
        match self.last_used() {
            // Engines that were adopted stay until the pool is idle, and none is added.
            None => Size {
                needed: 0,
                ..Size::UNKNOWN
            },
            Some(_) => size,
        }
    }

    fn last_used(&self) -> Option<f64> {
        let state = &self.state;
        match state.sleepers.count(self.model) {
            0 => {
                state
                    .sizing
                    .models
                    .get(&state.base_model(self.model))?
                    .last_used
            }
            _ => Some(state.time.now),
        }
    }

    fn is_idle(&self, pool: &PoolState) -> bool {
        let idle_for = self.state.time.now - self.last_used().unwrap_or(0.0);
        idle_for >= pool.idle_after.as_secs_f64()
            || (self.last_used().is_none() && pool.members.len() <= pool.min)
    }

    fn limits(&self, pool: &PoolState) -> (usize, usize) {
        match self.is_idle(pool) {
            true => (pool.min, pool.min),
            false => (pool.min, pool.max),
        }
    }

    /// Engines that are starting count, and so do active ones that no pool has launched.
    fn count_sides(&mut self) {
        let registry = &self.state.registry;
        let side_of =
            |instance: &Instance| instance.switching_to().unwrap_or(instance.serving_as());
        let mut sides: BTreeMap<Role, Side> = BTreeMap::new();
        let mut pooled = BTreeSet::new();
        for (at, pool) in self.own_pools() {
            pooled.extend(pool.members.iter().chain(&pool.leaving));
            for id in &pool.members {
                let instance = registry.instance(id);
                let side = sides
                    .entry(instance.map_or(pool.role, side_of))
                    .or_default();
                side.count +=
                    usize::from(instance.is_none_or(|it| registry.state_of(it) != State::Paused));
                side.members.push_back((at, id.clone()));
            }
        }
        for instance in registry
            .instances()
            .filter(|it| !pooled.contains(&it.spec().id))
        {
            let serves = registry
                .endpoints_of(instance)
                .any(|it| it.target().serves(self.model));
            if serves
                && (registry.state_of(instance) == State::Active
                    || instance.switching_to().is_some())
            {
                sides.entry(side_of(instance)).or_default().count += 1;
            }
        }
        for side in sides.values_mut() {
            (side.members.make_contiguous()).sort_by_cached_key(|(_, id)| self.worth(id));
        }
        self.sides = sides;
    }

    /// Takes out the member that matters least, of those that `is_meant` accepts by pool and role.
    fn remove(&mut self, is_meant: impl Fn(usize, Role) -> bool) -> bool {
        let may_go = |role, (at, id): &(usize, InstanceId)| {
            let (pool, plan) = (&self.pools[*at], &self.plans[*at]);
            let last = || pool.members.iter().nth_back(plan.surplus.len());
            is_meant(*at, role)
                && plan.wanted > pool.min
                && (!pool.shrinks_from_the_end || last() == Some(id))
        };
        let firsts = self.sides.iter().filter_map(|(&role, side)| {
            let place = side.members.iter().position(|it| may_go(role, it))?;
            Some((role, place, side.members[place].clone()))
        });
        let Some((role, place, (at, id))) = firsts.min_by_key(|(.., (_, id))| self.worth(id))
        else {
            return false;
        };
        let registry = &self.state.registry;
        let is_paused = registry
            .instance(&id)
            .is_some_and(|it| registry.state_of(it) == State::Paused);
        let side = self.sides.entry(role).or_default();
        side.members.remove(place);
        side.count -= usize::from(!is_paused);
        self.plans[at].wanted -= 1;
        self.plans[at].surplus.push(id);
        true
    }

    /// Whether it serves, the cached tokens that it is likely to be asked for, and the KV that it holds.
    fn worth(&self, id: &str) -> (bool, u64, u64) {
        let (state, registry) = (&*self.state, &self.state.registry);
        let endpoints = registry
            .instance(id)
            .into_iter()
            .flat_map(|it| registry.endpoints_of(it));
        endpoints.fold((false, 0, 0), |(serves, cached, kv), endpoint| {
            let load = &state.loads[endpoint.key()];
            let tokens = state.affinity.index.tokens(load.key.slot()) as f64 * load.hit_share;
            let is_active = endpoint.state() == State::Active;
            (
                serves || is_active,
                cached + tokens as u64,
                kv + endpoint.load().kv,
            )
        })
    }

    /// A move takes no time, and costs no GPU.
    fn move_a_spare(&mut self) -> bool {
        for (from, to) in [(Role::Decode, Role::Prefill), (Role::Prefill, Role::Decode)] {
            let (registry, spare) = (&self.state.registry, self.size(from));
            let in_role = registry.instances().filter(|it| {
                it.serving_as() == from
                    && registry.state_of(it) == State::Active
                    && registry
                        .endpoints_of(it)
                        .any(|it| it.target().serves(self.model))
            });
            let active = Vec::from_iter(in_role);
            let can_spare = spare.enough.is_some_and(|enough| active.len() > enough);
            let movable = active.into_iter().filter(|it| registry.is_movable(it));
            let cheapest = movable
                .map(|it| &it.spec().id)
                .min_by_key(|id| self.worth(id));
            if let Some(id) =
                cheapest.filter(|_| can_spare && self.count(to) < self.size(to).needed)
            {
                let (id, cause) = (id.clone(), MoveCause::because(&self.describe(to)));
                self.state
                    .registry
                    .move_role(&id, to, cause, self.state.time.instant);
                return true;
            }
        }
        false
    }
}
