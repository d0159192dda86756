//! The shared handle.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::sync::watch;

use super::{
    ledger::Ledger,
    select::{best, check_pin, select, take},
    *,
};
use crate::{
    fleet::{EndpointKey, FleetReadiness, Registry, Role, Target},
    protocol::PromptPart,
};

pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    clock: Clock,
    changes: watch::Sender<u64>,
    max_wait: Duration,
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}

impl Scheduler {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_millis(50);

    pub fn new(registry: Registry, config: SchedulerConfig, clock: Clock, _seed: u64) -> Self {
        let ledger = Mutex::new(Ledger {
            registry,
            settings: config.settings,
            pools: Default::default(),
            followed: None,
        });
        let scheduler = Self(Arc::new(Shared {
            ledger,
            clock,
            changes: watch::Sender::new(0),
            max_wait: config.queue.max_wait,
        }));
        scheduler.tick();
        scheduler
    }

    fn change<R>(&self, change: impl FnOnce(&mut Ledger, Instant) -> R) -> R {
        let ledger = &mut *self.0.ledger.lock();
        let result = change(ledger, (self.0.clock)());
        let version = Some(ledger.registry.version());
        if ledger.followed != version {
            ledger.followed = version;
            ledger
                .pools
                .rebuild(&ledger.registry, ledger.settings.prefill_decode_split);
            self.0.changes.send_modify(|count| *count += 1);
        }
        result
    }

    pub fn tick(&self) {
        self.change(|_, _| ());
    }

    pub fn read<R>(&self, read: impl FnOnce(&Registry) -> R) -> R {
        read(&self.0.ledger.lock().registry)
    }

    pub fn update<R>(&self, update: impl FnOnce(&mut Registry, Instant) -> R) -> R {
        self.change(|ledger, now| update(&mut ledger.registry, now))
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.0.changes.subscribe()
    }

    pub fn readiness(&self) -> Arc<FleetReadiness> {
        self.0.ledger.lock().pools.readiness.clone()
    }

    pub fn settings(&self) -> Settings {
        self.0.ledger.lock().settings.clone()
    }

    pub fn patch_settings(&self, patch: &Map<String, Value>) -> Result<Settings, SettingsError> {
        self.change(|ledger, _| {
            ledger.settings = ledger.settings.patched(patch)?;
            ledger.followed = None;
            Ok(ledger.settings.clone())
        })
    }

    pub fn set_settings(&self, settings: Settings) {
        self.change(|ledger, _| (ledger.settings, ledger.followed) = (settings, None));
    }

    pub fn queue_depths(&self) -> Vec<(Arc<str>, usize)> {
        self.readiness()
            .models
            .keys()
            .map(|model| (model.clone(), 0))
            .collect()
    }

    pub fn queue_max_wait(&self) -> Duration {
        self.0.max_wait
    }

    pub fn speeds(&self) -> Vec<(EndpointKey, f64)> {
        Vec::new()
    }

    pub fn model(&self, name: Option<&str>) -> Result<ModelOffer, Refusal> {
        Ok(self.0.ledger.lock().pools.runnable(name)?.offer.clone())
    }

    pub fn prompt(&self, _model: &str, _salt: &[u8], parts: &[PromptPart]) -> Prompt {
        Prompt::new(parts)
    }

    pub fn submit(&self, demand: Demand) -> Result<Admission, Refusal> {
        let prompt = u64::from(demand.prompt.tokens());
        let output = u64::from(demand.max_output.unwrap_or(256).clamp(1, 4096));
        let (first, second) = self.change(|ledger, _| {
            let (first, second) = match demand.shape {
                Shape::At(key) => (key, None),
                _ => select(
                    &ledger.registry,
                    &ledger.settings,
                    ledger.pools.runnable(Some(&demand.model))?,
                    &demand,
                )?,
            };
            let own_output = if second.is_some() { 0 } else { output };
            let first = ledger
                .claim(first, prompt, own_output, prompt + own_output)
                .ok_or(Refusal::Unsuitable)?;
            Ok((
                first,
                second.and_then(|key| ledger.claim(key, 0, output, prompt + output)),
            ))
        })?;
        let first = Lease::new(self, first);
        let legs = match (
            second.map(|claim| Lease::new(self, claim)),
            first.target().protocol,
        ) {
            (Some(decode), Some(protocol)) => Legs::Pair {
                prefill: first,
                decode,
                protocol,
            },
            _ => Legs::Alone(first),
        };
        Ok(Admission::Placed(Placement {
            legs,
            reason: "load",
            prompt_tokens: demand.prompt.tokens(),
            predicted_cached: 0,
        }))
    }

    pub fn lease_encoder(&self, demand: EncodeDemand) -> Result<Option<Lease>, Refusal> {
        let tokens = Prompt::new(&[demand.media]).tokens().into();
        let claim = self.change(|ledger, _| {
            if let Some(id) = demand.pin {
                check_pin(&ledger.registry, demand.model, Role::Encode, id)?;
            }
            let lane = &ledger.pools.runnable(Some(demand.model))?.encoders;
            let found = best(
                &ledger.registry,
                ledger.settings.policy,
                lane,
                demand.avoid,
                |_, e| {
                    demand
                        .pin
                        .is_none_or(|id| *id == e.target().instance)
                        .then_some((0, 0))
                },
            );
            let key = found.map(|(_, at)| take(lane, at).key);
            Ok(key.and_then(|key| ledger.claim(key, tokens, 0, tokens)))
        })?;
        Ok(claim.map(|claim| Lease::new(self, claim)))
    }

    pub fn lease_spare_decoder(
        &self,
        model: &str,
        prefill: &Target,
        avoid: EndpointKey,
    ) -> Option<Lease> {
        let claim = self.change(|ledger, _| {
            let lane = &ledger
                .pools
                .get(model)?
                .groups
                .iter()
                .find(|group| group.pairs_with(prefill))?
                .decodes;
            let (_, at) = best(&ledger.registry, Policy::LoadBalance, lane, &[], |c, _| {
                (c.key != avoid).then_some((0, 0))
            })?;
            let key = lane.candidates[at].key;
            ledger.claim(key, 0, 1, 1)
        })?;
        Some(Lease::new(self, claim))
    }
}
