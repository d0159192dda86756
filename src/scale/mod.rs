//! Pools: brings launched engines to the wanted number.
//!
//! In each round, the `reconciler` asks a `launcher` for each platform what runs, and makes a `draft`
//! of the `ledger`: `lifecycle` brings it up to date, and `resize` applies the scheduler's plan. It is saved
//! in a `store` before anything is launched or stopped. `listing` hands the engines to the registry.

mod config;
mod draft;
mod launcher;
mod ledger;
mod lifecycle;
mod listing;
mod log;
mod metrics;
mod pools;
mod reconciler;
mod resize;
mod store;
mod template;
mod view;

pub use config::{LauncherKind, PoolConfig};
pub use launcher::{Platforms, try_pool};
pub use metrics::PoolMetrics;
pub use pools::{PoolError, Pools};
pub use reconciler::Reconciler;
pub use store::Store;
pub use view::PoolView;
