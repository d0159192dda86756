//! The shared handle: every way into the ledger, and what happens on the way out.

use std::{
    fmt, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::sync::watch;

use super::{
    Admission, Demand, EncodeDemand, Lease, ModelOffer, Placement, Policy, Prompt, Refusal,
    SchedulerConfig, Settings, SettingsError, Ticket, ledger::Ledger, prompt::TokenRates,
    queue::Entrance,
};
use crate::{
    fleet::{EndpointKey, FleetReadiness, Registry, Target},
    protocol::PromptPart,
};

pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

/// Owns the registry, the loads, the prefix index and the queue, under one short lock.
#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    clock: Clock,
    changes: watch::Sender<u64>,
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}

impl Scheduler {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_millis(50);

    /// `seed` decides where turns start, and should differ between replicas.
    pub fn new(registry: Registry, config: SchedulerConfig, clock: Clock, seed: u64) -> Self {
        let mut ledger = Ledger::new(registry, config, clock(), seed);
        ledger.follow();
        Self(Arc::new(Shared {
            ledger: Mutex::new(ledger),
            clock,
            changes: watch::Sender::new(0),
        }))
    }

    /// Lets the queue notice that time has passed, which no event does while an engine hangs.
    pub fn tick(&self) {
        self.change(|_| ());
    }

    /// Holds the lock, so copy out and format later.
    pub fn read<R>(&self, read: impl FnOnce(&Registry) -> R) -> R {
        read(&self.0.ledger.lock().registry)
    }

    /// Changes the registry. Waiting requests see the result at once.
    pub fn update<R>(&self, update: impl FnOnce(&mut Registry, Instant) -> R) -> R {
        self.change(|ledger| {
            // The budget reads gauges, which change no version.
            ledger.may_have_room |= ledger.settings.kv_budget_fraction.is_some();
            update(&mut ledger.registry, ledger.instant)
        })
    }

    /// Fires when the registry's version or the settings change.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.0.changes.subscribe()
    }

    /// It always agrees with [`Self::model`].
    pub fn readiness(&self) -> Arc<FleetReadiness> {
        self.0.ledger.lock().pools.readiness.clone()
    }

    pub fn settings(&self) -> Settings {
        self.0.ledger.lock().settings.clone()
    }

    /// Applies all of the patch, or none of it.
    pub fn patch_settings(&self, patch: &Map<String, Value>) -> Result<Settings, SettingsError> {
        self.change(|ledger| {
            let settings = ledger.settings.patched(patch)?;
            ledger.set_settings(settings.clone());
            Ok(settings)
        })
    }

    pub fn set_settings(&self, settings: Settings) {
        self.change(|ledger| ledger.set_settings(settings));
    }

    /// The waiting requests of every known model.
    pub fn queue_depths(&self) -> Vec<(Arc<str>, usize)> {
        let ledger = self.0.ledger.lock();
        let models = ledger.pools.readiness.models.keys();
        models
            .map(|model| (model.clone(), ledger.queue.depth(model)))
            .collect()
    }

    /// How long a caller should hold a [`Ticket`].
    pub fn queue_max_wait(&self) -> Duration {
        self.0.ledger.lock().queue.config.max_wait
    }

    /// Prefill tokens per second, for each endpoint whose speed has been learned.
    pub fn speeds(&self) -> Vec<(EndpointKey, f64)> {
        let ledger = self.0.ledger.lock();
        ledger
            .stations
            .iter()
            .filter_map(|station| Some((station.target.key, station.pace.rate().speed()?)))
            .collect()
    }

    /// An upper estimate of the prefix index's size, in bytes.
    pub fn index_memory(&self) -> u64 {
        self.0.ledger.lock().index.memory()
    }

    /// The model that serves a request, which need not name one if there is only one.
    pub fn model(&self, name: Option<&str>) -> Result<ModelOffer, Refusal> {
        Ok(self.0.ledger.lock().pools.runnable(name)?.offer.clone())
    }

    /// Measures a prompt and, under `cache-aware`, hashes it. Neither holds the lock.
    pub fn prompt(&self, model: &str, salt: &[u8], parts: &[PromptPart]) -> Prompt {
        let (policy, rates) = {
            let ledger = self.0.ledger.lock();
            (
                ledger.settings.policy,
                ledger.pools.get(model).map(|pool| pool.rates.get()),
            )
        };
        let prompt = Prompt::measured(parts, rates.unwrap_or_default());
        match policy {
            Policy::CacheAware => prompt.hashed(model, salt, parts),
            Policy::RoundRobin | Policy::LoadBalance => prompt,
        }
    }

    /// Selects and allocates in one step, or else queues the request.
    pub fn submit(&self, demand: Demand) -> Result<Admission, Refusal> {
        Ok(match self.change(|ledger| ledger.submit(&demand))? {
            Entrance::Granted(grant) => Admission::Placed(Placement::new(self, grant)),
            Entrance::Queued(rank, answer) => Admission::Queued(Ticket {
                scheduler: self.clone(),
                rank: Some(rank),
                answer,
            }),
        })
    }

    /// An E for one item of media, if any is active. It never queues.
    pub fn lease_encoder(&self, demand: EncodeDemand) -> Result<Option<Lease>, Refusal> {
        let parts = [demand.media];
        let media =
            Prompt::measured(&parts, TokenRates::default()).hashed(demand.model, &[], &parts);
        let claim = self.change(|ledger| {
            ledger.look_up(&media);
            let key = ledger.select_encoder(&demand, media.tokens())?;
            Ok(key.map(|key| ledger.claim_encoder(key, &media)))
        })?;
        Ok(claim.map(|claim| Lease::new(self, claim)))
    }

    /// Another D that pairs with `prefill`, to free a hand-off that nobody collected. It never queues.
    pub fn lease_spare_decoder(
        &self,
        model: &str,
        prefill: &Target,
        avoid: EndpointKey,
    ) -> Option<Lease> {
        let claim = self.change(|ledger| {
            let key = ledger.select_spare_decoder(model, prefill, avoid)?;
            Some(ledger.claim(key, 0, 1, 1))
        })?;
        Some(Lease::new(self, claim))
    }

    /// Runs `change` under the lock, then the queue. Waiters get their leases only after unlocking,
    /// because one that has left drops them at once.
    pub(super) fn change<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let now = (self.0.clock)();
        let mut ledger = self.0.ledger.lock();
        ledger.advance_to(now);
        let result = change(&mut ledger);
        let has_changed = ledger.follow();
        ledger.run_queue();
        let answered = mem::take(&mut ledger.queue.answered);
        drop(ledger);

        if has_changed {
            self.0.changes.send_modify(|count| *count += 1);
        }
        for (reply, answer) in answered {
            drop(reply.send(answer.map(|grant| Placement::new(self, grant))));
        }
        result
    }
}
