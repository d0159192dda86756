//! Baton under a real Kubernetes API server, a real Slurm and a real Redis.

#[cfg(feature = "kubernetes")]
mod chart;
#[cfg(feature = "kubernetes")]
mod gateway;
#[cfg(feature = "kubernetes")]
mod pods;
#[cfg(feature = "kubernetes")]
mod pods_pools;
#[cfg(feature = "kubernetes")]
mod release;
#[cfg(feature = "redis")]
mod replicas;
pub mod router;
mod slurm;
mod slurm_pools;
mod tool;
