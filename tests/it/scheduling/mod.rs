//! The scheduler on a stepped clock, with no sockets, and trace replay.

mod affinity;
mod decoding;
mod elastic;
mod interleavings;
mod large_fleets;
mod leases;
mod placement;
mod queue;
pub mod replay;
mod replicas;
pub mod rig;
mod roles;
mod sessions;
mod targets;
mod tenants;
