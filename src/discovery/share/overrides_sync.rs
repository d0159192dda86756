//! Keeps this replica's overrides and the shared entries in step: one entry for each instance, pause
//! and setting, so that changes to different ones never collide.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use serde_json::Value;

use super::{entries::Entries, store::Store};
use crate::discovery::{
    overrides::{Overrides, Registration},
    registrations::Registrations,
};

type Fields = BTreeMap<String, Value>;

pub(super) struct OverridesSync {
    registrations: Registrations,
    replica: String,
    entries: Entries,
    /// The overrides as last seen or left. Whatever differs from them was changed through this replica.
    seen: Fields,
}

impl OverridesSync {
    /// What the overrides hold already came from a state file, and yields to any shared write.
    pub fn new(registrations: Registrations, replica: String) -> Self {
        let mut sync = Self {
            registrations,
            replica,
            entries: Entries::default(),
            seen: Fields::new(),
        };
        sync.stamp_changes(0);
        sync
    }

    /// Dates the changes made through this replica. Call it as they happen, store or no store.
    pub fn note_changes(&mut self) {
        self.stamp_changes(now_ms());
    }

    fn stamp_changes(&mut self, at: u64) {
        let current = flatten(&self.registrations.overrides());
        for key in self.seen.keys().filter(|key| !current.contains_key(*key)) {
            self.entries.write(key, None, &self.replica, at);
        }
        for (key, value) in current
            .iter()
            .filter(|(key, value)| self.seen.get(*key) != Some(value))
        {
            self.entries
                .write(key, Some(value.clone()), &self.replica, at);
        }
        self.seen = current;
    }

    /// Takes what is newer in the store, and gives it what it lacks.
    pub async fn exchange(&mut self, store: &mut Store) -> anyhow::Result<()> {
        self.note_changes();
        let stored = store.read_overrides().await?;
        self.entries.merge(&stored);
        let mut forgotten = self.entries.forget_removals(now_ms());
        forgotten.retain(|key| stored.0.contains_key(key));
        store
            .write_overrides(&self.entries.newer_than(&stored), &forgotten)
            .await
    }

    /// Applies the other replicas' changes. One that is refused does not hold up the rest.
    pub async fn adopt(&mut self) -> anyhow::Result<()> {
        let differing = self
            .entries
            .0
            .iter()
            .filter(|(key, entry)| entry.value() != self.seen.get(*key));
        let keys = Vec::from_iter(differing.map(|(key, _)| key.clone()));
        if keys.is_empty() || self.adopt_keys(&keys).await.is_ok() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for key in keys.chunks(1) {
            let adopted = self.adopt_keys(key).await;
            outcome = outcome
                .and(adopted.with_context(|| format!("cannot apply the shared {:?}", key[0])));
        }
        outcome
    }

    async fn adopt_keys(&mut self, keys: &[String]) -> anyhow::Result<()> {
        let (mut seen, mut outcome) = (self.seen.clone(), Ok(()));
        let amend = |overrides: &mut Overrides| {
            // A key that was changed here a moment ago is left alone: that write is the newest.
            let before = flatten(overrides);
            let keys = Vec::from_iter(keys.iter().filter(|key| before.get(*key) == seen.get(*key)));
            outcome = keys
                .iter()
                .try_for_each(|key| set(overrides, key, self.entries.0[*key].value()));
            let mut after = flatten(overrides);
            for key in keys {
                seen.remove(key);
                seen.extend(after.remove_entry(key));
            }
        };
        self.registrations.amend(amend).await?;
        self.seen = seen;
        outcome
    }
}

fn now_ms() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as u64
}

fn flatten(overrides: &Overrides) -> Fields {
    // An older replica would refuse a whole instance with a newer field, so each has its own entry.
    let instances = overrides.instances.iter().flat_map(|(id, instance)| {
        let mut instance = instance.clone();
        let movable = instance.spec.movable.take();
        let servers = instance.spec.endpoints.iter_mut();
        let ports = Vec::from_iter(servers.map(|server| server.kv_events.take()));
        let has_ports = ports.iter().any(Option::is_some);
        let entries = [
            Some((format!("instance/{id}"), serde_json::json!(instance))),
            movable.map(|movable| (format!("movable/{id}"), movable.into())),
            has_ports.then(|| (format!("kv_events/{id}"), ports.into())),
        ];
        entries.into_iter().flatten()
    });
    let pauses = overrides
        .paused
        .iter()
        .map(|id| (format!("pause/{id}"), Value::Bool(true)));
    let settings = overrides
        .settings
        .iter()
        .map(|(name, value)| (format!("setting/{name}"), value.clone()));
    let pools = overrides.pools.iter();
    let pools = pools.map(|(name, limits)| (format!("pool/{name}"), serde_json::json!(limits)));
    let aliases = overrides.aliases.iter();
    let aliases = aliases.map(|(name, it)| (format!("alias/{name}"), serde_json::json!(it)));
    instances
        .chain(pauses)
        .chain(settings)
        .chain(pools)
        .chain(aliases)
        .collect()
}

fn set(overrides: &mut Overrides, key: &str, value: Option<&Value>) -> anyhow::Result<()> {
    match (key.split_once('/').unwrap_or_default(), value.cloned()) {
        (("instance", id), Some(value)) => {
            let mut instance: Registration = serde_json::from_value(value)?;
            if let Some(Registration { spec: old, .. }) = overrides.instances.get(id) {
                instance.spec.movable = old.movable;
                for (server, old) in instance.spec.endpoints.iter_mut().zip(&old.endpoints) {
                    server.kv_events = old.kv_events;
                }
            }
            overrides.instances.insert(id.parse()?, instance);
        }
        (("movable", id), value) => {
            if let Some(instance) = overrides.instances.get_mut(id) {
                instance.spec.movable = value.as_ref().and_then(Value::as_bool);
            }
        }
        (("kv_events", id), value) => {
            let ports: Option<Vec<_>> = serde_json::from_value(value.unwrap_or_default())?;
            let mut ports = ports.into_iter().flatten();
            if let Some(instance) = overrides.instances.get_mut(id) {
                for server in &mut instance.spec.endpoints {
                    server.kv_events = ports.next().flatten();
                }
            }
        }
        (("instance", id), None) => drop(overrides.instances.remove(id)),
        (("pause", id), Some(_)) => drop(overrides.paused.insert(id.parse()?)),
        (("pause", id), None) => drop(overrides.paused.remove(id)),
        (("setting", name), Some(value)) => drop(overrides.settings.insert(name.into(), value)),
        (("setting", name), None) => drop(overrides.settings.remove(name)),
        (("pool", name), Some(value)) => {
            _ = overrides
                .pools
                .insert(name.into(), serde_json::from_value(value)?)
        }
        (("pool", name), None) => _ = overrides.pools.remove(name),
        (("alias", name), Some(value)) => {
            let change = serde_json::from_value(value)?;
            overrides.aliases.insert(name.into(), change);
        }
        (("alias", name), None) => _ = overrides.aliases.remove(name),
        _ => anyhow::bail!("this version does not know that kind of entry"),
    }
    Ok(())
}
