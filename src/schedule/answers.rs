//! The answers under way: what each holds on its endpoint, and what their progress teaches.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use super::{
    demand::{Claim, Demand},
    load::{endpoint::Loads, gap::TokenGap, speed::handoff_work},
    order::{BaseModelId, TenantId},
};
use crate::fleet::{EndpointKey, Registry, Role};

/// The tokens of one answer so far. Its stream writes the count, and the scheduler reads it.
pub type Progress = Arc<AtomicU32>;

#[derive(Debug)]
struct Answer {
    endpoint: EndpointKey,
    claim: Claim,
    progress: Progress,
    is_streamed: bool,
    /// Both grow once the answer is longer than expected.
    kv: u64,
    expected_tokens: u64,
    /// What it has added to the endpoint's KV since it was placed.
    growth: u64,
    placed: f64,
    /// How long its prefill took on a P.
    early_seconds: f64,
    /// The tokens that its D has to fetch from that P.
    moved_tokens: u32,
    began: f64,
    /// Its entry in its endpoint's slack, if it has one.
    slack: Option<f64>,
    /// When it was last seen to have new tokens, and how many it had. Absent until it begins.
    last_seen: Option<(f64, u32)>,
}

/// The tokens by which a tenant's answer was longer than it has been charged for.
#[derive(Debug)]
pub struct Correction {
    pub base_model: BaseModelId,
    pub tenant: TenantId,
    pub tokens: f64,
}

#[derive(Debug, Default)]
pub struct Answers {
    /// By the request's serial number.
    running: FxHashMap<u64, Answer>,
    /// For the queue to take.
    pub corrections: Vec<Correction>,
    /// Recent answers' real and expected tokens. Clients set limits far above what they get.
    lengths: (f64, f64),
}

impl Answers {
    pub fn add(
        &mut self,
        loads: &mut Loads,
        endpoint: EndpointKey,
        demand: &Demand,
        claim: Claim,
        now: f64,
    ) -> Progress {
        let (kv, decode) = (demand.expected_kv(), &mut loads[endpoint].decode);
        let holding = decode.holdings.entry(claim.key.tenant).or_default();
        holding.requests += 1;
        holding.kv += kv;
        holding.limit = claim.limit;
        decode.starting_kv += kv * u64::from(demand.streaming);
        let progress = Progress::default();
        let answer = Answer {
            endpoint,
            claim,
            progress: progress.clone(),
            is_streamed: demand.streaming,
            kv,
            expected_tokens: demand.expected_output(),
            growth: 0,
            placed: now,
            early_seconds: 0.0,
            moved_tokens: 0,
            began: now,
            slack: None,
            last_seen: None,
        };
        self.running.insert(claim.key.serial, answer);
        progress
    }

    /// The length that an answer will probably have, given the `expected` one.
    pub fn likely_tokens(&self, expected: u64) -> f64 {
        expected as f64 * self.used_share()
    }

    fn used_share(&self) -> f64 {
        let (real, of) = self.lengths;
        if of > 0.0 { real / of } else { 1.0 }
    }

    pub fn prefilled_elsewhere(&mut self, serial: u64, moved_tokens: u32, now: f64) {
        if let Some(answer) = self.running.get_mut(&serial) {
            (answer.early_seconds, answer.moved_tokens) = (now - answer.placed, moved_tokens);
        }
    }

    /// Its first token has come.
    pub fn begin(&mut self, loads: &mut Loads, serial: u64, now: f64) {
        if let Some(answer) = self.running.get_mut(&serial)
            && answer.is_streamed
            && answer.last_seen.is_none()
        {
            answer.last_seen = Some((now, answer.progress.load(Relaxed).max(1)));
            answer.began = now;
            let decode = &mut loads[answer.endpoint].decode;
            if answer.moved_tokens > 0 {
                let seconds = now - answer.placed - answer.early_seconds;
                let work = handoff_work(answer.moved_tokens);
                decode.learned.handoff_speed.add_sample(work, seconds);
            }
            decode.starting_kv -= answer.kv;
            decode.answering_kv += answer.kv;
            decode.learned.answers_begun += 1;
        }
    }

    /// Returns the KV by which the answer grew. `counted` is its length by the engine's count.
    pub fn end(
        &mut self,
        loads: &mut Loads,
        serial: u64,
        has_served: bool,
        counted: Option<u32>,
        now: f64,
    ) -> u64 {
        let Some(answer) = self.running.remove(&serial) else {
            return 0;
        };
        let (tenant, decode) = (answer.claim.key.tenant, &mut loads[answer.endpoint].decode);
        match answer.last_seen {
            Some(_) => decode.answering_kv -= answer.kv,
            None => decode.starting_kv -= answer.kv * u64::from(answer.is_streamed),
        }
        if let Some(slack) = answer.slack {
            decode.slack.remove(slack);
        }
        if has_served {
            decode.learned.answers_begun += u64::from(answer.last_seen.is_none());
            decode.note_reservation(answer.kv, answer.early_seconds, now - answer.placed);
        }
        if let Some(holding) = decode.holdings.get_mut(&tenant) {
            holding.requests -= 1;
            holding.kv -= answer.kv;
            if holding.requests == 0 {
                decode.holdings.remove(&tenant);
            }
        }
        if let Some(tokens) = counted.or(answer.last_seen.map(|_| answer.progress.load(Relaxed))) {
            let excess = f64::from(tokens) - answer.expected_tokens as f64;
            self.corrections.extend(answer.correction(excess));
            if has_served {
                const KEEP: f64 = 1.0 - 1.0 / 256.0;
                let (real, of) = self.lengths;
                let expected = (answer.expected_tokens - answer.growth) as f64;
                self.lengths = (real * KEEP + f64::from(tokens), of * KEEP + expected);
            }
        }
        answer.growth
    }

