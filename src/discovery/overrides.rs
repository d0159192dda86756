//! What the admin API has changed on top of the configuration, as one value to save and share.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    fleet::{InstanceId, InstanceSpec, Registry, Source},
    protocol::Protocol,
    schedule::{AliasChange, AliasError, Scheduler, Settings, SettingsError, check_alias},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Overrides {
    pub instances: BTreeMap<InstanceId, Registration>,
    /// Of any source, and perhaps not yet discovered.
    pub paused: BTreeSet<InstanceId>,
    /// The latest value of each key that `PATCH /settings` has set.
    pub settings: Map<String, Value>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<String, PoolLimits>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub aliases: BTreeMap<String, AliasChange>,
}

/// What `PATCH /pools/{name}` has set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolLimits {
    pub min: usize,
    pub max: usize,
    /// The `min` and `max` of the file. Once those differ, they apply again.
    pub replaces: [usize; 2],
    #[serde(with = "humantime_serde")]
    pub set_at: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    pub spec: InstanceSpec,
    /// Present if Motor registered it: the protocols that it offers, best first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub motor: Option<Vec<Protocol>>,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidOverride {
    #[error("instance {id:?} is not valid: {problem}")]
    Instance { id: String, problem: String },
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Alias(#[from] AliasError),
}

impl Registration {
    pub(super) fn source(&self) -> Source {
        if self.motor.is_some() {
            Source::Motor
        } else {
            Source::Api
        }
    }
}

impl Overrides {
    /// Checks overrides that came from outside.
    pub(super) fn validate(&self) -> Result<(), InvalidOverride> {
        for (id, Registration { spec, .. }) in &self.instances {
            let invalid = |problem| InvalidOverride::Instance {
                id: id.to_string(),
                problem,
            };
            if spec.id != *id {
                return Err(invalid("it is filed under another id".to_owned()));
            }
            spec.validate()
                .map_err(|error| invalid(error.to_string()))?;
        }
        Settings::default().patched(&self.settings)?;
        for (name, change) in &self.aliases {
            (change.models.iter()).try_for_each(|models| check_alias(name, models))?;
        }
        Ok(())
    }

    pub(super) fn forget(&mut self, id: &str) {
        self.instances.remove(id);
        self.paused.remove(id);
    }

    /// At start-up: an id that the API held before stays the API's, as it does through a reload.
    pub(super) fn displace_configured(&self, registry: &mut Registry) {
        for id in self.instances.keys() {
            if registry.instance(id).is_some() {
                tracing::warn!(instance = %id, "a saved registration replaces the configured one");
                registry.remove(id);
            }
        }
    }

    /// Brings the scheduler from `old` to these overrides, which must be valid.
    pub(super) fn apply_since(&self, old: &Self, scheduler: &Scheduler) {
        scheduler.update(|registry, _| self.apply_instances(old, registry));
        if self.aliases != old.aliases {
            scheduler.set_alias_changes(&self.aliases);
        }
        let mut changed = self.settings.clone();
        changed.retain(|key, value| old.settings.get(key) != Some(value));
        if !changed.is_empty()
            && let Err(error) = scheduler.patch_settings(&changed)
        {
            tracing::warn!(%error, "saved settings could not be applied");
        }
    }

    fn apply_instances(&self, old: &Self, registry: &mut Registry) {
        for (id, was) in &old.instances {
            let source = was.source();
            let is_kept = self
                .instances
                .get(id)
                .is_some_and(|now| now.source() == source);
            if !is_kept
                && registry
                    .instance(id)
                    .is_some_and(|known| known.source() == source)
            {
                registry.remove(id);
            }
        }
        for (id, now) in &self.instances {
            if old.instances.get(id) != Some(now)
                && let Err(refusal) = registry.register(now.spec.clone(), now.source())
            {
                tracing::warn!("ignoring a registration: {refusal}");
            }
        }
        for id in old.paused.difference(&self.paused) {
            registry.set_paused(id, false);
        }
        self.apply_pauses(registry);
    }

    pub(super) fn apply_pauses(&self, registry: &mut Registry) {
        for id in &self.paused {
            registry.set_paused(id, true);
        }
    }
}
