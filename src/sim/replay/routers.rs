//! The real schedulers of a replay, one for each replica.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{scenario::Scenario, summary::Targets};
use crate::{
    fleet::{HealthConfig, Registry},
    protocol::Protocol,
    schedule::{LatencyTargets, Scheduler, SchedulerConfig},
};

pub(super) fn start(
    scenario: &Scenario,
    targets: Targets,
    clock: &Arc<dyn Fn() -> Instant + Send + Sync>,
) -> Vec<Scheduler> {
    let routers = (0..scenario.replicas.max(1) as u64).map(|seed| {
        let mut registry = Registry::new(HealthConfig::default(), Some(Protocol::VllmNixl));
        registry.set_movable_by_default(scenario.movable);
        let router = Scheduler::new(registry, config(scenario, targets), clock.clone(), seed);
        router.keep_journal(scenario.replicas > 1);
        router.lead_role_moves(seed == 0);
        router
    });
    routers.collect()
}

fn config(scenario: &Scenario, targets: Targets) -> SchedulerConfig {
    let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    SchedulerConfig {
        queue: scenario.queue.clone(),
        targets: LatencyTargets {
            ttft: duration(targets.ttft_seconds),
            itl: duration(targets.itl_seconds),
        },
        settings: scenario.settings.clone(),
        ..SchedulerConfig::default()
    }
}

/// Does what replicas do through their store.
pub(super) fn exchange(routers: &[Scheduler]) {
    let loads = Vec::from_iter(routers.iter().map(Scheduler::load_snapshot));
    let journals = Vec::from_iter(routers.iter().map(Scheduler::drain_journal));
    let roles = routers[0].assignments();
    for router in &routers[1..] {
        routers[0].add_peer_traffic(router.take_traffic_report());
    }
    for (own, router) in routers.iter().enumerate() {
        router.adopt_assignments(roles.clone());
        let peers = (0..routers.len()).filter(|&peer| peer != own);
        peers
            .clone()
            .for_each(|peer| router.apply_placements(&journals[peer]));
        router.set_peer_loads(&Vec::from_iter(peers.map(|peer| loads[peer].clone())));
    }
}
