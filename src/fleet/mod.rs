//! Instances, the registry, health and readiness.
