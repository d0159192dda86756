//! Measures each team of Ps and Ds, and moves a movable instance once its [`Balance`] pays for that.

use std::{collections::BTreeMap, mem};

use super::{
    balance::{Balance, Direction, Sides, TeamId, team_of},
    load::endpoint::EndpointLoad,
    select::room::answers_use,
    settings::Split,
    state::SchedulerState,
};
use crate::fleet::{Instance, InstanceId, MoveCause, Role, State};

/// The demand beyond an engine's capacity that a line in front of it stands for, in engines.
const LINE_DEMAND: f64 = 0.5;
/// Sessions should have room to spare: one that is evicted costs a whole prefill.
const SESSION_DEMAND: f64 = 1.15;

pub fn move_roles(state: &mut SchedulerState) {
    let seconds = state.time.now - mem::replace(&mut state.balances.last_tick, state.time.now);
    let mut known = mem::take(&mut state.balances.teams);
    if state.settings.prefill_decode_split == Split::Never || !state.registry.has_movable() {
        return;
    }
    let mut members: BTreeMap<TeamId, Vec<&EndpointLoad>> = BTreeMap::new();
    for load in state.loads.iter() {
        if let Some(team) = team_of(load) {
            members.entry(team).or_default().push(load);
        }
    }
    let (mut balances, mut moves) = (BTreeMap::new(), Vec::new());
    for (id, members) in members {
        let mut balance = known.remove(&id).unwrap_or_default();
        moves.extend(Team { state, members }.follow(&mut balance, seconds));
        balances.insert(id, balance);
    }
    state.balances.teams = balances;
    for (id, to, cause) in moves {
        state.registry.move_role(&id, to, cause, state.time.instant);
    }
}

struct Team<'a> {
    state: &'a SchedulerState,
    members: Vec<&'a EndpointLoad>,
}

/// What it would cost to move one instance.
#[derive(Default)]
struct Loss {
    cached_tokens: f64,
    /// To compute those again.
    seconds: f64,
    kv: u64,
    endpoints: f64,
}

impl<'a> Team<'a> {
    fn follow(&self, balance: &mut Balance, seconds: f64) -> Option<(InstanceId, Role, MoveCause)> {
        let (state, now) = (self.state, self.state.time.now);
        let target = state.targets.ttft.as_secs_f64();
        let (demand, knows_decode) = self.demand(balance.relief_share());
        balance.add_sample(demand, seconds, state.targets);
        if state.balances.is_follower || !self.is_settled() {
            balance.forget_evidence();
            return None;
        }
        let engines = Sides {
            prefill: self.active(Role::Prefill).count() as f64,
            decode: self.active(Role::Decode).count() as f64,
        };
        for direction @ Direction { from, to } in Direction::BOTH {
            let is_known = knows_decode || to == Role::Decode || engines[to] == 0.0;
            let gain = balance.gain(engines, direction, 1.0) * f64::from(is_known);
            let surplus = balance.add_evidence(to, gain, seconds, now, target);
            if surplus <= 0.0 {
                continue;
            }
            let Some((id, loss)) = self.cheapest_to_move(from) else {
                balance.forget_evidence();
                continue;
            };
            // A team that has lost a whole side serves nobody, whatever it has cached.
            let is_paid = engines[to] == 0.0 || surplus * engines.prefill.max(1.0) >= loss.seconds;
            if is_paid && balance.gain(engines, direction, loss.endpoints) > 0.0 {
                balance.note_move(to, now, target);
                let cause = MoveCause {
                    reason: describe(balance.recent_demand, engines, to),
                    cached_tokens_lost: loss.cached_tokens as u64,
                };
                return Some((id.clone(), to, cause));
            }
        }
        None
    }

    fn state_of(&self, load: &EndpointLoad) -> Option<State> {
        Some(self.state.registry.endpoint(load.key)?.state())
    }

