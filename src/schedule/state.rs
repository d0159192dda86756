//! What the scheduler knows of the fleet, and how that follows the registry.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    answers::Answers,
    balance::Balances,
    config::{LatencyTargets, SchedulerConfig},
    load::endpoint::{EndpointLoad, Loads},
    openings::Openings,
    order::{BaseModelId, base_model_id},
    prefix::{affinity::Affinity, index::PrefixIndex},
    select::models::Models,
    settings::Settings,
    sizing::sampler::{Fleet, Sizing},
    sleepers::Sleepers,
};
use crate::fleet::{Registry, Role, State};

/// In targets for the first token.
const PREFILL_SHARE_MEMORY: f64 = 6.0;

pub struct SchedulerState {
    pub registry: Registry,
    pub settings: Settings,
    pub targets: LatencyTargets,
    pub max_wait: Duration,
    pub models: Models,
    pub loads: Loads,
    pub answers: Answers,
    pub affinity: Affinity,
    pub balances: Balances,
    pub sizing: Sizing,
    pub sleepers: Sleepers,
    pub time: Time,
    last_tick: f64,
    pub openings: Openings,
    /// The registry version that `models` and `loads` reflect.
    synced_version: Option<u64>,
}

impl SchedulerState {
    pub fn new(registry: Registry, config: &SchedulerConfig, start: Instant, seed: u64) -> Self {
        let index = PrefixIndex::new(config.index.max_memory.as_u64(), seed);
        let mut state = Self {
            registry,
            settings: config.settings.clone(),
            targets: config.targets,
            max_wait: config.queue.max_wait,
            models: Models::new(seed),
            loads: Loads::default(),
            answers: Answers::default(),
            affinity: Affinity::new(index, config.index.assumed_cache_tokens, seed),
            balances: Balances::default(),
            sizing: Sizing::default(),
            sleepers: Sleepers::default(),
            last_tick: 0.0,
            time: Time {
                start,
                instant: start,
                now: 0.0,
            },
            openings: Openings::default(),
            synced_version: None,
        };
        state.sync();
        state
    }

    pub fn set_settings(&mut self, settings: Settings) {
        if self.settings != settings {
            (self.settings, self.synced_version) = (settings, None);
        }
    }

    pub fn declare_pools(&mut self, models: BTreeMap<Arc<str>, BTreeSet<Role>>) {
        if self.models.declare(models) {
            self.synced_version = None;
        }
    }

    /// A model with no active endpoint is taken to be its own base.
    pub fn base_model(&self, name: &str) -> BaseModelId {
        let known = self.models.get(name).map(|model| model.base_model);
        known
            .filter(|&id| id != 0)
            .unwrap_or_else(|| base_model_id(name))
    }

    pub fn sample_sizes(&mut self) {
        let fleet = Fleet {
            registry: &self.registry,
            loads: &mut self.loads,
            index: &self.affinity.index,
            targets: self.targets,
            batch_cap: self.settings.batch_cap,
        };
        self.sizing.sample(fleet, self.time.now);
    }

    /// Learns from the streams' progress and the engines' gauges.
    pub fn follow_answers(&mut self) {
        let (loads, registry, now) = (&mut self.loads, &mut self.registry, self.time.now);
        self.answers.follow_progress(loads, registry, now);
        if self.settings.weighs_splits() {
            let target_gap = self.targets.itl.as_secs_f64();
            self.answers.measure_slack(loads, target_gap, now);
        }
        let seconds = now - mem::replace(&mut self.last_tick, now);
        let weight = self.targets.weight_of(seconds, PREFILL_SHARE_MEMORY);
        for endpoint in registry.endpoints() {
            let load = &mut loads[endpoint.key()];
            let held = load.workload(registry).kv;
            load.decode.follow_gauges(endpoint.gauges(), held);
            let is_prefilling = f64::from(load.backlog.has_run_since(now));
            load.prefill_share += (is_prefilling - load.prefill_share) * weight;
        }
    }

    /// The work per second of all that prefill for a model, if each of them is predictable.
    pub fn full_prefill_speed(&self, model: &str) -> Option<f64> {
        let model = self.models.get(model)?;
        let speeds = model.main.list.iter().map(|candidate| {
            let backlog = &self.loads[candidate.key].backlog;
            let speed = backlog.speed().per_second();
            speed.filter(|_| backlog.is_predictable(self.time.now))
        });
        speeds.sum::<Option<f64>>().filter(|&speed| speed > 0.0)
    }

    /// Catches up with the registry and the settings. If either had changed, returns the serial
    /// numbers of the queued requests whose endpoint takes no more.
    pub fn sync(&mut self) -> Option<Vec<u64>> {
        let version = self.registry.version();
        if self.synced_version.replace(version) == Some(version)
            && !self.models.has_one_to_forget(self.time.now)
        {
            return None;
        }
        let split = self.settings.prefill_decode_split;
        self.models.update(&self.registry, split, self.time.now);
        self.affinity.index.copies = 1 + usize::from(self.settings.weighs_splits());
        self.openings.note_anywhere();

        let mut displaced = Vec::new();
        for (slot, load) in self.loads.0.iter_mut().enumerate() {
            if let Some(gone) = load.take_if(|load| self.registry.endpoint(load.key).is_none()) {
                self.affinity.index.vacate(slot);
                displaced.extend(gone.line.serials());
            }
        }
        for endpoint in self.registry.endpoints() {
            let slot = endpoint.key().slot();
            if self.loads.0.len() <= slot {
                self.loads.0.resize_with(slot + 1, || None);
            }
            let load = self.loads.0[slot].get_or_insert_with(|| EndpointLoad::new(endpoint));
            let has_moved = load.target.role != endpoint.target().role;
            load.retarget(endpoint.target());
            load.is_on_trial = endpoint.is_on_trial();
            if load.restarts != endpoint.restarts() {
                load.restarts = endpoint.restarts();
                load.backlog.forget_speed();
                load.decode.learned = Default::default();
                self.affinity.index.forget(slot);
            }
            if has_moved || endpoint.state() != State::Active {
                displaced.extend(load.line.serials());
            }
        }
        Some(displaced)
    }
}

/// The latest reading of the clock.
pub struct Time {
    start: Instant,
    pub instant: Instant,
    /// `instant`, in seconds since the start.
    pub now: f64,
}

impl Time {
    /// The clock is read before locking, so readings can come out of order.
    pub fn advance_to(&mut self, instant: Instant) {
        self.instant = self.instant.max(instant);
        self.now = self.seconds_at(self.instant);
    }

    pub fn seconds_at(&self, instant: Instant) -> f64 {
        instant.saturating_duration_since(self.start).as_secs_f64()
    }
}
