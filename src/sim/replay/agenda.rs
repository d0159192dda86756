//! Virtual time, which jumps from each planned event to the next.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub(super) struct Agenda<Event> {
    pub start: Instant,
    nanos: Arc<AtomicU64>,
    /// By time, then in the order planned.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    planned: u64,
}

impl<Event: Ord> Agenda<Event> {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            nanos: Arc::default(),
            events: BinaryHeap::new(),
            planned: 0,
        }
    }

    pub fn clock(&self) -> Arc<dyn Fn() -> Instant + Send + Sync> {
        let (start, nanos) = (self.start, self.nanos.clone());
        Arc::new(move || start + Duration::from_nanos(nanos.load(Relaxed)))
    }

    pub fn instant(&self) -> Instant {
        self.start + Duration::from_nanos(self.nanos.load(Relaxed))
    }

    pub fn seconds(&self) -> f64 {
        self.nanos.load(Relaxed) as f64 / 1e9
    }

    pub fn plan(&mut self, after_seconds: f64, event: Event) {
        self.planned += 1;
        let at = (self.nanos.load(Relaxed)).saturating_add((after_seconds * 1e9) as u64);
        self.events.push(Reverse((at, self.planned, event)));
    }

    pub fn advance(&mut self) -> Option<Event> {
        let Reverse((nanos, _, event)) = self.events.pop()?;
        self.nanos.store(nanos, Relaxed);
        Some(event)
    }
}
