//! Aliases: where their requests go, and how they are set.

mod changes;
mod routing;

use baton::internals::{
    cli::Config,
    fleet::Role,
    sim::engine::{EngineConfig, SimEngine},
};
use serde_json::{Value, json};

use crate::{
    harness::{CHAT, Call, Http, TestFleet},
    tenants::rig::with_tenants,
};

fn alias(name: &str, models: &str) -> String {
    format!("[[aliases]]\nname = '{name}'\nmodels = {{ {models} }}\n")
}

fn serving(model: &str) -> EngineConfig {
    EngineConfig {
        role: Role::Hybrid,
        models: vec![model.into()],
        remembered_requests: 8,
        ..EngineConfig::default()
    }
}

/// The engines `v1` and `v2` serve the models of those names.
async fn two_versions(toml: &str) -> TestFleet {
    let aliases = Config::from_toml(toml).unwrap().aliases;
    let builder = with_tenants(toml).configure(|config| config.aliases = aliases);
    let builder = builder.engine("v1", serving("v1"));
    builder.engine("v2", serving("v2")).start().await
}

/// Turn `turn` of a conversation, under a system prompt that changes each time.
fn turn(api: Http, model: &str, conversation: usize, turn: usize) -> Call {
    let said = |role, content: String| json!({"role": role, "content": content});
    let mut messages = vec![said("system", format!("It is {turn} o'clock"))];
    messages.push(said("user", format!("Task {conversation}")));
    for _ in 0..turn {
        messages.extend([
            said("assistant", "Done".into()),
            said("user", "More".into()),
        ]);
    }
    let body =
        json!({"model": model, "messages": messages, "max_tokens": 2, "stream": turn % 2 == 1});
    api.post(CHAT, &body)
}

async fn served_by(call: Call) -> String {
    let answer = call.await;
    assert!(answer.is_complete(), "{answer:?}");
    answer.header("x-baton-hybrid").to_owned()
}

fn last_request(engine: &SimEngine) -> Value {
    engine.requests().pop().unwrap().json()
}
