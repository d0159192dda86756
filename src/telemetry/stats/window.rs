//! The recent past: what the counters gained in the last minute or so.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::history::History;
use crate::{
    fleet::{EndpointKey, EngineGauges, InstanceId},
    telemetry::{
        counters::{
            instances::{CountersByInstance, InstanceCounts},
            model::{Count, ModelCounts},
            models::CountersByModel,
        },
        snapshot::{EndpointSnapshot, FleetSnapshot},
    },
};

/// The window slides by dropping the oldest of about this many slices.
const SLICES: u32 = 10;

/// The increase of the counters over some span of time. What did not grow has no entry.
#[derive(Default)]
pub struct Increase {
    pub models: FxHashMap<Arc<str>, ModelCounts>,
    pub instances: FxHashMap<InstanceId, InstanceCounts>,
}

impl Increase {
    fn add_model(&mut self, name: &Arc<str>, counts: &ModelCounts) {
        self.models.entry(name.clone()).or_default().add(counts);
    }

    fn add_instance(&mut self, id: &InstanceId, counts: InstanceCounts) {
        *self.instances.entry(id.clone()).or_default() += counts;
    }

    pub fn of_all_models(&self) -> ModelCounts {
        let mut sum = ModelCounts::default();
        self.models.values().for_each(|counts| sum.add(counts));
        sum
    }

    pub fn of_instance(&self, id: &InstanceId) -> InstanceCounts {
        self.instances.get(id).copied().unwrap_or_default()
    }
}

pub struct Window {
    length: Duration,
    /// Older slices with the time that each began, oldest first.
    closed: VecDeque<(Instant, Increase)>,
    open: (Instant, Increase),
    pub history: History,
    engine_readings: FxHashMap<EndpointKey, EngineGauges>,
    read_at: Instant,
}

impl Window {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self {
            length,
            closed: VecDeque::new(),
            open: (now, Increase::default()),
            history: History::new(now),
            engine_readings: FxHashMap::default(),
            read_at: now,
        }
    }

    /// To be called once a second.
    pub fn tick(
        &mut self,
        models: &CountersByModel,
        instances: &CountersByInstance,
        fleet: &FleetSnapshot,
        active_requests: usize,
    ) {
        for counters in models.all() {
            if counters.read_counts().active() > 0 {
                let busy = fleet.serving(&counters.name).prefill_busy().unwrap_or(0.0);
                counters.count(Count::ActiveSeconds);
                counters.add(Count::PrefillBusyPermille, (busy * 1e3) as u64);
            }
        }
        self.collect(models, instances, fleet);
        self.history.end_second(models, fleet, active_requests);

        // Ticks are not punctual, and one that is a moment early must not wait for the next.
        let soon = fleet.at + Duration::from_millis(500);
        if soon - self.open.0 >= self.length / SLICES {
            let fresh = (fleet.at, Increase::default());
            self.closed.push_back(mem::replace(&mut self.open, fresh));
        }
        self.closed
            .retain(|&(began, _)| soon - began <= self.length + Duration::from_secs(1));
    }

    /// Everything in the window up to this moment, and the span of time that it covers.
    pub fn read(
        &mut self,
        models: &CountersByModel,
        instances: &CountersByInstance,
        fleet: &FleetSnapshot,
    ) -> (Increase, Duration) {
        self.collect(models, instances, fleet);
        let mut whole = Increase::default();
        for (_, slice) in self.closed.iter().chain([&self.open]) {
            for (name, counts) in &slice.models {
                whole.add_model(name, counts);
            }
            for (id, &counts) in &slice.instances {
                whole.add_instance(id, counts);
            }
        }
        let (began, _) = self.closed.front().unwrap_or(&self.open);
        (whole, fleet.at - *began)
    }

    fn collect(
        &mut self,
        models: &CountersByModel,
        instances: &CountersByInstance,
        fleet: &FleetSnapshot,
    ) {
        for counters in models.all() {
            if let Some(counts) = counters.take_increase() {
                self.open.1.add_model(&counters.name, &counts);
                self.history.add(&counters.name, &counts);
            }
        }
        let readings = fleet
            .endpoints
            .iter()
            .map(|copy| (copy.target.key, copy.gauges));
        // Snapshots can arrive out of order, and an older one would look like a restart.
        let mut earlier = FxHashMap::default();
        if fleet.at >= self.read_at {
            earlier = mem::replace(&mut self.engine_readings, readings.collect());
            self.read_at = fleet.at;
        }
        for instance in &fleet.instances {
            let mut counts = instances.take_increase(&instance.id);
            for endpoint in fleet.endpoints_of(instance) {
                if let Some(earlier) = earlier.get(&endpoint.target.key) {
                    counts += engine_increase(earlier, endpoint);
                }
            }
            if counts != InstanceCounts::default() {
                self.open.1.add_instance(&instance.id, counts);
            }
        }
    }
}

/// What an engine's own counters gained. One that fell was restarted, and has counted from zero.
fn engine_increase(earlier: &EngineGauges, endpoint: &EndpointSnapshot) -> InstanceCounts {
    let gain = |counter: fn(&EngineGauges) -> Option<u64>| {
        let readings = counter(earlier).zip(counter(&endpoint.gauges));
        readings.map_or(0, |(then, now)| now.checked_sub(then).unwrap_or(now))
    };
    InstanceCounts {
        preemptions: gain(|gauges| gauges.preemptions),
        draft_tokens: gain(|gauges| gauges.draft_tokens),
        accepted_tokens: gain(|gauges| gauges.accepted_tokens),
        ..InstanceCounts::default()
    }
}
