//! What replicas tell each other.

use serde::{Deserialize, Serialize};

use super::Scheduler;

/// This replica's own load on every endpoint, in absolute figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadSnapshot {}

/// A prompt that a replica sent to an endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrefixPlacement {}

impl Scheduler {
    pub fn load_snapshot(&self) -> LoadSnapshot {
        LoadSnapshot {}
    }

    pub fn set_peer_loads(&self, _peers: &[LoadSnapshot]) {}

    pub fn keep_journal(&self, _keep: bool) {}

    pub fn drain_journal(&self) -> Vec<PrefixPlacement> {
        Vec::new()
    }

    pub fn apply_placements(&self, _placements: &[PrefixPlacement]) {}
}
