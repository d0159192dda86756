//! What the scheduler keeps for each endpoint, beside the registry's record of it.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::{pace::Pace, queue::Rank};
use crate::fleet::{Endpoint, EndpointKey, Load, Role, State, Target};

/// What one request would take of an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Need {
    /// Prefill work that has to fit the window.
    pub work: Option<f64>,
    pub kv: u64,
}

/// The leases of one replica, or of several, on an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Occupancy {
    /// Requests that the engine is working on. A P's lease outlasts that.
    pub working: u64,
    pub tokens: u64,
    pub kv: u64,
}

impl Occupancy {
    pub fn plus(self, other: Self) -> Self {
        Self {
            working: self.working.saturating_add(other.working),
            tokens: self.tokens.saturating_add(other.tokens),
            kv: self.kv.saturating_add(other.kv),
        }
    }
}

/// It copies what a choice reads, so that scoring a large fleet walks one table.
#[derive(Debug)]
pub(super) struct Station {
    pub target: Arc<Target>,
    pub role: Role,
    pub is_active: bool,
    pub is_on_trial: bool,
    pub restarts: u32,
    pub own: Occupancy,
    pub peers: Occupancy,
    pub pace: Pace,
    waiters: BTreeMap<Rank, Need>,
    waiting_work: f64,
}

impl Station {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            target: endpoint.target().clone(),
            role: endpoint.target().role,
            is_active: false,
            is_on_trial: false,
            restarts: endpoint.restarts(),
            own: Occupancy::default(),
            peers: Occupancy::default(),
            pace: Pace::default(),
            waiters: BTreeMap::new(),
            waiting_work: 0.0,
        }
    }

    pub fn follow(&mut self, endpoint: &Endpoint) {
        self.target.clone_from(endpoint.target());
        self.role = self.target.role;
        self.is_active = endpoint.state() == State::Active;
        self.is_on_trial = endpoint.is_on_trial();
        self.restarts = endpoint.restarts();
    }

    pub fn mirror(&mut self, load: &Load) {
        (self.own.tokens, self.own.kv) = (load.tokens, load.kv);
    }

    pub fn occupancy(&self) -> Occupancy {
        self.own.plus(self.peers)
    }

    pub fn first_waiter(&self) -> Option<(Rank, Need)> {
        self.waiters
            .first_key_value()
            .map(|(&rank, &need)| (rank, need))
    }

    pub fn waiters(&self) -> impl Iterator<Item = Rank> {
        self.waiters.keys().copied()
    }

    pub fn waiting_work(&self) -> f64 {
        self.waiting_work
    }

    /// The waiting work that goes before `rank`. Far back in the line, all of it is counted.
    pub fn work_before(&self, rank: Rank) -> f64 {
        const COUNTED: usize = 8;
        let mut work = 0.0;
        for (place, (&other, need)) in self.waiters.iter().enumerate() {
            if other >= rank {
                break;
            } else if place == COUNTED {
                return self.waiting_work;
            }
            work += need.work.unwrap_or(0.0);
        }
        work
    }

    pub fn add_waiter(&mut self, rank: Rank, need: Need) {
        self.waiters.insert(rank, need);
        self.waiting_work += need.work.unwrap_or(0.0);
    }

    pub fn remove_waiter(&mut self, rank: Rank) {
        let work = self
            .waiters
            .remove(&rank)
            .and_then(|need| need.work)
            .unwrap_or(0.0);
        self.waiting_work = if self.waiters.is_empty() {
            0.0
        } else {
            self.waiting_work - work
        };
    }
}

/// One station for each registered endpoint, by slot. Indexing is for keys taken from a current
/// pool or from a live lease, which keeps its endpoint registered.
#[derive(Debug, Default)]
pub(super) struct Stations(pub Vec<Option<Station>>);

impl Stations {
    pub fn get_mut(&mut self, key: EndpointKey) -> Option<&mut Station> {
        self.0
            .get_mut(key.slot())?
            .as_mut()
            .filter(|station| station.target.key == key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Station> {
        self.0.iter().flatten()
    }
}

impl Index<EndpointKey> for Stations {
    type Output = Station;

    fn index(&self, key: EndpointKey) -> &Station {
        self.0[key.slot()]
            .as_ref()
            .expect("every registered endpoint has a station")
    }
}

impl IndexMut<EndpointKey> for Stations {
    fn index_mut(&mut self, key: EndpointKey) -> &mut Station {
        self.0[key.slot()]
            .as_mut()
            .expect("every registered endpoint has a station")
    }
}
