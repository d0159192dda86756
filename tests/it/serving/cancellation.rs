//! When a leg fails or the client leaves, nothing stays waiting and no KV is stranded.

use baton::internals::{
    fleet::Role,
    protocol::Protocol,
    sim::engine::{EngineConfig, Fault, Phase, SimEngine},
};

use super::scenario::*;
use crate::harness::{CHAT, Http, TestFleet, within};

#[tokio::test]
async fn hanging_up_mid_stream_frees_both_legs() {
    let fleet = TestFleet::pair().await;
    let _gate = fleet.decode().gate(Phase::Tokens(1));
    let mut reply = fleet.stream("hello").await;
    reply.first_token().await;

    drop(reply);

    within(fleet.decode().saw_disconnect()).await;
    fleet.settled().await;
}

/// vllm-project/production-stack#634.
#[tokio::test]
async fn a_client_that_does_not_stream_still_closes_the_engines_connection() {
    let (fleet, mut engine) = scripted_hybrid().await;
    let call = fleet.chat("hello").spawn();
    let mut exchange = engine.next().await;

    drop(call);

    exchange.closed().await;
    fleet.settled().await;
}

/// smg-project/smg#831.
#[tokio::test]
async fn a_failed_sglang_leg_closes_its_waiting_twin() {
    for (failing, waiting) in [("prefill-0", "decode-0"), ("decode-0", "prefill-0")] {
        let fleet = TestFleet::builder().protocol(Protocol::Sglang).pair();
        let fleet = fleet
            .configure(|config| config.retry.attempts = 1)
            .start()
            .await;
        let (failing, waiting) = (fleet.engine(failing), fleet.engine(waiting));
        let gate = failing.gate(Phase::Arrival);
        failing.inject(Phase::Arrival, Fault::Status(500));
        let call = fleet.chat("hello").spawn();
        within(waiting.until(|counts| counts.open == 1)).await;

        gate.open();

        assert!(call.answer().await.status >= 500);
        within(waiting.saw_disconnect()).await;
        fleet.settled().await;
    }
}

/// ai-dynamo/dynamo#13855.
#[tokio::test]
async fn a_client_that_leaves_between_prefill_and_decode_strands_no_kv() {
    let config = EngineConfig {
        role: Role::Prefill,
        ..EngineConfig::default()
    };
    let prefill = SimEngine::start(config).await.unwrap();
    let fleet = TestFleet::builder().with(1, Role::Decode);
    let (fleet, mut front) = with_scripted(fleet, Role::Prefill).await;
    let call = fleet.chat("hello").spawn();
    let mut exchange = front.next().await;
    let reply = Http(prefill.config().listen)
        .post(CHAT, &exchange.request.json())
        .await
        .body;
    exchange
        .write(format!(
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n",
            reply.len()
        ))
        .await;
    // By the time the router has answered another request, it has read that head.
    fleet.api.get("/health").await;

    drop(call);
    fleet.idle().await;
    counted(&fleet, "client_left", 1).await;
    exchange.write(reply).await;

    within(
        fleet
            .decode()
            .until(|counts| counts.handoffs_collected == 1),
    )
    .await;
    fleet.settled().await;
    assert_eq!(prefill.counts().kv_held, 0);
    assert!(fleet.decode().counts().generated_tokens <= 1);
}

#[tokio::test]
async fn a_handoff_whose_decoder_has_died_is_freed_by_another() {
    for protocol in [Protocol::VllmNixl, Protocol::Trtllm] {
        let fleet = TestFleet::builder()
            .protocol(protocol)
            .pair()
            .with(1, Role::Decode);
        let fleet = fleet
            .configure(|config| config.allow_pinning = true)
            .start()
            .await;
        let gate = fleet.prefill().gate(Phase::Prefilled);
        let call = fleet
            .chat("hello")
            .header("x-baton-decode", "decode-0")
            .spawn();
        within(gate.reached()).await;

        fleet.decode().kill().await;
        gate.open();

        assert!(call.answer().await.status >= 500);
        fleet.settled().await;
        assert_ne!(
            fleet.engine("decode-1").counts().handoffs_collected,
            0,
            "{protocol}"
        );
    }
}
