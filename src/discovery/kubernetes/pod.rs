//! What one Pod means for the fleet.

use k8s_openapi::{
    api::core::v1::{Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

use super::{config::KubernetesConfig, inference_pool::InferencePool};
use crate::{
    discovery::discovered::{DEFAULT_PORT, DiscoveredEngine},
    fleet::Role,
};

/// Best first: in a Pod of llm-d, any port but `modelserver` may be the routing sidecar's.
const PORT_NAMES: [&str; 2] = ["modelserver", "http"];
const SGLANG_BOOTSTRAP_PORT: &str = "sglang.ai/bootstrap-port";
/// Names those of its pool's ports on which a Pod serves.
const ACTIVE_PORTS: &str = "inference.networking.k8s.io/active-ports";

/// None for a Pod that is no engine.
pub(super) fn read_pod(
    pod: &Pod,
    config: &KubernetesConfig,
    pool: Option<&InferencePool>,
) -> Option<DiscoveredEngine> {
    let id = pod.metadata.name.as_ref()?.parse().ok()?;
    let role = match pod.labels().get(&config.role_label) {
        Some(written) => {
            (config.roles.get(written)).map_or_else(|| written.parse(), |&role| Ok(role))
        }
        // A pool has no notion of roles.
        None => Ok(pool.map(|_| Role::Hybrid)?),
    };
    let role = match role {
        Ok(role) => role,
        Err(error) => return Some(DiscoveredEngine::invalid(id, None, error)),
    };
    let has_own_port = config.port.is_some()
        || tag(pod, config, "port").is_some_and(|port| !port.trim().is_empty());
    let pool_ports = pool
        .filter(|_| !has_own_port)
        .map(|pool| active_ports(pod, pool));
    Some(match serving_ip(pod) {
        Ok(_) if pool_ports.as_deref() == Some("") => {
            let reason = format!("{ACTIVE_PORTS} names none of the pool's ports");
            DiscoveredEngine::idle(id, Some(role), "not_ready", Some(reason))
        }
        Ok(ip) => DiscoveredEngine::running(id, role, ip, port(pod, config), |name| {
            (pool_ports.as_deref().filter(|_| name == "port")).or_else(|| tag(pod, config, name))
        }),
        Err(phase) => DiscoveredEngine {
            killed_at: (pod.metadata.deletion_timestamp.as_ref()).map(|at| at.0.into()),
            ..DiscoveredEngine::idle(id, Some(role), phase, problem(pod))
        },
    })
}

/// When a Pod last became ready, and when it was created. Of two with one IP, the later has it.
pub(super) type ReadySince = (Option<Time>, Option<Time>);

pub(super) fn ready_since(pod: &Pod) -> ReadySince {
    let ready_since = condition(pod, "Ready").and_then(|ready| ready.last_transition_time.clone());
    let created = pod.creation_timestamp();
    (ready_since.or(created.clone()), created)
}

/// The IP of a Pod that may take requests, or else its phase.
fn serving_ip(pod: &Pod) -> Result<&str, &'static str> {
    let status = pod.status.as_ref().ok_or("pending")?;
    let is_ready = condition(pod, "Ready").is_some_and(|ready| ready.status == "True");
    let ip = status.pod_ip.as_deref().filter(|ip| !ip.is_empty());
    match status.phase.as_deref() {
        _ if pod.metadata.deletion_timestamp.is_some() => Err("terminating"),
        Some("Running") => ip.filter(|_| is_ready).ok_or("not_ready"),
        Some("Pending") | None => Err("pending"),
        Some("Succeeded") => Err("completed"),
        Some("Failed") => Err("failed"),
        Some(_) => Err("unknown"),
    }
}

/// The most telling cause, such as `Evicted`, `CrashLoopBackOff`, `OOMKilled` or `Unschedulable`.
pub fn problem(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let of_containers = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|container| {
            let state = container.state.as_ref()?;
            let waiting = state
                .waiting
                .as_ref()
                .and_then(|waiting| waiting.reason.clone());
            waiting.or_else(|| state.terminated.as_ref()?.reason.clone())
        });
    let of_conditions = ["PodScheduled", "Ready"]
        .into_iter()
        .find_map(|kind| condition(pod, kind)?.reason.clone());
    status.reason.clone().or(of_containers).or(of_conditions)
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind)
}

