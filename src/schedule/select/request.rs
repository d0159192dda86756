//! Chooses a request's P and D, or the endpoint that serves it alone, or the one to wait for.

use super::{
    candidates::Candidates,
    elastic::{PairOutlook, TargetCosts},
    pick::{Fit, Pick},
    pins::check_pin,
    selection::{Route, Selection},
    split::{SHORT_PROMPT, SplitReason},
};
use crate::{
    fleet::{Endpoint, EndpointKey, Role, State},
    protocol::Protocol,
    schedule::{
        demand::{Claim, Demand, Refusal, Shape},
        load::{endpoint::EndpointLoad, line::RoomNeeded},
        prefix::matches::Matches,
        settings::Split,
        state::SchedulerState,
    },
};

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub first: EndpointKey,
    pub decode: Option<(EndpointKey, Protocol)>,
    pub reason: &'static str,
    pub split_reason: SplitReason,
    pub evicts_sessions: bool,
}

pub enum Decision {
    Go(Choice),
    WaitFor(EndpointKey, RoomNeeded),
}

/// How much of a large fleet is scored.
#[derive(Clone, Copy)]
pub enum Scope {
    Whole,
    /// With the endpoint whose line the request is in.
    Shortlist(Option<EndpointKey>),
}

/// `matches` says how much of the prompt each endpoint has cached.
pub fn select(
    state: &SchedulerState,
    demand: &Demand,
    matches: &Matches,
    claim: Claim,
    scope: Scope,
) -> Result<Decision, Refusal> {
    if let Shape::At(first) = demand.shape {
        return match state.registry.endpoint(first).map(Endpoint::state) {
            None | Some(State::Pending | State::Unhealthy) => Err(Refusal::Unsuitable),
            Some(_) => Ok(Decision::Go(Choice {
                first,
                decode: None,
                reason: "pinned",
                split_reason: SplitReason::Required,
                evicts_sessions: false,
            })),
        };
    }
    let model = state.models.runnable(Some(&demand.model))?;
    for (role, id) in demand.pins.iter() {
        let split = state.settings.prefill_decode_split;
        check_pin(&state.registry, split, &demand.model, role, id)?;
    }
    let sessions = &state.affinity.sessions;
    let selection = Selection {
        state,
        model,
        demand,
        matches,
        key: claim.key,
        is_paced: state.settings.policy.rules().predicts_prefills || claim.is_contested(),
        session: demand.session.and_then(|id| sessions.peek(&id).copied()),
    };
    if let Scope::Shortlist(waits_for) = scope
        && let Some(model) = &selection.shortlist(waits_for)
    {
        let short = Selection { model, ..selection };
        // Few endpoints may have a long enough context, say.
        if let Ok((route, reason)) = short.choose()
            && route.first.fit.objections() == (0, 0)
        {
            return Ok(short.decide(route, reason));
        }
    }
    let (route, reason) = selection.choose()?;
    Ok(selection.decide(route, reason))
}

impl<'a> Selection<'a> {
    fn choose(&self) -> Result<(Route<'a>, SplitReason), Refusal> {
        let Self { state, demand, .. } = self;
        let may_weigh =
            state.settings.weighs_splits() && demand.shape == Shape::Any && demand.pins.is_empty();
        match self.model.prefill_speed.per_second().filter(|_| may_weigh) {
            Some(speed) => self.weigh(speed),
            None => self.follow_setting(),
        }
    }

    /// Takes the first list of candidates, in the setting's order, that has nothing against it.
    fn follow_setting(&self) -> Result<(Route<'a>, SplitReason), Refusal> {
        let decodes = self.partners(None);
        let mut best: Option<Route> = None;
        for candidates in self.first_leg_candidates().into_iter().flatten() {
            let costs = self.cost_model(candidates.list.iter());
            let route = self.best_route(candidates, &decodes, &costs, None, |_| true);
            let routes = best.into_iter().chain(route);
            best = routes.min_by_key(|route| route.first.fit.objections());
            if best.is_some_and(|route| route.first.fit.objections() == (0, 0)) {
                break;
            }
        }
        let route = best.ok_or_else(|| self.refusal())?;
        Ok((route, self.reason_by_setting(route)))
    }

