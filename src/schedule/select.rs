//! Chooses the endpoints for a request, or the one that it should wait for. It changes no load.

use smallvec::SmallVec;

use super::{
    Demand, EncodeDemand, Policy, Refusal, Shape, Split,
    ledger::Ledger,
    policy::{Outlook, Survey, decode_cost, encode_cost, workload},
    pool::{Candidate, Lane, Pool},
    queue::Rank,
    station::{Need, Station},
};
use crate::{
    fleet::{EndpointKey, InstanceId, Role, State, Target},
    protocol::Protocol,
};

/// Under `auto`, a prompt this short costs a D less than a hand-off would.
const SHORT_PROMPT: u32 = 512;

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub first: EndpointKey,
    pub decode: Option<(EndpointKey, Protocol)>,
    pub reason: &'static str,
}

pub(super) enum Decision {
    Go(Choice),
    WaitFor(EndpointKey, Need),
}

/// How well an endpoint suits a request. Less is better, and earlier fields count first.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
struct Fit {
    /// It is to be avoided, or it is on trial and has its one request.
    shunned: u8,
    /// It has no room, and there is no telling when it will.
    is_full: bool,
    is_stalled: bool,
    leaves_session: bool,
    cost: f64,
    must_wait: bool,
}

impl Fit {
    fn of(station: &Station, key: EndpointKey, avoid: &[EndpointKey], cost: f64) -> Self {
        let is_being_tried = station.is_on_trial && station.own.working > 0;
        Self {
            shunned: 2 * u8::from(avoid.contains(&key)) + u8::from(is_being_tried),
            cost,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy)]
struct Pick<'a> {
    lane: &'a Lane,
    at: usize,
    fit: Fit,
}

impl<'a> Pick<'a> {
    /// The best candidate. Among equals, it is the one whose turn comes first.
    fn best(lane: &'a Lane, fit: impl Fn(Candidate) -> Option<Fit>) -> Option<Self> {
        let count = lane.candidates.len();
        let turn = lane.turn.get().checked_rem(count)?;
        let mut best: Option<Self> = None;
        for at in (turn..count).chain(0..turn) {
            if let Some(fit) =
                fit(lane.candidates[at]).filter(|fit| best.is_none_or(|best| *fit < best.fit))
            {
                best = Some(Self { lane, at, fit });
                if fit == Fit::default() {
                    break;
                }
            }
        }
        best
    }

    fn candidate(self) -> Candidate {
        self.lane.candidates[self.at]
    }

    fn take(self) -> EndpointKey {
        self.lane.turn.set(self.at + 1);
        self.candidate().key
    }
}

impl Ledger {
    /// Expects the prompt to have been looked up.
    pub(super) fn select(&self, demand: &Demand, rank: Rank) -> Result<Decision, Refusal> {
        if let Shape::At(first) = demand.shape {
            let is_up = self.registry.endpoint(first).is_some_and(|endpoint| {
                !matches!(endpoint.state(), State::Pending | State::Unhealthy)
            });
            let choice = Choice {
                first,
                decode: None,
                reason: "pinned",
            };
            return is_up
                .then_some(Decision::Go(choice))
                .ok_or(Refusal::Unsuitable);
        }
        let pool = self.pools.runnable(Some(&demand.model))?;
        for (role, id) in demand.pins.iter() {
            self.check_pin(&demand.model, role, id)?;
        }

        let groups = pool.groups.iter().filter(|_| demand.shape == Shape::Any);
        let decodes: SmallVec<[_; 4]> = groups
            .map(|group| self.pick_decode(&group.decodes, demand, rank))
            .collect();
        let mut best: Option<(Pick, Need)> = None;
        for lane in self.lanes(pool, demand).into_iter().flatten() {
            let found = self.pick_first(lane, &decodes, demand, rank);
            best = best
                .into_iter()
                .chain(found)
                .min_by_key(|(pick, _)| pick.fit.shunned);
            if best.is_some_and(|(pick, _)| pick.fit.shunned == 0) {
                break;
            }
        }
        let (first, need) = best.ok_or_else(|| match demand.pins.iter().next() {
            Some((role, _)) => Refusal::BadPin {
                role,
                why: "cannot serve this request, alone or in a pair",
                transient: demand.shape == Shape::Any
                    && pool.groups.is_empty()
                    && demand.pins.iter().count() == 1,
            },
            None => Refusal::Unsuitable,
        })?;

        let group = first.candidate().group;
        let decode = group.and_then(|group| Some((decodes[group]?, pool.groups[group].protocol)));
        Ok(match decode {
            Some((decode, _)) if decode.fit.is_full => {
                Decision::WaitFor(decode.candidate().key, demand.decode_need())
            }
            _ if first.fit.must_wait => Decision::WaitFor(first.candidate().key, need),
            _ => Decision::Go(Choice {
                reason: self.reason(first, demand),
                first: first.take(),
                decode: decode.map(|(decode, protocol)| (decode.take(), protocol)),
            }),
        })
    }

