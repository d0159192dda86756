//! Everything that telemetry holds, shared by records, readers and background tasks.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use prometheus::IntCounterVec;

use super::{
    clock::now,
    config::{TelemetryConfig, TelemetryError},
    counters::{instances::CountersByInstance, models::CountersByModel, tenants::CountersByTenant},
    requests::{store::RequestStore, timeline::RequestState},
    sinks::{access_log::AccessLog, otlp::TraceExporter, trace_file::TraceFile},
    snapshot::FleetSnapshot,
    stats::window::Window,
};
use crate::schedule::Scheduler;

pub struct TelemetryState {
    pub config: TelemetryConfig,
    pub scheduler: Scheduler,
    pub started: Instant,
    pub requests: RequestStore,
    pub models: CountersByModel,
    pub instances: CountersByInstance,
    pub tenants: CountersByTenant,
    pub window: Option<Mutex<Window>>,
    pub access_log: Option<Arc<AccessLog>>,
    pub trace_file: Arc<TraceFile>,
    pub traces: Option<Arc<TraceExporter>>,
}

impl TelemetryState {
    /// `dropped` counts, by sink, the requests that were lost on the way there.
    pub fn new(
        config: TelemetryConfig,
        scheduler: Scheduler,
        dropped: &IntCounterVec,
    ) -> Result<Self, TelemetryError> {
        let started = now();
        let traces = TraceExporter::from_env(&config, dropped)?;
        let access_log = config.access_log.as_deref();
        let access_log = access_log.map(|path| AccessLog::open(path, dropped));
        let trace_file = Arc::new(TraceFile::new(scheduler.clone(), dropped));
        trace_file.set_path(config.trace_file.as_deref());
        Ok(Self {
            started,
            requests: RequestStore::new(config.records),
            models: CountersByModel::default(),
            instances: CountersByInstance::default(),
            tenants: CountersByTenant::default(),
            window: (!config.window.is_zero()).then(|| Window::new(config.window, started).into()),
            access_log: access_log.transpose()?.map(Arc::new),
            trace_file,
            traces: traces.map(Arc::new),
            config,
            scheduler,
        })
    }

    /// Takes a snapshot of the fleet, and adds and removes counters to match it.
    pub fn sync_with_fleet(&self) -> FleetSnapshot {
        let fleet = FleetSnapshot::take(&self.scheduler);
        self.models.sync_with(&fleet.readiness);
        let states = fleet
            .instances
            .iter()
            .map(|one| (one.id.clone(), one.state));
        self.instances.sync_with(states.collect(), fleet.at);
        fleet
    }

    /// The part of [`Self::sync_with_fleet`] that cannot wait. Its cost does not depend on the models.
    pub fn note_instance_states(&self) {
        let (states, at) = self.scheduler.read(|registry| {
            let instances = registry.instances();
            let states = instances.map(|one| (one.spec().id.clone(), registry.state_of(one)));
            (states.collect(), now())
        });
        self.instances.sync_with(states, at);
    }

    /// Hands a request whose legs have all ended to the sinks that are on.
    pub fn publish(&self, request: &Arc<RequestState>) {
        if let Some(log) = &self.access_log {
            log.push(request);
        }
        if let (Some(traces), Some(_)) = (&self.traces, request.trace) {
            traces.push(request);
        }
    }
}
