//! Metrics, request records, statistics, traces and the access log. It observes, and controls nothing.
//!
//! A request writes to its own [`Record`] and adds to counters, and does nothing more. Percentiles,
//! findings, log lines and spans are all worked out later, away from the request.

mod blocking;
mod clock;
mod config;
mod counters;
mod handle;
mod record;
mod requests;
mod scoring;
mod scrape;
mod sinks;
mod snapshot;
mod state;
mod stats;
mod tasks;

pub use blocking::run_blocking;
pub use clock::unix_time;
pub use config::{TelemetryConfig, TelemetryError};
pub use counters::tenants::{SettledTokens, TenantUsage};
pub use handle::Telemetry;
pub use record::{Arrival, LegRecord, Record};
pub use requests::{
    store::{RequestFilter, RequestList, RequestOrder, RequestPage},
    timeline::{Outcome, Status},
    view::RequestView,
};
pub use sinks::trace_file::Asked;
pub use stats::report::{Stats, StatsParts};
