//! One handle on every platform, which asks each no more often than it should be asked.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use tokio::time::timeout;

use super::{
    batch_script,
    engine::{LaunchError, Launched, Phase, log_tail},
    kubernetes::Cluster,
    process::{self, Processes},
    slurm::Jobs,
};
use crate::{
    discovery::{KubernetesConfig, SlurmConfig},
    fleet::InstanceId,
    scale::{
        config::{LauncherKind, PoolConfig},
        ledger::{Ledger, Stage},
    },
};

/// How often a cluster is asked while something is under way there.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(4);
/// For a process that a router has forked just before it died.
const PROCESS_SETTLES_IN: Duration = Duration::from_secs(1);

/// How to reach the platforms.
#[derive(Clone, Debug, Default)]
pub struct Platforms {
    pub slurm: SlurmConfig,
    pub kubernetes: KubernetesConfig,
}

/// A platform's answer about one pool.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// When it was asked.
    pub at: SystemTime,
    pub engines: BTreeMap<InstanceId, Launched>,
    /// A workload's wanted replicas.
    pub replicas: Option<usize>,
    /// A submission that has not shown after this long never happened.
    pub settles_in: Duration,
}

struct Answer {
    at: SystemTime,
    is_outdated: bool,
    listing: Result<(Option<usize>, Vec<Launched>), String>,
}

#[derive(Default)]
pub struct Launchers {
    platforms: Platforms,
    processes: Option<Processes>,
    jobs: Option<Jobs>,
    cluster: Option<Cluster>,
    /// By platform, and for Kubernetes by pool as well.
    answers: BTreeMap<(LauncherKind, String), Answer>,
}

fn answer_key(kind: LauncherKind, pool: &str) -> (LauncherKind, String) {
    let pool = if kind == LauncherKind::Kubernetes {
        pool
    } else {
        ""
    };
    (kind, pool.to_owned())
}

impl Launchers {
    pub fn new(platforms: Platforms) -> Self {
        Self {
            platforms,
            ..Self::default()
        }
    }

    /// Asks each platform that is in use, if that is due.
    pub async fn look(
        &mut self,
        pools: &[PoolConfig],
        ledger: &Ledger,
        folder: &Path,
        is_temporary: bool,
    ) {
        let configured = pools
            .iter()
            .map(|pool| answer_key(pool.launcher, &pool.name));
        let recorded = ledger
            .engines
            .values()
            .map(|it| answer_key(it.launcher, &it.pool));
        let keys = BTreeSet::from_iter(configured.chain(recorded));
        self.answers.retain(|key, _| keys.contains(key));
        self.processes.take_if(|it| it.folder() != folder);
        self.jobs.take_if(|it| it.owner() != ledger.owner);
        for key in keys {
            let mut engines = ledger.engines.values().filter(|it| it.launcher == key.0);
            let is_busy = engines.any(|it| {
                matches!(
                    it.stage,
                    Stage::Unknown | Stage::Starting | Stage::Unhealthy
                )
            });
            let interval = match key.0 {
                LauncherKind::Process => Duration::ZERO,
                LauncherKind::Slurm if is_busy => self.platforms.slurm.interval.min(BUSY_INTERVAL),
                LauncherKind::Slurm => self.platforms.slurm.interval,
                LauncherKind::Kubernetes => BUSY_INTERVAL,
            };
            let at = SystemTime::now();
            if self
                .answers
                .get(&key)
                .is_some_and(|it| !it.is_outdated && (it.at..it.at + interval).contains(&at))
            {
                continue;
            }
            let listing = match key.0 {
                LauncherKind::Process => {
                    let new = || Processes::new(folder.to_owned(), is_temporary);
                    self.processes
                        .get_or_insert_with(new)
                        .list()
                        .map(|all| (None, all))
                }
                LauncherKind::Slurm => {
                    let new = || Jobs::new(self.platforms.slurm.clone(), ledger.owner.clone());
                    self.jobs
                        .get_or_insert_with(new)
                        .list(pools)
                        .await
                        .map(|all| (None, all))
                }
                LauncherKind::Kubernetes => {
                    self.list_pods(pools.iter().find(|it| it.name == key.1))
                        .await
                }
            };
            let listing = listing.map_err(|error| format!("{error:#}"));
            self.answers.insert(
                key,
                Answer {
                    at,
                    is_outdated: false,
                    listing,
                },
            );
        }
    }

    async fn list_pods(
        &mut self,
        pool: Option<&PoolConfig>,
    ) -> anyhow::Result<(Option<usize>, Vec<Launched>)> {
        // The workload of a pool that has left the configuration is no longer Baton's.
        let Some(workload) = pool.and_then(|pool| pool.workload.as_ref()) else {
            return Ok((None, Vec::new()));
        };
        let cluster = match self.cluster.take() {
            Some(cluster) => cluster,
            None => Cluster::connect(&self.platforms.kubernetes).await?,
        };
        let (replicas, pods) = in_time(cluster.list(workload)).await?;
        self.cluster = Some(cluster);
        Ok((Some(replicas), pods))
    }

