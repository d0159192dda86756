//! Sends the spans of finished requests in batches, and counts the requests that are lost.

use std::{sync::Arc, time::Duration};

use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::trace::{Sampler, SpanExporter as _};
use prometheus::IntCounterVec;

use super::{sampling, settings::OtlpSettings, spans, transport::Transport, variables::Variables};
use crate::telemetry::{
    blocking::run_blocking,
    config::{TelemetryConfig, TelemetryError},
    requests::{timeline::RequestState, trace::Trace},
    sinks::queue::{BATCH, SinkQueue},
};

const EXPORT_EVERY: Duration = Duration::from_secs(1);

pub struct TraceExporter {
    sampler: Sampler,
    queue: SinkQueue,
    /// Taken from the queue and not yet accepted. A flush that is cut short leaves them to the next.
    unsent: tokio::sync::Mutex<Vec<Arc<RequestState>>>,
    exporter: SpanExporter,
    transport: Arc<Transport>,
}

impl TraceExporter {
    /// `None` when tracing is off.
    pub fn from_env(
        config: &TelemetryConfig,
        dropped: &IntCounterVec,
    ) -> Result<Option<Self>, TelemetryError> {
        let variables = Variables::of_process();
        OtlpSettings::read(config, &variables)?
            .map(|settings| Self::new(settings, &variables, dropped))
            .transpose()
            .map_err(|error| TelemetryError::Traces(format!("{error:#}")))
    }

    fn new(
        settings: OtlpSettings,
        variables: &Variables,
        dropped: &IntCounterVec,
    ) -> anyhow::Result<Self> {
        let transport = Arc::new(Transport::new(&settings, variables)?);
        let mut exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(settings.url.to_string())
            .with_headers(settings.headers)
            .with_timeout(settings.timeout)
            .with_shared_http_client(transport.clone())
            .build()?;
        exporter.set_resource(&settings.resource);
        Ok(Self {
            sampler: settings.sampler,
            queue: SinkQueue::new("traces", dropped),
            unsent: Default::default(),
            exporter,
            transport,
        })
    }

    pub fn sample(&self, traceparent: Option<&str>) -> Option<Trace> {
        sampling::sample(&self.sampler, traceparent)
    }

    pub fn push(&self, request: &Arc<RequestState>) {
        self.queue.push(request.clone());
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.queue.wait(EXPORT_EVERY).await;
            self.flush().await;
        }
    }

    pub async fn flush(&self) {
        let mut unsent = self.unsent.lock().await;
        unsent.extend(self.queue.take());
        while !unsent.is_empty() {
            let count = unsent.len().min(BATCH);
            let batch = unsent[..count].to_vec();
            let spans = run_blocking(move || spans::of_requests(&batch)).await;
            if let Err(error) = self.exporter.export(spans).await {
                if self.queue.lost(unsent.len()) {
                    let cause = self.transport.last_error.lock().take();
                    let error = cause.unwrap_or_else(|| error.to_string());
                    tracing::warn!(%error, receiver = %self.transport.receiver, "cannot export traces");
                }
                return unsent.clear();
            }
            self.queue.delivered();
            unsent.drain(..count);
        }
    }
}
