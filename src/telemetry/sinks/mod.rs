//! Where finished requests are sent: the access log, the trace file and an OpenTelemetry receiver.

pub mod access_log;
pub mod otlp;
mod queue;
pub mod trace_file;
