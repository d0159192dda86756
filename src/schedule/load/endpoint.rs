//! What the scheduler keeps for each endpoint, beside the registry's record of its workload.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use serde::Serialize;

use super::{backlog::PrefillBacklog, decode::DecodeLoad, line::WaitingLine};
use crate::{
    fleet::{Endpoint, EndpointKey, Registry, Role, Target, Workload},
    schedule::{
        order::{BaseModelId, base_model_id},
        sizing::traffic::Traffic,
    },
};

pub fn base_model_of(target: &Target) -> BaseModelId {
    let name = target.base_models.first().or(target.models.first());
    name.map_or(0, |name| base_model_id(name))
}

fn as_hybrid(target: &Target) -> Arc<Target> {
    Arc::new(Target {
        role: Role::Hybrid,
        ..target.clone()
    })
}

/// How an endpoint's stream of KV events is doing.
#[derive(Clone, Debug, Default, Serialize)]
pub struct StreamStatus {
    pub messages: u64,
    /// Malformed or oversized.
    pub dropped: u64,
    /// Why its events are not used.
    pub problem: Option<Arc<str>>,
}

#[derive(Debug)]
pub struct EndpointLoad {
    pub key: EndpointKey,
    pub target: Arc<Target>,
    /// The same as a hybrid, for the leases of requests that it serves whole.
    pub as_hybrid: Arc<Target>,
    pub base_model: BaseModelId,
    pub is_on_trial: bool,
    /// The endpoint's count of restarts when its cache and speed were last forgotten.
    pub restarts: u32,
    /// Leases whose prefill has ended, and which only hold KV until their D has fetched it.
    pub handed_off: u64,
    /// Prefills that were let in although they push a live session out of a cache.
    pub evicting: usize,
    /// The workload of the other replicas.
    pub peers: Workload,
    pub backlog: PrefillBacklog,
    /// The share of its recent time that went to prefills, for all replicas.
    pub prefill_share: f64,
    /// The share of its recent prompt tokens that it had cached.
    pub hit_share: f64,
    pub decode: DecodeLoad,
    pub line: WaitingLine,
    pub events: StreamStatus,
    /// Since sizing last looked.
    pub served: Traffic,
}

impl EndpointLoad {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            key: endpoint.key(),
            target: endpoint.target().clone(),
            as_hybrid: as_hybrid(endpoint.target()),
            base_model: base_model_of(endpoint.target()),
            is_on_trial: endpoint.is_on_trial(),
            restarts: endpoint.restarts(),
            handed_off: 0,
            evicting: 0,
            peers: Workload::default(),
            backlog: PrefillBacklog::default(),
            prefill_share: 0.0,
            hit_share: 0.0,
            decode: DecodeLoad::default(),
            line: WaitingLine::default(),
            events: StreamStatus::default(),
            served: Traffic::default(),
        }
    }

    pub fn retarget(&mut self, target: &Arc<Target>) {
        if !Arc::ptr_eq(&self.target, target) {
            if self.target.role != target.role {
                self.prefill_share = 0.0;
            }
            (self.target, self.as_hybrid) = (target.clone(), as_hybrid(target));
            self.base_model = base_model_of(target);
        }
    }

    /// This replica's workload, counting only the requests that the engine still works on.
    pub fn own_workload(&self, registry: &Registry) -> Workload {
        let mut workload = registry.load(self.key);
        workload.requests -= self.handed_off;
        workload
    }

    /// The same, over all replicas.
    pub fn workload(&self, registry: &Registry) -> Workload {
        self.own_workload(registry) + self.peers
    }
}

/// The load of each registered endpoint, by slot. Indexing is for keys taken from current
/// candidates or from a live lease, which keeps its endpoint registered.
#[derive(Debug, Default)]
pub struct Loads(pub Vec<Option<EndpointLoad>>);

impl Loads {
    pub fn get_mut(&mut self, key: EndpointKey) -> Option<&mut EndpointLoad> {
        let load = self.0.get_mut(key.slot())?.as_mut();
        load.filter(|load| load.key == key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &EndpointLoad> {
        self.0.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut EndpointLoad> {
        self.0.iter_mut().flatten()
    }
}

impl Index<EndpointKey> for Loads {
    type Output = EndpointLoad;

    fn index(&self, key: EndpointKey) -> &EndpointLoad {
        self.0[key.slot()].as_ref().expect("a registered endpoint")
    }
}

impl IndexMut<EndpointKey> for Loads {
    fn index_mut(&mut self, key: EndpointKey) -> &mut EndpointLoad {
        self.0[key.slot()].as_mut().expect("a registered endpoint")
    }
}
