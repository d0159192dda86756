//! The engines of a simulated run, and their registration with its routers.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    time::Instant,
};

use super::{
    autoscale::{Autoscale, Pool, apportion},
    engine::Engine,
    scenario::Scenario,
};
use crate::{
    fleet::{Address, EndpointKey, EngineGauges, InstanceId, InstanceSpec, Probe, Role, Source},
    schedule::{Scheduler, Split, StreamChange},
};

pub(super) const MODEL: &str = "replay";

pub(super) struct Fleet<'a> {
    scenario: &'a Scenario,
    /// Engines cache in the trace's own blocks.
    block_tokens: u32,
    pub routers: Vec<Scheduler>,
    /// Every engine that has ever been launched, with its name and its endpoint in each router.
    engines: Vec<(Engine<'a>, InstanceId, Vec<EndpointKey>)>,
    numbers: BTreeMap<InstanceId, usize>,
    pools: Vec<Pool>,
    /// When each will be up, in seconds.
    starting: BTreeMap<usize, (f64, Role)>,
    draining: Vec<InstanceId>,
}

impl<'a> Fleet<'a> {
    pub fn new(
        scenario: &'a Scenario,
        block_tokens: u32,
        routers: Vec<Scheduler>,
        now: Instant,
    ) -> Self {
        let mut fleet = Self {
            scenario,
            block_tokens,
            routers,
            engines: Vec::new(),
            numbers: BTreeMap::new(),
            pools: Vec::new(),
            starting: BTreeMap::new(),
            draining: Vec::new(),
        };
        let (roles, mut counts): (Vec<_>, Vec<_>) = scenario.layout.counts().unzip();
        if let Some(Autoscale { range, .. }) = scenario.autoscale {
            counts = apportion(
                &counts,
                counts.iter().sum::<usize>().clamp(range.min, range.max),
            );
        }
        for (role, count) in roles.into_iter().zip(counts) {
            let numbers = Vec::from_iter((0..count).map(|_| fleet.launch(role)));
            numbers
                .iter()
                .for_each(|&number| fleet.register(number, role, now));
            let members = numbers
                .iter()
                .map(|&number| fleet.engines[number].1.clone());
            fleet.pools.push(Pool::new(role, members.collect()));
        }
        fleet
    }

    pub fn number_of(&self, id: &str) -> usize {
        self.numbers[id]
    }

    pub fn endpoints_of(&self, engine: usize) -> impl Iterator<Item = (&Scheduler, EndpointKey)> {
        self.routers
            .iter()
            .zip(self.engines[engine].2.iter().copied())
    }

    /// Those that are starting or draining cost as much as the rest.
    pub fn instances(&self) -> usize {
        self.pools
            .iter()
            .map(|pool| pool.members.len())
            .sum::<usize>()
            + self.draining.len()
    }

    /// Half of those that prefill, in turn.
    pub fn outside_target(&self, turn: usize) -> usize {
        let prefilling = self.pools.iter().filter(|pool| pool.role != Role::Decode);
        let members = Vec::from_iter(prefilling.flat_map(|pool| &pool.members));
        self.number_of(members[turn % members.len().div_ceil(2)])
    }

    fn launch(&mut self, role: Role) -> usize {
        let (scenario, number) = (self.scenario, self.engines.len());
        let is_flexible =
            scenario.movable || scenario.settings.prefill_decode_split == Split::Elastic;
        let speed = scenario
            .profile
            .prefill_speeds
            .get(number)
            .copied()
            .unwrap_or(1.0);
        let engine = Engine::new(
            &scenario.profile,
            self.block_tokens,
            role,
            speed,
            is_flexible,
            scenario.kv_events,
        );
        let id: InstanceId = format!("{role}-{number}")
            .parse()
            .expect("the name is a valid id");
        self.numbers.insert(id.clone(), number);
        self.engines.push((engine, id, Vec::new()));
        number
    }

    fn register(&mut self, number: usize, role: Role, now: Instant) {
        let (engine, id, keys) = &mut self.engines[number];
        let address = Address::new(false, id, 8000).expect("the name is a valid host");
        let mut spec = InstanceSpec::new(id.clone(), role, vec![address.clone().into()]);
        spec.models.push(MODEL.into());
        let gauges = EngineGauges {
            kv_capacity: Some(engine.reported_capacity),
            ..EngineGauges::default()
        };
        for router in &self.routers {
            let key = router.update(|registry, _| {
                registry
                    .register(spec.clone(), Source::Config)
                    .expect("the id is new");
                registry.probed(id, &address, &Probe::Passed, now);
                registry.scraped(id, &address, |_| gauges);
                Some(registry.endpoints_of(registry.instance(id)?).next()?.key())
            });
            keys.extend(key);
            if let Some(key) = key.filter(|_| self.scenario.kv_events) {
                router.note_stream(key, StreamChange::Connected);
                router.note_stream(key, StreamChange::CaughtUp);
            }
        }
    }

    /// Called once a `second`.
    pub fn scale(&mut self, autoscale: &Autoscale, second: u64, now: Instant) {
        let is_up = |_: &usize, starting: &mut (f64, Role)| starting.0 <= second as f64;
        for (number, (_, role)) in Vec::from_iter(self.starting.extract_if(.., is_up)) {
            self.register(number, role, now);
        }
        let is_registered = |id: &InstanceId| {
            self.routers
                .iter()
                .any(|it| it.read(|it| it.instance(id).is_some()))
        };
        for id in Vec::from_iter(self.draining.extract_if(.., |id| !is_registered(id))) {
            self.engines[self.numbers[&id]].0.stop();
        }
        for pool in &mut self.pools {
            let engines = pool
                .members
                .iter()
                .map(|id| &self.engines[self.numbers[id]].0);
            pool.note_use(engines.map(Engine::utilisation).sum(), second);
        }
        let plans = autoscale.plan(&self.routers[0], &MODEL.into(), &self.pools);
        for (at, plan) in plans.into_iter().enumerate() {
            self.pools[at]
                .members
                .retain(|id| !plan.surplus.contains(id));
            for id in plan.surplus {
                self.starting.remove(&self.numbers[&id]);
                self.routers
                    .iter()
                    .for_each(|router| _ = router.update(|it, _| it.remove(&id)));
                self.draining.push(id);
            }
            while self.pools[at].members.len() < plan.wanted
                && self.instances() < autoscale.range.max
            {
                let role = self.pools[at].role;
                let number = self.launch(role);
                (self.starting).insert(
                    number,
                    (second as f64 + autoscale.startup.as_secs_f64(), role),
                );
                self.pools[at].members.push(self.engines[number].1.clone());
            }
        }
    }
}

impl<'a> Index<usize> for Fleet<'a> {
    type Output = Engine<'a>;

    fn index(&self, engine: usize) -> &Engine<'a> {
        &self.engines[engine].0
    }
}

impl IndexMut<usize> for Fleet<'_> {
    fn index_mut(&mut self, engine: usize) -> &mut Self::Output {
        &mut self.engines[engine].0
    }
}
