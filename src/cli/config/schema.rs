//! The keys of the configuration file, and their defaults.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use http::HeaderName;
use serde::Deserialize;

use super::{
    aliases::{self, AliasConfig},
    auth::AuthConfig,
    tenants::{self, TenantConfig},
    tls::TlsConfig,
    values,
};
use crate::{
    cli::logging::LogConfig,
    discovery::{DnsConfig, KubernetesConfig, ShareUrl, SlurmConfig},
    dispatch::{Limits, RetryConfig, Timeouts},
    fleet::{Address, HealthConfig, InstanceSpec, Registry},
    protocol::Protocol,
    scale::{Platforms, PoolConfig},
    schedule::{
        IndexConfig, LatencyTargets, Policy, QueueConfig, SchedulerConfig, Settings, Split, Weights,
    },
    server::{ConnectionConfig, inference::CorsOrigin},
    telemetry::TelemetryConfig,
    tenant::Roster,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "values::listen")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "values::listen")]
    pub admin_listen: SocketAddr,
    /// For each P and D that names none. Detected when absent.
    #[serde(deserialize_with = "values::protocol")]
    pub protocol: Option<Protocol>,
    /// For each P and D that does not say.
    pub movable: bool,
    pub allow_pinning: bool,
    /// Where a layerwise D reaches this router.
    pub callback_url: Option<Address>,
    /// The web pages that may call the inference listener.
    pub cors_origins: Vec<CorsOrigin>,
    pub state_file: Option<PathBuf>,
    pub share_state: Option<ShareUrl>,

    pub policy: Policy,
    pub batch_cap: Option<u32>,
    pub kv_budget_fraction: Option<f64>,
    pub prefill_decode_split: Split,
    pub priority_routing: bool,

    #[serde(deserialize_with = "values::instances")]
    pub instances: Vec<InstanceSpec>,
    pub dns: Vec<DnsConfig>,
    pub kubernetes: Option<KubernetesConfig>,
    pub slurm: Option<SlurmConfig>,
    pub pools: Vec<PoolConfig>,
    pub aliases: Vec<AliasConfig>,

    /// In which a trusted gateway names the tenant.
    #[serde(deserialize_with = "tenants::header")]
    pub tenant_header: Option<HeaderName>,
    pub tenants: Vec<TenantConfig>,

    pub queue: QueueConfig,
    pub prefix_index: IndexConfig,
    pub health: HealthConfig,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub retry: RetryConfig,
    pub connections: ConnectionConfig,
    pub shutdown: ShutdownConfig,
    pub log: LogConfig,
    pub auth: AuthConfig,
    pub tls: TlsConfig,
    pub telemetry: TelemetryConfig,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownConfig {
    /// How long requests are still accepted after readiness fails, for balancers to notice.
    #[serde(deserialize_with = "crate::wire::duration::bounded")]
    pub delay: Duration,
    /// How long admitted requests then have to finish.
    #[serde(deserialize_with = "crate::wire::duration::bounded")]
    pub deadline: Duration,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self {
            delay: Duration::from_secs(1),
            deadline: Duration::from_secs(300),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        let settings = Settings::default();
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8800).into(),
            admin_listen: (Ipv4Addr::LOCALHOST, 8801).into(),
            protocol: None,
            movable: false,
            allow_pinning: false,
            callback_url: None,
            cors_origins: Vec::new(),
            state_file: None,
            share_state: None,
            policy: settings.policy,
            batch_cap: settings.batch_cap,
            kv_budget_fraction: settings.kv_budget_fraction,
            prefill_decode_split: settings.prefill_decode_split,
            priority_routing: settings.priority_routing,
            instances: Vec::new(),
            dns: Vec::new(),
            kubernetes: None,
            slurm: None,
            pools: Vec::new(),
            aliases: Vec::new(),
            tenant_header: None,
            tenants: Vec::new(),
            queue: QueueConfig::default(),
            prefix_index: IndexConfig::default(),
            health: HealthConfig::default(),
            timeouts: Timeouts::default(),
            limits: Limits::default(),
            retry: RetryConfig::default(),
            connections: ConnectionConfig::default(),
            shutdown: ShutdownConfig::default(),
            log: LogConfig::default(),
            auth: AuthConfig::default(),
            tls: TlsConfig::default(),
            telemetry: TelemetryConfig::default(),
        }
    }
}

impl Config {
    pub fn settings(&self) -> Settings {
        Settings {
            policy: self.policy,
            batch_cap: self.batch_cap,
            kv_budget_fraction: self.kv_budget_fraction,
            prefill_decode_split: self.prefill_decode_split,
            priority_routing: self.priority_routing,
        }
    }

    pub fn scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig {
            settings: self.settings(),
            queue: self.queue.clone(),
            index: self.prefix_index.clone(),
            targets: LatencyTargets {
                ttft: self.telemetry.ttft_target,
                itl: self.telemetry.itl_target,
            },
        }
    }

    pub fn aliases_by_name(&self) -> BTreeMap<String, Weights> {
        aliases::by_name(&self.aliases)
    }

    pub fn platforms(&self) -> Platforms {
        Platforms {
            slurm: self.slurm.clone().unwrap_or_default(),
            kubernetes: self.kubernetes.clone().unwrap_or_default(),
        }
    }

    /// A registry without instances.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::new(self.health.clone(), self.protocol);
        registry.set_movable_by_default(self.movable);
        registry
    }

    /// The tenants and the clients' keys, with those from files.
    pub fn read_roster(&self) -> anyhow::Result<Roster> {
        tenants::read_roster(self.tenant_header.clone(), &self.tenants, &self.auth)
    }

    /// The key and certificate files that a reload reads again.
    pub fn credential_files(&self) -> impl Iterator<Item = &Path> {
        let of_tenants = self
            .tenants
            .iter()
            .filter_map(|tenant| tenant.api_key_file.as_deref());
        self.auth.files().chain(of_tenants).chain(self.tls.files())
    }
}