    /// Expects the media to have been looked up.
    pub(super) fn select_encoder(
        &self,
        demand: &EncodeDemand,
        tokens: u32,
    ) -> Result<Option<EndpointKey>, Refusal> {
        if let Some(id) = demand.pin {
            self.check_pin(demand.model, Role::Encode, id)?;
        }
        let pick = Pick::best(
            &self.pools.runnable(Some(demand.model))?.encoders,
            |Candidate { key, .. }| {
                let station = &self.stations[key];
                let unseen = tokens.saturating_sub(self.matches.at(key.slot()));
                let cost = encode_cost(self.settings.policy, station, unseen);
                let is_allowed = demand.pin.is_none_or(|id| *id == station.target.instance);
                is_allowed.then(|| Fit::of(station, key, demand.avoid, cost))
            },
        );
        Ok(pick.map(Pick::take))
    }

    pub(super) fn select_spare_decoder(
        &self,
        model: &str,
        prefill: &Target,
        avoid: EndpointKey,
    ) -> Option<EndpointKey> {
        // A pair ends when its last P leaves, so the partners are sought among every D.
        let pick = Pick::best(
            &self.pools.get(model)?.decodes,
            |Candidate { key, .. }| {
                let station = &self.stations[key];
                let is_partner = key != avoid && station.target.pairing() == prefill.pairing();
                is_partner.then(|| Fit::of(station, key, &[], workload(station)))
            },
        );
        pick.map(|pick| pick.candidate().key)
    }

    /// Whether the caps and the window let a request of this rank start on an endpoint now.
    pub(super) fn admits(&self, station: &Station, need: Need, rank: Rank) -> bool {
        let fits_window = |work| {
            // Replicas share no order, so one that is overdue stops yielding to the others.
            let backlog = if rank.is_due(self.now) {
                station.pace.own_backlog(self.now)
            } else {
                station.pace.backlog(self.now)
            };
            station
                .pace
                .window_admits(work, backlog, station.waiting_work())
        };
        station
            .first_waiter()
            .is_none_or(|(first, _)| rank <= first)
            && self.is_within_caps(station, need.kv)
            && (!self.holds_prefills(station) || need.work.is_none_or(fits_window))
    }

    fn holds_prefills(&self, station: &Station) -> bool {
        self.settings.policy == Policy::CacheAware && station.pace.is_predictable(self.now)
    }

    fn is_within_caps(&self, station: &Station, kv: u64) -> bool {
        let held = station.occupancy();
        let fits_budget = |fraction: f64| {
            let gauges = self
                .registry
                .endpoint(station.target.key)
                .map(|endpoint| endpoint.gauges())
                .unwrap_or_default();
            // A request larger than the whole budget runs alone.
            let fits = |capacity| {
                held.kv == 0 || held.kv.saturating_add(kv) as f64 <= fraction * capacity as f64
            };
            gauges.kv_capacity.is_none_or(fits)
                && gauges.kv_usage.is_none_or(|usage| usage <= fraction)
        };
        self.settings
            .batch_cap
            .is_none_or(|cap| held.working < cap.into())
            && (station.role == Role::Prefill
                || self.settings.kv_budget_fraction.is_none_or(fits_budget))
    }

