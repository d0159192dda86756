//! A running router: its parts wired together, its listeners and its background tasks.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    config::{Config, ShutdownConfig},
    credentials::Credentials,
};
use crate::{
    discovery::{self, Registrations, Sources},
    dispatch::{CallbackBase, DispatchConfig, Dispatcher},
    fleet::Source,
    scale::{PoolMetrics, Pools, Reconciler, Store},
    schedule::Scheduler,
    server::{
        ConnectionConfig, ConnectionLimit, Listener, ServerTls,
        admin::{self, AdminGuard, AdminState},
        inference,
    },
    telemetry::Telemetry,
    tenant::Tenants,
};

/// The admin listener has its own count, so that probes are answered when the other is full.
const ADMIN_CONNECTIONS: u32 = 1024;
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
    shutdown: ShutdownConfig,
    pub(super) tasks: JoinSet<()>,
}

impl Router {
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        let credentials = Credentials::read(&config)?;
        let (inference, admin) = bind_listeners(&config, credentials.listener_tls.as_ref())?;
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
            draining: CancellationToken::new(),
            clients: inference.limit(),
            shutdown: config.shutdown.clone(),
            tasks: JoinSet::new(),
        };

        router.spawn_background(&config);
        router.spawn_listeners(inference, admin, &config);
        router.announce(&config);
        Ok(router)
    }

    pub fn tenants(&self) -> &Tenants {
        &self.credentials.tenants
    }

    /// Fails readiness, keeps accepting for a while, lets admitted work finish, and stops the
    /// background tasks last, because that work still needs a known and probed fleet.
    pub async fn shutdown(mut self) {
        self.draining.cancel();
        sleep(self.shutdown.delay).await;
        self.clients.close();
        info!("no longer accepting requests");
        if timeout(self.shutdown.deadline, self.clients.all_closed())
            .await
            .is_err()
        {
            let connections = self.clients.open_connections();
            warn!(connections, "the shutdown deadline has passed");
            self.dispatcher.stop_all();
            let _ = timeout(FLUSH_TIMEOUT, self.clients.all_closed()).await;
        }
        self.pools.shut_down().await;
        self.tasks.shutdown().await;
        let _ = timeout(FLUSH_TIMEOUT, self.telemetry.flush()).await;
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
        self.tasks.spawn(inference.serve(inference::service(
            self.dispatcher.clone(),
            self.draining.clone(),
            self.tenants().clone(),
            &config.cors_origins,
            header_size,
        )));
        let state = AdminState {
            scheduler: self.scheduler.clone(),
            dispatcher: self.dispatcher.clone(),
            telemetry: self.telemetry.clone(),
            registrations: self.registrations.clone(),
            sources: self.sources.clone(),
            pools: self.pools.clone(),
            saves_changes: config.state_file.is_some() || config.share_state.is_some(),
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

fn bind_listeners(
    config: &Config,
    tls: Option<&ServerTls>,
) -> anyhow::Result<(Listener, Listener)> {
    let inference = bind(config.listen, config.connections.clone(), tls, "--listen")?;
    let connections = ConnectionConfig {
        max: ADMIN_CONNECTIONS,
        ..config.connections.clone()
    };
    let tls = tls.filter(|_| config.tls.admin);
    let admin = bind(config.admin_listen, connections, tls, "--admin-listen")?;
    Ok((inference, admin))
}

fn bind(
    address: SocketAddr,
    config: ConnectionConfig,
    tls: Option<&ServerTls>,
    flag: &str,
) -> anyhow::Result<Listener> {
    let bound = Listener::bind(address, config, tls.cloned()).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("the port is already in use; stop what holds it, or choose another with {flag}")
        }
        io::ErrorKind::AddrNotAvailable => {
            anyhow!("this machine has no such address; choose another with {flag}")
        }
        _ => error.into(),
    });
    bound.with_context(|| format!("cannot listen on {address}"))
}
