//! Replays a workload against a URL, or against a simulated fleet in virtual time.