fn tag<'a>(pod: &'a Pod, config: &KubernetesConfig, name: &str) -> Option<&'a str> {
    let find = |key: &str| pod.annotations().get(key).or_else(|| pod.labels().get(key));
    let found = find(&format!("baton/{name}")).or_else(|| match name {
        "group" => find(&config.group_label),
        "bootstrap-port" => find(SGLANG_BOOTSTRAP_PORT),
        _ => None,
    });
    found.map(String::as_str)
}

/// As a `port` tag would list them.
fn active_ports(pod: &Pod, pool: &InferencePool) -> String {
    let active = pod.annotations().get(ACTIVE_PORTS);
    let is_active =
        |port: &String| active.is_none_or(|list| list.split(',').any(|it| it.trim() == port));
    let ports = pool.ports.iter().map(ToString::to_string);
    Vec::from_iter(ports.filter(is_active)).join(",")
}

fn port(pod: &Pod, config: &KubernetesConfig) -> u16 {
    let containers = || pod.spec.iter().flat_map(|spec| &spec.containers);
    let named = PORT_NAMES.into_iter().find_map(|name| {
        let mut ports = containers().flat_map(|container| container.ports.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some(name))?;
        u16::try_from(port.container_port).ok()
    });
    config
        .port
        .map(u16::from)
        .or(named)
        .unwrap_or(DEFAULT_PORT.get())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_pod(pod: &Pod, config: &KubernetesConfig) -> Option<DiscoveredEngine> {
        super::read_pod(pod, config, None)
    }

    /// A ready P, with the top-level fields of `metadata` and `status` replaced.
    fn pod(metadata: Value, status: Value) -> Pod {
        let mut pod = json!({
            "metadata": {"name": "p0", "labels": {"baton/role": "prefill"}},
            "spec": {"containers": [{"name": "engine", "ports": [
                {"name": "nixl", "containerPort": 5600}, {"name": "http", "containerPort": 8200},
            ]}]},
            "status": {"phase": "Running", "podIP": "10.0.0.7", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        for (part, changes) in [("metadata", metadata), ("status", status)] {
            let changes = changes.as_object().unwrap().clone();
            pod[part].as_object_mut().unwrap().extend(changes);
        }
        serde_json::from_value(pod).unwrap()
    }

    fn url(pod: &Pod, config: &KubernetesConfig) -> String {
        read_pod(pod, config).unwrap().spec.unwrap().endpoints[0]
            .url
            .to_string()
    }

    #[test]
    fn the_port_is_the_annotated_then_the_configured_then_the_one_named_http() {
        let plain = pod(json!({}), json!({}));
        let annotated = pod(json!({"annotations": {"baton/port": "9000"}}), json!({}));
        let configured = toml::from_str("port = 30000").unwrap();
        assert_eq!(url(&annotated, &configured), "http://10.0.0.7:9000");
        assert_eq!(url(&plain, &configured), "http://10.0.0.7:30000");
        assert_eq!(
            url(&plain, &KubernetesConfig::default()),
            "http://10.0.0.7:8200"
        );
    }

    #[test]
    fn a_pools_pod_serves_on_its_active_ports_unless_it_names_its_own() {
        let pool = InferencePool {
            selector: "app=llama".into(),
            ports: vec![8000, 8001, 8002],
        };
        for (annotations, expected) in [
            (json!({}), vec![8000, 8001, 8002]),
            (json!({ACTIVE_PORTS: "8002, 8000,9,x"}), vec![8000, 8002]),
            (json!({ACTIVE_PORTS: ""}), vec![]),
            (json!({"baton/port": "8200"}), vec![8200]),
        ] {
            let pod = pod(json!({"labels": {}, "annotations": annotations}), json!({}));
            let engine = super::read_pod(&pod, &KubernetesConfig::default(), Some(&pool)).unwrap();
            let endpoints = engine.spec.iter().flat_map(|spec| &spec.endpoints);
            assert_eq!(Vec::from_iter(endpoints.map(|it| it.url.port())), expected);
            assert_eq!(engine.role, Some(Role::Hybrid));
        }
    }

    #[test]
    fn the_roles_of_llm_d_need_no_mapping() {
        for (label, role) in [
            ("prefill-decode", Role::Hybrid),
            ("encode-prefill-decode", Role::Hybrid),
            ("encode-prefill", Role::Prefill),
        ] {
            let pod = pod(json!({"labels": {"baton/role": label}}), json!({}));
            assert_eq!(
                read_pod(&pod, &KubernetesConfig::default()).unwrap().role,
                Some(role)
            );
        }
    }

    #[test]
    fn the_port_named_modelserver_beats_that_of_a_sidecar() {
        let mut pod = pod(json!({}), json!({}));
        let engine =
            json!({"name": "vllm", "ports": [{"name": "modelserver", "containerPort": 8300}]});
        pod.spec
            .as_mut()
            .unwrap()
            .containers
            .push(serde_json::from_value(engine).unwrap());
        assert_eq!(
            url(&pod, &KubernetesConfig::default()),
            "http://10.0.0.7:8300"
        );
    }

    #[test]
    fn existing_labels_work_once_they_are_named() {
        let config =
            "role_label = 'component'\ngroup_label = 'revision'\nroles = { engine = 'prefill' }";
        let metadata = json!({
            "labels": {"component": "engine", "revision": "7"},
            "annotations": {"sglang.ai/bootstrap-port": "8998"},
        });
        let pod = pod(metadata, json!({}));
        let spec = read_pod(&pod, &toml::from_str(config).unwrap())
            .unwrap()
            .spec
            .unwrap();
        assert_eq!(
            (spec.role, spec.group.as_deref()),
            (Role::Prefill, Some("7"))
        );
        assert_eq!(spec.endpoints[0].bootstrap_port, Some(8998));
        assert_eq!(read_pod(&pod, &KubernetesConfig::default()), None);
    }

    #[test]
    fn a_terminating_pod_is_killed_at_its_deletion_time() {
        let pod = pod(
            json!({"deletionTimestamp": "2026-01-01T00:00:30Z"}),
            json!({}),
        );
        let engine = read_pod(&pod, &KubernetesConfig::default()).unwrap();
        assert_eq!(
            engine.killed_at,
            humantime::parse_rfc3339("2026-01-01T00:00:30Z").ok()
        );
    }

    #[test]
    fn a_pod_that_cannot_serve_has_a_phase_and_a_reason() {
        let crashing = json!({
            "conditions": [{"type": "Ready", "status": "False", "reason": "ContainersNotReady"}],
            "containerStatuses": [{"name": "engine", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}],
        });
        let unplaced = json!({
            "phase": "Pending",
            "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}],
        });
        let evicted = json!({"phase": "Failed", "reason": "Evicted", "podIP": null});
        let deleted = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        let mislabelled = json!({"labels": {"baton/role": "chef"}});
        for (metadata, status, phase, reason) in [
            (json!({}), crashing, "not_ready", "CrashLoopBackOff"),
            (json!({}), unplaced, "pending", "Unschedulable"),
            (json!({}), evicted, "failed", "Evicted"),
            (json!({}), json!({"podIP": ""}), "not_ready", ""),
            (deleted, json!({}), "terminating", ""),
            (mislabelled, json!({}), "invalid", "unknown role \"chef\""),
        ] {
            let engine = read_pod(&pod(metadata, status), &KubernetesConfig::default()).unwrap();
            assert_eq!((engine.phase, engine.spec), (phase, None));
            assert!(
                engine.reason.unwrap_or_default().contains(reason),
                "{reason}"
            );
        }
    }
}
