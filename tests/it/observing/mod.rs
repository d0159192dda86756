//! Records, statistics, metrics, traces and the admin routes that show them.

mod agreement;
mod bounds;
mod findings;
mod metrics;
mod model_fleet;
mod openapi;
mod records;
mod settings;
mod status;
#[cfg(feature = "otel")]
mod traces;
mod window;
