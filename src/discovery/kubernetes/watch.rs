//! Following the API server: a full listing, then its changes, and a new listing after any error.

use std::{
    collections::BTreeMap, convert::Infallible, env, future::pending, pin::pin, time::Duration,
};

use anyhow::{Context, anyhow};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Config, ResourceExt,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    runtime::watcher::{self, Event, watcher},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    config::KubernetesConfig,
    explain::explain,
    inference_pool::{InferencePool, PoolWatch},
    pod::{ReadySince, read_pod, ready_since},
};
use crate::{
    discovery::{
        back_off::BackOff,
        discovered::{DiscoveredEngine, settle_addresses},
        sources::Sources,
    },
    fleet::Source,
    schedule::Scheduler,
};

/// Bounds the wait for a page of a listing, and how long a dead connection goes unnoticed.
const TIMEOUT_SECS: u32 = 30;
const TIMEOUT: Duration = Duration::from_secs(TIMEOUT_SECS as u64);
/// A burst of events is applied in one step.
const EVENTS_PER_STEP: usize = 512;

/// Keeps the registry in line with the selected Pods, for ever.
pub async fn watch_kubernetes(config: KubernetesConfig, scheduler: Scheduler, sources: Sources) {
    let mut back_off = BackOff::new(Duration::from_millis(250), Duration::from_secs(15));
    loop {
        let began = Instant::now();
        let Err(error) = follow(&config, &scheduler, &sources).await;
        sources.failed(Source::Kubernetes.name(), error);
        if began.elapsed() > TIMEOUT {
            back_off.reset();
        }
        sleep(back_off.next_wait()).await;
    }
}

async fn follow(
    config: &KubernetesConfig,
    scheduler: &Scheduler,
    sources: &Sources,
) -> anyhow::Result<Infallible> {
    let (client, namespace) = connect_to_cluster(config).await?;
    let api = Api::<Pod>::namespaced(client.clone(), &namespace);
    let Some(name) = &config.inference_pool else {
        return follow_pods(api, None, config, scheduler, sources).await;
    };
    let mut watch = PoolWatch::new(client, &namespace, name, watch_options());
    let mut pool = (timeout(TIMEOUT, watch.next_change()).await).with_context(|| {
        format!("the API server did not list the InferencePool within {TIMEOUT:?}")
    })??;
    loop {
        let members = async {
            let Some(pool) = &pool else {
                sources.publish(scheduler, Source::Kubernetes, Vec::new());
                let problem =
                    format!("there is no InferencePool {name:?} in the namespace {namespace:?}");
                sources.failed(Source::Kubernetes.name(), problem);
                return pending().await;
            };
            follow_pods(api.clone(), Some(pool), config, scheduler, sources).await
        };
        // The old members stay until the new ones have been listed.
        pool = tokio::select! {
            failure = members => return failure,
            changed = watch.next_change() => changed?,
        };
    }
}

fn watch_options() -> watcher::Config {
    watcher::Config::default().timeout(TIMEOUT_SECS)
}

async fn follow_pods(
    api: Api<Pod>,
    pool: Option<&InferencePool>,
    config: &KubernetesConfig,
    scheduler: &Scheduler,
    sources: &Sources,
) -> anyhow::Result<Infallible> {
    let engines = pool.map_or(&config.role_label, |pool| &pool.selector);
    let options = match config.selector.as_deref().map(str::trim) {
        None | Some("") => watch_options().labels(engines),
        Some(selector) => watch_options().labels(&format!("{engines},{selector}")),
    };
    let mut steps = pin!(watcher(api, options).ready_chunks(EVENTS_PER_STEP));
    let mut pods = Pods::default();
    loop {
        let step = match timeout(TIMEOUT, steps.next()).await {
            Ok(step) => step.context("the watch ended")?,
            Err(_) if pods.is_complete => Vec::new(),
            Err(_) => anyhow::bail!("the API server did not list the Pods within {TIMEOUT:?}"),
        };
        let outcome = step
            .into_iter()
            .try_for_each(|event| event.map(|event| pods.apply(event, config, pool)));
        if pods.is_complete {
            sources.publish(scheduler, Source::Kubernetes, pods.engines());
        }
        outcome.map_err(explain)?;
        if pods.is_complete {
            sources.succeeded(Source::Kubernetes.name());
        }
    }
}

/// Never falls back from one cluster to another, as `Config::infer` would.
/// Also returns the engines' namespace.
pub async fn connect_to_cluster(
    config: &KubernetesConfig,
) -> anyhow::Result<(kube::Client, String)> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let access = match &config.kubeconfig {
        Some(path) => open(Kubeconfig::read_from(path)).await?,
        None if is_set("KUBERNETES_SERVICE_HOST") && !is_set("KUBECONFIG") => Config::incluster()?,
        None => open(Kubeconfig::read()).await?,
    };
    let namespace = config
        .namespace
        .as_ref()
        .unwrap_or(&access.default_namespace)
        .clone();
    Ok((access.try_into()?, namespace))
}

async fn open(file: Result<Kubeconfig, KubeconfigError>) -> anyhow::Result<Config> {
    let file = file.map_err(|error| match error {
        KubeconfigError::FindPath | KubeconfigError::ReadConfig(..) => error.into(),
        // The parser quotes the lines around a mistake, and they may hold a token.
        _ => anyhow!("the kubeconfig is not valid; `kubectl config view` says why"),
    })?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
}

/// The engines among the selected Pods, by name.
#[derive(Default)]
struct Pods {
    engines: BTreeMap<String, (ReadySince, DiscoveredEngine)>,
    /// False in the middle of a listing, when absence means nothing.
    is_complete: bool,
}

impl Pods {
    fn apply(
        &mut self,
        event: Event<Pod>,
        config: &KubernetesConfig,
        pool: Option<&InferencePool>,
    ) {
        match event {
            Event::Init => *self = Self::default(),
            Event::InitDone => self.is_complete = true,
            Event::Delete(pod) => drop(self.engines.remove(&pod.name_any())),
            Event::InitApply(pod) | Event::Apply(pod) => {
                self.engines.remove(&pod.name_any());
                let engine = read_pod(&pod, config, pool)
                    .map(|engine| (pod.name_any(), (ready_since(&pod), engine)));
                self.engines.extend(engine);
            }
        }
    }

    fn engines(&self) -> Vec<DiscoveredEngine> {
        let mut engines = Vec::from_iter(self.engines.values());
        engines.sort_by_key(|(ready_since, _)| ready_since);
        let mut engines = Vec::from_iter(engines.into_iter().map(|(_, engine)| engine.clone()));
        settle_addresses(&mut engines);
        engines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_broken_kubeconfig_is_reported_without_its_token() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "users:\n- name: me\n  user: {token: hunter2, [\n").unwrap();
        let config = KubernetesConfig {
            kubeconfig: Some(file.path().into()),
            ..Default::default()
        };
        let error = format!("{:#}", connect_to_cluster(&config).await.err().unwrap());
        assert!(
            error.contains("not valid") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
