//! The official Python clients through Baton to real engines, which the scripts in `tests/real` start.

mod agents;
mod calibration;
mod clients;
mod elastic;
mod encode;
mod faults;
#[cfg(feature = "kv-events")]
mod kv_events;
mod llama;
mod pools;
mod relay;
mod routes;
mod usage;
mod vllm;

use std::{env, time::Duration};

use baton::internals::fleet::State;

use crate::harness::{FleetBuilder, TestFleet};

/// What a script in `tests/real` has published.
fn published(name: &str) -> String {
    env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: evaluate what the script's `up` prints"))
}

/// Starts a router that is told only roles and URLs, and waits until it has probed them all.
async fn start(builder: FleetBuilder) -> TestFleet {
    let builder = builder.configure(|config| {
        config.health.probe_interval = Duration::from_secs(2);
        // Engines on a CPU can be too busy to answer quickly.
        config.health.probe_timeout = Duration::from_secs(20);
        for instance in &mut config.instances {
            instance.protocol = None;
        }
    });
    let fleet = builder.start().await;
    fleet
        .until(|registry| {
            registry
                .endpoints()
                .all(|endpoint| endpoint.state() == State::Active)
        })
        .await;
    fleet
}

fn url_of(fleet: &TestFleet) -> String {
    format!("http://{}", fleet.router.inference)
}

/// A prompt that no engine has cached.
fn fresh(text: &str) -> String {
    format!("Note {}. {text}", fastrand::u32(..))
}
