//! What an engine says about itself.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Phase, Profile, failure::Halt, process::Process};
use crate::{fleet::Role, protocol::Engine};

/// SGLang's `/health` generates a token, and looks for it once a second.
const GENERATING_PROBE: Duration = Duration::from_secs(1);

pub(super) async fn health(process: &Process, path: &str) -> Result<(), Halt> {
    let mut faults = process.controls.injected.lock().draw(None);
    process.observer().count(|counts| counts.probes += 1);
    let generates = process.engine() == Engine::Sglang && path != "/ready";
    if generates && process.config.timing != Profile::INSTANT {
        tokio::time::sleep(GENERATING_PROBE).await;
    }
    faults.reach(Phase::Probe).await
}

pub(super) fn models(process: &Process) -> Value {
    let owner = match process.engine() {
        Engine::Sglang => "sglang",
        Engine::Trtllm => "tensorrt_llm",
        _ => "vllm",
    };
    let card = |id: &String, parent: Option<&str>| {
        json!({
            "id": id,
            "object": "model",
            "created": process.started.as_secs(),
            "owned_by": owner,
            "root": process.config.root.as_ref().unwrap_or(id),
            "parent": parent,
            "max_model_len": process.config.max_model_len,
        })
    };
    let adapters = process.controls.adapters.lock();
    let adapters = adapters
        .iter()
        .map(|id| card(id, Some(process.base_model())));
    let models = process.config.models.iter().map(|id| card(id, None));
    json!({"object": "list", "data": Value::from_iter(models.chain(adapters))})
}

fn disaggregation_mode(role: Role) -> &'static str {
    role.opposite().map_or("null", |_| role.name())
}

/// SGLang's `/model_info`.
pub(super) fn model_info(process: &Process) -> Value {
    json!({
        "model_path": process.base_model(),
        "is_generation": true,
        "disaggregation_mode": disaggregation_mode(*process.role.lock()),
    })
}

/// SGLang's `/server_info`, which shows how it was launched.
pub(super) fn server_info(process: &Process) -> Value {
    let config = &process.config;
    json!({
        "served_model_name": process.base_model(),
        "disaggregation_mode": disaggregation_mode(config.role),
        "enable_pd_role_switch": config.movable,
        "internal_states": [{"decode_cuda_graph_memory_gb": 0.5}],
        "disaggregation_bootstrap_port": config.bootstrap_port,
        "dp_size": process.ranks.len(),
        "max_total_num_tokens": config.cache_tokens,
        "kv_events": process.event_ports.get().map(|ranks| json!({
            "endpoint_host": "*",
            "endpoint_port_base": ranks[0].live,
            "replay_endpoint_port_base": ranks[0].replay,
            "dp_size": ranks.len(),
        })),
    })
}

/// vLLM's `/kv_event_sources`.
pub(super) fn event_sources(process: &Process) -> Value {
    let url = |port: u16| format!("tcp://*:{port}");
    let ranks = process.event_ports.get().into_iter().flatten().enumerate();
    let sources = ranks.map(|(rank, ports)| {
        let source = json!({"endpoint": url(ports.live), "replay_endpoint": ports.replay.map(url)});
        (rank.to_string(), source)
    });
    sources.collect()
}

/// Mooncake's `/query`.
pub(super) fn engine_ids(process: &Process) -> Value {
    let ranks = process.ranks.iter();
    let entry = |id| json!({"engine_id": id, "worker_addr": {}});
    ranks
        .map(|rank| (rank.number.to_string(), entry(&rank.engine_id)))
        .collect()
}
