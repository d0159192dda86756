//! The allocation behind a lease: what it adds to an endpoint, and how each part is released.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    answers::Progress,
    demand::{Claim, Demand, Shape},
    load::speed::{BATCH, prefill_work},
    prefix::{
        affinity::SessionHome,
        entry::PrefixEntry,
        matches::{Confirmed, Matches},
    },
    prompt::{Composition, Prompt},
    select::{request::Choice, split::SplitReason},
    settings::Split,
    sizing::traffic::Traffic,
    state::SchedulerState,
};
use crate::{
    fleet::{EndpointKey, Target},
    protocol::{
        Protocol, Usage,
        kv_events::{EngineSession, SessionStamp},
    },
};

/// A placement whose allocations have yet to become leases, which may not exist under the lock.
#[derive(Debug)]
pub struct Grant {
    pub first: Box<Allocation>,
    pub decode: Option<(Box<Allocation>, Protocol)>,
    pub reason: &'static str,
    pub split_reason: SplitReason,
    pub prompt_tokens: u32,
    pub predicted_cached: u32,
    pub counted_cached: Option<u32>,
}

impl Grant {
    pub fn new(
        state: &mut SchedulerState,
        demand: &Demand,
        matches: &Matches,
        choice: Choice,
        claim: Claim,
    ) -> Self {
        let tokens = demand.prompt.tokens();
        let cached = matches.at(choice.first.slot()).min(tokens - 1);
        let confirmed = matches.confirmed_at(choice.first.slot());
        let held = (cached + confirmed.cost).min(tokens - 1);
        let output = demand.expected_output();
        let mut decode = choice.decode.map(|(key, protocol)| {
            let mut allocation = Allocation::new(state, key, 0, output, demand.expected_kv());
            allocation.prefill = Some(choice.first);
            (allocation, protocol)
        });
        let uncached = u64::from(tokens - cached);
        let own_output = if decode.is_some() { 0 } else { output };
        let kv = u64::from(tokens) + own_output;
        let mut first = Allocation::new(state, choice.first, uncached, own_output, kv);

        if demand.shape != Shape::OneLeg {
            first.hands_off = decode.is_some();
            first.serial = claim.key.serial;
            let answering = decode.as_mut().map_or(&mut first, |(decode, _)| decode);
            answering.add_answer(state, demand, claim);
            let answered = answering.target.key;
            first.unmeasured = Some((demand.model.clone(), demand.prompt.composition));
            let session_on = |leg: &Allocation| demand.session_ids.on(leg.target.dialect());
            first.record_prefix(state, &demand.prompt, session_on(&first), held);
            if let Some((decode, _)) = &mut decode {
                first.moved_tokens = tokens - matches.at(answered.slot()).min(tokens - 1);
                if state.settings.weighs_splits() && decode.target.serves_alone() {
                    let held = tokens - first.moved_tokens;
                    decode.record_prefix(state, &demand.prompt, session_on(decode), held);
                }
            } else if state.settings.prefill_decode_split == Split::Elastic {
                first.target = state.loads[choice.first].as_hybrid.clone();
            }
            let (load, work) = (&mut state.loads[choice.first], prefill_work(tokens, cached));
            first.work = work;
            if first.hands_off || demand.streaming {
                let id = load.backlog.start(work, state.time.now);
                first.timed = Some(TimedPrefill {
                    id,
                    tokens,
                    held,
                    confirmed,
                });
            }
            first.evicts_sessions = choice.evicts_sessions;
            load.evicting += usize::from(choice.evicts_sessions);
            let weight = (f64::from(tokens) / (64.0 * BATCH)).min(0.25);
            load.hit_share += (f64::from(cached) / f64::from(tokens) - load.hit_share) * weight;
            let is_relief = choice.split_reason.relieves_prefill();
            state.balances.note_prefill(load, work, is_relief);
            if let Some(session) = demand.session {
                let prefilled = choice.first;
                let home = SessionHome {
                    prefilled,
                    answered,
                };
                state.affinity.sessions.put(session, home);
            }
        }
        Self {
            first,
            decode,
            reason: choice.reason,
            split_reason: choice.split_reason,
            prompt_tokens: tokens,
            predicted_cached: held,
            counted_cached: confirmed.counted,
        }
    }
}

