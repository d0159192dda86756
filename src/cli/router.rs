//! A running router: its parts wired together, its listeners and its background tasks.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::anyhow;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    config::{Config, ShutdownConfig},
    credentials::Credentials,
    ports::Ports,
    succession::{Estate, ServeInference, Succession, take_over, until_store_is_read},
};
use crate::{
    discovery::{self, Registrations, Sources},
    dispatch::{CallbackBase, DispatchConfig, Dispatcher},
    fleet::Source,
    scale::{PoolMetrics, Pools, Reconciler, Store},
    schedule::Scheduler,
    server::{
        ConnectionLimit, Listener, Offer, Taken,
        admin::{self, AdminGuard, AdminState},
        inference,
    },
    telemetry::Telemetry,
    tenant::Tenants,
};

/// For the last error events and the last traces to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it stops everything at once.
pub struct Router {
    pub inference: SocketAddr,
    pub admin: SocketAddr,
    pub scheduler: Scheduler,
    pub telemetry: Telemetry,
    pub dispatcher: Dispatcher,
    pub pools: Pools,
    pub(super) sources: Sources,
    pub(super) registrations: Registrations,
    pub(super) credentials: Credentials,
    pub(super) draining: CancellationToken,
    clients: ConnectionLimit,
    admin_clients: ConnectionLimit,
    offer: Option<Offer>,
    serve_inference: ServeInference,
    /// Whether a later router finds this one's registrations and launched engines.
    saves_changes: bool,
    is_replica: bool,
    shutdown: ShutdownConfig,
    pub(super) tasks: JoinSet<()>,
}

impl Router {
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        let credentials = Credentials::read(&config)?;
        let Ports {
            inference,
            admin,
            offer,
            predecessor,
        } = Ports::open(&config, credentials.listener_tls.as_ref()).await?;
        let clock = Arc::new(|| Instant::now().into_std());
        let seed = fastrand::u64(..);
        let scheduler = Scheduler::new(config.registry(), config.scheduler_config(), clock, seed);
        scheduler.set_configured_aliases(&config.aliases_by_name());
        let sources = Sources::default();
        sources.reconcile(&scheduler, Source::Config, config.instances.clone());
        let telemetry = Telemetry::new(config.telemetry.clone(), scheduler.clone())?;
        telemetry.list_tenants(credentials.tenants.current().listed_names());
        let dispatcher = Dispatcher::new(
            dispatch_config(&config, &credentials, inference.address()?),
            scheduler.clone(),
            telemetry.clone(),
            credentials.engines.clone(),
        );
        let registrations = Registrations::open(scheduler.clone(), config.state_file.clone())?;
        let pools = Pools::new(
            &config.pools,
            config.platforms(),
            scheduler.clone(),
            registrations.clone(),
        );
        telemetry.register(PoolMetrics::new(pools.clone())?)?;
        let draining = CancellationToken::new();
        let service = inference::service(
            dispatcher.clone(),
            draining.clone(),
            credentials.tenants.clone(),
            &config.cors_origins,
            config.connections.header_size,
        );
        let mut router = Self {
            inference: inference.address()?,
            admin: admin.address()?,
            telemetry,
            dispatcher,
            pools,
            registrations,
            scheduler,
            sources,
            credentials,
            draining,
            serve_inference: Arc::new(move |listener| Box::pin(listener.serve(service.clone()))),
            clients: inference.limit(),
            admin_clients: admin.limit(),
            offer,
            saves_changes: config.state_file.is_some() || config.share_state.is_some(),
            is_replica: config.share_state.is_some(),
            shutdown: config.shutdown.clone(),
            tasks: JoinSet::new(),
        };