    fn active(&self, role: Role) -> impl Iterator<Item = &'a EndpointLoad> {
        let members = self.members.iter().copied();
        members.filter(move |load| {
            load.target.role == role && self.state_of(load) == Some(State::Active)
        })
    }

    /// One engine moves at a time, and none after a failed switch, which the next may fail too.
    fn is_settled(&self) -> bool {
        let is_between_roles =
            |one: &Instance| one.switching_to().is_some() || one.failed_switch().is_some();
        self.members.iter().all(|load| {
            let instance = self.state.registry.instance(&load.target.instance);
            self.state_of(load) != Some(State::Pending) && !instance.is_some_and(is_between_roles)
        })
    }

    /// The engines that each side needs just now, and whether the decode side could be measured.
    fn demand(&self, relief_share: f64) -> (Sides, bool) {
        let (state, targets) = (self.state, self.state.targets);
        let (mut demand, mut sessions, mut knows_decode) = (Sides::default(), 0.0, true);
        for load in &self.members {
            let busy = f64::from(load.backlog.has_run_since(state.time.now));
            let speed = load.backlog.speed().per_second().unwrap_or(f64::INFINITY);
            let behind = load.line.on_time_work() / speed / targets.ttft.as_secs_f64().max(1e-9);
            let prefills = busy + LINE_DEMAND * behind.min(1.0);
            let for_prefill_side = match load.target.role {
                Role::Prefill => 1.0,
                _ => relief_share,
            };
            demand.prefill += prefills * for_prefill_side;
            demand.decode += prefills * (1.0 - for_prefill_side);

            let answers = answers_use(self.state, load);
            knows_decode &= answers.is_some();
            demand.decode += answers.unwrap_or(0.0).min(2.0) * (1.0 - busy);
            let first_in_line = load.line.heads().next();
            if first_in_line.is_some_and(|(_, needed)| needed.prefill_work.is_none()) {
                demand.decode += LINE_DEMAND;
            }
            if self.serves_whole(load) {
                sessions += SESSION_DEMAND
                    * state
                        .affinity
                        .index
                        .session_demand(load.key.slot(), Some(speed));
            }
        }
        demand.decode = demand.decode.max(sessions);
        (demand, knows_decode)
    }

    fn serves_whole(&self, load: &EndpointLoad) -> bool {
        self.state.settings.weighs_splits() && load.target.serves_alone()
    }

    /// It is never the last in its role for one of its models.
    fn cheapest_to_move(&self, from: Role) -> Option<(&'a InstanceId, Loss)> {
        let (registry, index) = (&self.state.registry, &self.state.affinity.index);
        let mut losses: BTreeMap<&InstanceId, Loss> = BTreeMap::new();
        for load in self.active(from) {
            let loss = losses.entry(&load.target.instance).or_default();
            // An engine that serves whole requests goes on using its cache in either role.
            if !self.serves_whole(load) {
                let lost = index.tokens(load.key.slot()) as f64 * load.hit_share;
                loss.cached_tokens += lost;
                loss.seconds += lost / load.backlog.speed().per_second().unwrap_or(f64::INFINITY);
            }
            loss.kv = loss.kv.saturating_add(load.workload(registry).kv);
            loss.endpoints += 1.0;
        }
        let mut cheapest_first = Vec::from_iter(losses);
        cheapest_first.sort_by_key(|(_, loss)| (loss.cached_tokens as u64, loss.kv));
        cheapest_first.into_iter().find(|&(id, _)| {
            let others = || self.active(from).filter(|load| load.target.instance != *id);
            let own = self.active(from).filter(|load| load.target.instance == *id);
            let mut models = own.flat_map(|load| &load.target.models);
            registry
                .instance(id)
                .is_some_and(|one| registry.is_movable(one))
                && models.all(|model| others().any(|other| other.target.serves(model)))
        })
    }
}

fn describe(demand: Sides, engines: Sides, to: Role) -> String {
    if engines[to] == 0.0 {
        return format!("no {to} instance was active");
    }
    let [prefill, decode] =
        [Role::Prefill, Role::Decode].map(|role| 100.0 * demand[role] / engines[role]);
    format!("prefill was {prefill:.0}% busy, and decode {decode:.0}%")
}
