//! The one handle through which the rest of the router uses telemetry.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture, join3};
use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry, TextEncoder, core::Collector};

use super::{
    config::{TelemetryConfig, TelemetryError},
    counters::tenants::TenantUsage,
    record::{Arrival, Record},
    requests::{
        store::{RequestFilter, RequestList, RequestPage},
        timeline::{RequestState, excerpt},
        view::RequestView,
    },
    scrape::FleetCollector,
    state::TelemetryState,
    stats::report::{Stats, StatsParts},
    tasks,
};
use crate::schedule::Scheduler;

/// A sink that hangs must not hold shutdown up.
const FLUSH_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Telemetry {
    state: Arc<TelemetryState>,
    registry: Registry,
    dropped: IntCounterVec,
}

impl Telemetry {
    /// Reads the `OTEL_*` variables. It spawns nothing: see [`Self::background_tasks`].
    pub fn new(config: TelemetryConfig, scheduler: Scheduler) -> Result<Self, TelemetryError> {
        config.validate()?;
        let dropped = Opts::new(
            "baton_telemetry_dropped_total",
            "Requests, or lines of the log, that a sink could not take.",
        );
        let dropped = IntCounterVec::new(dropped, &["sink"])?;
        let state = Arc::new(TelemetryState::new(config, scheduler, &dropped)?);
        state.sync_with_fleet();

        let registry = Registry::new();
        registry.register(Box::new(dropped.clone()))?;
        registry.register(Box::new(FleetCollector::new(state.clone())))?;
        #[cfg(target_os = "linux")]
        registry.register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))?;
        Ok(Self {
            state,
            registry,
            dropped,
        })
    }

    /// The work that slides the window of `/stats` and feeds the sinks. Run each task once.
    pub fn background_tasks(&self) -> Vec<BoxFuture<'static, ()>> {
        tasks::all(&self.state)
    }

    /// Adds the series of a part of the router that telemetry cannot see.
    pub fn register(&self, collector: impl Collector + 'static) -> Result<(), TelemetryError> {
        Ok(self.registry.register(Box::new(collector))?)
    }

    /// Starts a request's record. Other requests may have the same `id`.
    pub fn open(&self, id: Arc<str>, arrival: Arrival<'_>) -> Record {
        let traces = self.state.traces.as_ref();
        let request = Arc::new(RequestState {
            key: self.state.requests.new_key(),
            id,
            client_id: arrival.client_id.map(excerpt),
            method: arrival.method.clone(),
            route: arrival.route,
            arrived: arrival.at,
            trace: traces.and_then(|traces| traces.sample(arrival.traceparent)),
            timeline: Mutex::default(),
        });
        self.state.requests.insert(&request);
        Record::new(self.state.clone(), request)
    }

    /// Starts, moves or stops the recording of traffic. It may wait for the disk.
    pub fn set_trace_file(&self, path: Option<&Path>) {
        self.state.trace_file.set_path(path);
    }

    /// Writes the access log and the trace file, and sends the traces that are waiting.
    pub async fn flush(&self) {
        let log = OptionFuture::from(self.state.access_log.as_ref().map(|log| log.flush()));
        let traces = OptionFuture::from(self.state.traces.as_ref().map(|traces| traces.flush()));
        let all = join3(log, traces, self.state.trace_file.flush());
        _ = tokio::time::timeout(FLUSH_DEADLINE, all).await;
    }

    /// The count of what was lost on its way to a sink that the caller owns.
    pub fn dropped(&self, sink: &str) -> IntCounter {
        self.dropped.with_label_values(&[sink])
    }

    /// Shows these tenants' usage even before their first request.
    pub fn list_tenants(&self, names: impl IntoIterator<Item = Arc<str>>) {
        for name in names {
            self.state.tenants.of(&name);
        }
    }

    pub fn tenants(&self) -> Vec<TenantUsage> {
        self.state.tenants.usage()
    }

    /// The Prometheus page. Its cost grows with the fleet, so call it off the runtime's threads.
    pub fn metrics(&self) -> String {
        let mut page = String::new();
        if let Err(error) = TextEncoder::new().encode_utf8(&self.registry.gather(), &mut page) {
            tracing::error!(%error, "cannot encode a metric");
        }
        page
    }

    /// As costly as [`Self::metrics`].
    pub fn stats(&self, history: bool) -> Stats {
        let parts = StatsParts {
            history,
            models: true,
        };
        self.fleet_stats(parts)
    }

    pub fn fleet_stats(&self, parts: StatsParts) -> Stats {
        Stats::of_fleet(&self.state, &self.state.sync_with_fleet(), parts)
    }

    /// `None` if the model is not known.
    pub fn model_stats(&self, model: &str, parts: StatsParts) -> Option<Stats> {
        Stats::of_model(&self.state, &self.state.sync_with_fleet(), model, parts)
    }

    pub fn requests(&self, filter: &RequestFilter, page: RequestPage) -> RequestList {
        self.state.requests.list(filter, page)
    }

    /// The live requests that match, newest first, or else the last one that did.
    pub fn find_requests(&self, filter: &RequestFilter) -> Vec<RequestView> {
        self.state.requests.find(filter)
    }
}
