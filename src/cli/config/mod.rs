//! The router's whole configuration, from flags, `BATON_*` variables and a TOML file.

mod auth;
#[cfg(feature = "tls")]
mod engine_trust;
mod flags;
mod layers;
mod text;
mod tls;
mod values;

use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use serde::Deserialize;

use self::layers::{Layers, Problem};
pub use self::{
    auth::{AuthConfig, Secret},
    flags::{ConfigArgs, Loaded},
    text::read_text,
    tls::TlsConfig,
    values::listen_address,
};
use super::logging::LogConfig;
use crate::{
    discovery::{DnsConfig, KubernetesConfig, ShareUrl, SlurmConfig},
    dispatch::{Limits, RetryConfig, Timeouts},
    fleet::{Address, HealthConfig, InstanceSpec, Registry},
    protocol::Protocol,
    schedule::{IndexConfig, Policy, QueueConfig, SchedulerConfig, Settings, Split},
    server::ConnectionConfig,
    telemetry::{TelemetryConfig, TelemetryError},
};

/// Long enough to mean "never", and short enough to add to any clock.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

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
    pub allow_pinning: bool,
    /// Where a layerwise D reaches this router.
    pub callback_url: Option<Address>,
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
    #[serde(with = "humantime_serde")]
    pub delay: Duration,
    /// How long admitted requests then have to finish.
    #[serde(with = "humantime_serde")]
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
            allow_pinning: false,
            callback_url: None,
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
    pub fn from_toml(text: &str) -> anyhow::Result<Self> {
        Layers::from_file("configuration", text)?.config()
    }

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
        }
    }

    /// A registry without instances.
    pub fn registry(&self) -> Registry {
        Registry::new(self.health.clone(), self.protocol)
    }

    /// The key and certificate files that a reload reads again.
    pub fn credential_files(&self) -> impl Iterator<Item = &Path> {
        self.auth.files().chain(self.tls.files())
    }

    /// Checks what the field types cannot.
    fn validate(&self) -> Result<(), Problem> {
        let settings = self.settings().validate();
        settings.map_err(|error| Problem::new(error.key(), &error))?;
        let telemetry = self.telemetry.validate();
        telemetry.map_err(|error| match error {
            TelemetryError::BadValue { name, expected } => {
                Problem::new(name, format!("expected {expected}"))
            }
            other => Problem::new("telemetry", other),
        })?;
        self.validate_instances()?;
        self.validate_durations()?;
        self.validate_amounts()?;
        self.auth.validate()?;
        self.tls.validate()?;
        if self.listen == self.admin_listen && self.listen.port() != 0 {
            let problem = "expected another port than the inference listener's";
            return Err(Problem::new("admin_listen", problem));
        }
        match () {
            () if self.kubernetes.is_some() && !cfg!(feature = "kubernetes") => {
                Err(Problem::needs_feature("kubernetes", "kubernetes"))
            }
            () if self.share_state.is_some() && !cfg!(feature = "redis") => {
                Err(Problem::needs_feature("share_state", "redis"))
            }
            () => Ok(()),
        }
    }

    fn validate_instances(&self) -> Result<(), Problem> {
        let mut ids = HashSet::new();
        match self.instances.iter().position(|spec| !ids.insert(&spec.id)) {
            Some(index) => Err(Problem::new(
                format!("instances[{index}].id"),
                "an earlier instance has the same id",
            )),
            None => Ok(()),
        }
    }

    fn validate_durations(&self) -> Result<(), Problem> {
        let Self {
            timeouts,
            health,
            connections,
            ..
        } = self;
        let positive = [
            ("timeouts.connect", timeouts.connect),
            ("timeouts.first_token", timeouts.first_token),
            ("timeouts.stall", timeouts.stall),
            ("timeouts.answer", timeouts.answer),
            ("timeouts.client_body", timeouts.client_body),
            ("health.probe_interval", health.probe_interval),
            ("health.probe_timeout", health.probe_timeout),
            ("connections.header_timeout", connections.header_timeout),
            ("connections.write_timeout", connections.write_timeout),
            ("connections.idle_timeout", connections.idle_timeout),
        ];
        let may_be_zero = [
            ("timeouts.hold", timeouts.hold),
            ("timeouts.idle_connection", timeouts.idle_connection),
            ("health.eject_for", health.eject_for),
            ("health.eject_for_at_most", health.eject_for_at_most),
            ("queue.max_wait", self.queue.max_wait),
            ("shutdown.delay", self.shutdown.delay),
            ("shutdown.deadline", self.shutdown.deadline),
        ];
        let zero = positive.map(|(key, wait)| (key, wait.is_zero()));
        refuse_any(zero, "expected more than zero; for no limit, write \"1y\"")?;
        let all = positive.into_iter().chain(may_be_zero);
        let endless = all.map(|(key, wait)| (key, wait > LONGEST_WAIT));
        refuse_any(endless, "expected ten years at most")
    }

    fn validate_amounts(&self) -> Result<(), Problem> {
        let Self {
            limits,
            health,
            connections,
            ..
        } = self;
        let zero = [
            ("limits.body", limits.body.0 == 0),
            ("limits.buffered_bodies", limits.buffered_bodies.0 == 0),
            ("limits.event", limits.event.0 == 0),
            ("limits.reply", limits.reply.0 == 0),
            ("limits.nesting", limits.nesting == 0),
            ("limits.sequences", limits.sequences == 0),
            ("retry.attempts", self.retry.attempts == 0),
            ("health.unhealthy_after", health.unhealthy_after == 0),
            ("health.healthy_after", health.healthy_after == 0),
            ("health.eject_after", health.eject_after == 0),
            ("connections.max", connections.max == 0),
        ];
        refuse_any(zero, "expected more than zero")?;
        if !(ByteSize::kib(1)..=ByteSize::mib(16)).contains(&connections.header_size) {
            let problem = "expected a size from 1 KiB to 16 MiB";
            return Err(Problem::new("connections.header_size", problem));
        }
        if !(0.0..=1000.0).contains(&self.retry.budget) {
            let problem = "expected a number from 0 to 1000";
            return Err(Problem::new("retry.budget", problem));
        }
        Ok(())
    }
}

fn refuse_any(
    keys: impl IntoIterator<Item = (&'static str, bool)>,
    problem: &str,
) -> Result<(), Problem> {
    match keys.into_iter().find(|&(_, is_bad)| is_bad) {
        Some((key, _)) => Err(Problem::new(key, problem)),
        None => Ok(()),
    }
}
