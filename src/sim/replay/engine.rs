//! An engine in virtual time. Each step computes a batch of prompt tokens, first come first served,
//! and advances every running answer.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use super::{Profile, trace::Request};
use crate::{fleet::Role, protocol::kv_events::CacheEvent, sim::cache::PrefixCache};

/// The part of a request that one engine does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Prefill,
    Decode,
    Whole,
}

/// What a step achieved for one request.
#[derive(Clone, Copy, Debug)]
pub(super) enum Progress {
    Prefilled { cached: u32 },
    FirstToken,
    Finished { longest_stall: f64 },
}

struct Sequence<'a> {
    id: usize,
    request: &'a Request,
    part: Part,
    /// Known once its turn has come.
    cached: Option<u32>,
    computed: u32,
}

impl Sequence<'_> {
    /// What is reserved for it until it finishes.
    fn kv(&self) -> u64 {
        match self.part {
            Part::Prefill => 0,
            Part::Decode | Part::Whole => u64::from(self.request.input + self.request.output),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Answering {
    last_step: u64,
    id: usize,
    kv: u64,
    first_step: u64,
}

pub(super) struct Engine<'a> {
    profile: &'a Profile,
    prefill_speed: f64,
    cache: PrefixCache,
    /// The size that its metrics would report, in tokens.
    pub reported_capacity: u64,
    waiting: VecDeque<Sequence<'a>>,
    prefilling: VecDeque<Sequence<'a>>,
    answering: BinaryHeap<Reverse<Answering>>,
    /// Each recent step that is longer than all after it, and its seconds.
    longest_steps: Vec<(u64, f64)>,
    kv_in_use: u64,
    steps: u64,
    step_prefills: bool,
    /// The KV events of the step under way, by the request that caused them.
    pub events: Vec<(usize, Vec<CacheEvent>)>,
    /// The results of the step under way, if there is one.
    step: Option<Vec<(usize, Progress)>>,
}

impl<'a> Engine<'a> {
    pub fn new(
        profile: &'a Profile,
        block_tokens: u32,
        role: Role,
        prefill_speed: f64,
        is_flexible: bool,
        has_events: bool,
    ) -> Self {
        // An engine that may answer has one pool of KV, for its cache and its answers.
        let capacity = profile.capacity(match role {
            Role::Prefill | Role::Hybrid if !is_flexible => profile.cache_tokens,
            _ => profile.kv_tokens,
        });
        Self {
            profile,
            prefill_speed,
            cache: PrefixCache::new(
                block_tokens,
                capacity,
                profile.host_cache_tokens.into(),
                has_events,
            ),
            reported_capacity: match (profile.reported_cache_tokens, role) {
                (0, _) | (_, Role::Decode) => capacity,
                (tokens, _) => tokens.into(),
            },
            events: Vec::new(),
            waiting: VecDeque::new(),
            prefilling: VecDeque::new(),
            answering: BinaryHeap::new(),
            longest_steps: Vec::new(),
            kv_in_use: 0,
            steps: 0,
            step_prefills: false,
            step: None,
        }
    }

    /// Frees the memory of an engine that has been drained.
    pub fn stop(&mut self) {
        self.cache = PrefixCache::new(1, 0, 0, false);
    }

    /// The larger of whether it prefills, and the share of its KV in use.
    pub fn utilisation(&self) -> f64 {
        let kv = self.kv_in_use as f64 / self.profile.capacity(self.profile.kv_tokens) as f64;
        kv.max((self.step.is_some() && self.step_prefills).into())
    }

    pub fn accept(&mut self, id: usize, request: &'a Request, part: Part) {
        self.waiting.push_back(Sequence {
            id,
            request,
            part,
            cached: None,
            computed: 0,
        });
    }

    /// The seconds that it takes to fetch the part of a prompt that it has not cached.
    pub fn transfer_seconds(&self, request: &Request) -> f64 {
        let cached = self.cache.hits(request.whole_blocks()).all;
        f64::from(request.input - cached) * self.profile.kv_transfer_seconds
    }

    /// Starts a step unless one is under way or there is nothing to do, and returns its length.
    pub fn start_step(&mut self) -> Option<f64> {
        if self.step.is_some() {
            return None;
        }
        let mut results = Vec::new();
        self.admit(&mut results);
        if self.prefilling.is_empty() && self.answering.is_empty() {
            return None;
        }
        self.step_prefills = !self.prefilling.is_empty();
        let mut seconds = self.profile.step_seconds(self.step_prefills);
        if !self.answering.is_empty() {
            seconds += self
                .profile
                .decode_seconds(self.kv_in_use, self.answering.len());
        }
        seconds += self.prefill_batch(&mut results) / self.prefill_speed;

        while self
            .longest_steps
            .pop_if(|step| step.1 <= seconds)
            .is_some()
        {}
        self.longest_steps.push((self.steps, seconds));

        while let Some(Reverse(answer)) = self.answering.peek()
            && answer.last_step <= self.steps
        {
            let steps = &self.longest_steps;
            let since = steps.partition_point(|step| step.0 <= answer.first_step);
            let longest_stall = steps.get(since).map_or(0.0, |step| step.1);
            self.kv_in_use -= answer.kv;
            results.push((answer.id, Progress::Finished { longest_stall }));
            self.answering.pop();
        }
        self.steps += 1;
        self.step = Some(results);
        Some(seconds)
    }

    pub fn end_step(&mut self) -> Vec<(usize, Progress)> {
        self.step.take().unwrap_or_default()
    }

    /// The tokens that an answer would have, had it run in every step so far.
    pub fn tokens_so_far(&self) -> f64 {
        let ended = self.steps - u64::from(self.step.is_some());
        ended as f64 * self.profile.tokens_per_step()
    }

    /// Takes in waiting requests while their KV fits. One that never could runs alone.
    fn admit(&mut self, results: &mut Vec<(usize, Progress)>) {
        let capacity = self.profile.capacity(self.profile.kv_tokens);
        while let Some(sequence) = self.waiting.pop_front_if(|sequence| {
            self.kv_in_use == 0 || self.kv_in_use + sequence.kv() <= capacity
        }) {
            self.kv_in_use += sequence.kv();
            match sequence.part {
                Part::Decode => {
                    self.store(sequence.id, sequence.request);
                    self.start_answer(&sequence, results);
                }
                Part::Prefill | Part::Whole => self.prefilling.push_back(sequence),
            }
        }
    }

    fn prefill_batch(&mut self, results: &mut Vec<(usize, Progress)>) -> f64 {
        let mut budget = match self.profile.batch_tokens {
            0 => u32::MAX,
            tokens => tokens,
        };
        let mut seconds = 0.0;
        while budget > 0
            && let Some(mut sequence) = self.prefilling.pop_front()
        {
            let input = sequence.request.input;
            let cached = *sequence.cached.get_or_insert_with(|| {
                let hits = self.cache.hits(sequence.request.whole_blocks());
                self.store(sequence.id, sequence.request);
                seconds += f64::from(hits.offloaded) * self.profile.host_load_seconds;
                hits.all.min(input - 1)
            });
            let from = sequence.computed.max(cached);
            sequence.computed = input.min(from.saturating_add(budget));
            seconds += self.profile.prefill_seconds(from, sequence.computed);
            budget = match self.profile.batch_tokens {
                0 => 0,
                _ => budget - (sequence.computed - from),
            };
            if sequence.computed < input {
                self.prefilling.push_front(sequence);
                break;
            }
            results.push((sequence.id, Progress::Prefilled { cached }));
            if sequence.part == Part::Whole {
                self.start_answer(&sequence, results);
            }
        }
        seconds
    }

    fn store(&mut self, id: usize, request: &Request) {
        self.cache.store(request.whole_blocks());
        let events = self.cache.take_events();
        self.events
            .extend((!events.is_empty()).then_some((id, events)));
    }

    fn start_answer(&mut self, sequence: &Sequence, results: &mut Vec<(usize, Progress)>) {
        let later_steps =
            (f64::from(sequence.request.output - 1) / self.profile.tokens_per_step()).ceil() as u64;
        self.answering.push(Reverse(Answering {
            last_step: self.steps + later_steps,
            id: sequence.id,
            kv: sequence.kv(),
            first_step: self.steps,
        }));
        results.push((sequence.id, Progress::FirstToken));
    }
}
