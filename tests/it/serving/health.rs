//! Traffic judges an endpoint, but busy engines and bad requests are not failures.

use axum::{Json, routing::get};
use baton::internals::{
    fleet::{Role, State},
    protocol::Protocol,
    schedule::Policy,
    sim::engine::{Fault, Phase},
};
use http::StatusCode;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use serde_json::json;
use tokio::net::TcpListener;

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
async fn a_broken_engine_leaves_although_it_always_has_the_same_partner() {
    let cases = [
        (Protocol::VllmNixl, "decode-0"),
        (Protocol::Sglang, "prefill-0"),
    ];
    for (protocol, broken) in cases {
        let fleet = TestFleet::builder().protocol(protocol).pair().pair();
        let fleet = fleet.configure(|config| {
            config.policy = Policy::RoundRobin;
            config.health.eject_for = NEVER;
        });
        let fleet = fleet.start().await;
        let engine = match protocol {
            Protocol::Sglang => fleet.prefill(),
            _ => fleet.decode(),
        };
        engine.inject_always(Phase::Arrival, Fault::Status(500));

        for _ in 0..14 {
            assert_answers(&fleet.chat("hello").await, "hello");
        }

        let out = ["prefill-0", "prefill-1", "decode-0", "decode-1"]
            .into_iter()
            .filter(|id| fleet.state(id) != Some(State::Active));
        assert_eq!(Vec::from_iter(out), [broken], "{protocol}");
    }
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

#[tokio::test]
async fn an_sglang_engine_that_refuses_its_ready_route_is_judged_by_health() {
    let models = json!({"data": [{"id": "m", "owned_by": "sglang"}]});
    let routes = axum::Router::new()
        .route("/health", get(async || ()))
        .route("/v1/models", get(async || Json(models)))
        .fallback(async || StatusCode::UNAUTHORIZED);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = TowerToHyperService::new(routes.clone());
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });

    let fleet = TestFleet::builder().external("guarded", Role::Hybrid, &url);
    let fleet = fleet.start().await;

    fleet.until_state("guarded", State::Active).await;
}
