//! Logs each role move, and tells SGLang its new role once it has drained.

use std::{collections::BTreeSet, panic::resume_unwind, time::Duration};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    client::Client,
    fleet::{Address, InstanceId, Registry, Role, RoleMove, State},
    schedule::Scheduler,
};

/// The other replicas need a moment to hear that the instance drains, and to report their load.
const POLL: Duration = Duration::from_millis(500);
/// A first move to decode captures CUDA graphs, which can take minutes.
const SWITCH_DEADLINE: Duration = Duration::from_secs(600);
/// How long an engine may go on saying that it is not idle, with no request of Baton's left.
const IDLE_DEADLINE: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_QUOTED_CHARS: usize = 300;

struct Switch {
    instance: InstanceId,
    to: Role,
    servers: Vec<Address>,
    /// A server that has the new role already.
    peer: Option<Address>,
}

/// For ever.
pub async fn switch_roles(scheduler: Scheduler, client: Client) {
    let (mut changes, mut logged) = (scheduler.changes(), 0);
    // A switch can take minutes, and the others' instances are out of service meanwhile.
    let (mut running, mut under_way) = (JoinSet::new(), BTreeSet::new());
    loop {
        changes.mark_unchanged();
        for moved in scheduler.read(|registry| moves_since(registry, &mut logged)) {
            tracing::info!(
                instance = %moved.instance,
                serving_as = moved.to.name(),
                cached_tokens_lost = moved.cause.cached_tokens_lost,
                "moved: {}",
                moved.cause.reason
            );
        }
        let switches = scheduler.read(pending_switches);
        if switches.is_empty() && changes.changed().await.is_err() {
            return;
        }
        sleep(POLL).await;
        while let Some(ended) = running.try_join_next() {
            under_way.remove(&ended.unwrap_or_else(|error| resume_unwind(error.into_panic())));
        }
        for switch in switches {
            let is_pending = |registry: &Registry| {
                let instance = registry.instance(&switch.instance);
                instance.is_some_and(|instance| instance.switching_to() == Some(switch.to))
            };
            if scheduler.read(is_pending)
                && scheduler.may_switch(&switch.instance)
                && under_way.insert(switch.instance.clone())
            {
                running.spawn(switch.finish(scheduler.clone(), client.clone()));
            }
        }
    }
}

fn moves_since(registry: &Registry, count: &mut u64) -> Vec<RoleMove> {
    let log = registry.move_log();
    let new = log.count - std::mem::replace(count, log.count);
    let older = log.latest.len().saturating_sub(new as usize);
    log.latest.iter().skip(older).cloned().collect()
}

fn pending_switches(registry: &Registry) -> Vec<Switch> {
    let switches = registry.instances().filter_map(|instance| {
        let to = instance.switching_to()?;
        let own = registry.endpoints_of(instance).next()?.target();
        let peer = registry.endpoints().find(|other| {
            other.state() == State::Active
                && other.target().role == to
                && other.target().pairing() == own.pairing()
                && other.target().shares_a_model(own)
        });
        let servers = instance.spec().endpoints.iter();
        Some(Switch {
            instance: own.instance.clone(),
            to,
            servers: servers.map(|server| server.url.clone()).collect(),
            peer: peer.map(|peer| peer.target().address.clone()),
        })
    });
    switches.collect()
}

impl Switch {
    async fn finish(self, scheduler: Scheduler, client: Client) -> InstanceId {
        let outcome = self.run(&client).await;
        let outcome =
            outcome.map_err(|error| format!("its switch to {} failed: {error:#}", self.to));
        scheduler.update(|registry, now| registry.end_switch(&self.instance, outcome, now));
        self.instance
    }

    async fn run(&self, client: &Client) -> anyhow::Result<()> {
        let switching = async {
            let mut body = json!({"new_role": self.to});
            if let Some(memory) = self.graph_memory(client).await {
                body["decode_cuda_graph_memory_gb"] = memory.into();
            }
            for server in &self.servers {
                tell(client, server, body.to_string().into()).await?;
            }
            Ok(())
        };
        let outcome = timeout(SWITCH_DEADLINE, switching).await;
        outcome.ok().context("no answer in time")?
    }

    /// Before its first move to decode, SGLang wants to know what a D's CUDA graphs take.
    async fn graph_memory(&self, client: &Client) -> Option<f64> {
        let peer = self.peer.as_ref().filter(|_| self.to == Role::Decode)?;
        let reply = timeout(
            IDLE_DEADLINE,
            client.get(peer, "/server_info", MAX_REPLY_BYTES),
        );
        let info: Value = serde_json::from_slice(reply.await.ok()?.ok()?.body()).ok()?;
        info["internal_states"][0]["decode_cuda_graph_memory_gb"].as_f64()
    }
}

async fn tell(client: &Client, server: &Address, body: Bytes) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let request = Request::post("/pd_role_switch")
            .header(CONTENT_TYPE, "application/json")
            .body(body.clone())?;
        let reply = client.fetch(server, request, MAX_REPLY_BYTES).await?;
        let answer: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        match answer["message"].as_str() {
            _ if reply.status().is_success() && answer["success"] != false => return Ok(()),
            Some(busy) if busy.contains("not idle") && began.elapsed() < IDLE_DEADLINE => {
                sleep(POLL).await;
            }
            Some(message) => bail!("{message:.MAX_QUOTED_CHARS$}"),
            None => bail!("POST /pd_role_switch answered {}", reply.status()),
        }
    }
}