    /// Reads every stream's progress: long answers grow, and endpoints learn their token gap.
    pub fn follow_progress(&mut self, loads: &mut Loads, registry: &mut Registry, now: f64) {
        let mut samples: FxHashMap<EndpointKey, (f64, f64)> = FxHashMap::default();
        for answer in self.running.values_mut() {
            let tokens = answer.progress.load(Relaxed);
            let Some((then, before)) = answer.last_seen.filter(|&(_, before)| tokens > before)
            else {
                continue;
            };
            answer.last_seen = Some((now, tokens));
            // A prefill stalls the answers beside it, which says nothing of their KV's cost.
            if !loads[answer.endpoint].backlog.has_run_since(then) {
                let (new_tokens, seconds) = samples.entry(answer.endpoint).or_default();
                *new_tokens += f64::from(tokens - before);
                *seconds += now - then;
            }

            if let growth @ 1.. = u64::from(tokens).saturating_sub(answer.expected_tokens) {
                answer.grow(growth, loads, registry);
                self.corrections.extend(answer.correction(growth as f64));
            }
        }
        for (&endpoint, &(tokens, seconds)) in &samples {
            let load = &mut loads[endpoint];
            let kv = load.decode.answering_kv.saturating_add(load.peers.kv);
            let gap = &mut load.decode.learned.gap;
            gap.add_sample(kv as f64, tokens, seconds);
        }
        if !samples.is_empty() {
            compare_gaps(loads);
        }
    }

    /// Notes how long a new answer can be stalled.
    pub fn add_slack(&mut self, loads: &mut Loads, serial: u64, target_gap: f64, now: f64) {
        let used_share = self.used_share();
        if let Some(answer) = self.running.get_mut(&serial) {
            let slack = answer.measure_slack(loads, used_share, target_gap, now);
            loads[answer.endpoint].decode.slack.add(slack);
        }
    }

    /// Works out afresh how long each answer can be stalled.
    pub fn measure_slack(&mut self, loads: &mut Loads, target_gap: f64, now: f64) {
        let used_share = self.used_share();
        let mut slacks = Vec::from_iter(self.running.values_mut().map(|answer| {
            let slack = answer.measure_slack(loads, used_share, target_gap, now);
            (answer.endpoint, slack)
        }));
        slacks.sort_unstable_by(|one, other| one.1.total_cmp(&other.1));
        loads.iter_mut().for_each(|load| load.decode.slack.clear());
        for (endpoint, slack) in slacks {
            loads[endpoint].decode.slack.add(slack);
        }
    }
}

impl Answer {
    /// What its tokens so far have earned, and what those to come will. An unknown gap is taken to
    /// be half the target.
    fn measure_slack(&mut self, loads: &Loads, used_share: f64, target_gap: f64, now: f64) -> f64 {
        let decode = &loads[self.endpoint].decode;
        let gap = decode.likely_gap(decode.answering_kv + decode.starting_kv, target_gap);
        let (elapsed, tokens) = (self.last_seen).map_or((0.0, 0.0), |(_, tokens)| {
            (now - self.began, f64::from(tokens))
        });
        let to_come = (self.expected_tokens as f64 * used_share - tokens).max(0.0);
        let to_earn = to_come * (target_gap - gap);
        *self.slack.insert(tokens * target_gap - elapsed + to_earn)
    }

    fn grow(&mut self, tokens: u64, loads: &mut Loads, registry: &mut Registry) {
        self.kv += tokens;
        self.expected_tokens += tokens;
        self.growth += tokens;
        registry.change_load(self.endpoint, |load| load.kv += tokens);
        let decode = &mut loads[self.endpoint].decode;
        decode.answering_kv += tokens;
        if let Some(holding) = decode.holdings.get_mut(&self.claim.key.tenant) {
            holding.kv += tokens;
        }
    }

    fn correction(&self, tokens: f64) -> Option<Correction> {
        (self.claim.is_contested() && tokens != 0.0).then_some(Correction {
            base_model: self.claim.base_model,
            tenant: self.claim.key.tenant,
            tokens,
        })
    }
}

/// Compares each D with the others of its base model.
fn compare_gaps(loads: &mut Loads) {
    let mut usual: BTreeMap<BaseModelId, TokenGap> = BTreeMap::new();
    for load in loads.iter().filter(|load| load.target.role == Role::Decode) {
        let gap = load.decode.learned.gap;
        usual.entry(load.base_model).or_default().merge(gap);
    }
    for load in loads.iter_mut() {
        let learned = &mut load.decode.learned;
        learned.usual_gap = usual.get(&load.base_model).copied().unwrap_or_default();
        if load.target.role == Role::Decode {
            learned.slowness = Some(learned.gap.slowness(learned.usual_gap));
        }
    }
}