#[derive(Debug)]
pub struct Allocation {
    pub target: Arc<Target>,
    /// The part of the workload's `tokens` that goes when prefill ends.
    prompt_tokens: u64,
    output_tokens: u64,
    kv: u64,
    /// Whether the engine's work ends with the prefill.
    hands_off: bool,
    /// The request's number, by which its answer is known.
    serial: u64,
    /// Only for the leg that makes the answer.
    progress: Option<Progress>,
    awaits_first_token: bool,
    /// For a D, the P that it takes KV from.
    prefill: Option<EndpointKey>,
    /// For a P, the tokens that its D lacks.
    moved_tokens: u32,
    prefix: Option<PrefixEntry>,
    evicts_sessions: bool,
    /// Of its prefill, if it has one.
    work: f64,
    timed: Option<TimedPrefill>,
    /// The model and prompt whose real token count is still to be learned.
    unmeasured: Option<(Arc<str>, Composition)>,
}

impl Allocation {
    /// Adds the workload to the endpoint. [`Self::release`] must follow, once.
    pub fn new(
        state: &mut SchedulerState,
        key: EndpointKey,
        prompt_tokens: u64,
        output_tokens: u64,
        kv: u64,
    ) -> Box<Self> {
        state.registry.change_load(key, |load| {
            load.requests += 1;
            load.tokens += prompt_tokens + output_tokens;
            load.kv += kv;
        });
        Box::new(Self {
            target: state.loads[key].target.clone(),
            prompt_tokens,
            output_tokens,
            kv,
            hands_off: false,
            serial: 0,
            progress: None,
            awaits_first_token: false,
            prefill: None,
            moved_tokens: 0,
            prefix: None,
            evicts_sessions: false,
            work: 0.0,
            timed: None,
            unmeasured: None,
        })
    }

    fn add_answer(&mut self, state: &mut SchedulerState, demand: &Demand, claim: Claim) {
        let (key, now) = (self.target.key, state.time.now);
        self.progress = Some(state.answers.add(&mut state.loads, key, demand, claim, now));
        (self.serial, self.awaits_first_token) = (claim.key.serial, demand.streaming);
        if state.settings.weighs_splits() {
            let target_gap = state.targets.itl.as_secs_f64();
            (state.answers).add_slack(&mut state.loads, self.serial, target_gap, now);
        }
    }

    pub fn is_prefilling(&self) -> bool {
        self.prompt_tokens > 0 || self.awaits_first_token
    }

    pub fn add_progress(&mut self, tokens: u32) {
        if let Some(progress) = &self.progress {
            // There is one writer, which needs no atomic addition.
            progress.store(progress.load(Relaxed).saturating_add(tokens), Relaxed);
        }
    }

    pub fn record_prefix(
        &mut self,
        state: &mut SchedulerState,
        prompt: &Prompt,
        session: EngineSession,
        held: u32,
    ) {
        if let Some(fingerprint) = &prompt.fingerprint
            && let Some(endpoint) = state.registry.endpoint(self.target.key)
        {
            let (affinity, blocks, now) =
                (&mut state.affinity, &fingerprint.blocks, state.time.now);
            self.prefix = Some(PrefixEntry::new(
                affinity, endpoint, blocks, session, held, now,
            ));
        }
    }

    pub fn stamp(&self) -> Option<SessionStamp> {
        self.prefix.as_ref()?.stamp
    }

    /// Only for an allocation that [is prefilling](Self::is_prefilling).
    pub fn end_prefill(&mut self, state: &mut SchedulerState, usage: Usage) {
        let (key, now) = (self.target.key, state.time.now);
        if self.hands_off {
            state
                .answers
                .prefilled_elsewhere(self.serial, self.moved_tokens, now);
        } else if mem::take(&mut self.awaits_first_token) {
            state.answers.begin(&mut state.loads, self.serial, now);
        }
        let load = &mut state.loads[key];
        if let Some(timed) = self.timed.take() {
            let backlog = &mut load.backlog;
            if let Some((loaded, rest)) = timed.loaded_work()
                && let Some(took) = backlog.took(timed.id, loaded[0] + loaded[1], now)
            {
                (state.affinity.index).learn_tier_cost(key.slot(), loaded, took - rest);
            }
            backlog.complete(timed.id, timed.work(usage), now);
            if let Some((name, _)) = &self.unmeasured
                && let Some(model) = state.models.get_mut(name)
            {
                model.prefill_speed.move_towards(backlog.speed());
            }
        }
        load.evicting -= usize::from(mem::take(&mut self.evicts_sessions));
        load.handed_off += u64::from(self.hands_off);
        if let Some(prefix) = &mut self.prefix {
            prefix.computed(usage);
        }
        self.learn_token_rates(state, usage);
        let done = mem::take(&mut self.prompt_tokens);
        state.registry.change_load(key, |load| load.tokens -= done);
        state.openings.note(key.slot());
        state.openings.is_news |= done > 0 || !state.loads[key].line.is_empty();
    }

