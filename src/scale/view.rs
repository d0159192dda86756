//! A pool as `/pools` shows it.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use serde::Serialize;

use super::{
    config::{LauncherKind, PoolConfig},
    ledger::{Decision, Ledger, PoolRecord, Stage},
};
use crate::fleet::{InstanceId, Role};

#[derive(Debug, Serialize)]
pub struct PoolView {
    pub name: String,
    role: Role,
    model: Arc<str>,
    launcher: LauncherKind,
    min: usize,
    max: usize,
    pub wanted: usize,
    pub starting: usize,
    pub active: usize,
    pub draining: usize,
    reason: String,
    /// Whether something keeps it from the size that it wants.
    pub blocked: bool,
    pub startup_seconds: Option<f64>,
    /// The latest first.
    decisions: VecDeque<Decision>,
    engines: Vec<EngineView>,
}

#[derive(Debug, Serialize)]
struct EngineView {
    id: InstanceId,
    stage: Stage,
    reason: Option<String>,
}

impl PoolView {
    /// `problem` is what this replica has met, and the ledger cannot know.
    pub(super) fn of(
        pool: &PoolConfig,
        ledger: &Ledger,
        problem: Option<&String>,
        active: &BTreeSet<InstanceId>,
    ) -> Self {
        let record = ledger.pools.get(&pool.name).cloned().unwrap_or_default();
        let engines = || ledger.of_pool(&pool.name);
        let is_active = |id: &InstanceId| active.contains(id);
        let staying = || engines().filter(|(_, launch)| launch.stage.stays());
        let active = staying().filter(|(id, _)| is_active(id)).count();
        let starting = || staying().filter(|(id, it)| !is_active(id) && it.stage != Stage::Active);
        let waiting =
            starting().find_map(|(id, it)| Some(format!("; {id}: {}", it.reason.as_ref()?)));
        let is_short = active < record.wanted;
        Self {
            name: pool.name.clone(),
            role: pool.role,
            model: pool.model.clone(),
            launcher: pool.launcher,
            min: pool.min,
            max: pool.max,
            wanted: record.wanted,
            starting: starting().count(),
            active,
            draining: engines()
                .filter(|(_, it)| it.stage == Stage::Draining)
                .count(),
            reason: (problem.cloned().or_else(|| trouble(&record, is_short)))
                .unwrap_or_else(|| record.reason.clone() + waiting.as_deref().unwrap_or_default()),
            blocked: problem.is_some() || record.is_in_crash_loop(),
            startup_seconds: record.startup.map(|time| time.as_secs_f64()),
            decisions: record.decisions,
            engines: Vec::from_iter(engines().map(|(id, launch)| EngineView {
                id: id.clone(),
                // The ledger hears of a passed probe a moment after the registry.
                stage: match launch.stage.stays() && is_active(id) {
                    true => Stage::Active,
                    false => launch.stage,
                },
                reason: launch.reason.clone(),
            })),
        }
    }
}

fn trouble(record: &PoolRecord, is_short: bool) -> Option<String> {
    let failures = record.failures.as_ref()?;
    let (count, engine, reason) = (
        failures.in_a_row,
        &failures.last_engine,
        &failures.last_reason,
    );
    match record.is_in_crash_loop() {
        true => Some(format!(
            "crash loop: launching has stopped after {count} failures in a row. {engine} failed: {reason}"
        )),
        false => is_short.then(|| format!("replacing {engine}, which failed: {reason}")),
    }
}
