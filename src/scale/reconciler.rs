//! The loop that keeps each pool at its wanted size.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    config::{LauncherKind, PoolConfig},
    draft::{Actions, Draft},
    launcher::{LaunchError, Launchers, Phase, read_log},
    ledger::{Launch, Ledger, Stage},
    lifecycle::Round,
    listing::Listing,
    log::{end_of, log_changes},
    pools::{Pools, Status},
    store::{ReplicaReport, Store, Turn},
};
use crate::{discovery::Sources, fleet::InstanceId};

const ROUND: Duration = Duration::from_millis(200);
const STOP_ALL_WITHIN: Duration = Duration::from_secs(60);
/// Enough to send each engine its signal, in a hurry.
const LAST_CHANCE: Duration = Duration::from_secs(1);
const SOURCE: &str = "pools";

pub struct Reconciler {
    pools: Pools,
    sources: Sources,
    store: Store,
    launchers: Launchers,
    listing: Listing,
    ledger: Ledger,
    /// By pool, for this round.
    problems: BTreeMap<String, String>,
    has_acted: bool,
}

impl Reconciler {
    pub fn new(pools: Pools, store: Store, sources: Sources) -> Self {
        let ledger = pools.status.lock().ledger.clone();
        Self {
            launchers: Launchers::new((*pools.platforms).clone()),
            listing: Listing::default(),
            problems: BTreeMap::new(),
            has_acted: false,
            pools,
            sources,
            store,
            ledger,
        }
    }

    /// Until [`Pools::shut_down`].
    pub async fn run(mut self) {
        let (ending, _ended) = (
            self.pools.ending.clone(),
            self.pools.ended.clone().drop_guard(),
        );
        let (mut configured, has_leftovers) = (
            self.pools.configured.subscribe(),
            self.store.has_leftovers(),
        );
        let needed = async {
            configured
                .wait_for(|pools| has_leftovers || !pools.is_empty())
                .await
                .is_ok()
        };
        ending.run_until_cancelled(needed).await;
        // A round is never cut short, or a submission could be left unknown.
        while !ending.is_cancelled() {
            self.round().await;
            ending.run_until_cancelled(sleep(ROUND)).await;
        }
        if !self.store.outlives_router() {
            let hurried = self.pools.hurried.clone();
            let patience = async {
                let _ = timeout(STOP_ALL_WITHIN, hurried.cancelled()).await;
                sleep(LAST_CHANCE).await;
            };
            tokio::select! {
                () = self.stop_all() => {}
                () = patience => warn!("some launched engines have not stopped: processes are killed, and jobs may still run"),
            }
        }
        // That kills what is left, and must come before the router is told of the end.
        drop(self);
    }

    async fn round(&mut self) {
        let pools = self.pools.current();
        let states = self.pools.scheduler.read(|registry| {
            let instances = self
                .ledger
                .engines
                .keys()
                .filter_map(|id| registry.instance(id));
            BTreeMap::from_iter(instances.map(|it| (it.spec().id.clone(), registry.state_of(it))))
        });
        let report = ReplicaReport {
            pools: pools.iter().map(|pool| pool.name.clone()).collect(),
            registered: states.keys().cloned().collect(),
        };
        let turn = self.store.read(&mut self.ledger, &report).await;
        self.look(&pools).await;
        self.problems.clear();
        for pool in &pools {
            if let Err(error) = self.launchers.sighting(pool.launcher, &pool.name) {
                self.problems.insert(
                    pool.name.clone(),
                    format!("nothing changes while {} fails: {error}", pool.launcher),
                );
            }
        }
        let outcome = match turn {
            Ok(turn) if turn.acts => {
                let others = turn
                    .others
                    .iter()
                    .flat_map(|other| other.registered.iter().cloned());
                let registered = others.chain(report.registered).collect();
                let round = Round {
                    now: SystemTime::now(),
                    states,
                    registered,
                };
                self.act(&pools, &round, &turn).await
            }
            waiting => waiting.map(drop),
        };
        if let Err(error) = outcome {
            let problem = format!("nothing is launched or stopped: {error:#}");
            self.problems.extend(
                pools
                    .iter()
                    .map(|pool| (pool.name.clone(), problem.clone())),
            );
        }
        self.publish(&pools).await;
    }

    async fn look(&mut self, pools: &[PoolConfig]) {
        let (folder, is_temporary) = (
            self.store.folder(&self.ledger),
            !self.store.outlives_router(),
        );
        self.launchers
            .look(pools, &self.ledger, &folder, is_temporary)
            .await;
    }

    async fn publish(&mut self, pools: &[PoolConfig]) {
        *self.pools.status.lock() = Status {
            ledger: self.ledger.clone(),
            folder: self.store.folder(&self.ledger),
            problems: self.problems.clone(),
        };
        self.pools.declare();
        let scheduler = &self.pools.scheduler;
        (self.listing)
            .publish(
                &self.ledger,
                pools,
                &self.launchers,
                scheduler,
                &self.sources,
            )
            .await;
        for pool in pools {
            if let Some(startup) = self.ledger.pools.get(&pool.name).and_then(|it| it.startup) {
                scheduler.set_startup(&pool.model, pool.role, startup);
            }
        }
        match self.problems.first_key_value() {
            Some((pool, problem)) => self
                .sources
                .failed(SOURCE, format_args!("{pool}: {problem}")),
            None => self.sources.succeeded(SOURCE),
        }
    }

