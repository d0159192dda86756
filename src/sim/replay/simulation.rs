//! Plays a trace through real schedulers and simulated engines, in virtual time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    Trace,
    agenda::Agenda,
    engine::{Part, Progress},
    fleet::{Fleet, MODEL},
    routers,
    scenario::Scenario,
    summary::{Served, Summary, Targets},
    timeline::{self, mean},
    trace::Request,
    waiting::Waiting,
};
use crate::{
    protocol::{
        PromptPart, Usage,
        kv_events::{CacheEvent, SessionStamp},
    },
    schedule::{Admission, Demand, Lease, Legs, Placement, Scheduler, TenantShare},
};

/// Replicas exchange their state on every this many ticks.
const TICKS_PER_EXCHANGE: u64 = 4;

impl Scenario {
    /// Calls `on_arrival` for each request.
    pub fn run(&self, trace: &Trace, targets: Targets, mut on_arrival: impl FnMut()) -> Summary {
        let outside = trace.unrelated(self.outside_traffic);
        let mut simulation = Simulation::new(self, trace.requests(), &outside, targets);
        for (number, request) in outside.iter().enumerate() {
            simulation
                .agenda
                .plan(request.at / self.rate, Event::OutsideArrival(number));
        }
        simulation.agenda.plan(0.0, Event::Arrival(0));
        simulation.agenda.plan(0.0, Event::Second(0));
        while let Some(event) = simulation.agenda.advance() {
            if matches!(event, Event::Arrival(_)) {
                on_arrival();
            }
            simulation.handle(event);
            for (id, placement) in simulation.waiting.take_placed() {
                simulation.send(id, placement);
            }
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

struct Simulation<'a> {
    scenario: &'a Scenario,
    requests: &'a [Request],
    outside: &'a [Request],
    fleet: Fleet<'a>,
    /// The instances in each second, until the last request has arrived.
    sizes: Vec<u16>,
    agenda: Agenda<Event>,
    /// The count of ticks, while they run.
    ticks: Option<u64>,
    waiting: Waiting,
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
        let agenda = Agenda::new();
        let routers = routers::start(scenario, targets, &agenda.clock());
        Self {
            scenario,
            requests,
            outside,
            fleet: Fleet::new(scenario, requests[0].block_tokens, routers, agenda.start),
            sizes: Vec::new(),
            agenda,
            ticks: None,
            waiting: Waiting::default(),
            running: HashMap::new(),
            served: Vec::new(),
        }
    }

    fn engine_of(&self, lease: &Lease) -> usize {
        self.fleet.number_of(&lease.target().instance)
    }

    fn arrival(&self, id: usize) -> f64 {
        self.requests[id].at / self.scenario.rate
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
            Event::WaitEnds(id) => self.waiting.give_up(id),
            Event::Tick => self.tick(),
            Event::Second(second) => self.review_size(second),
        }
    }

    fn review_size(&mut self, second: u64) {
        if let Some(autoscale) = &self.scenario.autoscale {
            if self.ticks.is_none() {
                self.fleet.routers.iter().for_each(Scheduler::tick);
            }
            (self.fleet).scale(
                autoscale,
                second,
                self.agenda.start + Duration::from_secs(second),
            );
        }
        self.sizes.push(self.fleet.instances() as u16);
        if self.agenda.seconds() < self.arrival(self.requests.len() - 1) {
            self.agenda.plan(1.0, Event::Second(second + 1));
        }
    }

    fn arrive(&mut self, id: usize) {
        let (request, router) = (
            &self.requests[id],
            &self.fleet.routers[id % self.fleet.routers.len()],
        );
        let prompt = router.prompt(MODEL, &[], &[PromptPart::Text(&request.text())]);
        let arrived = self.agenda.instant();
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
                self.agenda
                    .plan(router.queue_max_wait().as_secs_f64(), Event::WaitEnds(id));
                self.waiting.add(id, ticket);
            }
            // It counts as failed, like every request that is never served.
            Err(_) => {}
        }
        if id + 1 < self.requests.len() {
            self.agenda.plan(
                self.arrival(id + 1) - self.agenda.seconds(),
                Event::Arrival(id + 1),
            );
        }
        if self.ticks.is_none() {
            self.ticks = Some(0);
            self.agenda.plan(Scheduler::TICK.as_secs_f64(), Event::Tick);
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
        self.agenda.plan(
            self.scenario.profile.network_seconds + transfer_seconds,
            Event::LegLands { id, engine, part },
        );
    }

    fn start_step(&mut self, engine: usize) {
        if let Some(seconds) = self.fleet[engine].start_step() {
            self.agenda.plan(seconds, Event::StepEnds(engine));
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
                running.first_token = self.agenda.seconds();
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
                    finished: self.agenda.seconds(),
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
        let is_idle = self.running.is_empty() && self.waiting.is_empty();
        let count = self.ticks.unwrap_or(0) + 1;
        if self.fleet.routers.len() > 1 && (is_idle || count.is_multiple_of(TICKS_PER_EXCHANGE)) {
            routers::exchange(&self.fleet.routers);
        }
        self.report_progress();
        self.fleet.routers.iter().for_each(Scheduler::tick);
        self.ticks = (!is_idle).then_some(count);
        if !is_idle {
            self.agenda.plan(Scheduler::TICK.as_secs_f64(), Event::Tick);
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
}
