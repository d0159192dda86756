//! Pods come and go, watched under the chart's own RBAC.

use baton::internals::{
    fleet::Role,
    sim::engine::{EngineConfig, Phase, SimEngine},
};
use serde_json::json;

use super::{
    release::{Namespace, RouterPod},
    router::{Traffic, engine},
};

/// The chart, a running router, and the active Pods `p0` and `d0`.
async fn installed_pair() -> (Namespace, RouterPod, [SimEngine; 2]) {
    let cluster = Namespace::create().await;
    cluster.helm("install", &json!({})).await;
    let pod = cluster.run_router().await;
    let engines = [engine(Role::Prefill).await, engine(Role::Decode).await];
    for (name, engine) in ["p0", "d0"].into_iter().zip(&engines) {
        cluster.start_pod(name, engine).await;
        pod.router.until_state(name, "active").await;
    }
    (cluster, pod, engines)
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn rolling_the_whole_fleet_under_load_fails_no_request() {
    let (cluster, pod, mut engines) = installed_pair().await;
    let mut traffic = Traffic::through(&[pod.router]);
    for generation in 0..3 {
        for (letter, old_engine) in ["p", "d"].into_iter().zip(&mut engines) {
            let (old, new) = (
                format!("{letter}{generation}"),
                format!("{letter}{}", generation + 1),
            );
            let new_engine = engine(old_engine.config().role).await;
            cluster.start_pod(&new, &new_engine).await;
            pod.router.until_state(&new, "active").await;
            cluster
                .kubectl(&format!("delete pod {old} --wait=false"))
                .await;
            pod.router.until_unscheduled(&old, "terminating", "").await;
            old_engine.kill().await;
            cluster.reap(&old).await;
            *old_engine = new_engine;
            traffic.flows().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn a_terminating_pod_finishes_its_stream() {
    let (cluster, pod, [_prefill, decode]) = installed_pair().await;
    let gate = decode.gate(Phase::Tokens(2));
    let reply = pod.router.stream("hello").spawn();
    gate.reached().await;

    cluster.kubectl("delete pod d0 --wait=false").await;
    pod.router.until_state("d0", "draining").await;
    gate.open();

    assert!(reply.answer().await.is_complete());
    pod.router.until_gone("d0").await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn an_address_that_passes_from_a_p_to_a_d_gets_only_decode_legs() {
    let (cluster, pod, [old_prefill, _decode]) = installed_pair().await;
    let other_prefill = engine(Role::Prefill).await;
    cluster.start_pod("p1", &other_prefill).await;
    pod.router.until_state("p1", "active").await;

    // The API server still shows p0 as ready, as it does when a node goes silent.
    old_prefill.kill().await;
    let listen = old_prefill.address().authority().parse().unwrap();
    let config = EngineConfig {
        role: Role::Decode,
        listen,
        ..old_prefill.config().clone()
    };
    let heir = SimEngine::start(EngineConfig {
        bootstrap_port: 0,
        ..config
    })
    .await
    .unwrap();
    cluster.start_pod("d1", &heir).await;
    cluster.report_ready("d1", "2026-01-01T00:01:00Z").await;
    pod.router
        .until_unscheduled("p0", "superseded", "a newer engine")
        .await;
    pod.router.until_state("d1", "active").await;

    cluster.reap("d0").await;
    pod.router.until_gone("d0").await;
    for _ in 0..8 {
        assert!(pod.router.stream("hello").await.is_complete());
    }
    assert_eq!(
        (heir.counts().requests, heir.counts().handoffs_collected),
        (8, 8)
    );
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn an_unreachable_api_server_changes_nothing_and_reconnecting_catches_up() {
    let (cluster, pod, _engines) = installed_pair().await;
    pod.link.set_up(false);
    pod.router
        .until_source_fails("kubernetes", "cannot reach")
        .await;

    cluster.reap("d0").await;
    assert_eq!(
        pod.router.stream("hello").await.header("x-baton-decode"),
        "d0"
    );

    pod.link.set_up(true);
    pod.router.until_gone("d0").await;
    pod.router.until_source_works("kubernetes").await;
    assert_eq!(pod.router.instance("p0").await["state"], "active");
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn an_evicted_pod_without_an_ip_leaves_rotation() {
    let (cluster, pod, _engines) = installed_pair().await;
    let evicted = json!({"phase": "Failed", "reason": "Evicted", "podIP": null, "podIPs": null});
    cluster.report("d0", evicted).await;
    pod.router
        .until_unscheduled("d0", "failed", "Evicted")
        .await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn a_missing_permission_is_named_and_removes_nothing() {
    let (cluster, pod, _engines) = installed_pair().await;
    pod.link.set_up(false);
    cluster.kubectl("delete rolebinding baton").await;
    pod.link.set_up(true);
    pod.router
        .until_source_fails("kubernetes", "pods is forbidden")
        .await;
    assert!(pod.router.stream("hello").await.is_complete());
}
