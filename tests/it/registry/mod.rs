//! How instances come and go, and what Baton learns about them.

mod api;
pub mod check;
mod detection;
mod dns;
mod motor;
mod probes;
mod state_file;

use baton::internals::{
    fleet::Role,
    protocol::Protocol,
    sim::engine::{EngineConfig, SimEngine},
};
use serde_json::{Value, json};

use crate::harness::{Answer, TestFleet};

async fn engine(role: Role, protocol: Protocol) -> SimEngine {
    SimEngine::start(EngineConfig {
        role,
        protocol,
        ..EngineConfig::default()
    })
    .await
    .unwrap()
}

async fn hybrid() -> SimEngine {
    engine(Role::Hybrid, Protocol::VllmNixl).await
}

async fn empty_fleet() -> TestFleet {
    TestFleet::builder().start().await
}

/// Registers an engine by its role and URL alone.
async fn register(fleet: &TestFleet, id: &str, engine: &SimEngine) -> Answer {
    let form = json!({"role": engine.config().role, "url": engine.url()});
    fleet.admin.put(&format!("/instances/{id}"), &form).await
}

async fn show(fleet: &TestFleet, id: &str) -> Value {
    fleet.admin.get(&format!("/instances/{id}")).await.json
}

fn ids(listing: &Answer) -> Vec<&str> {
    let instances = listing.json["instances"].as_array().unwrap();
    instances
        .iter()
        .map(|instance| instance["id"].as_str().unwrap())
        .collect()
}
