//! Metrics, records, statistics and traces.
