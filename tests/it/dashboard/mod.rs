//! The dashboard and the monitoring files.
