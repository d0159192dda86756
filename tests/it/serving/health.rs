//! Traffic judges an endpoint, but busy engines and bad requests are not failures.

use baton::internals::{
    fleet::{Role, State},
    schedule::Policy,
    sim::engine::{Fault, Phase},
};
use serde_json::json;

use super::scenario::*;
use crate::harness::{CHAT, TestFleet, chat_body, use_virtual_time, within};

/// sgl-project/sglang#25811.
#[tokio::test]
async fn fifty_bad_requests_eject_nobody() {
    let fleet = TestFleet::pair().await;
    for bad in [json!({"messages": []}), json!({"max_tokens": 100_000_000})] {
        for _ in 0..25 {
            let body = with(chat_body("hello", false), bad.clone());
            assert_eq!(fleet.api.post(CHAT, &body).await.status, 400);
        }
    }

    assert_answers(&fleet.chat("hello").await, "hello");
}

/// sgl-project/sglang#39464.
#[tokio::test]
async fn the_only_engine_stays_active_through_back_pressure() {
    let fleet = TestFleet::builder().with(1, Role::Hybrid).start().await;
    for status in [429, 503] {
        fleet
            .hybrid()
            .inject_always(Phase::Arrival, Fault::Status(status));
        for _ in 0..20 {
            assert_refused(&fleet.chat("hello").await, status, "injected fault");
        }

        fleet.hybrid().heal();

        assert_eq!(fleet.state("hybrid-0"), Some(State::Active));
        assert_answers(&fleet.chat("hello").await, "hello");
    }
    counted(&fleet, "rejected", 40).await;
}

#[tokio::test]
async fn back_pressure_sends_a_request_to_another_engine() {
    let fleet = TestFleet::builder().pair().pair().start().await;
    fleet
        .prefill()
        .inject_always(Phase::Arrival, Fault::Status(429));
    fleet
        .decode()
        .inject_always(Phase::Arrival, Fault::Status(503));

    for _ in 0..10 {
        assert_answers(&fleet.chat("hello").await, "hello");
    }

    assert_eq!(
        [fleet.state("prefill-0"), fleet.state("decode-0")],
        [Some(State::Active); 2]
    );
}

/// sgl-project/sglang#9198.
#[tokio::test]
async fn one_late_probe_while_tokens_flow_changes_nothing() {
    use_virtual_time();
    let fleet = TestFleet::builder().with(1, Role::Hybrid).start().await;
    let gate = fleet.hybrid().gate(Phase::Tokens(1));
    let reply = fleet.stream("hello").await;

    fleet.hybrid().inject(Phase::Probe, Fault::Hang);
    more_probes(fleet.hybrid(), 2).await;

    assert_eq!(fleet.state("hybrid-0"), Some(State::Active));
    gate.open();
    assert_answers(&reply.rest().await, "hello");
}

/// vllm-project/vllm#36451.
#[tokio::test]
async fn an_engine_that_passes_probes_but_hangs_leaves_rotation() {
    use_virtual_time();
    let fleet = TestFleet::builder()
        .with(1, Role::Hybrid)
        .configure(|config| {
            config.timeouts.first_token = BRIEF;
            config.health.eject_for = NEVER;
        });
    let fleet = fleet.start().await;
    fleet.hybrid().inject_always(Phase::Prefilled, Fault::Hang);

    for _ in 0..3 {
        assert_eq!(fleet.stream("hello").await.status, 504);
    }

    more_probes(fleet.hybrid(), 3).await;
    assert_eq!(fleet.state("hybrid-0"), Some(State::Unhealthy));
    fleet.settled().await;
}

#[tokio::test]
async fn an_ejected_engine_returns_by_trial() {
    use_virtual_time();
    let fleet = TestFleet::builder()
        .with(2, Role::Hybrid)
        .configure(|config| {
            config.policy = Policy::RoundRobin;
            config.health.eject_for = BRIEF;
        });
    let fleet = fleet.start().await;
    let serve_until = async |state| {
        while fleet.state("hybrid-0") != Some(state) {
            assert_answers(&fleet.chat("hello").await, "hello");
        }
    };
    fleet
        .hybrid()
        .inject_always(Phase::Arrival, Fault::Status(500));
    within(serve_until(State::Unhealthy)).await;
    assert_eq!(fleet.hybrid().counts().requests, 3);

    fleet.until_state("hybrid-0", State::Active).await;
    within(serve_until(State::Unhealthy)).await;
    assert_eq!(
        fleet.hybrid().counts().requests,
        4,
        "one failed trial is enough"
    );

    fleet.hybrid().heal();
    fleet.until_state("hybrid-0", State::Active).await;
    for _ in 0..4 {
        assert_answers(&fleet.chat("hello").await, "hello");
    }
    assert_eq!(fleet.hybrid().counts().requests, 6);
}
