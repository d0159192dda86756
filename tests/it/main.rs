//! Every integration test, in one binary so that builds stay quick.

mod aliases;
mod clusters;
mod compatibility;
mod dashboard;
mod engines;
pub mod harness;
#[cfg(feature = "kv-events")]
mod kv_events;
mod layering;
mod observing;
mod operating;
mod planning;
mod pools;
mod real;
mod registry;
mod resuming;
mod scheduling;
mod serving;
mod tenants;
