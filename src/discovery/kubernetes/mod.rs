//! Instances from Kubernetes Pods.

mod config;
#[cfg(feature = "kubernetes")]
mod explain;
#[cfg(feature = "kubernetes")]
mod inference_pool;
#[cfg(feature = "kubernetes")]
mod pod;
#[cfg(feature = "kubernetes")]
mod watch;

pub use config::KubernetesConfig;
#[cfg(feature = "kubernetes")]
pub use {
    pod::problem as pod_problem,
    watch::{connect_to_cluster, watch_kubernetes},
};
