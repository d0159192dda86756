//! Plays a trace through real schedulers and simulated engines, in virtual time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::task::unconstrained;

use super::{
    Trace,
    engine::{Part, Progress},
    fleet::{Fleet, MODEL},
    scenario::Scenario,
    summary::{Served, Summary, Targets},
    timeline::{self, mean},
    trace::Request,
};
use crate::{
    fleet::{HealthConfig, Registry},
    protocol::{
        PromptPart, Protocol, Usage,
        kv_events::{CacheEvent, SessionStamp},
    },
    schedule::{
        Admission, Demand, LatencyTargets, Lease, Legs, Placement, Scheduler, SchedulerConfig,
        TenantShare, Ticket,
    },
};

/// Replicas exchange their state on every this many ticks.
const TICKS_PER_EXCHANGE: u64 = 4;

impl Scenario {
    /// Calls `on_arrival` for each request.
    pub fn run(&self, trace: &Trace, targets: Targets, mut on_arrival: impl FnMut()) -> Summary {
        let outside = trace.unrelated(self.outside_traffic);
        let mut simulation = Simulation::new(self, trace.requests(), &outside, targets);
        for (number, request) in outside.iter().enumerate() {
            simulation.plan(request.at / self.rate, Event::OutsideArrival(number));
        }
        simulation.plan(0.0, Event::Arrival(0));
        simulation.plan(0.0, Event::Second(0));
        while let Some(Reverse((nanos, _, event))) = simulation.events.pop() {
            simulation.nanos.store(nanos, Relaxed);
            if matches!(event, Event::Arrival(_)) {
                on_arrival();
            }
            simulation.handle(event);
            simulation.collect_placements();
        }
        Summary {
            role_moves: simulation.fleet.routers[0].read(|registry| registry.move_log().count),
            mean_instances: Some(mean(&simulation.sizes)),
            timeline: (self.autoscale.is_some() || self.has_timeline).then(|| {
                timeline::of(
                    &simulation.sizes,
                    &simulation.served,
                    trace.requests(),
                    self.rate,
                    targets,
                )
            }),
            ..Summary::of(&simulation.served, trace.requests(), targets)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival(usize),
    OutsideArrival(usize),
    LegLands {
        id: usize,
        engine: usize,
        part: Part,
    },
    StepEnds(usize),
    WaitEnds(usize),
    Tick,
    /// The fleet's size is noted and, if it may change, reviewed.
    Second(u64),
}

/// A request that has been placed.
struct Running {
    prefill: Option<Lease>,
    answer: Lease,
    /// The engine that answers.
    engine: usize,
    was_split: bool,
    cached: u32,
    first_token: f64,
    /// Its engine's count of tokens when its progress was last reported. Absent until it begins.
    reported: Option<f64>,
}

/// Notes that a ticket has been answered.
struct TicketWaker {
    id: usize,
    woken: Arc<Mutex<Vec<usize>>>,
}

impl Wake for TicketWaker {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.id);
    }
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    requests: &'a [Request],
    outside: &'a [Request],
    fleet: Fleet<'a>,
    /// The instances in each second, until the last request has arrived.
    sizes: Vec<u16>,
    start: Instant,
    nanos: Arc<AtomicU64>,
    /// By time, then in the order planned.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    planned: u64,
    /// The count of ticks, while they run.
    ticks: Option<u64>,
    tickets: BTreeMap<usize, Ticket>,
    woken: Arc<Mutex<Vec<usize>>>,
    running: HashMap<usize, Running>,
    served: Vec<Served>,
}

impl<'a> Simulation<'a> {
    fn new(
        scenario: &'a Scenario,
        requests: &'a [Request],
        outside: &'a [Request],
        targets: Targets,
    ) -> Self {
        let (start, nanos) = (Instant::now(), Arc::<AtomicU64>::default());
        let routers = (0..scenario.replicas.max(1) as u64).map(|seed| {
            let nanos = nanos.clone();
            let clock = Arc::new(move || start + Duration::from_nanos(nanos.load(Relaxed)));
            let mut registry = Registry::new(HealthConfig::default(), Some(Protocol::VllmNixl));
            registry.set_movable_by_default(scenario.movable);
            let router = Scheduler::new(registry, config(scenario, targets), clock, seed);
            router.keep_journal(scenario.replicas > 1);
            router.lead_role_moves(seed == 0);
            router
        });
        Self {
            scenario,
            requests,
            outside,
            fleet: Fleet::new(scenario, requests[0].block_tokens, routers.collect(), start),
            sizes: Vec::new(),
            start,
            nanos,
            events: BinaryHeap::new(),
            planned: 0,
            ticks: None,
            tickets: BTreeMap::new(),
            woken: Arc::default(),
            running: HashMap::new(),
            served: Vec::new(),
        }
    }

    fn engine_of(&self, lease: &Lease) -> usize {
        self.fleet.number_of(&lease.target().instance)
    }