    /// Compares the best pair or hybrid with the best P or D that has a reason to serve whole.
    fn weigh(&self, speed: f64) -> Result<(Route<'a>, SplitReason), Refusal> {
        let (model, loads) = (self.model, &self.state.loads);
        let load_of = |pick: Pick| &loads[pick.candidate().key];
        let costs = self.cost_model(model.main.list.iter().chain(&*model.whole.list));
        let targets = TargetCosts::new(self.state, self.demand, &costs, speed);
        let decodes = self.partners(Some(&targets));
        let usual = self.best_route(&model.main, &decodes, &costs, Some(&targets), |_| true);

        let usable = usual.filter(|route| route.first.fit.objections() == (0, 0));
        let outlook = match usable.map(|route| (route.first, route.decode)) {
            Some((prefill, Some((decode, _)))) => {
                targets.outlook(load_of(prefill), load_of(decode), decode.fit.is_full)
            }
            Some((_hybrid, None)) => PairOutlook::default(),
            None => PairOutlook::NO_PAIR,
        };
        let reason_for = |load: &EndpointLoad| targets.reason_to_serve_whole(load, outlook);
        let has_reason = |load: &EndpointLoad| reason_for(load).is_some();
        let whole = self.best_route(&model.whole, &[], &costs, Some(&targets), has_reason);

        // Both kinds of route follow a session, so only their costs tell which serves it better.
        let merit = |route: &Route| Fit {
            leaves_session: false,
            ..route.first.fit
        };
        Ok(match (usual, whole) {
            (usual, Some(whole)) if usual.is_none_or(|usual| merit(&whole) < merit(&usual)) => {
                let reason = reason_for(load_of(whole.first)).filter(|_| usable.is_some());
                (whole, reason.unwrap_or(SplitReason::NoPair))
            }
            (Some(route), _) if route.decode.is_some() => {
                let all = model.whole.list.iter().map(|one| &loads[one.key]);
                let decodes = all.filter(|load| load.target.role == Role::Decode);
                (route, targets.reason_to_split(decodes))
            }
            (Some(route), _) => (route, self.reason_by_setting(route)),
            (None, _) => return self.follow_setting(),
        })
    }

    fn decide(&self, route: Route, split_reason: SplitReason) -> Decision {
        let Route {
            first,
            needed,
            decode,
        } = route;
        match decode {
            Some((decode, _)) if decode.fit.is_full => {
                Decision::WaitFor(decode.candidate().key, self.room_needed(None, true))
            }
            _ if first.fit.must_wait
                || (first.fit.evicts_sessions && !self.may_evict_sessions()) =>
            {
                Decision::WaitFor(first.candidate().key, needed)
            }
            _ => Decision::Go(Choice {
                reason: self.reason(first),
                split_reason,
                evicts_sessions: first.fit.evicts_sessions,
                first: first.take(),
                decode: decode.map(|(decode, protocol)| (decode.take(), protocol)),
            }),
        }
    }

    /// Where the request may start, in order of preference.
    fn first_leg_candidates(&self) -> [Option<&'a Candidates>; 3] {
        let model = self.model;
        let is_short = self.demand.prompt.tokens() <= SHORT_PROMPT;
        let (main, unsplit) = (Some(&model.main), Some(&model.unsplit));
        let pins_a_leg = self.demand.pins.prefill.is_some() || self.demand.pins.decode.is_some();
        match (self.demand.shape, self.state.settings.prefill_decode_split) {
            (Shape::Any, Split::Always) => [main, None, None],
            (Shape::Any, Split::Auto) if !is_short => [main, unsplit, None],
            (Shape::Any, Split::Elastic) if !is_short || pins_a_leg => {
                [main, unsplit, Some(&model.whole)]
            }
            (Shape::Any, Split::Auto | Split::Never) => [unsplit, main, None],
            (Shape::Any, Split::Elastic) => [unsplit, main, Some(&model.whole)],
            (Shape::OneLeg, _) => [&model.hybrids, &model.prefills, &model.decodes].map(Some),
            (Shape::Alone | Shape::At(_), _) => {
                [&model.hybrids, &model.decodes, &model.prefills].map(Some)
            }
        }
    }

    fn reason_by_setting(&self, route: Route) -> SplitReason {
        let target = &self.state.loads[route.first.candidate().key].target;
        let is_short = self.demand.prompt.tokens() <= SHORT_PROMPT;
        match (self.state.settings.prefill_decode_split, route.decode) {
            _ if !self.demand.pins.is_empty() => SplitReason::Pinned,
            _ if self.demand.shape != Shape::Any => SplitReason::Required,
            (_, None) if target.role == Role::Hybrid => SplitReason::Hybrid,
            (Split::Always, Some(_)) | (Split::Never, None) => SplitReason::Setting,
            (Split::Auto | Split::Elastic, Some(_)) if !is_short && target.serves_alone() => {
                SplitReason::Uncached
            }
            (_, Some(_)) => SplitReason::Required,
            (Split::Auto | Split::Elastic, None) if is_short => SplitReason::Short,
            (_, None) => SplitReason::NoPair,
        }
    }

    fn reason(&self, first: Pick) -> &'static str {
        let key = first.candidate().key;
        if !self.demand.pins.is_empty() {
            "pinned"
        } else if !first.fit.leaves_session && self.session.is_some() {
            "session"
        } else {
            (self.state.settings.policy.rules().reason)(self.matches.at(key.slot()))
        }
    }

    /// Why no candidate was allowed.
    fn refusal(&self) -> Refusal {
        let pins = &self.demand.pins;
        match pins.iter().next() {
            Some((role, _)) => Refusal::BadPin {
                role,
                why: "cannot serve this request, alone or in a pair",
                transient: self.demand.shape == Shape::Any
                    && self.model.groups.is_empty()
                    && pins.iter().count() == 1,
            },
            None => Refusal::Unsuitable,
        }
    }
}
