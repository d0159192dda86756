//! The simulator is strict: what the other tests prove depends on that.

use std::time::Duration;

use baton::internals::{
    fleet::Role,
    protocol::Protocol,
    sim::engine::{EngineConfig, SimEngine},
};
use serde_json::{Value, json};

use super::scenario::{assert_answers, with};
use crate::harness::{Answer, CHAT, Http, Process, baton, chat_body, within};

async fn start(role: Role, protocol: Protocol, timeout: Duration) -> (SimEngine, Http) {
    let config = EngineConfig {
        role,
        protocol,
        handoff_timeout: timeout,
        ..EngineConfig::default()
    };
    let engine = SimEngine::start(config).await.unwrap();
    let http = Http(engine.config().listen);
    (engine, http)
}

async fn patient(role: Role, protocol: Protocol) -> (SimEngine, Http) {
    start(role, protocol, Duration::from_secs(300)).await
}

async fn send(engine: Http, prompt: &str, keys: Value) -> Answer {
    engine
        .post(CHAT, &with(chat_body(prompt, false), keys))
        .await
}

async fn nixl_handoff(prefill: Http, prompt: &str) -> Value {
    let params = json!({"do_remote_decode": true, "do_remote_prefill": false});
    let keys = json!({"max_tokens": 1, "kv_transfer_params": params});
    let answer = send(prefill, prompt, keys).await;
    json!({"kv_transfer_params": answer.json["kv_transfer_params"]})
}

#[track_caller]
fn assert_fails(answer: &Answer, status: u16, why: &str) {
    assert_eq!(answer.status, status, "{answer:?}");
    assert!(answer.error_message().contains(why), "{answer:?}");
}

#[tokio::test]
async fn separate_processes_refuse_a_missing_forged_reused_or_mismatched_handoff() {
    let launch = async |role| {
        let args = [
            "sim",
            "--role",
            role,
            "--listen",
            "127.0.0.1:0",
            "--instant",
        ];
        let mut process = Process::spawn(&mut baton(&args));
        let address = process.addresses_in_line_with("Simulated").await[0];
        (process, Http(address))
    };
    let ((mut process, prefill), (_process, decode)) =
        (launch("prefill").await, launch("decode").await);

    assert_fails(&send(decode, "a", json!({})).await, 400, "no hand-off");

    let handoff = nixl_handoff(prefill, "a").await;
    let mut forged = handoff.clone();
    forged["kv_transfer_params"]["remote_request_id"] = json!("made-up");
    assert_fails(&send(decode, "a", forged).await, 500, "no such hand-off");

    assert_answers(&send(decode, "a", handoff.clone()).await, "a");
    assert_fails(&send(decode, "a", handoff).await, 500, "used before");

    let other = nixl_handoff(prefill, "a").await;
    assert_fails(&send(decode, "b", other).await, 500, "another prompt");

    process.signal("TERM").await;
    assert!(process.exit().await.success());
}

#[tokio::test]
async fn kv_that_nobody_collects_expires_and_then_fails_inside_a_stream() {
    let (engine, prefill) = start(Role::Prefill, Protocol::VllmNixl, Duration::ZERO).await;
    let (_engine, decode) = patient(Role::Decode, Protocol::VllmNixl).await;
    let handoff = nixl_handoff(prefill, "a").await;

    within(engine.until(|counts| counts.kv_expired == 1 && counts.kv_held == 0)).await;

    let answer = send(decode, "a", with(handoff, json!({"stream": true}))).await;
    assert_fails(&answer, 200, "expired");
    assert!(answer.body.ends_with("data: [DONE]\n\n"));
}

#[tokio::test]
async fn an_sglang_room_is_required_and_serves_once() {
    let (engine, prefill) = patient(Role::Prefill, Protocol::Sglang).await;
    let (_engine, decode) = patient(Role::Decode, Protocol::Sglang).await;
    let port = engine.config().bootstrap_port;
    let room = json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7});
    let both = async || {
        tokio::join!(
            send(prefill, "a", room.clone()),
            send(decode, "a", room.clone())
        )
    };

    assert_fails(&send(prefill, "a", json!({})).await, 400, "room");
    assert_fails(&send(decode, "a", json!({})).await, 400, "room");
    assert_answers(&both().await.1, "a");

    let (on_prefill, on_decode) = both().await;
    assert_fails(&on_prefill, 500, "used before");
    assert_fails(&on_decode, 500, "used before");
}

#[tokio::test]
async fn a_mooncake_decoder_must_name_the_engine_that_has_the_kv() {
    let (engine, prefill) = patient(Role::Prefill, Protocol::VllmMooncake).await;
    let (_engine, decode) = patient(Role::Decode, Protocol::VllmMooncake).await;
    let offer = json!({"do_remote_decode": true, "transfer_id": "t"});
    send(
        prefill,
        "a",
        json!({"max_tokens": 1, "kv_transfer_params": offer}),
    )
    .await;

    let claim = json!({
        "do_remote_prefill": true,
        "transfer_id": "t",
        "remote_bootstrap_addr": format!("http://127.0.0.1:{}", engine.config().bootstrap_port),
        "remote_engine_id": "stale",
    });
    let answer = send(decode, "a", json!({"kv_transfer_params": claim})).await;

    assert_fails(&answer, 500, "altered");
}

#[tokio::test]
async fn trtllm_refuses_keys_that_it_does_not_know() {
    let (_engine, hybrid) = patient(Role::Hybrid, Protocol::Trtllm).await;

    let answer = send(hybrid, "a", json!({"continue_final_message": true})).await;

    assert_fails(&answer, 400, "continue_final_message");
}
