//! The `/instances` routes.

use std::time::Duration;

use baton::internals::{
    fleet::{Role, State},
    sim::engine::Phase,
};
use serde_json::json;

use super::{empty_fleet, hybrid, ids, register, show};
use crate::harness::*;

#[tokio::test]
async fn a_new_instance_is_probed_at_once_and_then_serves() {
    let seldom = TestFleet::builder()
        .configure(|config| config.health.probe_interval = Duration::from_secs(3600));
    let (fleet, engine) = (seldom.start().await, hybrid().await);

    assert_eq!(register(&fleet, "h", &engine).await.status, 201);
    fleet.until_state("h", State::Active).await;

    assert_eq!(fleet.chat("hello").await.header("x-baton-hybrid"), "h");
    let shown = show(&fleet, "h").await;
    assert_eq!(
        (&shown["source"], &shown["models"]),
        (&json!("api"), &json!(["sim"]))
    );
    assert_eq!(shown["endpoints"][0]["url"], engine.url());
}

#[tokio::test]
async fn an_instance_that_is_removed_and_registered_again_is_probed_at_once() {
    let seldom = TestFleet::builder()
        .configure(|config| config.health.probe_interval = Duration::from_secs(3600));
    let (fleet, engine) = (seldom.start().await, hybrid().await);

    for _ in 0..10 {
        assert_eq!(register(&fleet, "h", &engine).await.status, 201);
        fleet.until_state("h", State::Active).await;
        assert_eq!(
            fleet.admin.delete("/instances/h").await.json["state"],
            "removed"
        );
    }
}

#[tokio::test]
async fn registering_again_keeps_the_live_load() {
    let (fleet, engine) = (empty_fleet().await, hybrid().await);
    register(&fleet, "h", &engine).await;
    fleet.until_state("h", State::Active).await;
    let _gate = engine.gate(Phase::Tokens(2));
    let mut reply = fleet.stream("hello").await;
    reply.first_token().await;

    let again = register(&fleet, "h", &engine).await;

    assert_eq!(
        (again.status, &again.json["state"]),
        (200, &json!("active"))
    );
    assert_eq!(again.json["endpoints"][0]["load"]["requests"], 1);
}

#[tokio::test]
async fn a_configured_instance_may_be_restated_but_not_altered() {
    let fleet = TestFleet::pair().await;
    let form = |model| json!({"role": "decode", "url": fleet.decode().url(), "model": model});

    let restated = fleet.admin.put("/instances/decode-0", &form("sim")).await;
    let altered = fleet.admin.put("/instances/decode-0", &form("other")).await;

    assert_eq!(
        (restated.status, &restated.json["source"]),
        (200, &json!("config"))
    );
    assert_eq!(altered.status, 409);
}

#[tokio::test]
async fn a_removed_instance_finishes_its_stream_and_then_goes() {
    let fleet = TestFleet::pair().await;
    let gate = fleet.decode().gate(Phase::Tokens(2));
    let mut reply = fleet.stream("hello").await;
    reply.first_token().await;

    assert_eq!(
        fleet.admin.delete("/instances/decode-0").await.json["state"],
        "draining"
    );
    assert_eq!(show(&fleet, "decode-0").await["state"], "draining");
    gate.open();

    assert!(reply.rest().await.is_complete());
    eventually(async || fleet.admin.get("/instances/decode-0").await.status == 404).await;
}

#[tokio::test]
async fn a_paused_instance_gets_no_requests_until_it_is_resumed() {
    let fleet = TestFleet::builder().with(1, Role::Hybrid).start().await;

    assert_eq!(
        fleet
            .admin
            .post("/instances/hybrid-0/pause", &json!({}))
            .await
            .json["state"],
        "paused"
    );
    assert_eq!(fleet.chat("hello").await.status, 503);

    assert_eq!(
        fleet
            .admin
            .post("/instances/hybrid-0/resume", &json!({}))
            .await
            .json["state"],
        "active"
    );
    assert_eq!(fleet.chat("hello").await.status, 200);
}

#[tokio::test]
async fn the_list_is_filtered_by_role_and_state() {
    let fleet = TestFleet::builder()
        .with(2, Role::Prefill)
        .with(1, Role::Decode)
        .start()
        .await;
    fleet
        .admin
        .post("/instances/prefill-1/pause", &json!({}))
        .await;

    assert_eq!(
        ids(&fleet.admin.get("/instances?role=PREFILL").await),
        ["prefill-0", "prefill-1"]
    );
    assert_eq!(
        ids(&fleet
            .admin
            .get("/instances?role=prefill&state=active")
            .await),
        ["prefill-0"]
    );
    let refused = fleet.admin.get("/instances?state=asleep").await;
    assert_eq!(
        (refused.status, &refused.json["error"]["param"]),
        (400, &json!("state"))
    );
}

#[tokio::test]
async fn a_refused_change_names_its_cause_and_changes_nothing() {
    let fleet = TestFleet::builder().with(1, Role::Hybrid).start().await;
    let (admin, url) = (fleet.admin, fleet.hybrid().url());

    for (call, status, cause) in [
        (
            admin.put("/instances/x", &json!({"role": "cook", "url": url})),
            400,
            "unknown role",
        ),
        (
            admin.put(
                "/instances/x",
                &json!({"role": "hybrid", "url": "ftp://x:1"}),
            ),
            400,
            "scheme",
        ),
        (
            admin.put("/instances/x", &json!({"role": "hybrid"})),
            400,
            "url",
        ),
        (
            admin.put("/instances/x%0Ay", &json!({"role": "hybrid", "url": url})),
            400,
            "control",
        ),
        (
            admin.put(
                "/instances/hybrid-0",
                &json!({"role": "decode", "url": url}),
            ),
            409,
            "config",
        ),
        (admin.delete("/instances/x"), 404, "no instance"),
        (
            admin.post("/instances/x/pause", &json!({})),
            404,
            "no instance",
        ),
    ] {
        let answer = call.await;
        assert_eq!(answer.status, status, "{answer:?}");
        assert!(answer.error_message().contains(cause), "{answer:?}");
    }
    assert_eq!(
        ids(&admin.get("/instances?role=hybrid&state=active").await),
        ["hybrid-0"]
    );
}
