//! The `[telemetry]` table of the configuration.

use std::{
    io,
    path::{Path, PathBuf, absolute},
    time::Duration,
};

use serde::Deserialize;

use super::sinks::trace_file::check_writable;

const MAX_RECORDS: usize = 1_000_000;
const MAX_WINDOW: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("bad {name}: expected {expected}")]
    BadValue {
        name: &'static str,
        expected: &'static str,
    },
    #[error("cannot open the access log {}: {cause}", path.display())]
    AccessLog { path: PathBuf, cause: io::Error },
    #[error("cannot write telemetry.trace_file {}: {cause}", path.display())]
    TraceFile { path: PathBuf, cause: io::Error },
    #[error("an OTLP endpoint is configured, but this build lacks the `otel` feature")]
    BuiltWithoutOtel,
    #[error("cannot set up the export of traces: {0}")]
    Traces(String),
    #[error("cannot register a metric: {0}")]
    Metric(#[from] prometheus::Error),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    /// The longest acceptable time to first token.
    #[serde(with = "humantime_serde")]
    pub ttft_target: Duration,
    /// The longest acceptable mean gap between a request's tokens.
    #[serde(with = "humantime_serde")]
    pub itl_target: Duration,
    /// How far back `/stats` looks. Zero switches the window, and with it findings, off.
    #[serde(with = "humantime_serde")]
    pub window: Duration,
    /// How many finished requests are remembered.
    pub records: usize,
    /// A file that gains one JSON line per request, or `-` for standard output.
    pub access_log: Option<PathBuf>,
    /// A file that gains one line per request, for `baton replay` to read.
    pub trace_file: Option<PathBuf>,
    /// The base URL of an OTLP/HTTP receiver. The standard `OTEL_*` variables beat it.
    pub otlp_endpoint: Option<String>,
    /// The share of requests that are traced, among those that bring no `traceparent`.
    pub trace_ratio: f64,
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self {
            ttft_target: Duration::from_secs(2),
            itl_target: Duration::from_millis(100),
            window: Duration::from_secs(60),
            records: 1000,
            access_log: None,
            trace_file: None,
            otlp_endpoint: None,
            trace_ratio: 1.0,
        }
    }
}

impl TelemetryConfig {
    /// Creates and changes nothing.
    pub fn check_trace_file(&self) -> Result<(), TelemetryError> {
        match self.trace_file.clone() {
            Some(path) => {
                check_writable(&path).map_err(|cause| TelemetryError::TraceFile { path, cause })
            }
            None => Ok(()),
        }
    }

    pub fn is_trace_file(&self, other: Option<&Path>) -> bool {
        let full = |path: Option<&Path>| absolute(path?).ok();
        full(self.trace_file.as_deref()).is_some_and(|own| Some(own) == full(other))
    }

    pub fn validate(&self) -> Result<(), TelemetryError> {
        let require = |holds: bool, name, expected| {
            holds
                .then_some(())
                .ok_or(TelemetryError::BadValue { name, expected })
        };
        let positive = "a duration above zero";
        require(
            !self.ttft_target.is_zero(),
            "telemetry.ttft_target",
            positive,
        )?;
        require(!self.itl_target.is_zero(), "telemetry.itl_target", positive)?;
        require(
            self.window.is_zero() || (Duration::from_secs(1)..=MAX_WINDOW).contains(&self.window),
            "telemetry.window",
            "a duration from 1s to 1h, or 0s for none",
        )?;
        require(
            self.records <= MAX_RECORDS,
            "telemetry.records",
            "a number from 0 to 1000000",
        )?;
        if let Some(path) = &self.trace_file {
            let name = "telemetry.trace_file";
            let is_file =
                path.file_name().is_some() && path != "-" && !path.to_string_lossy().ends_with('/');
            require(is_file, name, "the path of a file")?;
            let is_own = !self.is_trace_file(self.access_log.as_deref());
            require(is_own, name, "another file than the access log")?;
        }
        require(
            (0.0..=1.0).contains(&self.trace_ratio),
            "telemetry.trace_ratio",
            "a number from 0 to 1",
        )
    }
}