    fn now(&self) -> f64 {
        self.nanos.load(Relaxed) as f64 / 1e9
    }

    fn arrival(&self, id: usize) -> f64 {
        self.requests[id].at / self.scenario.rate
    }

    fn plan(&mut self, after_seconds: f64, event: Event) {
        self.planned += 1;
        let at = self
            .nanos
            .load(Relaxed)
            .saturating_add((after_seconds * 1e9) as u64);
        self.events.push(Reverse((at, self.planned, event)));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival(id) => self.arrive(id),
            Event::OutsideArrival(number) => {
                let engine = self.fleet.outside_target(number);
                self.fleet[engine].accept(usize::MAX, &self.outside[number], Part::Prefill);
                self.start_step(engine);
            }
            Event::LegLands { id, engine, part } => {
                self.fleet[engine].accept(id, &self.requests[id], part);
                self.start_step(engine);
            }
            Event::StepEnds(engine) => {
                self.publish_events(engine);
                for (id, progress) in self.fleet[engine].end_step() {
                    self.advance(id, progress);
                }
                self.start_step(engine);
            }
            Event::WaitEnds(id) => drop(self.tickets.remove(&id)),
            Event::Tick => self.tick(),
            Event::Second(second) => self.review_size(second),
        }
    }

    fn review_size(&mut self, second: u64) {
        if let Some(autoscale) = &self.scenario.autoscale {
            if self.ticks.is_none() {
                self.fleet.routers.iter().for_each(Scheduler::tick);
            }
            (self.fleet).scale(autoscale, second, self.start + Duration::from_secs(second));
        }
        self.sizes.push(self.fleet.instances() as u16);
        if self.now() < self.arrival(self.requests.len() - 1) {
            self.plan(1.0, Event::Second(second + 1));
        }
    }

    fn arrive(&mut self, id: usize) {
        let (request, router) = (
            &self.requests[id],
            &self.fleet.routers[id % self.fleet.routers.len()],
        );
        let prompt = router.prompt(MODEL, &[], &[PromptPart::Text(&request.text())]);
        let arrived = self.start + Duration::from_nanos(self.nanos.load(Relaxed));
        let share = |name| TenantShare {
            name,
            weight: 1.0,
            ttft_target: None,
        };
        let demand = Demand {
            tenant: request.tenant.clone().map(share).map(Arc::new),
            max_output: Some(request.output),
            ..Demand::new(MODEL.into(), prompt, arrived)
        };
        match router.submit(demand) {
            Ok(Admission::Placed(placement)) => self.send(id, placement),
            Ok(Admission::Queued(ticket)) => {
                self.plan(router.queue_max_wait().as_secs_f64(), Event::WaitEnds(id));
                self.tickets.insert(id, ticket);
                self.woken.lock().push(id);
            }
            // It counts as failed, like every request that is never served.
            Err(_) => {}
        }
        if id + 1 < self.requests.len() {
            self.plan(self.arrival(id + 1) - self.now(), Event::Arrival(id + 1));
        }
        if self.ticks.is_none() {
            self.ticks = Some(0);
            self.plan(Scheduler::TICK.as_secs_f64(), Event::Tick);
        }
    }

    fn collect_placements(&mut self) {
        let woken = std::mem::take(&mut *self.woken.lock());
        for id in woken {
            let Some(mut ticket) = self.tickets.remove(&id) else {
                continue;
            };
            let waker = Waker::from(Arc::new(TicketWaker {
                id,
                woken: self.woken.clone(),
            }));
            // Inside a runtime, tokio would make a long run yield, and nothing here ever does.
            let answer =
                Pin::new(&mut unconstrained(&mut ticket)).poll(&mut Context::from_waker(&waker));
            match answer {
                Poll::Ready(Ok(placement)) => self.send(id, placement),
                Poll::Ready(Err(_)) => {}
                Poll::Pending => drop(self.tickets.insert(id, ticket)),
            }
        }
    }

    fn send(&mut self, id: usize, placement: Placement) {
        let (prefill, answer) = match placement.legs {
            Legs::Alone(lease) => (None, lease),
            Legs::Pair {
                prefill, decode, ..
            } => (Some(prefill), decode),
        };
        let (first, part) = prefill
            .as_ref()
            .map_or((&answer, Part::Whole), |lease| (lease, Part::Prefill));
        self.send_leg(id, self.engine_of(first), part);
        self.running.insert(
            id,
            Running {
                prefill,
                engine: self.engine_of(&answer),
                answer,
                was_split: part == Part::Prefill,
                cached: 0,
                first_token: 0.0,
                reported: None,
            },
        );
    }

    fn send_leg(&mut self, id: usize, engine: usize, part: Part) {
        let transfer_seconds = match part {
            Part::Decode => self.fleet[engine].transfer_seconds(&self.requests[id]),
            Part::Prefill | Part::Whole => 0.0,
        };
        self.plan(
            self.scenario.profile.network_seconds + transfer_seconds,
            Event::LegLands { id, engine, part },
        );
    }

    fn start_step(&mut self, engine: usize) {
        if let Some(seconds) = self.fleet[engine].start_step() {
            self.plan(seconds, Event::StepEnds(engine));
        }
    }

    fn publish_events(&mut self, engine: usize) {
        for (id, mut events) in std::mem::take(&mut self.fleet[engine].events) {
            let running = self.running.get(&id);
            let mut leases = running
                .into_iter()
                .flat_map(|it| it.prefill.iter().chain([&it.answer]));
            let lease = leases.find(|lease| self.engine_of(lease) == engine);
            for event in &mut events {
                if let CacheEvent::Stored { session, .. } = event {
                    *session = lease.and_then(Lease::stamp).map(SessionStamp::tag);
                }
            }
            for (router, key) in self.fleet.endpoints_of(engine) {
                router.apply_cache_events(key, &events);
            }
        }
    }

    fn advance(&mut self, id: usize, progress: Progress) {
        let Some(mut running) = self.running.remove(&id) else {
            return;
        };
        let request = &self.requests[id];
        match progress {
            Progress::Prefilled { cached } => {
                running.cached = cached;
                let usage = Usage {
                    prompt: Some(request.input),
                    cached: Some(cached),
                    completion: None,
                };
                running
                    .prefill
                    .as_mut()
                    .unwrap_or(&mut running.answer)
                    .prefilled(usage);
                if running.prefill.is_some() {
                    self.send_leg(id, running.engine, Part::Decode);
                }
            }
            Progress::FirstToken => {
                running.first_token = self.now();
                let engine = &self.fleet[running.engine];
                running.reported = Some(engine.tokens_so_far());
                running.answer.progressed(1);
                running.answer.prefilled(Usage::default());
                if let Some(prefill) = running.prefill.take() {
                    prefill.served(Usage::default());
                }
            }
            Progress::Finished { longest_stall } => {
                running.answer.served(Usage {
                    completion: Some(request.output),
                    ..Usage::default()
                });
                return self.served.push(Served {
                    id,
                    arrived: self.arrival(id),
                    first_token: running.first_token,
                    finished: self.now(),
                    input: request.input,
                    cached: Some(running.cached),
                    output: request.output,
                    longest_stall,
                    was_split: Some(running.was_split),
                });
            }
        }
        self.running.insert(id, running);
    }

    /// Ticks stop while the fleet is idle, after one last exchange.
    fn tick(&mut self) {
        let is_idle = self.running.is_empty() && self.tickets.is_empty();
        let count = self.ticks.unwrap_or(0) + 1;
        if self.fleet.routers.len() > 1 && (is_idle || count.is_multiple_of(TICKS_PER_EXCHANGE)) {
            self.exchange();
        }
        self.report_progress();
        self.fleet.routers.iter().for_each(Scheduler::tick);
        self.ticks = (!is_idle).then_some(count);
        if !is_idle {
            self.plan(Scheduler::TICK.as_secs_f64(), Event::Tick);
        }
    }

    /// Schedulers read progress only when they tick, so it need not be reported for each token.
    fn report_progress(&mut self) {
        for Running {
            answer,
            engine,
            reported,
            ..
        } in self.running.values_mut()
        {
            if let Some(reported) = reported {
                let engine = &self.fleet[*engine];
                let tokens = (engine.tokens_so_far() - *reported).floor();
                *reported += tokens;
                answer.progressed(tokens as u32);
            }
        }
    }

    fn exchange(&self) {
        let loads = Vec::from_iter(self.fleet.routers.iter().map(Scheduler::load_snapshot));
        let journals = Vec::from_iter(self.fleet.routers.iter().map(Scheduler::drain_journal));
        let roles = self.fleet.routers[0].assignments();
        for router in &self.fleet.routers[1..] {
            self.fleet.routers[0].add_peer_traffic(router.take_traffic_report());
        }
        for (own, router) in self.fleet.routers.iter().enumerate() {
            router.adopt_assignments(roles.clone());
            let peers = (0..self.fleet.routers.len()).filter(|&peer| peer != own);
            peers
                .clone()
                .for_each(|peer| router.apply_placements(&journals[peer]));
            router.set_peer_loads(&Vec::from_iter(peers.map(|peer| loads[peer].clone())));
        }
    }
}

fn config(scenario: &Scenario, targets: Targets) -> SchedulerConfig {
    let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    SchedulerConfig {
        queue: scenario.queue.clone(),
        targets: LatencyTargets {
            ttft: duration(targets.ttft_seconds),
            itl: duration(targets.itl_seconds),
        },
        settings: scenario.settings.clone(),
        ..SchedulerConfig::default()
    }
}
