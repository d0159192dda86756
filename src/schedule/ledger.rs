//! The state under the scheduler's lock, and how it follows the registry.

use std::time::Instant;

use super::{
    Prompt, SchedulerConfig, Settings,
    index::{Matches, PrefixIndex},
    pool::Pools,
    queue::Queue,
    replica::Journal,
    session::Sessions,
    station::{Station, Stations},
};
use crate::fleet::{EndpointKey, Registry};

pub(super) struct Ledger {
    pub registry: Registry,
    pub settings: Settings,
    pub pools: Pools,
    pub stations: Stations,
    pub index: PrefixIndex,
    /// The result of the latest look-up.
    pub matches: Matches,
    pub sessions: Sessions,
    pub queue: Queue,
    pub journal: Journal,
    /// Set by whatever may let a waiting request go.
    pub may_have_room: bool,
    pub instant: Instant,
    /// `instant`, in seconds since the start.
    pub now: f64,
    start: Instant,
    /// The registry version that the pools and stations reflect.
    followed: Option<u64>,
    assumed_cache_tokens: u64,
    serial: u64,
}

impl Ledger {
    pub fn new(registry: Registry, config: SchedulerConfig, start: Instant, seed: u64) -> Self {
        Self {
            registry,
            settings: config.settings,
            pools: Pools::new(seed),
            stations: Stations::default(),
            index: PrefixIndex::new(config.index.max_memory.as_u64(), seed),
            matches: Matches::default(),
            sessions: Sessions::default(),
            queue: Queue::new(config.queue),
            journal: Journal::default(),
            may_have_room: false,
            instant: start,
            now: 0.0,
            start,
            followed: None,
            assumed_cache_tokens: config.index.assumed_cache_tokens,
            serial: 0,
        }
    }

    /// The clock is read before locking, so readings can come out of order.
    pub fn advance_to(&mut self, instant: Instant) {
        self.instant = self.instant.max(instant);
        self.now = self.seconds_at(self.instant);
    }

    pub fn seconds_at(&self, instant: Instant) -> f64 {
        instant.saturating_duration_since(self.start).as_secs_f64()
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn set_settings(&mut self, settings: Settings) {
        if self.settings != settings {
            (self.settings, self.followed) = (settings, None);
        }
    }

    pub fn look_up(&mut self, prompt: &Prompt) {
        self.index
            .look_up(prompt.fingerprint.as_deref(), &mut self.matches);
    }

    pub fn cache_capacity(&self, key: EndpointKey) -> u64 {
        let reported = self
            .registry
            .endpoint(key)
            .and_then(|endpoint| endpoint.gauges().kv_capacity);
        reported
            .filter(|&tokens| tokens > 0)
            .unwrap_or(self.assumed_cache_tokens)
    }

    /// Catches up with the registry and the settings, and says whether either had changed.
    pub fn follow(&mut self) -> bool {
        let version = Some(self.registry.version());
        if self.followed == version {
            return false;
        }
        self.followed = version;
        self.pools
            .rebuild(&self.registry, self.settings.prefill_decode_split);

        let mut homeless = Vec::new();
        for (slot, place) in self.stations.0.iter_mut().enumerate() {
            if let Some(gone) =
                place.take_if(|station| self.registry.endpoint(station.target.key).is_none())
            {
                self.index.forget(slot);
                homeless.extend(gone.waiters());
            }
        }
        for endpoint in self.registry.endpoints() {
            let slot = endpoint.key().slot();
            if self.stations.0.len() <= slot {
                self.stations.0.resize_with(slot + 1, || None);
            }
            let station = self.stations.0[slot].get_or_insert_with(|| Station::new(endpoint));
            if station.restarts != endpoint.restarts() {
                self.index.forget(slot);
                station.pace.unlearn();
            }
            station.follow(endpoint);
            if !station.is_active {
                homeless.extend(station.waiters());
            }
        }
        self.rehome(homeless);
        self.may_have_room = true;
        true
    }
}
