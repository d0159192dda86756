//! The fleet as `/instances` shows it. It is copied out under the scheduler's lock, and formatted later.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Serialize, Serializer};

use crate::{
    discovery::{DiscoveredEngine, SourceStatus},
    fleet::{
        Address, Endpoint, EndpointKey, EngineGauges, Instance, InstanceId, MoveCause, Registry,
        Role, RoleMove, Source, State, Target, Workload,
    },
    protocol::{Engine, Protocol},
    schedule::CacheReport,
    server::admin::state::AdminState,
    telemetry::unix_time,
};

#[derive(Serialize)]
pub struct Listing {
    pub instances: Vec<InstanceView>,
    pub unscheduled: Vec<UnscheduledView>,
    /// The latest first.
    moves: Vec<MoveView>,
    sources: Vec<SourceStatus>,
    saves_changes: bool,
}

#[derive(Serialize)]
pub struct InstanceView {
    id: InstanceId,
    pub role: Role,
    serving_as: Role,
    switching_to: Option<Role>,
    movable: bool,
    /// Zero once its drain deadline has passed.
    moves_requests_in_ms: Option<u64>,
    pub state: State,
    source: Source,
    #[serde(serialize_with = "model_names")]
    models: Vec<Arc<Target>>,
    protocol: Option<Protocol>,
    engine: Engine,
    group: Option<Arc<str>>,
    hourly_price: Option<f64>,
    warnings: BTreeSet<String>,
    phase: Option<&'static str>,
    reason: Option<String>,
    load: Workload,
    endpoints: Vec<EndpointView>,
}

#[derive(Serialize)]
struct EndpointView {
    url: Address,
    rank: Option<u32>,
    state: State,
    problem: Option<String>,
    on_trial: bool,
    bootstrap_port: Option<u16>,
    load: Workload,
    gauges: EngineGauges,
    #[serde(skip)]
    key: EndpointKey,
    #[serde(flatten)]
    cache: CacheReport,
}

#[derive(Serialize)]
struct MoveView {
    instance: InstanceId,
    from: Option<Role>,
    to: Role,
    at_ms: u128,
    #[serde(flatten)]
    cause: MoveCause,
}

impl From<&RoleMove> for MoveView {
    fn from(moved: &RoleMove) -> Self {
        Self {
            instance: moved.instance.clone(),
            from: moved.to.opposite(),
            to: moved.to,
            at_ms: unix_time(moved.at).as_millis(),
            cause: moved.cause.clone(),
        }
    }
}

/// A job or Pod that is not an instance now.
#[derive(Serialize)]
pub struct UnscheduledView {
    #[serde(flatten)]
    pub engine: DiscoveredEngine,
    source: Source,
}

impl Listing {
    /// Everything, or only what has this id.
    pub fn of(state: &AdminState, id: Option<&str>) -> Self {
        let mut instances: Vec<InstanceView> = state.scheduler.read(|registry| {
            let view = |instance| InstanceView::of(registry, instance);
            match id {
                Some(id) => Vec::from_iter(registry.instance(id).map(view)),
                None => registry.instances().map(view).collect(),
            }
        });
        let mut unscheduled = BTreeMap::new();
        for (source, engines) in state.sources.discovered() {
            for engine in engines {
                if id.is_none_or(|id| *engine.id == *id) {
                    let key = (source, engine.id.clone());
                    unscheduled.insert(key, UnscheduledView { engine, source });
                }
            }
        }
        let mut caches = state.scheduler.cache_reports_of(id);
        for instance in &mut instances {
            for endpoint in &mut instance.endpoints {
                endpoint.cache = caches.remove(&endpoint.key).unwrap_or_default();
            }
            if let Some(view) = unscheduled.remove(&(instance.source, instance.id.clone())) {
                (instance.phase, instance.reason) = (Some(view.engine.phase), view.engine.reason);
            }
        }
        Self {
            instances,
            unscheduled: unscheduled.into_values().collect(),
            moves: state.scheduler.read(|registry| {
                let latest_first = registry.move_log().latest.iter().rev();
                latest_first.map(MoveView::from).collect()
            }),
            sources: state.sources.statuses(),
            saves_changes: state.saves_changes,
        }
    }
}

impl InstanceView {
    fn of(registry: &Registry, instance: &Instance) -> Self {
        let spec = instance.spec();
        let targets = || registry.endpoints_of(instance).map(Endpoint::target);
        let endpoints: Vec<_> = registry
            .endpoints_of(instance)
            .map(EndpointView::of)
            .collect();
        let warnings = spec
            .endpoints
            .iter()
            .filter_map(|server| instance.facts(&server.url)?.warning.clone());
        Self {
            id: spec.id.clone(),
            role: spec.role,
            serving_as: instance.serving_as(),
            switching_to: instance.switching_to(),
            movable: registry.is_movable(instance),
            moves_requests_in_ms: instance.drain_deadline().map(|deadline| {
                let left =
                    deadline.saturating_duration_since(tokio::time::Instant::now().into_std());
                left.as_millis().try_into().unwrap_or(u64::MAX)
            }),
            state: registry.state_of(instance),
            source: instance.source(),
            models: targets().cloned().collect(),
            protocol: targets().find_map(|target| target.protocol),
            engine: targets()
                .map(|target| target.engine)
                .find(|&engine| engine != Engine::Unknown)
                .unwrap_or_default(),
            group: spec.group.clone(),
            hourly_price: spec.hourly_price,
            warnings: warnings.collect(),
            phase: None,
            reason: None,
            load: endpoints.iter().map(|view| view.load).sum(),
            endpoints,
        }
    }
}

/// There may be thousands, so they are not gathered under the lock.
fn model_names<S: Serializer>(targets: &[Arc<Target>], serializer: S) -> Result<S::Ok, S::Error> {
    BTreeSet::from_iter(targets.iter().flat_map(|target| &target.models)).serialize(serializer)
}

impl EndpointView {
    fn of(endpoint: &Endpoint) -> Self {
        let target = endpoint.target();
        Self {
            url: target.address.clone(),
            rank: target.rank,
            state: endpoint.state(),
            problem: endpoint.problem().map(str::to_owned),
            on_trial: endpoint.is_on_trial(),
            bootstrap_port: target.bootstrap_port,
            load: endpoint.load(),
            gauges: endpoint.gauges(),
            key: endpoint.key(),
            cache: CacheReport::default(),
        }
    }
}
