//! Changing settings while requests flow.

use baton::internals::{fleet::Role, sim::engine::Phase};
use serde_json::json;

use crate::harness::{TestFleet, eventually};

#[tokio::test]
async fn raising_the_cap_frees_the_queue_and_leaves_running_requests_alone() {
    let fleet = TestFleet::builder().with(1, Role::Hybrid).start().await;
    fleet
        .admin
        .patch("/settings", &json!({"batch_cap": 1}))
        .await;
    let gate = fleet.hybrid().gate(Phase::Tokens(1));
    let running = fleet.stream("first").await;
    let queued = fleet.chat("second").spawn();
    eventually(async || fleet.admin.get("/stats").await.json["queue_depth"] == 1).await;

    let patch = json!({"batch_cap": null, "policy": "round-robin"});
    let changed = fleet.admin.patch("/settings", &patch).await;

    assert_eq!(changed.json["policy"], "round-robin");
    gate.reached_by(2).await;
    assert_eq!(fleet.load("hybrid-0").requests, 2);
    gate.open();
    assert!(running.rest().await.is_complete() && queued.answer().await.is_complete());
    fleet.settled().await;
}

#[tokio::test]
async fn a_patch_with_one_bad_part_changes_nothing() {
    let fleet = TestFleet::builder().start().await;
    let before = fleet.admin.get("/settings").await.json;

    for (patch, allowed) in [
        (json!({"policy": "round-robin", "batch_cap": 0}), "1 to 512"),
        (
            json!({"priority_routing": true, "colour": "red"}),
            "kv_budget_fraction",
        ),
        (json!(["policy"]), "expected a map"),
    ] {
        let refusal = fleet.admin.patch("/settings", &patch).await;
        assert!(
            refusal.status == 400 && refusal.error_message().contains(allowed),
            "{refusal:?}"
        );
    }

    assert_eq!(fleet.admin.get("/settings").await.json, before);
}
