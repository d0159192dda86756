//! Hands launched engines to the registry. Every replica does this for itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use tokio::{net::TcpStream, time::timeout};

use super::{
    config::{LauncherKind, PoolConfig},
    launcher::{Launched, Launchers},
    ledger::{Launch, Ledger, Stage},
};
use crate::{
    discovery::{DiscoveredEngine, Sources},
    fleet::{Address, InstanceId, InstanceSpec, Registry, Source},
    schedule::Scheduler,
};

/// What still runs on a draining engine after this long is moved to other engines.
const DRAIN_DEADLINE: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Listing {
    /// As last seen by a platform that answered.
    seen: BTreeMap<InstanceId, Launched>,
    /// An engine becomes an instance only once its port is open, so that loading a model is no outage.
    listening: BTreeSet<InstanceId>,
    published: Vec<DiscoveredEngine>,
}

impl Listing {
    pub async fn publish(
        &mut self,
        ledger: &Ledger,
        pools: &[PoolConfig],
        launchers: &Launchers,
        scheduler: &Scheduler,
        sources: &Sources,
    ) {
        for pool in pools {
            let sighting = launchers.sighting(pool.launcher, &pool.name).into_iter();
            self.seen.extend(sighting.flat_map(|it| it.engines));
        }
        self.seen.retain(|id, _| ledger.engines.contains_key(id));
        self.listening.retain(|id| ledger.engines.contains_key(id));
        let unheard = self
            .seen
            .values()
            .filter(|it| !self.listening.contains(&it.id));
        let tries = unheard.filter_map(|it| Some((it.id.clone(), it.address.as_ref()?)));
        let tries =
            join_all(tries.map(async |(id, address)| is_listening(address).await.then_some(id)));
        let now_listening = tries.await;
        self.listening.extend(now_listening.into_iter().flatten());

        let leaving = ledger
            .engines
            .iter()
            .filter(|(_, launch)| !launch.stage.stays());
        let deadlines = leaving.map(|(id, launch)| (id.clone(), moves_at(launch)));
        sources.retire(scheduler, deadlines.collect());

        let own = ledger
            .engines
            .iter()
            .filter(|(_, it)| it.launcher != LauncherKind::Kubernetes);
        let engines = scheduler.read(|registry| {
            Vec::from_iter(own.map(|(id, launch)| {
                let pool = pools.iter().find(|pool| pool.name == launch.pool);
                self.describe(id, launch, pool, registry)
            }))
        });
        if engines != self.published {
            sources.publish(scheduler, Source::Pool, engines.clone());
            self.published = engines;
        }
    }

    fn describe(
        &self,
        id: &InstanceId,
        launch: &Launch,
        pool: Option<&PoolConfig>,
        registry: &Registry,
    ) -> DiscoveredEngine {
        let found = self
            .seen
            .get(id)
            .filter(|_| self.listening.contains(id) && launch.stage.stays());
        let address = found.and_then(|it| it.address.clone());
        let phase = match launch.stage {
            Stage::Active | Stage::Unhealthy => "running",
            stage => stage.into(),
        };
        DiscoveredEngine {
            spec: pool
                .zip(address)
                .map(|(pool, address)| spec(id, pool, address, registry)),
            killed_at: found.and_then(|it| it.killed_at),
            ..DiscoveredEngine::idle(
                id.clone(),
                pool.map(|it| it.role),
                phase,
                launch.reason.clone(),
            )
        }
    }
}

fn moves_at(launch: &Launch) -> SystemTime {
    match launch.stage {
        Stage::Draining => launch.since + DRAIN_DEADLINE,
        _ => launch.since,
    }
}

fn spec(id: &InstanceId, pool: &PoolConfig, address: Address, registry: &Registry) -> InstanceSpec {
    // An engine that lists the pool's model serves its adapters too. Any other gets a warning.
    let facts = registry
        .instance(id)
        .and_then(|instance| instance.facts(&address));
    let lists_model = facts.is_some_and(|facts| facts.card(&pool.model).is_some());
    InstanceSpec {
        models: Vec::from_iter((!lists_model).then(|| pool.model.clone())),
        protocol: pool.protocol,
        group: pool.group.clone(),
        hourly_price: pool.hourly_price,
        movable: pool.movable,
        ..InstanceSpec::new(id.clone(), pool.role, vec![address.into()])
    }
}

async fn is_listening(address: &Address) -> bool {
    let connecting = TcpStream::connect((address.host(), address.port()));
    matches!(timeout(CONNECT_TIMEOUT, connecting).await, Ok(Ok(_)))
}
