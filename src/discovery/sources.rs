//! How each source of instances is doing, and what it sees besides schedulable instances.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    mem,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::Serialize;

use super::discovered::DiscoveredEngine;
use crate::{
    fleet::{InstanceId, InstanceSpec, Source},
    schedule::Scheduler,
};

/// The name under which the store of `share_state` reports.
pub const SHARE_SOURCE: &str = "share";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SourceStatus {
    pub name: String,
    pub ok: bool,
    #[serde(with = "humantime_serde")]
    pub last_success: Option<SystemTime>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Sources {
    reports: Arc<Mutex<Reports>>,
    /// Held while publishing, and so taken before `reports`.
    listings: Arc<Mutex<Listings>>,
}

#[derive(Debug, Default)]
struct Listings {
    /// As each source gave it.
    by_source: BTreeMap<Source, Vec<DiscoveredEngine>>,
    /// Engines that a pool is about to stop, each with when its requests are to move.
    retired: BTreeMap<InstanceId, SystemTime>,
}

#[derive(Debug, Default)]
struct Reports {
    statuses: BTreeMap<String, SourceStatus>,
    discovered: BTreeMap<Source, Vec<DiscoveredEngine>>,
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
        let statuses = &mut self.reports.lock().statuses;
        let status = statuses.entry(name.to_owned()).or_default();
        name.clone_into(&mut status.name);
        status.ok = error.is_none();
        if status.ok {
            status.last_success = Some(SystemTime::now());
        }
        mem::replace(&mut status.error, error)
    }

    /// Makes `listing` the whole of what `source` owns.
    pub fn reconcile(&self, scheduler: &Scheduler, source: Source, listing: Vec<InstanceSpec>) {
        let refused = scheduler.update(|registry, _| registry.reconcile(source, listing));
        let ids = refused.iter().map(|refusal| refusal.id.clone()).collect();
        let warned = self.reports.lock().contested.insert(source, ids);
        for refusal in refused {
            if warned.as_ref().is_none_or(|ids| !ids.contains(&refusal.id)) {
                let source = source.name();
                tracing::warn!(source, "ignoring a listed instance: {refusal}");
            }
        }
    }

    /// Makes `engines` the whole of what `source` owns and shows.
    pub fn publish(&self, scheduler: &Scheduler, source: Source, engines: Vec<DiscoveredEngine>) {
        let mut listings = self.listings.lock();
        listings.by_source.insert(source, engines);
        self.apply(scheduler, &listings, source);
    }

    /// Drains these engines, whichever source lists them, until they are left out of a later call.
    pub fn retire(&self, scheduler: &Scheduler, retired: BTreeMap<InstanceId, SystemTime>) {
        let mut listings = self.listings.lock();
        if listings.retired != retired {
            listings.retired = retired;
            for &source in listings.by_source.keys() {
                self.apply(scheduler, &listings, source);
            }
        }
    }

    fn apply(&self, scheduler: &Scheduler, listings: &Listings, source: Source) {
        let (mut engines, now) = (listings.by_source[&source].clone(), SystemTime::now());
        for engine in &mut engines {
            let moves_at = listings.retired.get(&engine.id);
            if moves_at.is_some() && engine.spec.take().is_some() {
                engine.phase = "draining";
            }
            let by_pool = moves_at.map(|at| at.duration_since(now).unwrap_or_default());
            if let Some(within) = engine.retire_if_due(now).into_iter().chain(by_pool).min() {
                scheduler.update(|registry, now| {
                    if registry
                        .instance(&engine.id)
                        .is_some_and(|it| it.source() == source)
                    {
                        registry.remove_within(&engine.id, within, now);
                    }
                });
            }
        }
        let specs = engines.iter().filter_map(|engine| engine.spec.clone());
        self.reconcile(scheduler, source, specs.collect());
        self.reports.lock().discovered.insert(source, engines);
    }

    pub fn statuses(&self) -> Vec<SourceStatus> {
        self.reports.lock().statuses.values().cloned().collect()
    }

    pub fn discovered(&self) -> BTreeMap<Source, Vec<DiscoveredEngine>> {
        self.reports.lock().discovered.clone()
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
