//! The scheduler on a stepped clock, with no sockets, and trace replay.

mod affinity;
mod interleavings;
mod leases;
mod placement;
mod queue;
mod replay;
mod replicas;
mod rig;
