//! How each source of instances is doing, and what it sees besides schedulable instances.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::Serialize;

use crate::{
    fleet::{InstanceId, InstanceSpec, Role, Source},
    schedule::Scheduler,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SourceStatus {
    pub name: String,
    pub ok: bool,
    #[serde(with = "humantime_serde")]
    pub last_success: Option<SystemTime>,
    pub error: Option<String>,
}

/// A job or Pod as its source sees it, whether or not it is an instance now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Sighting {
    pub id: String,
    pub role: Option<Role>,
    pub phase: &'static str,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Sources(Arc<Mutex<Reports>>);

#[derive(Debug, Default)]
struct Reports {
    statuses: BTreeMap<String, SourceStatus>,
    sightings: BTreeMap<Source, Vec<Sighting>>,
    /// Ids that each source lists but another owns.
    contested: BTreeMap<Source, BTreeSet<InstanceId>>,
}

impl Sources {
    pub fn succeeded(&self, name: &str) {
        if self.record(name, None).is_some() {
            tracing::info!(source = name, "the source works again");
        }
    }

    /// A repeated error is logged once.
    pub fn failed(&self, name: &str, error: impl Display) {
        let error = error.to_string();
        if self.record(name, Some(error.clone())).as_ref() != Some(&error) {
            tracing::warn!(
                source = name,
                error,
                "the source failed; what it last gave still holds"
            );
        }
    }

    /// Returns the previous error.
    fn record(&self, name: &str, error: Option<String>) -> Option<String> {
        let statuses = &mut self.0.lock().statuses;
        let (last_success, previous) = statuses
            .remove(name)
            .map_or((None, None), |old| (old.last_success, old.error));
        let ok = error.is_none();
        let last_success = ok.then(SystemTime::now).or(last_success);
        statuses.insert(
            name.to_owned(),
            SourceStatus {
                name: name.to_owned(),
                ok,
                last_success,
                error,
            },
        );
        previous
    }

    /// Makes `listing` the whole of what `source` owns.
    pub fn reconcile(&self, scheduler: &Scheduler, source: Source, listing: Vec<InstanceSpec>) {
        let refused = scheduler.update(|registry, _| registry.reconcile(source, listing));
        let ids = refused.iter().map(|refusal| refusal.id.clone()).collect();
        let warned = self
            .0
            .lock()
            .contested
            .insert(source, ids)
            .unwrap_or_default();
        for refusal in refused
            .iter()
            .filter(|refusal| !warned.contains(&refusal.id))
        {
            tracing::warn!(
                source = source.name(),
                "ignoring a listed instance: {refusal}"
            );
        }
    }

    pub fn set_sightings(&self, source: Source, sightings: Vec<Sighting>) {
        self.0.lock().sightings.insert(source, sightings);
    }

    pub fn statuses(&self) -> Vec<SourceStatus> {
        self.0.lock().statuses.values().cloned().collect()
    }

    pub fn sightings(&self) -> Vec<(Source, Sighting)> {
        let reports = self.0.lock();
        let lists = reports.sightings.iter();
        lists
            .flat_map(|(&source, list)| list.iter().map(move |seen| (source, seen.clone())))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_the_time_of_the_last_success() {
        let sources = Sources::default();
        sources.succeeded("dns");
        let succeeded = sources.statuses().remove(0);

        sources.failed("dns", "no answer");

        let failed = sources.statuses().remove(0);
        assert!(succeeded.ok && succeeded.last_success.is_some());
        assert_eq!(
            failed,
            SourceStatus {
                ok: false,
                error: Some("no answer".into()),
                ..succeeded
            }
        );
    }
}
