//! How a scheduler hands its state to other replicas, and takes in theirs.

use std::mem;

use super::{
    replica::{EndpointName, LoadSnapshot, PrefixPlacement, SharedLoad},
    scheduler::Scheduler,
};
use crate::fleet::{Assignment, InstanceId, Workload};

impl Scheduler {
    pub fn load_snapshot(&self) -> LoadSnapshot {
        self.0.change(|state, _| {
            let loads = state.loads.iter().filter_map(|load| {
                let workload = load.own_workload(&state.registry);
                (workload != Workload::default()).then(|| SharedLoad {
                    endpoint: EndpointName::of(&load.target),
                    workload,
                    backlog: load.backlog.own_work(state.time.now) as u64,
                })
            });
            LoadSnapshot(loads.collect())
        })
    }

    /// Replaces what is known of the other replicas, given one snapshot for each.
    pub fn set_peer_loads(&self, peers: &[LoadSnapshot]) {
        self.0.change(|state, _| {
            let now = state.time.now;
            let mut before = Vec::new();
            for (slot, load) in state.loads.0.iter_mut().enumerate() {
                let Some(load) = load else { continue };
                before.push((slot, mem::take(&mut load.peers).requests));
                load.backlog.set_peer_work(0.0, now);
            }
            for shared in peers.iter().flat_map(|peer| &peer.0) {
                if let Some(endpoint) = shared.endpoint.find(&state.registry) {
                    let load = &mut state.loads[endpoint.key()];
                    load.peers = load.peers + shared.workload;
                    let work = load.backlog.peer_work(now) + shared.backlog as f64;
                    load.backlog.set_peer_work(work, now);
                }
            }
            for (slot, requests) in before {
                if matches!(&state.loads.0[slot], Some(load) if load.peers.requests < requests) {
                    state.openings.note(slot);
                }
            }
            state.openings.is_news = true;
        });
    }

    /// Only one replica moves roles. The others adopt its assignments.
    pub fn lead_role_moves(&self, leads: bool) {
        self.0
            .change(|state, _| state.balances.is_follower = !leads);
    }

    /// Whether this replica should now tell the instance its new role: no replica has a request there.
    pub fn may_switch(&self, id: &str) -> bool {
        self.0.read(|state, _| {
            let own = state
                .loads
                .iter()
                .filter(|load| *load.target.instance == *id);
            let mut requests =
                own.map(|load| (state.registry.load(load.key) + load.peers).requests);
            !state.balances.is_follower && requests.all(|count| count == 0)
        })
    }

    pub fn assignments(&self) -> Vec<(InstanceId, Assignment)> {
        self.read(|registry| {
            let all = registry.assignments();
            all.map(|(id, assigned)| (id.clone(), assigned.clone()))
                .collect()
        })
    }

    pub fn adopt_assignments(&self, assignments: Vec<(InstanceId, Assignment)>) {
        self.update(|registry, now| {
            for (id, assignment) in assignments {
                registry.adopt_assignment(&id, assignment, now);
            }
        });
    }

    /// Starts or stops noting local placements for [`Self::drain_journal`].
    pub fn keep_journal(&self, keep: bool) {
        self.0.change(|state, _| {
            let journal = &mut state.affinity.journal;
            *journal = keep.then(|| journal.take().unwrap_or_default());
        });
    }

    pub fn drain_journal(&self) -> Vec<PrefixPlacement> {
        self.0
            .change(|state, _| state.affinity.journal.as_mut().map(mem::take))
            .unwrap_or_default()
            .into()
    }

    /// Adds other replicas' placements to the prefix index. Unknown endpoints are ignored.
    pub fn apply_placements(&self, placements: &[PrefixPlacement]) {
        // A few at a time, so that requests never wait long for the lock.
        for batch in placements.chunks(16) {
            self.0.change(|state, _| {
                for placement in batch {
                    if let Some(endpoint) = placement.endpoint.find(&state.registry) {
                        state
                            .affinity
                            .record(endpoint, &placement.hashes, None, state.time.now);
                    }
                }
            });
        }
    }
}