    /// An error means that nothing is known, which is not the same as no engines.
    pub fn sighting(&self, kind: LauncherKind, pool: &str) -> Result<Sighting, String> {
        let answer = self
            .answers
            .get(&answer_key(kind, pool))
            .ok_or("it has yet to be asked")?;
        let (replicas, engines) = answer.listing.as_ref().map_err(String::clone)?;
        let own = engines
            .iter()
            .filter(|it| kind == LauncherKind::Kubernetes || it.pool() == pool);
        // Slurm may list a token twice, and then the job that has not ended counts.
        let (ended, alive): (Vec<_>, Vec<_>) = own.partition(|it| it.phase == Phase::Ended);
        let engines = ended
            .into_iter()
            .chain(alive)
            .map(|it| (it.id.clone(), it.clone()));
        Ok(Sighting {
            at: answer.at,
            engines: engines.collect(),
            replicas: *replicas,
            settles_in: match kind {
                LauncherKind::Slurm => self.platforms.slurm.timeout,
                LauncherKind::Process | LauncherKind::Kubernetes => PROCESS_SETTLES_IN,
            },
        })
    }

    /// Why the pool's next engine has to wait.
    pub fn shortage(&self, pool: &PoolConfig) -> Option<String> {
        let processes = self
            .processes
            .as_ref()
            .filter(|_| pool.launcher == LauncherKind::Process)?;
        processes
            .free_gpus(pool)
            .err()
            .map(|error| error.to_string())
    }

    pub async fn launch(&mut self, pool: &PoolConfig, id: &InstanceId) -> Result<(), LaunchError> {
        self.ask_again(pool.launcher, &pool.name);
        match (pool.launcher, &mut self.processes, &mut self.jobs) {
            (LauncherKind::Process, Some(processes), _) => {
                processes.launch(pool, id).map_err(LaunchError::Refused)
            }
            (LauncherKind::Slurm, _, Some(jobs)) => jobs.launch(pool, id).await,
            _ => Err(LaunchError::Refused(anyhow::anyhow!(
                "its platform has not been listed"
            ))),
        }
    }

    /// Call it for as long as the engine is seen.
    pub async fn stop(&mut self, kind: LauncherKind, id: &InstanceId) -> anyhow::Result<()> {
        match (kind, &mut self.processes, &mut self.jobs) {
            (LauncherKind::Process, Some(processes), _) => processes.stop(id),
            (LauncherKind::Slurm, _, Some(jobs)) => jobs.stop(id).await?,
            _ => {}
        }
        Ok(())
    }

    pub async fn resize(
        &mut self,
        pool: &PoolConfig,
        replicas: usize,
        drained: &[InstanceId],
    ) -> anyhow::Result<()> {
        self.ask_again(pool.launcher, &pool.name);
        let (cluster, workload) = (self.cluster.as_ref().zip(pool.workload.as_ref()))
            .context("the cluster has not been listed")?;
        in_time(cluster.resize(workload, replicas, drained)).await
    }

    pub fn forget(&mut self, id: &InstanceId) {
        self.processes.iter_mut().for_each(|it| it.forget(id));
    }

    /// Its last answer stands until then.
    pub fn ask_again(&mut self, kind: LauncherKind, pool: &str) {
        if let Some(answer) = self.answers.get_mut(&answer_key(kind, pool)) {
            answer.is_outdated = true;
        }
    }
}

async fn in_time<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout(CLUSTER_TIMEOUT, call)
        .await
        .ok()
        .context("the API server did not answer in time")?
}

/// The end of an engine's output.
pub async fn read_log(
    platforms: &Platforms,
    folder: &Path,
    pool: &PoolConfig,
    id: &str,
) -> anyhow::Result<String> {
    let path = match pool.launcher {
        LauncherKind::Process => process::log_path(folder, id),
        LauncherKind::Slurm => batch_script::log_path(pool, id),
        LauncherKind::Kubernetes => {
            return in_time(async { Cluster::connect(&platforms.kubernetes).await?.log(id).await })
                .await;
        }
    };
    let context = format!("cannot read {}", path.display());
    tokio::task::spawn_blocking(move || log_tail(&path))
        .await?
        .context(context)
}

/// Finds out what it can about whether a pool could launch, and launches nothing.
pub async fn try_pool(platforms: &Platforms, pool: &PoolConfig) -> anyhow::Result<()> {
    match (pool.launcher, &pool.workload) {
        (LauncherKind::Slurm, _) => {
            Jobs::new(platforms.slurm.clone(), String::new())
                .try_pool(pool)
                .await
        }
        (LauncherKind::Kubernetes, Some(workload)) => in_time(
            Cluster::connect(&platforms.kubernetes)
                .await?
                .list(workload),
        )
        .await
        .map(drop),
        _ => process::try_pool(pool),
    }
}
