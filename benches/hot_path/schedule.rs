//! A request's time under the scheduler's lock: select and allocate, the queue, and every release.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use baton::internals::{
    fleet::{Address, HealthConfig, InstanceSpec, Probe, Registry, Role, Source},
    protocol::{PromptPart, Protocol, Usage},
    schedule::{
        Admission, Demand, Legs, Placement, Policy, Scheduler, SchedulerConfig, Settings, Split,
        TenantShare, Ticket,
    },
};
use criterion::Criterion;
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

const SYSTEM_PROMPT_BYTES: usize = 2048;

/// Two P for each D, with prompts that share only a system prompt. That is the costly case: every P
/// matches, and every placement adds blocks to the index and evicts others.
#[derive(Clone, Copy)]
struct Scenario {
    policy: Policy,
    split: Split,
    endpoints: usize,
    /// With any, each endpoint takes one request at a time.
    waiting: usize,
    tenants: usize,
    models: usize,
    prompt_bytes: usize,
}

const USUAL: Scenario = Scenario {
    policy: Policy::CacheAware,
    split: Split::Always,
    endpoints: 100,
    waiting: 0,
    tenants: 1,
    models: 1,
    prompt_bytes: 48_000,
};

struct Fleet {
    scheduler: Scheduler,
    models: Vec<Arc<str>>,
    tenants: Vec<Arc<TenantShare>>,
    text: Vec<u8>,
    sent: usize,
    running: VecDeque<Placement>,
    waiting: FuturesUnordered<Ticket>,
}

fn registry(endpoints: usize, models: &[Arc<str>]) -> Registry {
    let mut registry = Registry::new(HealthConfig::default(), Some(Protocol::VllmNixl));
    for number in 0..endpoints {
        let role = [Role::Prefill, Role::Prefill, Role::Decode][number % 3];
        let id = format!("{role}-{number}");
        let address = Address::new(false, &id, 8000).unwrap();
        let mut spec = InstanceSpec::new(id.parse().unwrap(), role, vec![address.clone().into()]);
        spec.models = models.to_vec();
        registry.register(spec, Source::Config).unwrap();
        registry.probed(&id, &address, &Probe::Passed, Instant::now());
    }
    registry
}

impl Fleet {
    fn new(scenario: Scenario) -> Self {
        let models = Vec::from_iter((0..scenario.models).map(|it| format!("m{it}").into()));
        let tenant = |number| {
            Arc::new(TenantShare {
                name: format!("t{number}").into(),
                weight: 1.0,
                ttft_target: None,
            })
        };
        let settings = Settings {
            policy: scenario.policy,
            prefill_decode_split: scenario.split,
            batch_cap: (scenario.waiting > 0).then_some(1),
            ..Settings::default()
        };
        let config = SchedulerConfig {
            settings,
            ..SchedulerConfig::default()
        };
        let registry = registry(scenario.endpoints, &models);
        let mut fleet = Self {
            scheduler: Scheduler::new(registry, config, Arc::new(Instant::now), 0),
            models,
            tenants: (0..scenario.tenants).map(tenant).collect(),
            text: vec![b'a'; scenario.prompt_bytes],
            sent: 0,
            running: VecDeque::new(),
            waiting: FuturesUnordered::new(),
        };
        for _ in 0..scenario.endpoints / 3 + scenario.waiting {
            fleet.submit();
        }
        fleet
    }

    /// Hashes the prompt, which takes no lock.
    fn next_demand(&mut self) -> Demand {
        self.sent += 1;
        self.text[SYSTEM_PROMPT_BYTES..][..8].copy_from_slice(&self.sent.to_le_bytes());
        let model = self.models[self.sent % self.models.len()].clone();
        let prompt = (self.scheduler).prompt(&model, &[], &[PromptPart::Text(&self.text)]);
        Demand {
            tenant: Some(self.tenants[self.sent % self.tenants.len()].clone()),
            ..Demand::new(model, prompt, Instant::now())
        }
    }

    fn submit(&mut self) -> Duration {
        let (demand, started) = (self.next_demand(), Instant::now());
        let admission = self.scheduler.submit(demand).unwrap();
        let taken = started.elapsed();
        match admission {
            Admission::Placed(placement) => self.running.push_back(placement),
            Admission::Queued(ticket) => self.waiting.push(ticket),
        }
        taken
    }

    fn end_oldest(&mut self) -> Duration {
        while let Some(Some(placed)) = self.waiting.next().now_or_never() {
            self.running.push_back(placed.unwrap());
        }
        let oldest = self.running.pop_front().expect("some request always runs");
        let (mut first, decode) = match oldest.legs {
            Legs::Alone(lease) => (lease, None),
            Legs::Pair {
                prefill, decode, ..
            } => (prefill, Some(decode)),
        };
        let started = Instant::now();
        first.prefilled(Usage::default());
        first.served(Usage::default());
        if let Some(mut decode) = decode {
            decode.prefilled(Usage::default());
            decode.served(Usage::default());
        }
        started.elapsed()
    }
}

fn steady_flow(criterion: &mut Criterion, name: &str, change: impl FnOnce(&mut Scenario)) {
    let (mut scenario, mut fleet) = (USUAL, None);
    change(&mut scenario);
    criterion.bench_function(&format!("lock/{name}"), |bencher| {
        let fleet = fleet.get_or_insert_with(|| Fleet::new(scenario));
        bencher.iter_custom(|count| {
            (0..count)
                .map(|_| fleet.end_oldest() + fleet.submit())
                .sum()
        });
    });
}

pub fn benches(criterion: &mut Criterion) {
    for endpoints in [8, 100, 1000] {
        for policy in Policy::ALL {
            let name = format!("{policy}/{endpoints}");
            steady_flow(criterion, &name, |it| {
                (it.policy, it.endpoints) = (policy, endpoints)
            });
        }
    }
    for endpoints in [100, 1000] {
        let name = format!("4000-waiting/{endpoints}");
        steady_flow(criterion, &name, |it| {
            (it.waiting, it.endpoints) = (4000, endpoints)
        });
    }
    steady_flow(criterion, "elastic/1000", |it| {
        (it.split, it.endpoints) = (Split::Elastic, 1000)
    });
    steady_flow(criterion, "1000-tenants", |it| {
        (it.waiting, it.tenants) = (4000, 1000)
    });
    steady_flow(criterion, "200-adapters", |it| {
        (it.waiting, it.models) = (4000, 200)
    });
    steady_flow(criterion, "3MB-prompt", |it| it.prompt_bytes = 3_000_000);
    steady_flow(criterion, "all-but-the-prompt", |it| {
        (it.endpoints, it.waiting, it.tenants, it.models) = (1000, 4000, 1000, 200);
    });

    let mut fleet = Fleet::new(USUAL);
    criterion.bench_function("hash/48KB", |bencher| bencher.iter(|| fleet.next_demand()));
}
