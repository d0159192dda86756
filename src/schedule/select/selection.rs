//! Scores one request against lists of candidates.

use smallvec::SmallVec;

use super::{
    candidates::{Candidate, Candidates, ServedModel},
    cost::{Contender, CostModel, FleetSummary},
    elastic::TargetCosts,
    partners::Partners,
    pick::{Fit, Pick},
    policy::Rules,
    room::{can_hold, has_room, is_within_caps},
};
use crate::{
    fleet::Role,
    protocol::Protocol,
    schedule::{
        demand::{Demand, Shape},
        load::{endpoint::EndpointLoad, line::RoomNeeded},
        order::{QueueKey, longest_yield},
        prefix::{affinity::SessionHome, matches::Matches},
        state::SchedulerState,
    },
};

#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub state: &'a SchedulerState,
    pub model: &'a ServedModel,
    pub demand: &'a Demand,
    pub matches: &'a Matches,
    pub key: QueueKey,
    /// Competing tenants have to meet in the queue, whatever the policy.
    pub is_paced: bool,
    pub session: Option<SessionHome>,
}

/// The best first leg among some candidates, with its D if it hands off.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub first: Pick<'a>,
    pub needed: RoomNeeded,
    pub decode: Option<(Pick<'a>, Protocol)>,
}

impl<'a> Selection<'a> {
    /// The Ds of each group.
    pub fn partners(&self, targets: Option<&TargetCosts>) -> SmallVec<[Partners<'a>; 4]> {
        let groups = self.model.groups.iter();
        groups
            .filter(|_| self.demand.shape == Shape::Any)
            .map(|group| {
                Partners::among(&group.decodes, self.state, self.demand, |one| {
                    self.decode_fit(one, targets)
                })
            })
            .collect()
    }

    fn decode_fit(&self, candidate: Candidate, targets: Option<&TargetCosts>) -> Option<Fit> {
        let Self { state, demand, .. } = *self;
        let (rules, load) = (state.settings.policy.rules(), &state.loads[candidate.key]);
        let needed = self.room_needed(None, true);
        let mut workload = load.workload(&state.registry);
        if rules.predicts_prefills {
            workload.kv = load.decode.weighed(workload.kv, needed.kv);
        }
        let cost = (rules.decode_cost)(workload)
            + targets.map_or(0.0, |costs| costs.of_handoff(load) + costs.of_answer(load));
        let is_allowed = demand.allows(&load.target, Some(Role::Prefill));
        is_allowed.then(|| Fit {
            overflow: demand.overflow(&load.target, false),
            is_full: !has_room(state, load, needed, self.key),
            evicts_sessions: targets.is_some() && self.would_evict_sessions(load),
            is_warming_up: rules.predicts_prefills && load.decode.is_warming_up(workload.requests),
            ..Fit::of(&state.registry, load, &demand.avoid, cost)
        })
    }

    fn rules(&self) -> &'static Rules {
        let rules = self.state.settings.policy.rules();
        match self.demand.shape {
            Shape::OneLeg => rules.without_output.rules(),
            _ => rules,
        }
    }

    pub fn cost_model(&self, candidates: impl Iterator<Item = &'a Candidate>) -> CostModel<'a> {
        let (index, now) = (&self.state.affinity.index, self.state.time.now);
        let fleet = match self.rules().predicts_prefills || self.session.is_some() {
            true => FleetSummary::of(candidates.map(|&one| self.contender(one)), index, now),
            false => FleetSummary::default(),
        };
        CostModel {
            index,
            matches: self.matches,
            tokens: self.demand.prompt.tokens(),
            key: self.key,
            now,
            fleet,
        }
    }

    /// `decodes` has the Ds of each group. A P's fit includes that of its best partner.
    pub fn best_route(
        &self,
        candidates: &'a Candidates,
        decodes: &[Partners<'a>],
        costs: &CostModel,
        targets: Option<&TargetCosts>,
        is_eligible: impl Fn(&EndpointLoad) -> bool,
    ) -> Option<Route<'a>> {
        let (Self { state, demand, .. }, rules) = (*self, self.rules());
        let needed_at = |Candidate { key, group }| {
            self.room_needed(Some(costs.work_at(&state.loads[key])), group.is_none())
        };

        let first = Pick::best(candidates, |candidate| {
            let partner = match candidate.group {
                Some(group) => decodes[group].best_for(candidate.key)?.fit,
                None => Fit::default(),
            };
            let contender = self.contender(candidate);
            let load = contender.load;
            if !demand.allows(&load.target, candidate.group.map(|_| Role::Decode))
                || !is_eligible(load)
            {
                return None;
            }
            let needed = needed_at(candidate);
            let cost = (rules.first_leg_cost)(costs, &contender)
                + targets.map_or(0.0, |costs| match needed.answers {
                    true => costs.of_prefill(load) + costs.of_answer(load),
                    false => costs.of_prefill(load),
                });
            let own = Fit::of(&state.registry, load, &demand.avoid, cost);
            let must_wait =
                demand.shape != Shape::OneLeg && !has_room(state, load, needed, self.key);
            // There is no telling when a full hybrid has room, but leaving its cache has a price too.
            let waits_for_cache = || {
                let waited = costs.now - state.time.seconds_at(demand.arrived);
                let patience = costs
                    .worth_of_cache(load)
                    .min(longest_yield(state.max_wait));
                waited < patience && is_within_caps(state, load, needed)
            };
            let opens_soon = || {
                self.is_paced
                    && load.backlog.is_predictable(costs.now)
                    && (contender.hands_off
                        || can_hold(state, load, needed, self.key.tenant)
                        || waits_for_cache())
            };
            Some(Fit {
                overflow: partner
                    .overflow
                    .max(demand.overflow(&load.target, contender.hands_off)),
                last_resort: own.last_resort + partner.last_resort,
                is_full: partner.is_full || (must_wait && !opens_soon()),
                is_stalled: rules.predicts_prefills && load.backlog.is_stalled(costs.now),
                evicts_sessions: partner.evicts_sessions || self.would_evict_sessions(load),
                is_warming_up: partner.is_warming_up
                    || (rules.predicts_prefills
                        && needed.answers
                        && load.decode.is_warming_up(contender.workload.requests)),
                leaves_session: self.session.is_some()
                    && !(self.is_home(candidate) && costs.lets_session_stay(&contender)),
                cost: own.cost + partner.cost,
                must_wait,
            })
        })?;
        let Candidate { key, group } = first.candidate();
        let partner = |group: usize| {
            let protocol = self.model.groups[group].protocol;
            Some((decodes[group].best_for(key)?, protocol))
        };
        Some(Route {
            first,
            needed: needed_at(first.candidate()),
            decode: group.and_then(partner),
        })
    }

    fn contender(&self, candidate: Candidate) -> Contender<'a> {
        let load = &self.state.loads[candidate.key];
        Contender {
            load,
            workload: load.workload(&self.state.registry),
            hands_off: candidate.group.is_some(),
        }
    }

    pub fn room_needed(&self, prefill_work: Option<f64>, answers: bool) -> RoomNeeded {
        RoomNeeded {
            prefill_work,
            kv: self.demand.expected_kv(),
            answers,
            is_paced: self.is_paced,
        }
    }
}