    /// Where a request may start, in order of preference.
    fn lanes<'a>(&self, pool: &'a Pool, demand: &Demand) -> [Option<&'a Lane>; 3] {
        let prefers_unsplit = match self.settings.prefill_decode_split {
            Split::Always => None,
            Split::Auto => Some(demand.prompt.tokens() <= SHORT_PROMPT),
            Split::Never => Some(true),
        };
        let (main, unsplit) = (Some(&pool.main), Some(&pool.unsplit));
        match (demand.shape, prefers_unsplit) {
            (Shape::Any, None) => [main, None, None],
            (Shape::Any, Some(true)) => [unsplit, main, None],
            (Shape::Any, Some(false)) => [main, unsplit, None],
            (Shape::OneLeg, _) => [&pool.hybrids, &pool.prefills, &pool.decodes].map(Some),
            (Shape::Alone | Shape::At(_), _) => {
                [&pool.hybrids, &pool.decodes, &pool.prefills].map(Some)
            }
        }
    }

    fn pick_decode<'a>(&self, lane: &'a Lane, demand: &Demand, rank: Rank) -> Option<Pick<'a>> {
        let need = demand.decode_need();
        Pick::best(lane, |Candidate { key, .. }| {
            let station = &self.stations[key];
            demand
                .allows(&station.target, Some(Role::Prefill))
                .then(|| Fit {
                    is_full: !self.admits(station, need, rank),
                    ..Fit::of(
                        station,
                        key,
                        &demand.avoid,
                        decode_cost(self.settings.policy, station),
                    )
                })
        })
    }

    fn pick_first<'a>(
        &self,
        lane: &'a Lane,
        decodes: &[Option<Pick>],
        demand: &Demand,
        rank: Rank,
    ) -> Option<(Pick<'a>, Need)> {
        let is_one_leg = demand.shape == Shape::OneLeg;
        let policy = match self.settings.policy {
            Policy::CacheAware if is_one_leg => Policy::LoadBalance,
            policy => policy,
        };
        let session_home = demand
            .session
            .and_then(|session| self.sessions.get(session));
        let needs_survey = policy == Policy::CacheAware || session_home.is_some();
        let outlook = Outlook {
            policy,
            index: &self.index,
            matches: &self.matches,
            tokens: demand.prompt.tokens(),
            rank,
            now: self.now,
            survey: if needs_survey {
                Survey::of(lane, &self.stations, &self.index, self.now)
            } else {
                Survey::default()
            },
        };
        let need_at = |candidate: Candidate| Need {
            work: Some(outlook.work_at(candidate)),
            ..demand.decode_need()
        };

        let pick = Pick::best(lane, |candidate| {
            let station = &self.stations[candidate.key];
            let partner = match candidate.group {
                Some(group) => decodes[group]?.fit,
                None => Fit::default(),
            };
            if !demand.allows(&station.target, candidate.group.map(|_| Role::Decode)) {
                return None;
            }
            let own = Fit::of(
                station,
                candidate.key,
                &demand.avoid,
                outlook.cost(candidate, station),
            );
            let need = need_at(candidate);
            let must_wait = !is_one_leg && !self.admits(station, need, rank);
            let opens_soon = || {
                self.holds_prefills(station)
                    && (candidate.group.is_some() || self.is_within_caps(station, need.kv))
            };
            let stays =
                |home| home == candidate.key && outlook.lets_session_stay(candidate, station);
            Some(Fit {
                shunned: own.shunned + partner.shunned,
                is_full: partner.is_full || (must_wait && !opens_soon()),
                is_stalled: policy == Policy::CacheAware && station.pace.is_stalled(self.now),
                leaves_session: session_home.is_some_and(|home| !stays(home)),
                cost: own.cost + partner.cost,
                must_wait,
            })
        })?;
        Some((pick, need_at(pick.candidate())))
    }

    fn reason(&self, first: Pick, demand: &Demand) -> &'static str {
        let key = first.candidate().key;
        match self.settings.policy {
            _ if !demand.pins.is_empty() => "pinned",
            _ if !first.fit.leaves_session
                && demand
                    .session
                    .and_then(|session| self.sessions.get(session))
                    == Some(key) =>
            {
                "session"
            }
            Policy::RoundRobin => "turn",
            Policy::CacheAware if self.matches.at(key.slot()) > 0 => "cache",
            Policy::CacheAware | Policy::LoadBalance => "load",
        }
    }

    fn check_pin(&self, model: &str, role: Role, id: &InstanceId) -> Result<(), Refusal> {
        let registry = &self.registry;
        let (why, transient) = match registry.instance(id) {
            None => ("does not exist", false),
            Some(instance) if instance.spec().role != role => ("has another role", false),
            Some(instance) if registry.state_of(instance) != State::Active => {
                ("is not active", true)
            }
            Some(instance)
                if registry
                    .endpoints_of(instance)
                    .any(|endpoint| endpoint.target().serves(model)) =>
            {
                return Ok(());
            }
            Some(_) => ("does not serve this model", false),
        };
        Err(Refusal::BadPin {
            role,
            why,
            transient,
        })
    }
}