        router.spawn_background(&config);
        if let Some((predecessor, taken)) = predecessor {
            if router.is_replica {
                until_store_is_read(&router.sources).await;
            }
            take_over(
                predecessor,
                taken,
                router.dispatcher.clone(),
                &mut router.tasks,
            )
            .await;
        }
        router.spawn_listeners(inference, admin, &config);
        router.announce(&config);
        Ok(router)
    }

    pub fn tenants(&self) -> &Tenants {
        &self.credentials.tenants
    }

    /// Fails readiness, keeps accepting for a while, lets admitted work finish, and stops the
    /// background tasks last, because that work still needs a known and probed fleet.
    /// A successor may take the ports at any point.
    pub async fn shutdown(mut self) {
        self.draining.cancel();
        let (progress, succession) = watch::channel(Succession::NoSuccessor);
        let estate = Estate {
            offer: self.offer.take(),
            clients: self.clients.clone(),
            admin_clients: self.admin_clients.clone(),
            serve_inference: self.serve_inference.clone(),
            inference: self.inference,
            dispatcher: self.dispatcher.clone(),
            is_replica: self.is_replica,
            registrations: self.registrations.clone(),
            pools: self.saves_changes.then(|| self.pools.clone()),
        };
        tokio::select! {
            never = estate.hand_over(progress) => match never {},
            () = self.drain(succession) => {}
        }
        self.tasks.shutdown().await;
        let _ = timeout(FLUSH_TIMEOUT, self.telemetry.flush()).await;
    }

    async fn drain(&self, mut succession: watch::Receiver<Succession>) {
        let is_done = |it: &Succession| matches!(it, Succession::Done(_));
        let _ = timeout(self.shutdown.delay, succession.wait_for(is_done)).await;
        // A successor that is still starting extends the delay, so that nothing is refused.
        let _ = succession.wait_for(|it| *it != Succession::Starting).await;
        self.clients.close();
        info!("no longer accepting requests");
        let all_closed = async {
            self.clients.all_closed().await;
            if *succession.borrow() == Succession::Done(Taken::Both) {
                self.admin_clients.all_closed().await;
            }
        };
        if timeout(self.shutdown.deadline, all_closed).await.is_err() {
            let connections = self.clients.open_connections();
            warn!(connections, "the shutdown deadline has passed");
            self.dispatcher.stop_all();
            let _ = timeout(FLUSH_TIMEOUT, self.clients.all_closed()).await;
        }
        self.pools.shut_down().await;
    }

    /// Completes if a listener or a background task panics, which a restart mends best.
    pub async fn broken(&mut self) -> anyhow::Error {
        while let Some(ended) = self.tasks.join_next().await {
            if let Err(error) = ended {
                return anyhow!(error).context("a background task failed");
            }
        }
        anyhow!("every listener has stopped")
    }

    fn spawn_background(&mut self, config: &Config) {
        let (scheduler, sources) = (|| self.scheduler.clone(), || self.sources.clone());
        let (tasks, engines) = (&mut self.tasks, &self.credentials.engines);
        tasks.spawn(tick(scheduler()));
        for task in self.telemetry.background_tasks() {
            tasks.spawn(task);
        }
        tasks.spawn(engines.clone().close_idle_connections());
        tasks.spawn(discovery::probe_fleet(scheduler(), engines.clone()));
        tasks.spawn(discovery::switch_roles(scheduler(), engines.clone()));
        tasks.spawn(self.registrations.clone().keep_pauses());
        tasks.spawn(discovery::warn_of_broken_aliases(scheduler()));
        tasks.spawn(self.dispatcher.clone().follow_drains());
        #[cfg(feature = "kv-events")]
        tasks.spawn(discovery::follow_caches(scheduler()));
        let store = Store::new(config.state_file.as_deref(), config.share_state.as_ref());
        tasks.spawn(Reconciler::new(self.pools.clone(), store, sources()).run());
        if !config.dns.is_empty() {
            let dns = config.dns.clone();
            tasks.spawn(discovery::watch_dns(dns, scheduler(), sources()));
        }
        if let Some(slurm) = config.slurm.clone() {
            tasks.spawn(discovery::watch_slurm(slurm, scheduler(), sources()));
        }
        #[cfg(feature = "kubernetes")]
        if let Some(pods) = config.kubernetes.clone() {
            tasks.spawn(discovery::watch_kubernetes(pods, scheduler(), sources()));
        }
        #[cfg(feature = "redis")]
        if let Some(url) = config.share_state.clone() {
            let (shared, tenants) = (self.registrations.clone(), self.credentials.tenants.clone());
            tasks.spawn(discovery::share_state(
                url,
                scheduler(),
                shared,
                tenants,
                self.dispatcher.stored_responses(),
                sources(),
            ));
        }
    }

    fn spawn_listeners(&mut self, inference: Listener, admin: Listener, config: &Config) {
        let (access, header_size) = (&self.credentials.access, config.connections.header_size);
        self.tasks.spawn((self.serve_inference)(inference));
        let state = AdminState {
            scheduler: self.scheduler.clone(),
            dispatcher: self.dispatcher.clone(),
            telemetry: self.telemetry.clone(),
            registrations: self.registrations.clone(),
            sources: self.sources.clone(),
            pools: self.pools.clone(),
            saves_changes: self.saves_changes,
            draining: self.draining.clone(),
        };
        let guard = AdminGuard {
            access: access.clone(),
            on_loopback: is_loopback(self.admin),
        };
        self.tasks
            .spawn(admin.serve(admin::service(state, guard, header_size)));
    }

    fn announce(&self, config: &Config) {
        let tls = self.credentials.listener_tls.is_some();
        let url = |tls, address| format!("{}://{address}", if tls { "https" } else { "http" });
        info!(
            inference = %url(tls, self.inference),
            admin = %url(tls && config.tls.admin, self.admin),
            policy = %self.scheduler.settings().policy,
            version = %env!("CARGO_PKG_VERSION"),
            "listening"
        );
        let access = self.credentials.access.load();
        if !is_loopback(self.inference) && !self.tenants().current().has_keys() {
            warn!("anyone who can reach the inference listener can use it: no API key is set");
        }
        if !is_loopback(self.admin) && access.admin_tokens.is_empty() {
            match access.allow_open_admin {
                true => warn!("anyone who can reach the admin listener can change the fleet"),
                false => warn!("admin changes are refused until an admin token is set"),
            }
        }
    }
}

async fn tick(scheduler: Scheduler) {
    let mut ticks = interval(Scheduler::TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        scheduler.tick();
    }
}

fn dispatch_config(
    config: &Config,
    credentials: &Credentials,
    listener: SocketAddr,
) -> DispatchConfig {
    let callback = config.callback_url.clone();
    DispatchConfig {
        timeouts: config.timeouts.clone(),
        limits: config.limits.clone(),
        retry: config.retry.clone(),
        allow_pinning: config.allow_pinning,
        callback: callback.map_or(CallbackBase::Listener(listener), CallbackBase::Url),
        forward_authorization: !credentials.has_engine_key,
        handoff_secret: credentials.trtllm_key.clone(),
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
