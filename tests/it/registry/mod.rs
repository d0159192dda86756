//! Probes and the ways to register an instance.
