//! Beside a gateway: the chart's HTTPRoute, and discovery from an InferencePool.

use baton::internals::{fleet::Role, sim::engine::SimEngine};
use serde_json::{Value, json};

use super::{
    release::{Namespace, RouterPod},
    router::{Traffic, engine},
    tool::{project_file, run},
};
use crate::harness::eventually;

/// The cluster has one set of definitions, which a test removes.
static DEFINITIONS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
const POOLS: &str = "crd/inferencepools.inference.networking.k8s.io";

/// `BATON_TEST_GATEWAY_CRDS` may name a file or folder with the published definitions.
async fn define_kinds(cluster: &Namespace) {
    let path = std::env::var("BATON_TEST_GATEWAY_CRDS")
        .unwrap_or_else(|_| project_file("tests/real/gateway-crds.yaml"));
    for verb in [
        ["apply", "--server-side"],
        ["wait", "--for=condition=Established"],
    ] {
        run(cluster.tool("kubectl").args(verb).args(["-f", &path]), "").await;
    }
}

fn pool_spec(app: &str, engines: &[&SimEngine]) -> Value {
    let ports = engines
        .iter()
        .map(|it| json!({"number": it.address().port()}));
    json!({
        "selector": {"matchLabels": {"app": app}},
        "targetPorts": Vec::from_iter(ports),
        "endpointPickerRef": {"name": "picker", "port": {"number": 9002}},
    })
}

async fn add_pool(cluster: &Namespace, name: &str, spec: Value) {
    let version = "inference.networking.k8s.io/v1";
    let pool = json!({"apiVersion": version, "kind": "InferencePool", "metadata": {"name": name}, "spec": spec});
    cluster.add(pool).await;
}

async fn edit_pool(cluster: &Namespace, spec: Value) {
    let patch = json!({"spec": spec});
    let command = format!("patch inferencepool llama --type merge --patch {patch}");
    cluster.kubectl(&command).await;
}

async fn add_pod(cluster: &Namespace, name: &str, labels: Value) {
    let spec = json!({"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]});
    let metadata = json!({"name": name, "labels": labels});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    cluster.add(pod).await;
    cluster.report_ready(name, "2026-01-01T00:00:00Z").await;
}

/// The chart and its router, which follows the pool `llama`, whose one Pod is `a0`.
async fn following(engines: &[&SimEngine]) -> (Namespace, RouterPod) {
    let cluster = Namespace::create().await;
    define_kinds(&cluster).await;
    add_pool(&cluster, "llama", pool_spec("a", engines)).await;
    add_pod(&cluster, "a0", json!({"app": "a"})).await;
    let values = json!({"discovery": {"inferencePool": "llama"}});
    cluster.helm("install", &values).await;
    let pod = cluster.run_router().await;
    pod.router.until_state("a0", "active").await;
    (cluster, pod)
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn each_port_of_a_pools_pod_serves_and_edits_are_followed_under_load() {
    let _definitions = DEFINITIONS.lock().await;
    let ranks = [engine(Role::Hybrid).await, engine(Role::Hybrid).await];
    let (cluster, pod) = following(&[&ranks[0]]).await;
    let mut traffic = Traffic::through(&[pod.router]);
    traffic.flows().await;

    edit_pool(&cluster, pool_spec("a", &[&ranks[0], &ranks[1]])).await;

    eventually(async || ranks[1].counts().requests > 0).await;
    traffic.flows().await;
    let instance = pod.router.instance("a0").await;
    assert_eq!(instance["role"], "hybrid");
    assert_eq!(instance["endpoints"].as_array().unwrap().len(), 2);
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn only_the_pools_selector_makes_a_pod_an_engine_and_a_label_gives_its_role() {
    let _definitions = DEFINITIONS.lock().await;
    let (hybrid, decode) = (engine(Role::Hybrid).await, engine(Role::Decode).await);
    let (cluster, pod) = following(&[&hybrid]).await;
    add_pod(&cluster, "b0", json!({"app": "b", "baton/role": "decode"})).await;
    add_pool(&cluster, "other", pool_spec("b", &[&decode])).await;
    assert!(pod.router.instance("b0").await.is_null());

    edit_pool(&cluster, pool_spec("b", &[&decode])).await;

    pod.router.until_state("b0", "active").await;
    assert_eq!(pod.router.instance("b0").await["role"], "decode");
    pod.router.until_gone("a0").await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn a_deleted_pool_is_named_and_its_engines_leave_until_it_returns() {
    let _definitions = DEFINITIONS.lock().await;
    let hybrid = engine(Role::Hybrid).await;
    let (cluster, pod) = following(&[&hybrid]).await;

    cluster.kubectl("delete inferencepool llama").await;

    let problem = "there is no InferencePool \"llama\"";
    pod.router.until_source_fails("kubernetes", problem).await;
    pod.router.until_gone("a0").await;
    add_pool(&cluster, "llama", pool_spec("a", &[&hybrid])).await;
    pod.router.until_state("a0", "active").await;
    pod.router.until_source_works("kubernetes").await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn a_missing_permission_for_the_pool_is_named_and_removes_nothing() {
    let _definitions = DEFINITIONS.lock().await;
    let hybrid = engine(Role::Hybrid).await;
    let (cluster, pod) = following(&[&hybrid]).await;

    pod.link.set_up(false);
    cluster.helm("upgrade", &json!({"replicas": 1})).await;
    pod.link.set_up(true);

    let problem = "needs list and watch on the InferencePool \"llama\"";
    pod.router.until_source_fails("kubernetes", problem).await;
    assert!(pod.router.stream("hello").await.is_complete());
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn a_missing_definition_is_named() {
    let _definitions = DEFINITIONS.lock().await;
    let hybrid = engine(Role::Hybrid).await;
    let (cluster, pod) = following(&[&hybrid]).await;

    cluster.kubectl(&format!("delete {POOLS}")).await;

    let problem = "install the CRDs of the Gateway API Inference Extension";
    pod.router.until_source_fails("kubernetes", problem).await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_route_is_off_by_default_and_leads_to_the_inference_port_without_a_time_limit() {
    let _definitions = DEFINITIONS.lock().await;
    let cluster = Namespace::create().await;
    define_kinds(&cluster).await;
    assert!(
        !cluster
            .helm("template", &json!({}))
            .await
            .contains("HTTPRoute")
    );

    let route = json!({"enabled": true, "parentRefs": [{"name": "edge"}], "hostnames": ["llm.example.com"]});
    let values = json!({"httpRoute": route, "service": {"port": 80}});
    cluster.helm("install", &values).await;

    let spec = cluster.get("httproute/baton").await["spec"].take();
    assert_eq!(spec["parentRefs"][0]["name"], "edge");
    assert_eq!(spec["hostnames"], route["hostnames"]);
    assert_eq!(spec["rules"][0]["timeouts"], json!({"request": "0s"}));
    let backend = &spec["rules"][0]["backendRefs"][0];
    let service = format!("service/{}", backend["name"].as_str().unwrap());
    let port = cluster.get(&service).await["spec"]["ports"][0].take();
    assert_eq!(port["port"], backend["port"]);
    assert_eq!(port["targetPort"], "inference");
}
