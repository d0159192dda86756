//! Metrics, request records, statistics, traces and the access log.
//!
//! A request writes to its own [`Record`] and adds to running totals, and does nothing more. Labels,
//! percentiles, findings and spans are all worked out later, by whoever reads them.

mod access_log;
mod config;
mod findings;
mod histogram;
mod hub;
mod instances;
mod metrics;
mod models;
mod otlp;
mod outbox;
mod record;
mod request_view;
mod requests;
mod snapshot;
mod stats;
mod stop_order;
mod timeline;
mod trace;
mod window;

pub use config::{TelemetryConfig, TelemetryError};
pub use hub::Telemetry;
pub use record::{Arrival, LegRecord, Record};
pub use request_view::RequestView;
pub use requests::{NameTaken, RequestFilter, RequestList, RequestOrder};
pub use stats::Stats;
pub use timeline::{Outcome, Status};
