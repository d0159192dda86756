//! Following one InferencePool of the Gateway API Inference Extension, for its Pods and ports.

use std::{collections::BTreeMap, num::NonZeroU16};

use anyhow::{Context, anyhow, ensure};
use futures_util::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use serde_json::Value;

use super::explain::explain;

const GROUP: &str = "inference.networking.k8s.io";
const VERSION: &str = "v1";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct InferencePool {
    /// As the API server takes it.
    pub selector: String,
    pub ports: Vec<u16>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    selector: Selector,
    target_ports: Vec<TargetPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct TargetPort {
    number: NonZeroU16,
}

impl InferencePool {
    fn read(spec: &Value) -> anyhow::Result<Self> {
        let spec: Spec = serde_path_to_error::deserialize(spec)?;
        let labels = spec.selector.match_labels;
        // An empty selector would send prompts to every Pod of the namespace.
        ensure!(!labels.is_empty(), "selector.matchLabels is empty");
        ensure!(!spec.target_ports.is_empty(), "targetPorts is empty");
        let terms = labels.iter().map(|(key, value)| format!("{key}={value}"));
        Ok(Self {
            selector: Vec::from_iter(terms).join(","),
            ports: Vec::from_iter(spec.target_ports.iter().map(|port| port.number.get())),
        })
    }
}

pub(super) struct PoolWatch {
    name: String,
    events: BoxStream<'static, watcher::Result<Event<DynamicObject>>>,
    pool: Option<InferencePool>,
    /// The last answer of `next_change`.
    reported: Option<Option<InferencePool>>,
}

impl PoolWatch {
    pub fn new(client: Client, namespace: &str, name: &str, options: watcher::Config) -> Self {
        let kind = GroupVersionKind::gvk(GROUP, VERSION, "InferencePool");
        let api = Api::namespaced_with(client, namespace, &ApiResource::from_gvk(&kind));
        // With this selector, a Role that names just this pool is enough.
        let options = options.fields(&format!("metadata.name={name}"));
        Self {
            name: name.to_owned(),
            events: watcher(api, options).boxed(),
            pool: None,
            reported: None,
        }
    }

    /// The pool as first listed, and then whenever its Pods or ports change. None if it is absent.
    pub async fn next_change(&mut self) -> anyhow::Result<Option<InferencePool>> {
        loop {
            let event = self.events.next().await.context("the watch ended")?;
            let event = event.map_err(|error| self.explain(error))?;
            let is_listing = matches!(event, Event::Init | Event::InitApply(_));
            match event {
                Event::Init | Event::Delete(_) => self.pool = None,
                Event::InitApply(object) | Event::Apply(object) => {
                    let pool = InferencePool::read(object.data.get("spec").unwrap_or(&Value::Null));
                    let invalid =
                        |error| anyhow!("the InferencePool {:?} is not valid: {error}", self.name);
                    self.pool = Some(pool.map_err(invalid)?);
                }
                Event::InitDone => {}
            }
            if !is_listing && self.reported.as_ref() != Some(&self.pool) {
                self.reported = Some(self.pool.clone());
                return Ok(self.pool.clone());
            }
        }
    }

    fn explain(&self, error: watcher::Error) -> anyhow::Error {
        use watcher::Error::{InitialListFailed, WatchStartFailed};
        let code = match &error {
            InitialListFailed(kube::Error::Api(status))
            | WatchStartFailed(kube::Error::Api(status)) => status.code,
            _ => return explain(error),
        };
        match code {
            404 => anyhow!(
                "this cluster has no InferencePool of {GROUP}/{VERSION}; install the CRDs of the Gateway API Inference Extension"
            ),
            403 => anyhow!(
                "Baton needs list and watch on the InferencePool {:?}, but {}",
                self.name,
                explain(error)
            ),
            _ => explain(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_spec_that_names_no_pods_or_no_port_is_refused_with_its_field() {
        let spec =
            |labels, ports| json!({"selector": {"matchLabels": labels}, "targetPorts": ports});
        for (spec, field) in [
            (spec(json!({}), json!([{"number": 80}])), "matchLabels"),
            (spec(json!({"a": "b"}), json!([])), "targetPorts"),
            (
                spec(json!({"a": "b"}), json!([{"number": 0}])),
                "targetPorts[0].number",
            ),
            (json!({"targetPorts": []}), "selector"),
        ] {
            let error = InferencePool::read(&spec).unwrap_err().to_string();
            assert!(error.contains(field), "{error}");
        }
    }
}
