//! Records, statistics, metrics, traces and the admin routes that show them.

mod bounds;
mod findings;
mod model_fleet;
mod window;