    /// Releases all that is left.
    pub fn release(&mut self, state: &mut SchedulerState, has_served: bool, usage: Usage) {
        let key = self.target.key;
        // An SGLang P's only signal is its answer.
        if has_served && self.hands_off && self.is_prefilling() {
            self.end_prefill(state, usage);
        }
        self.learn_token_rates(state, usage);
        self.end_prefix(state, has_served, usage);
        if self.progress.is_some() {
            let (loads, now) = (&mut state.loads, state.time.now);
            self.kv += state
                .answers
                .end(loads, self.serial, has_served, usage.completion, now);
        }
        let load = &mut state.loads[key];
        if let Some(timed) = self.timed {
            load.backlog.cancel(timed.id);
        }
        load.evicting -= usize::from(self.evicts_sessions);
        load.handed_off -= u64::from(self.hands_off && !self.is_prefilling());
        state.openings.note(key.slot());
        state.openings.is_news |=
            self.is_prefilling() || !load.line.is_empty() || state.settings.has_caps();
        if has_served {
            let streamed = self
                .progress
                .as_ref()
                .map(|progress| progress.load(Relaxed));
            let output = streamed.map_or(0, |tokens| usage.completion.unwrap_or(tokens));
            state.loads[key].served += Traffic::of(self.work, self.kv as f64, output.into());
            state.registry.served(key, self.prefill, state.time.instant);
        }
        state.registry.change_load(key, |load| {
            load.requests -= 1;
            load.tokens -= self.prompt_tokens + self.output_tokens;
            load.kv -= self.kv;
        });
    }

    fn end_prefix(&mut self, state: &mut SchedulerState, has_served: bool, usage: Usage) {
        let Some(mut prefix) = self.prefix.take() else {
            return;
        };
        if has_served {
            prefix.computed(usage);
        }
        if self.prefill.is_some() {
            prefix.ignore_cached();
        }
        let progress = self.progress.as_ref();
        let answer = progress.map(|progress| usage.completion.unwrap_or(progress.load(Relaxed)));
        let index = &mut state.affinity.index;
        if let Some(tokens) = answer.filter(|_| state.settings.weighs_splits()) {
            prefix.add_answer(index, tokens);
        }
        prefix.end(index, answer.unwrap_or(0), state.time.now);
    }

    fn learn_token_rates(&mut self, state: &mut SchedulerState, usage: Usage) {
        if let Some(actual @ 1..) = usage.prompt
            && let Some((name, composition)) = self.unmeasured.take()
            && let Some(model) = state.models.get_mut(&name)
        {
            model.token_rates = model.token_rates.corrected(composition, actual);
        }
    }
}

/// A prefill in its endpoint's backlog, with the sizes that were predicted for it.
#[derive(Clone, Copy, Debug)]
struct TimedPrefill {
    id: u64,
    tokens: u32,
    held: u32,
    confirmed: Confirmed,
}

impl TimedPrefill {
    /// Its work, with the engine's own word on the cached share if there is one.
    fn work(self, usage: Usage) -> f64 {
        let reported = usage.cached.zip(usage.prompt).and_then(|(cached, prompt)| {
            (u64::from(cached.min(prompt)) * u64::from(self.tokens)).checked_div(prompt.into())
        });
        let held = reported.map_or(self.held, |cached| cached as u32);
        prefill_work(self.tokens, held.saturating_sub(self.confirmed.cost))
    }

    /// If it loads from lower tiers: the work that each of them saves, and the work that is left.
    fn loaded_work(self) -> Option<([f64; 2], f64)> {
        let [host, disk] = Some(self.confirmed.offloaded).filter(|&tokens| tokens != [0; 2])?;
        let without = |tokens: u32| prefill_work(self.tokens, self.held.saturating_sub(tokens));
        let saved = [
            without(host + disk) - without(disk),
            without(disk) - without(0),
        ];
        Some((saved, without(0)))
    }
}
