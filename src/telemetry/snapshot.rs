//! A copy of the fleet, taken quickly under the scheduler's lock and read at leisure.

use std::{cell::OnceCell, collections::BTreeMap, ops::Range, sync::Arc, time::Instant};

use rustc_hash::FxHashMap;

use super::clock::now;
use crate::{
    fleet::{EngineGauges, FleetReadiness, InstanceId, Role, State, Target, Workload},
    schedule::{CacheReport, EndpointEstimate, Scheduler},
};

/// A fleet in mid-upgrade can have as many bad pairs as P times D.
const MAX_BAD_PAIRS: usize = 1024;

pub struct EndpointSnapshot {
    pub target: Arc<Target>,
    pub state: State,
    pub load: Workload,
    pub gauges: EngineGauges,
    pub cache: CacheReport,
    pub estimate: EndpointEstimate,
}

pub struct InstanceSnapshot {
    pub id: InstanceId,
    pub role: Role,
    pub serving_as: Role,
    /// Absent unless it is movable.
    pub moves: Option<[(Role, u64); 2]>,
    pub state: State,
    pub hourly_price: Option<f64>,
    endpoints: Range<usize>,
}

pub struct FleetSnapshot {
    pub at: Instant,
    pub readiness: Arc<FleetReadiness>,
    pub instances: Vec<InstanceSnapshot>,
    pub endpoints: Vec<EndpointSnapshot>,
    /// Only the models that have a queue.
    pub queue_depths: BTreeMap<Arc<str>, usize>,
    /// A P and a D that each work, but fail together.
    pub bad_pairs: Vec<[InstanceId; 2]>,
    /// The positions in `instances` of those that list each model.
    by_model: OnceCell<FxHashMap<Arc<str>, Vec<usize>>>,
}

impl FleetSnapshot {
    pub fn take(scheduler: &Scheduler) -> Self {
        let (mut instances, mut endpoints) = (Vec::new(), Vec::new());
        let (mut caches, mut estimates) = (scheduler.cache_reports(), scheduler.estimates());
        let (at, bad_pairs) = scheduler.read(|registry| {
            for instance in registry.instances() {
                let first = endpoints.len();
                endpoints.extend(registry.endpoints_of(instance).map(|endpoint| {
                    EndpointSnapshot {
                        target: endpoint.target().clone(),
                        state: endpoint.state(),
                        load: endpoint.load(),
                        gauges: endpoint.gauges(),
                        estimate: estimates.remove(&endpoint.key()).unwrap_or_default(),
                        cache: caches.remove(&endpoint.key()).unwrap_or_default(),
                    }
                }));
                let spec = instance.spec();
                instances.push(InstanceSnapshot {
                    id: spec.id.clone(),
                    role: spec.role,
                    serving_as: instance.serving_as(),
                    moves: registry.is_movable(instance).then(|| instance.moves()),
                    state: registry.state_of(instance),
                    hourly_price: spec.hourly_price,
                    endpoints: first..endpoints.len(),
                });
            }
            let pairs = registry.mismatched_pairs().take(MAX_BAD_PAIRS);
            let pairs = pairs.map(|pair| pair.map(|target| target.instance.clone()));
            (now(), pairs.collect())
        });
        let depths = scheduler.queue_depths().into_iter();
        Self {
            at,
            readiness: scheduler.readiness(),
            instances,
            endpoints,
            queue_depths: depths.filter(|&(_, depth)| depth > 0).collect(),
            bad_pairs,
            by_model: OnceCell::new(),
        }
    }

    pub fn endpoints_of(&self, instance: &InstanceSnapshot) -> &[EndpointSnapshot] {
        &self.endpoints[instance.endpoints.clone()]
    }

    pub fn queue_depth(&self, model: &str) -> usize {
        self.queue_depths.get(model).copied().unwrap_or(0)
    }

    pub fn whole(&self) -> InstanceGroup<'_> {
        InstanceGroup {
            fleet: self,
            instances: self.instances.iter().collect(),
        }
    }

    pub fn only<'a>(&'a self, instance: &'a InstanceSnapshot) -> InstanceGroup<'a> {
        InstanceGroup {
            fleet: self,
            instances: vec![instance],
        }
    }

    /// The first call indexes every model, and later ones cost only as much as their group.
    pub fn serving(&self, model: &str) -> InstanceGroup<'_> {
        let by_model = self.by_model.get_or_init(|| self.index_models());
        let positions = by_model.get(model).into_iter().flatten();
        InstanceGroup {
            fleet: self,
            instances: positions.map(|&at| &self.instances[at]).collect(),
        }
    }

    fn index_models(&self) -> FxHashMap<Arc<str>, Vec<usize>> {
        let mut by_model: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (at, instance) in self.instances.iter().enumerate() {
            let endpoints = self.endpoints_of(instance).iter();
            for model in endpoints.flat_map(|endpoint| &endpoint.target.models) {
                let positions = by_model.entry(model.clone()).or_default();
                if positions.last() != Some(&at) {
                    positions.push(at);
                }
            }
        }
        by_model
    }
}

/// Some of a snapshot's instances, such as those that serve one model.
pub struct InstanceGroup<'a> {
    fleet: &'a FleetSnapshot,
    pub instances: Vec<&'a InstanceSnapshot>,
}

impl<'a> InstanceGroup<'a> {
    pub fn endpoints(&self) -> impl Iterator<Item = &'a EndpointSnapshot> {
        let instances = self.instances.iter();
        instances.flat_map(|instance| self.fleet.endpoints_of(instance))
    }

    pub fn active(&self, role: Role) -> impl Iterator<Item = &'a InstanceSnapshot> {
        let instances = self.instances.iter().copied();
        instances
            .filter(move |instance| instance.serving_as == role && instance.state == State::Active)
    }

    fn active_endpoints(&self, roles: &[Role]) -> impl Iterator<Item = &'a EndpointSnapshot> {
        self.endpoints().filter(|endpoint| {
            endpoint.state == State::Active && roles.contains(&endpoint.target.role)
        })
    }

    /// The sum of one of the engines' figures, if any engine reports it.
    pub fn sum(&self, figure: fn(&EngineGauges) -> Option<u64>) -> Option<u64> {
        let reported = self
            .endpoints()
            .filter_map(|endpoint| figure(&endpoint.gauges));
        reported.reduce(u64::saturating_add)
    }

    pub fn kv_usage(&self, roles: &[Role]) -> Option<f64> {
        let endpoints = self.active_endpoints(roles);
        mean(endpoints.filter_map(|endpoint| endpoint.gauges.kv_usage))
    }

    /// The KV usage of those that hold it for whole answers. A P's comes and goes.
    pub fn kv_occupancy(&self) -> Option<f64> {
        self.kv_usage(&[Role::Decode, Role::Hybrid])
    }

    /// The share of active P endpoints that have a prefill to do.
    pub fn prefill_busy(&self) -> Option<f64> {
        let endpoints = self.active_endpoints(&[Role::Prefill]);
        mean(endpoints.map(|endpoint| f64::from(endpoint.estimate.has_prefill_left)))
    }

    /// How near the D endpoints are to the nearest of their limits.
    pub fn decode_use(&self) -> Option<f64> {
        let endpoints = self.active_endpoints(&[Role::Decode]);
        let estimated = mean(endpoints.filter_map(|endpoint| endpoint.estimate.answers_use));
        estimated
            .into_iter()
            .chain(self.kv_usage(&[Role::Decode]))
            .reduce(f64::max)
    }
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
