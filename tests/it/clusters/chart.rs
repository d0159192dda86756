//! The Helm chart and the plain manifests, judged by helm and by a real API server.

use baton::internals::{cli::Config, fleet::Role};
use serde_json::{Value, json};

use super::{
    release::Namespace,
    router::engine,
    tool::{project_file, run},
};
use crate::harness::{Process, baton};

fn every_option() -> Value {
    json!({
        "replicas": 3,
        "config": "policy = \"round-robin\"",
        "discovery": {"selector": "app=llama", "roleLabel": "llm-d.ai/role", "roles": {"engine": "hybrid"}, "port": 8200},
        "secrets": {
            "apiKey": {"value": "one\ntwo"},
            "engineKey": {"existingSecret": "engines"},
            "adminToken": {"value": "token"},
            "shareState": {"value": "redis://:password@valkey"},
        },
        "tls": {"secretName": "certificate", "admin": true, "engineCaSecretName": "authority"},
        "listenHost": "[::]",
        "simulatedFleet": {"enabled": true},
    })
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_chart_passes_lint_and_a_strict_server_side_dry_run() {
    let cluster = Namespace::create().await;
    for values in [json!({}), every_option()] {
        let lint = [
            "lint",
            "--strict",
            &project_file("deploy/helm/baton"),
            "--values",
            "-",
        ];
        run(cluster.tool("helm").args(lint), &values.to_string()).await;
        let dry_run = [
            "apply",
            "--dry-run=server",
            "--validate=strict",
            "--warnings-as-errors",
            "-f",
            "-",
        ];
        let applied = run(
            cluster.tool("kubectl").args(dry_run),
            &cluster.helm("template", &values).await,
        )
        .await;
        assert!(
            applied.contains("poddisruptionbudget.policy/baton created"),
            "{applied}"
        );
    }
    // Its definition comes with the Prometheus Operator, so this API server cannot check it.
    let monitored = cluster
        .helm("template", &json!({"serviceMonitor": {"enabled": true}}))
        .await;
    assert!(monitored.contains("kind: ServiceMonitor"));
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_service_account_may_list_and_watch_pods_and_nothing_else() {
    let cluster = Namespace::create().await;
    let ask = format!(
        "auth can-i --list --no-headers --as system:serviceaccount:{}:baton",
        cluster.name
    );
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let before = Vec::from_iter(cluster.kubectl(&ask).await.lines().map(words));
    cluster.helm("install", &every_option()).await;
    let mut granted = Vec::from_iter(cluster.kubectl(&ask).await.lines().map(words));
    granted.retain(|rule| !before.contains(rule));
    assert_eq!(granted, ["pods [] [] [list watch]"]);
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_values_become_a_configuration_and_simulated_engines_that_start() {
    let cluster = Namespace::create().await;
    cluster.helm("install", &every_option()).await;
    let file = cluster.get("configmap/baton").await["data"]["baton.toml"].take();
    let config = Config::from_toml(file.as_str().unwrap()).unwrap();
    assert_eq!(config.kubernetes.unwrap().roles["engine"], Role::Hybrid);

    let template = cluster.get("deployment/baton-sim-prefill").await["spec"]["template"].take();
    assert_eq!(template["metadata"]["labels"]["llm-d.ai/role"], "prefill");
    let mut args: Vec<String> =
        serde_json::from_value(template["spec"]["containers"][0]["args"].clone()).unwrap();
    args.retain(|arg| !arg.starts_with("--listen="));
    Process::spawn(baton(&[]).args(args).arg("--listen=127.0.0.1:0"))
        .line_with("http://127.0.0.1:")
        .await;
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_charts_secrets_guard_the_router_but_not_its_probes() {
    let cluster = Namespace::create().await;
    let secrets = json!({"apiKey": {"value": "one\ntwo"}, "adminToken": {"value": "token"}});
    cluster.helm("install", &json!({"secrets": secrets})).await;
    let (pod, hybrid) = (cluster.run_router().await, engine(Role::Hybrid).await);
    cluster.start_pod("h0", &hybrid).await;
    pod.router.until_state("h0", "active").await;

    assert_eq!(pod.router.stream("hello").await.status, 401);
    assert!(
        pod.router
            .stream("hello")
            .header("authorization", "Bearer two")
            .await
            .is_complete()
    );
    assert_eq!(
        pod.router
            .admin
            .post("/instances/h0/pause", &json!({}))
            .await
            .status,
        401
    );
    let container =
        cluster.get("deployment/baton").await["spec"]["template"]["spec"]["containers"][0].take();
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        let path = container[probe]["httpGet"]["path"].as_str().unwrap();
        assert_eq!(pod.router.admin.get(path).await.status, 200, "{probe}");
    }
}

#[tokio::test]
#[ignore = "needs tests/real/kube.sh"]
async fn the_plain_manifests_give_a_router_that_finds_pods() {
    let cluster = Namespace::create().await;
    let apply = [
        "apply",
        "--warnings-as-errors",
        "-f",
        &project_file("deploy/kubernetes"),
    ];
    run(cluster.tool("kubectl").args(apply), "").await;
    let (pod, hybrid) = (cluster.run_router().await, engine(Role::Hybrid).await);
    cluster.start_pod("h0", &hybrid).await;
    pod.router.until_state("h0", "active").await;
}
