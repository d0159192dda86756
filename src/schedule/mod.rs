//! Select and allocate: policies, leases, the queue and the prefix index.
//!
//! A [`Scheduler`] is one short lock around the registry and every load. Time and randomness are
//! given to it, so the server, virtual-time replay, tests and benchmarks all run this same code.

mod chain;
mod claim;
mod config;
mod demand;
mod index;
mod lease;
mod ledger;
mod pace;
mod policy;
mod pool;
mod prompt;
mod queue;
mod replica;
mod scheduler;
mod select;
mod session;
mod settings;
mod station;

pub use config::{IndexConfig, QueueConfig, SchedulerConfig};
pub use demand::{
    Admission, Demand, EncodeDemand, Legs, ModelOffer, Pins, Placement, Refusal, Shape,
};
pub use lease::{Lease, Ticket};
pub use prompt::Prompt;
#[cfg(feature = "redis")]
pub use replica::{LoadSnapshot, PrefixPlacement};
pub use scheduler::Scheduler;
pub use settings::{Policy, Settings, SettingsError, Split};
