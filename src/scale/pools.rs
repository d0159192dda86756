//! The handle through which the rest of the router configures, reads and steers the pools.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    config::{MAX_POOL_SIZE, PoolConfig},
    launcher::{Platforms, read_log},
    ledger::Ledger,
    view::PoolView,
};
use crate::{
    discovery::{PoolLimits, RegistrationError, Registrations},
    fleet::State,
    schedule::Scheduler,
};

const HURRIED_SHUTDOWN: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("there is no pool {0:?}")]
    UnknownPool(String),
    #[error("no pool has launched an engine {0:?}")]
    UnknownEngine(String),
    #[error(
        "min would be {0} and max {1}: expected min to be at most max, and max at most {MAX_POOL_SIZE}"
    )]
    BadLimits(usize, usize),
    #[error("{0:#}")]
    NoLog(anyhow::Error),
    #[error(transparent)]
    NotSaved(#[from] RegistrationError),
}

/// What the reconciler last saw.
pub(super) struct Status {
    pub ledger: Ledger,
    pub folder: PathBuf,
    /// By pool.
    pub problems: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Pools {
    pub(super) scheduler: Scheduler,
    pub(super) registrations: Registrations,
    pub(super) platforms: Arc<Platforms>,
    pub(super) configured: watch::Sender<Arc<[PoolConfig]>>,
    pub(super) status: Arc<Mutex<Status>>,
    /// Asks the reconciler to end, and says that it has.
    pub(super) ending: CancellationToken,
    pub(super) ended: CancellationToken,
    pub(super) hurried: CancellationToken,
}

impl Pools {
    /// The pools' models are known from here on. Nothing is launched without a [`super::Reconciler`].
    pub fn new(
        pools: &[PoolConfig],
        platforms: Platforms,
        scheduler: Scheduler,
        registrations: Registrations,
    ) -> Self {
        let status = Status {
            ledger: Ledger::new(),
            folder: PathBuf::new(),
            problems: BTreeMap::new(),
        };
        let pools = Self {
            scheduler,
            registrations,
            platforms: Arc::new(platforms),
            configured: watch::Sender::new(pools.into()),
            status: Arc::new(Mutex::new(status)),
            ending: CancellationToken::new(),
            ended: CancellationToken::new(),
            hurried: CancellationToken::new(),
        };
        pools.declare();
        pools
    }

    /// Running engines keep the command that they were launched with. Limits that the file has
    /// changed replace those from the admin API.
    pub async fn reconfigure(&self, pools: &[PoolConfig]) -> Result<(), RegistrationError> {
        let old = self.configured.send_replace(pools.into());
        self.declare();
        let is_changed = |name: &String| {
            let limits = |all: &[PoolConfig]| {
                all.iter()
                    .find(|it| it.name == *name)
                    .map(|it| (it.min, it.max))
            };
            limits(&old) != limits(pools)
        };
        (self.registrations)
            .amend(|overrides| overrides.pools.retain(|name, _| !is_changed(name)))
            .await
    }

    /// With the limits that the admin API has set.
    pub(super) fn current(&self) -> Vec<PoolConfig> {
        let (mut pools, overrides) = (
            self.configured.borrow().to_vec(),
            self.registrations.overrides(),
        );
        for pool in &mut pools {
            let limits = overrides.pools.get(&pool.name);
            if let Some(limits) = limits.filter(|it| it.replaces == [pool.min, pool.max]) {
                pool.max = limits.max.min(MAX_POOL_SIZE);
                pool.min = limits.min.min(pool.max);
            }
        }
        pools
    }

    fn named(&self, name: &str) -> Option<PoolConfig> {
        self.current().into_iter().find(|pool| pool.name == name)
    }

    /// Tells the scheduler which models a request can wake.
    pub(super) fn declare(&self) {
        let (pools, status) = (self.current(), self.status.lock());
        let mut models: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for pool in pools {
            let record = status.ledger.pools.get(&pool.name);
            let can_launch = pool.max > 0 && !record.is_some_and(|it| it.is_in_crash_loop());
            models
                .entry(pool.model)
                .or_default()
                .extend(can_launch.then_some(pool.role));
        }
        self.scheduler.declare_pools(models);
    }

    pub fn views(&self) -> Vec<PoolView> {
        self.views_of(&self.current())
    }

    pub fn view(&self, name: &str) -> Result<PoolView, PoolError> {
        let found = self.views_of(self.named(name).as_slice()).pop();
        found.ok_or_else(|| PoolError::UnknownPool(name.to_owned()))
    }

    fn views_of(&self, pools: &[PoolConfig]) -> Vec<PoolView> {
        let Status {
            ledger, problems, ..
        } = &*self.status.lock();
        let active = self.scheduler.read(|registry| {
            let launched = ledger.engines.keys().filter_map(|id| registry.instance(id));
            let active = launched.filter(|it| registry.state_of(it) == State::Active);
            BTreeSet::from_iter(active.map(|it| it.spec().id.clone()))
        });
        let view =
            |pool: &PoolConfig| PoolView::of(pool, ledger, problems.get(&pool.name), &active);
        pools.iter().map(view).collect()
    }

    /// Any call, even one that changes nothing, ends a crash loop.
    pub async fn set_limits(
        &self,
        name: &str,
        min: Option<usize>,
        max: Option<usize>,
    ) -> Result<(), PoolError> {
        let pool = self.named(name);
        let pool = pool.ok_or_else(|| PoolError::UnknownPool(name.to_owned()))?;
        let (min, max) = (min.unwrap_or(pool.min), max.unwrap_or(pool.max));
        if min > max || max > MAX_POOL_SIZE {
            return Err(PoolError::BadLimits(min, max));
        }
        let configured = self.configured.borrow().clone();
        let in_file = configured
            .iter()
            .find(|it| it.name == name)
            .unwrap_or(&pool);
        let limits = PoolLimits {
            min,
            max,
            replaces: [in_file.min, in_file.max],
            set_at: SystemTime::now(),
        };
        (self.registrations)
            .amend(|overrides| _ = overrides.pools.insert(pool.name, limits))
            .await?;
        self.declare();
        Ok(())
    }

    /// The end of a launched engine's output.
    pub async fn log(&self, id: &str) -> Result<String, PoolError> {
        let (name, folder) = {
            let status = self.status.lock();
            (
                status.ledger.engines.get(id).map(|it| it.pool.clone()),
                status.folder.clone(),
            )
        };
        let pool = name.and_then(|name| self.named(&name));
        let pool = pool.ok_or_else(|| PoolError::UnknownEngine(id.to_owned()))?;
        read_log(&self.platforms, &folder, &pool, id)
            .await
            .map_err(PoolError::NoLog)
    }

    /// Returns once the engines that no later router could find have been stopped.
    pub async fn shut_down(&self) {
        self.ending.cancel();
        self.ended.cancelled().await;
    }

    /// The same, without giving the engines time to finish.
    pub async fn shut_down_at_once(&self) {
        self.hurried.cancel();
        let _ = timeout(HURRIED_SHUTDOWN, self.shut_down()).await;
    }
}
