//! What each policy thinks an endpoint would cost a request. The least cost wins.

use super::{
    Policy,
    index::{Matches, PrefixIndex},
    pace::{BATCH, Rate, prefill_work},
    pool::{Candidate, Lane},
    queue::Rank,
    station::{Station, Stations},
};
use crate::fleet::Role;

/// A miss also delays everyone who comes after, so it weighs more the busier the fleet is.
const MISS_WEIGHT_IDLE: f64 = 2.0;
const MISS_WEIGHT_BUSY: f64 = 6.0;
/// This many requests more than elsewhere outweigh any match, which spreads a hot prefix.
const CROWD: f64 = 6.0;
/// The prefill work that one token of KV is worth, on an endpoint that decodes.
const WORK_PER_KV: f64 = 0.05;

/// The cost of decoding on an endpoint, which a pair adds to its P's.
pub(super) fn decode_cost(policy: Policy, station: &Station) -> f64 {
    match policy {
        Policy::RoundRobin => 0.0,
        Policy::LoadBalance => workload(station),
        Policy::CacheAware => station.occupancy().kv as f64 * WORK_PER_KV,
    }
}

/// The cost of an E, which skips the work for media that it has seen.
pub(super) fn encode_cost(policy: Policy, station: &Station, unseen_tokens: u32) -> f64 {
    match policy {
        Policy::RoundRobin => 0.0,
        Policy::LoadBalance | Policy::CacheAware => {
            workload(station) + MISS_WEIGHT_BUSY * f64::from(unseen_tokens)
        }
    }
}

/// A P's `kv` is overstated while answers are not streamed, so it is left out.
pub(super) fn workload(station: &Station) -> f64 {
    let held = station.occupancy();
    match station.role {
        Role::Encode | Role::Prefill => held.tokens as f64,
        Role::Decode | Role::Hybrid => held.tokens as f64 + held.kv as f64,
    }
}

/// One request's view of a lane.
pub(super) struct Outlook<'a> {
    pub policy: Policy,
    pub index: &'a PrefixIndex,
    pub matches: &'a Matches,
    pub tokens: u32,
    pub rank: Rank,
    pub now: f64,
    pub survey: Survey,
}

/// What an endpoint is compared with.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Survey {
    speed: Option<f64>,
    miss_weight: f64,
    fullest_cache: f64,
    /// Among those that serve alone, and among those that hand off.
    fewest_working: [u64; 2],
    least_backlog: f64,
}

impl Survey {
    pub fn of(lane: &Lane, stations: &Stations, index: &PrefixIndex, now: f64) -> Self {
        let mut survey = Self {
            fewest_working: [u64::MAX; 2],
            least_backlog: f64::MAX,
            ..Self::default()
        };
        let (mut rate, mut busy) = (Rate::default(), 0);
        for candidate in &lane.candidates {
            let station = &stations[candidate.key];
            let backlog = station.pace.backlog(now) + station.waiting_work();
            let fewest = &mut survey.fewest_working[usize::from(candidate.group.is_some())];
            *fewest = station.occupancy().working.min(*fewest);
            survey.least_backlog = survey.least_backlog.min(backlog);
            survey.fullest_cache = survey.fullest_cache.max(index.fill(candidate.key.slot()));
            rate.merge(station.pace.rate());
            busy += u32::from(backlog > 0.0);
        }
        let busy_share = f64::from(busy) / lane.candidates.len().max(1) as f64;
        survey.miss_weight = MISS_WEIGHT_IDLE + (MISS_WEIGHT_BUSY - MISS_WEIGHT_IDLE) * busy_share;
        survey.speed = rate.speed();
        survey
    }

    /// Its requests beyond those of the least busy of its kind, where 1 is a crowd.
    fn crowding(&self, candidate: Candidate, station: &Station) -> f64 {
        let fewest = self.fewest_working[usize::from(candidate.group.is_some())];
        (station.occupancy().working as f64 - 1.25 * fewest as f64).max(0.0) * CROWD.recip()
    }
}

impl Outlook<'_> {
    pub fn work_at(&self, candidate: Candidate) -> f64 {
        prefill_work(self.tokens, self.matches.at(candidate.key.slot()))
    }

    /// The cost of a request's first leg.
    pub fn cost(&self, candidate: Candidate, station: &Station) -> f64 {
        match self.policy {
            Policy::RoundRobin => 0.0,
            Policy::LoadBalance => workload(station),
            Policy::CacheAware if candidate.group.is_some() => {
                self.prefill_cost(candidate, station)
            }
            Policy::CacheAware => {
                self.prefill_cost(candidate, station) + decode_cost(self.policy, station)
            }
        }
    }

    /// Whether load still allows a session to stay here.
    pub fn lets_session_stay(&self, candidate: Candidate, station: &Station) -> bool {
        let extra_wait = self.work_ahead(station) - self.survey.least_backlog;
        self.survey.crowding(candidate, station) < 1.0
            && extra_wait <= BATCH + self.survey.miss_weight * prefill_work(self.tokens, 0)
    }

    fn work_ahead(&self, station: &Station) -> f64 {
        station.pace.backlog(self.now) + station.work_before(self.rank)
    }

    /// The predicted time to its first token, plus what placing it here costs others, in work.
    fn prefill_cost(&self, candidate: Candidate, station: &Station) -> f64 {
        let Survey {
            speed,
            miss_weight,
            fullest_cache,
            ..
        } = self.survey;
        let own = self.work_at(candidate);
        let slowness = speed.map_or(1.0, |speed| station.pace.rate().slowness(speed));
        let time = (self.work_ahead(station) + own) * slowness;

        let crowd = self.survey.crowding(candidate, station).powi(2) * prefill_work(self.tokens, 0);
        // Text that nobody holds evicts something, so it leans towards an emptier cache.
        let new_text = f64::from(self.tokens.saturating_sub(self.matches.longest));
        let eviction =
            new_text * self.index.fill(candidate.key.slot()) / fullest_cache.max(f64::MIN_POSITIVE);
        // One more copy of a popular prefix is no waste: later requests will use it.
        let waste = own.min(prefill_work(self.tokens, self.matches.popular));
        time + (miss_weight - 1.0) * waste + miss_weight * crowd + eviction
    }
}