    async fn act(
        &mut self,
        pools: &[PoolConfig],
        round: &Round,
        turn: &Turn,
    ) -> anyhow::Result<()> {
        let mut draft = Draft {
            ledger: self.ledger.clone(),
            actions: Actions::default(),
            pools,
            launchers: &self.launchers,
        };
        draft.note_settings(&self.pools.registrations.overrides(), self.has_acted);
        let changes = draft.follow_engines(round, turn);
        for (id, has_served) in &changes.failed {
            self.note_failure(&mut draft.ledger, pools, id, *has_served)
                .await;
        }
        draft.resize(&self.pools.scheduler, round.now);
        let (draft, actions) = (draft.ledger, draft.actions);
        if draft != self.ledger || !actions.stops.is_empty() || !actions.scales.is_empty() {
            self.commit(draft).await?;
        }
        self.has_acted = true;
        changes
            .forgotten
            .iter()
            .for_each(|id| self.launchers.forget(id));
        for (kind, id) in actions.stops {
            if let Err(error) = self.launchers.stop(kind, &id).await {
                warn!(instance = %id, "cannot stop the engine yet: {error:#}");
            }
        }
        for (pool, replicas, drained) in actions.scales {
            if let Err(error) = self.launchers.resize(pool, replicas, &drained).await {
                self.problems.insert(
                    pool.name.clone(),
                    format!("cannot scale to {replicas}: {error:#}"),
                );
            }
        }
        for (pool, count) in actions.launches {
            for _ in 0..count {
                if !self.launch(pool).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The log of an engine that has served may hold prompts, so it is only shown behind the admin token.
    async fn note_failure(
        &self,
        draft: &mut Ledger,
        pools: &[PoolConfig],
        id: &InstanceId,
        has_served: bool,
    ) {
        let folder = self.store.folder(draft);
        let Some(launch) = draft.engines.get_mut(id) else {
            return;
        };
        if let Some(pool) = pools
            .iter()
            .find(|pool| pool.name == launch.pool && !has_served)
            && let Ok(log) = read_log(&self.pools.platforms, &folder, pool, id).await
            && let Some((reason, end)) = launch.reason.as_mut().zip(end_of(&log))
        {
            *reason += &format!(". Its log ends: {end}");
        }
        let record = draft.pools.entry(launch.pool.clone()).or_default();
        record.note_failure(id, launch, SystemTime::now());
    }

    /// Saves a token, and only then submits. Returns whether that went well.
    async fn launch(&mut self, pool: &PoolConfig) -> anyhow::Result<bool> {
        if let Some(shortage) = self.launchers.shortage(pool) {
            self.problems.insert(pool.name.clone(), shortage);
            return Ok(false);
        }
        let id: InstanceId = format!("{}-{:08x}", pool.name, rand::random::<u32>()).parse()?;
        let mut launch = Launch {
            pool: pool.name.clone(),
            launcher: pool.launcher,
            serves: Some((pool.role, pool.model.clone())),
            launched_at: Some(SystemTime::now()),
            stage: Stage::Unknown,
            since: SystemTime::now(),
            reason: None,
        };
        let mut draft = self.ledger.clone();
        draft.engines.insert(id.clone(), launch.clone());
        self.commit(draft.clone()).await?;

        let (outcome, now) = (self.launchers.launch(pool, &id).await, SystemTime::now());
        let stage = match &outcome {
            Ok(()) => Stage::Pending,
            Err(LaunchError::Unknown(_)) => Stage::Unknown,
            Err(LaunchError::Refused(_)) => Stage::Failed,
        };
        (launch.stage, launch.since, launch.reason) =
            (stage, now, outcome.err().map(|it| it.to_string()));
        if stage == Stage::Failed {
            draft
                .pools
                .entry(pool.name.clone())
                .or_default()
                .note_failure(&id, &launch, now);
        }
        draft.engines.insert(id, launch);
        self.commit(draft).await?;
        Ok(stage == Stage::Pending)
    }

    async fn commit(&mut self, draft: Ledger) -> anyhow::Result<()> {
        self.store.save(&draft).await?;
        log_changes(&self.ledger, &draft);
        self.ledger = draft;
        Ok(())
    }

    async fn stop_all(&mut self) {
        let launched = self
            .ledger
            .engines
            .values()
            .filter(|it| it.launcher != LauncherKind::Kubernetes);
        let mut left = BTreeSet::from_iter(launched.map(|it| (it.launcher, it.pool.clone())));
        while !left.is_empty() {
            left.iter()
                .for_each(|(kind, pool)| self.launchers.ask_again(*kind, pool));
            self.look(&[]).await;
            for (kind, pool) in left.clone() {
                let Ok(mut sighting) = self.launchers.sighting(kind, &pool) else {
                    continue;
                };
                sighting.engines.retain(|_, it| it.phase != Phase::Ended);
                for engine in sighting.engines.values() {
                    self.launchers.stop(kind, &engine.id).await.ok();
                }
                if sighting.engines.is_empty() {
                    left.remove(&(kind, pool));
                }
            }
            sleep(ROUND).await;
        }
    }
}
