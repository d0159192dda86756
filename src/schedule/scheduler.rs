//! The shared handle through which the rest of the router schedules.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Map, Value};
use tokio::sync::watch;

use super::{
    allocation::Allocation,
    config::SchedulerConfig,
    demand::{Demand, EncodeDemand, ModelOffer, Refusal},
    lease::{Admission, Lease, Placement, Ticket},
    lock::{Clock, StateLock},
    prompt::{Prompt, TokenRates},
    queue::{Queue, Submitted},
    roles::move_roles,
    select::side_legs::{select_encoder, select_spare_decoder},
    settings::{Settings, SettingsError},
    state::SchedulerState,
};
use crate::{
    fleet::{EndpointKey, FleetReadiness, Registry, Target},
    protocol::{PromptPart, kv_events::EngineSession},
};

/// Owns the registry, the loads, the prefix index and the queue, under one short lock.
#[derive(Clone, Debug)]
pub struct Scheduler(pub(super) Arc<StateLock>);

impl Scheduler {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_millis(50);

    /// `seed` decides where turns start, and should differ between replicas.
    pub fn new(registry: Registry, config: SchedulerConfig, clock: Clock, seed: u64) -> Self {
        let state = SchedulerState::new(registry, &config, clock(), seed);
        let queue = Queue::new(config.queue);
        Self(Arc::new(StateLock::new(state, queue, clock)))
    }

    /// Reads the streams' progress, and lets the queue notice that time has passed, which no event
    /// does while an engine hangs.
    pub fn tick(&self) {
        self.0.change(|state, queue| {
            state.follow_answers();
            state.affinity.index.end_idle_sessions(state.time.now);
            state.affinity.index.end_graces(state.time.now);
            state.sample_sizes();
            move_roles(state);
            state.openings.note_anywhere();
            queue.forget_idle_tenants(state.time.now);
        });
    }

    /// Holds the lock, so copy out and format later.
    pub fn read<R>(&self, read: impl FnOnce(&Registry) -> R) -> R {
        self.0.read(|state, _| read(&state.registry))
    }

    /// Changes the registry. Waiting requests see a new version at once, and new gauges at the next tick.
    pub fn update<R>(&self, update: impl FnOnce(&mut Registry, Instant) -> R) -> R {
        self.0.change(|state, queue| {
            queue.postpone_recheck(state.time.now);
            update(&mut state.registry, state.time.instant)
        })
    }

    /// Fires when the registry's version or the settings change.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.0.changes.subscribe()
    }

    /// It agrees with [`Self::model`], except that a model which a pool can wake counts as runnable.
    pub fn readiness(&self) -> Arc<FleetReadiness> {
        self.0.read(|state, _| state.models.readiness().clone())
    }

    pub fn settings(&self) -> Settings {
        self.0.read(|state, _| state.settings.clone())
    }

    /// Applies all of the patch, or none of it.
    pub fn patch_settings(&self, patch: &Map<String, Value>) -> Result<Settings, SettingsError> {
        self.0.change(|state, _| {
            let settings = state.settings.patched(patch)?;
            state.set_settings(settings.clone());
            Ok(settings)
        })
    }

    /// The waiting requests of each model that has any.
    pub fn queue_depths(&self) -> Vec<(Arc<str>, usize)> {
        self.0.read(|state, queue| {
            let mut depths = BTreeMap::from_iter(queue.depths());
            for (model, count) in state.sleepers.by_model() {
                *depths.entry(model.clone()).or_default() += count;
            }
            Vec::from_iter(depths)
        })
    }

    /// How long a caller should hold a [`Ticket`].
    pub fn queue_max_wait(&self) -> Duration {
        self.0.read(|_, queue| queue.config.max_wait)
    }

    /// An upper estimate of the prefix index's size, in bytes.
    pub fn index_memory(&self) -> u64 {
        self.0.read(|state, _| state.affinity.index.memory())
    }

    /// The model that serves a request, which need not name one if there is only one.
    pub fn model(&self, name: Option<&str>) -> Result<ModelOffer, Refusal> {
        self.0
            .read(|state, _| Ok(state.models.runnable(name)?.offer.clone()))
    }

    /// The model that a request means, even if that model cannot be served now.
    pub fn known_model(&self, name: Option<&str>) -> Option<Arc<str>> {
        self.0
            .read(|state, _| Some(state.models.known(name).ok()?.offer.name.clone()))
    }

    /// A prompt's length, without the cost of hashing it.
    pub fn estimate_tokens(&self, model: &str, parts: &[PromptPart]) -> u32 {
        let rates = self
            .0
            .read(|state, _| Some(state.models.get(model)?.token_rates));
        Prompt::measured(parts, rates.unwrap_or_default()).tokens()
    }

    /// Measures a prompt and, if the policy reads prefixes, hashes it. Neither holds the lock.
    pub fn prompt(&self, model: &str, salt: &[u8], parts: &[PromptPart]) -> Prompt {
        let (settings, rates) = self.0.read(|state, _| {
            let rates = state.models.get(model).map(|model| model.token_rates);
            (state.settings.clone(), rates.unwrap_or_default())
        });
        let prompt = Prompt::measured(parts, rates);
        if settings.policy.rules().reads_prefixes {
            prompt.hashed(model, salt, parts, settings.weighs_splits())
        } else {
            prompt
        }
    }

    /// Selects and allocates in one step, or else queues the request.
    pub fn submit(&self, demand: Demand) -> Result<Admission, Refusal> {
        let submitted = self.0.change(|state, queue| queue.submit(state, &demand))?;
        Ok(match submitted {
            Submitted::Granted(grant) => Admission::Placed(Placement::new(&self.0, grant)),
            Submitted::Queued(serial, verdict) => Admission::Queued(Ticket {
                lock: self.0.clone(),
                serial: Some(serial),
                verdict,
            }),
        })
    }

    /// An E for one item of media, if any is active. It never queues.
    pub fn lease_encoder(&self, demand: EncodeDemand) -> Result<Option<Lease>, Refusal> {
        let parts = [demand.media];
        let media = Prompt::measured(&parts, TokenRates::default()).hashed(
            demand.model,
            &[],
            &parts,
            false,
        );
        let tokens = media.tokens();
        let allocation = self.0.change(|state, _| {
            let matches = media.matches_in(&state.affinity.index);
            Ok(
                select_encoder(state, &demand, &matches, tokens)?.map(|key| {
                    let mut allocation =
                        Allocation::new(state, key, tokens.into(), 0, tokens.into());
                    allocation.record_prefix(state, &media, EngineSession::Unnamed, 0);
                    allocation
                }),
            )
        })?;
        Ok(allocation.map(|allocation| Lease::new(&self.0, allocation)))
    }

    /// Another D that pairs with `prefill`, to free a hand-off that nobody collected. It never queues.
    pub fn lease_spare_decoder(
        &self,
        model: &str,
        prefill: &Target,
        avoid: EndpointKey,
    ) -> Option<Lease> {
        let allocation = self.0.change(|state, _| {
            let key = select_spare_decoder(state, model, prefill, avoid)?;
            Some(Allocation::new(state, key, 0, 1, 1))
        })?;
        Some(Lease::new(&self.0, allocation))
    }
}
