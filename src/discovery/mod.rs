//! Where instances come from, and what is learned about them. All of it feeds the registry, off
//! the request path.

mod aliases;
mod back_off;
mod discovered;
mod dns;
mod durable;
mod instance_config;
mod kubernetes;
#[cfg(feature = "kv-events")]
mod kv_events;
mod motor;
mod overrides;
mod probe;
mod registrations;
mod role_switch;
mod share;
mod slurm;
mod sources;
mod state_file;
mod tasks;

pub use aliases::warn_of_broken_aliases;
pub use discovered::{DRAIN_LEAD, DiscoveredEngine, NEAR_ITS_LIMIT};
pub use dns::{DnsConfig, watch_dns};
pub use durable::write_json;
pub use instance_config::InstanceConfig;
pub use kubernetes::KubernetesConfig;
#[cfg(feature = "kubernetes")]
pub use kubernetes::{connect_to_cluster, pod_problem, watch_kubernetes};
#[cfg(feature = "kv-events")]
pub use kv_events::follow_caches;
pub use motor::{MotorError, MotorEvent};
pub use overrides::{Overrides, PoolLimits, Registration};
pub use probe::{ASLEEP, EngineMetrics, probe_fleet};
pub use registrations::{RegistrationError, Registrations};
pub use role_switch::switch_roles;
pub use share::ShareUrl;
#[cfg(feature = "redis")]
pub use share::share_state;
pub use slurm::{JobPhase, QueuedJob, SlurmConfig, list_jobs, watch_slurm};
pub use sources::{SHARE_SOURCE, SourceStatus, Sources};
pub use state_file::{StateFile, StateFileError};
