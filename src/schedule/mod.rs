//! Select and allocate: policies, leases, the queue and the prefix index.
//!
//! A [`Scheduler`] is one short lock around the registry and every load. Time and randomness are
//! given to it, so the server, virtual-time replay, tests and benchmarks all run this same code.
//!
//! A request's `demand` enters at `scheduler`. `select` chooses its endpoints, or it waits in the
//! `queue`. An `allocation` then adds its workload to the `state`, until its `lease` is dropped.
//! Meanwhile `answers` follows its progress, and `roles` moves engines to the busier side.
//! `sizing` says how many engines each role needs, for `pools` to launch.

mod alias;
mod allocation;
mod answers;
mod balance;
mod cache_view;
mod config;
mod demand;
mod estimates;
mod lease;
mod load;
mod lock;
mod openings;
mod order;
mod origin;
mod outline;
mod pools;
mod prefix;
mod prompt;
mod queue;
mod replica;
mod roles;
mod scheduler;
mod select;
mod settings;
mod sharing;
mod sizing;
mod sleepers;
mod state;

pub use alias::{Alias, AliasChange, AliasError, AliasTarget, Aliases, Weights, check_alias};
pub use cache_view::{CacheReport, CacheView, StreamChange};
pub use config::{IndexConfig, LatencyTargets, QueueConfig, SchedulerConfig};
pub use demand::{
    DEFAULT_TENANT, Demand, EncodeDemand, ModelOffer, Pins, Refusal, Shape, TenantShare,
    expected_output,
};
pub use estimates::EndpointEstimate;
pub use lease::{Admission, Lease, Legs, Placement, Ticket};
pub use load::endpoint::StreamStatus;
pub use origin::Origin;
pub use outline::Outline;
#[cfg(feature = "redis")]
pub use pools::TrafficReport;
pub use prompt::Prompt;
pub use replica::EndpointName;
#[cfg(feature = "redis")]
pub use replica::{LoadSnapshot, PrefixPlacement};
pub use scheduler::Scheduler;
pub use select::{policy::Policy, split::SplitReason};
pub use settings::{Settings, SettingsError, Split};
pub use sizing::{PoolPlan, PoolState, Size};
