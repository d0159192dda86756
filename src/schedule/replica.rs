//! What replicas tell each other: their load, and where they sent each prompt.

use std::{collections::VecDeque, mem, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Scheduler, chain::Chain, station::Occupancy};
use crate::fleet::{Address, EndpointKey, InstanceId, Registry, Target};

/// Placements kept while nobody drains the journal. The oldest go first.
const JOURNAL_LENGTH: usize = 4096;

/// Names an endpoint in every process, which its key does not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct EndpointName(InstanceId, Address, Option<u32>);

impl EndpointName {
    fn of(target: &Target) -> Self {
        Self(target.instance.clone(), target.address.clone(), target.rank)
    }

    fn key(&self, registry: &Registry) -> Option<EndpointKey> {
        let Self(id, address, rank) = self;
        let mut targets = registry
            .endpoints_of(registry.instance(id)?)
            .map(|endpoint| endpoint.target());
        Some(
            targets
                .find(|target| target.rank == *rank && target.address == *address)?
                .key,
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct EndpointLoad {
    endpoint: EndpointName,
    held: Occupancy,
    backlog: u64,
}

/// One replica's own load on each endpoint that has any, in absolute figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadSnapshot(Vec<EndpointLoad>);

/// The hashes of a prompt that a replica sent to an endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrefixPlacement {
    endpoint: EndpointName,
    chain: Chain,
}

/// Local placements that are yet to be shared, if sharing is on.
#[derive(Debug, Default)]
pub(super) struct Journal(Option<VecDeque<PrefixPlacement>>);

impl Journal {
    pub fn note(&mut self, target: &Arc<Target>, chain: &Chain) {
        let Some(entries) = self.0.as_mut().filter(|_| !chain.hashes.is_empty()) else {
            return;
        };
        if entries.len() == JOURNAL_LENGTH {
            entries.pop_front();
        }
        entries.push_back(PrefixPlacement {
            endpoint: EndpointName::of(target),
            chain: chain.clone(),
        });
    }
}

impl Scheduler {
    pub fn load_snapshot(&self) -> LoadSnapshot {
        self.change(|ledger| {
            let loaded = ledger
                .stations
                .iter()
                .filter(|station| station.own != Occupancy::default());
            let loads = loaded.map(|station| EndpointLoad {
                endpoint: EndpointName::of(&station.target),
                held: station.own,
                backlog: station.pace.own_backlog(ledger.now) as u64,
            });
            LoadSnapshot(loads.collect())
        })
    }

    /// Replaces what is known of the other replicas, given one snapshot for each.
    pub fn set_peer_loads(&self, peers: &[LoadSnapshot]) {
        self.change(|ledger| {
            for station in ledger.stations.0.iter_mut().flatten() {
                station.peers = Occupancy::default();
                station.pace.set_peer_backlog(0.0, ledger.now);
            }
            for load in peers.iter().flat_map(|peer| &peer.0) {
                if let Some(key) = load.endpoint.key(&ledger.registry) {
                    let station = &mut ledger.stations[key];
                    station.peers = station.peers.plus(load.held);
                    let backlog = station.pace.peer_backlog(ledger.now) + load.backlog as f64;
                    station.pace.set_peer_backlog(backlog, ledger.now);
                }
            }
            ledger.may_have_room = true;
        });
    }

    /// Starts or stops noting local placements for [`Self::drain_journal`].
    pub fn keep_journal(&self, keep: bool) {
        self.change(|ledger| {
            ledger.journal.0 = keep.then(|| ledger.journal.0.take().unwrap_or_default())
        });
    }

    pub fn drain_journal(&self) -> Vec<PrefixPlacement> {
        self.change(|ledger| ledger.journal.0.as_mut().map(mem::take))
            .unwrap_or_default()
            .into()
    }

    /// Adds other replicas' placements to the prefix index. Unknown endpoints are ignored.
    pub fn apply_placements(&self, placements: &[PrefixPlacement]) {
        // A few at a time, so that requests never wait long for the lock.
        for batch in placements.chunks(16) {
            self.change(|ledger| {
                for PrefixPlacement { endpoint, chain } in batch {
                    if let Some(key) = endpoint.key(&ledger.registry) {
                        ledger
                            .index
                            .insert(key.slot(), ledger.cache_capacity(key), chain);
                    }
                }
            });
        }
    }
}
