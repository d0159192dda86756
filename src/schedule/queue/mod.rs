//! Requests that wait for a place: when they get one, and when they are refused.
//!
//! Each waits in the line of one endpoint, where no request with a later key may pass it. That
//! endpoint is not binding: the choice is made afresh when the request's turn comes, and the first
//! few of each base model look around whenever room opens anywhere.

mod account;
mod fair;
mod lane;
mod waiters;

use std::{mem, sync::Arc, time::Duration};

use smallvec::SmallVec;
use tokio::sync::oneshot;

use self::waiters::{Reply, Waiter, Waiters};
use super::{
    allocation::Grant,
    config::QueueConfig,
    demand::{Claim, Demand, Refusal},
    load::speed::prefill_work,
    order::{BaseModelId, QueueKey, due_micros, latest_start_micros},
    prefix::matches::Matches,
    select::{
        request::{Choice, Decision, Scope, select},
        room::{has_room, next_in_line},
        shortlist::LONGEST_WHOLE_LIST,
    },
    settings::Split,
    sizing::traffic::Traffic,
    state::SchedulerState,
};
use crate::fleet::EndpointKey;

/// One pass gives up on a base model after scoring about this many endpoints in vain.
const SCORINGS_PER_PASS: usize = 256;
const FEWEST_TRIES: usize = 3;
const MOST_TRIES: usize = 16;
/// The lines of a large fleet that one pass looks at in turn, for room that time has opened.
const LINES_PER_PASS: usize = 4;
/// Room also opens as time passes, which is checked no more often than this.
const RECHECK_SECONDS: f64 = 0.001;

pub type Verdict = Result<Grant, Refusal>;

pub enum Submitted {
    Granted(Grant),
    Queued(u64, oneshot::Receiver<Verdict>),
}

#[derive(Default)]
pub struct Queue {
    pub config: QueueConfig,
    waiters: Waiters,
    last_serial: u64,
    last_pass: f64,
    /// Where a large fleet's lines were last looked at, in turn.
    next_slot: usize,
    /// To deliver once the lock is released.
    pub verdicts: Vec<(Reply, Verdict)>,
}

impl Queue {
    pub fn new(config: QueueConfig) -> Self {
        Self {
            config,
            ..Self::default()
        }
    }

    pub fn depths(&self) -> Vec<(Arc<str>, usize)> {
        Vec::from_iter(self.waiters.depths.clone())
    }

    /// Selects and allocates, or else queues the request.
    pub fn submit(
        &mut self,
        state: &mut SchedulerState,
        demand: &Demand,
    ) -> Result<Submitted, Refusal> {
        let matches = demand.prompt.matches_in(&state.affinity.index);
        let work = prefill_work(demand.prompt.tokens(), matches.longest);
        let (claim, late_micros) = self.next_claim(state, demand, work);
        // A request that cannot wait has no later chance to see the rest of the fleet.
        let scope = match self.config.max_requests {
            0 => Scope::Whole,
            _ => Scope::Shortlist(None),
        };
        let decision = select(state, demand, &matches, claim, scope)?;
        let output = state.answers.likely_tokens(demand.expected_output());
        let traffic = Traffic::of(work, demand.expected_kv() as f64, output);
        state
            .sizing
            .offer(claim.base_model, traffic, state.time.now);
        let (waits_for, needed) = match decision {
            Decision::Go(choice) => {
                let grant = self.grant(state, demand, &matches, choice, claim);
                return Ok(Submitted::Granted(grant));
            }
            Decision::WaitFor(endpoint, needed) => (endpoint, needed),
        };
        let (reply, verdict) = oneshot::channel();
        let waiter = Waiter {
            demand: demand.clone(),
            claim,
            work,
            queued: state.time.now,
            late_micros,
            waits_for,
            needed,
            reply,
        };
        self.waiters.add(state, waiter);
        match self
            .hopeless(state, claim.key.serial)
            .or_else(|| self.surplus(state, claim))
        {
            Some((serial, refusal)) if serial == claim.key.serial => {
                self.waiters.remove(state, serial);
                return Err(refusal);
            }
            Some((serial, refusal)) => self.refuse(state, serial, refusal),
            None => {}
        }
        Ok(Submitted::Queued(claim.key.serial, verdict))
    }

    pub fn leave(&mut self, state: &mut SchedulerState, serial: u64) {
        state.openings.is_news |= self.waiters.remove(state, serial).is_some();
    }

    /// How long those who wait alongside a request need to be placed, at their recent pace. None of
    /// them is still there after `max_wait`.
    pub fn retry_after(&self, serial: u64, now: f64) -> Duration {
        let (waiter, max_wait) = (self.waiters.by_serial.get(&serial), self.max_wait());
        let lane = waiter.and_then(|waiter| self.waiters.lane(waiter.claim));
        let seconds = lane.map_or(0.0, |lane| lane.seconds_for(lane.work(), now, max_wait));
        Duration::try_from_secs_f64(seconds.min(max_wait)).unwrap_or_default()
    }

    /// After the fleet has changed: finds the `displaced` other endpoints, and refuses the requests
    /// that can no longer be served.
    pub fn reassign(&mut self, state: &mut SchedulerState, mut displaced: Vec<u64>) {
        let is_down = |model: &Arc<str>| state.models.runnable(Some(model)).is_err();
        if self.waiters.depths.keys().any(is_down) {
            let all = self.waiters.by_serial.iter();
            let stranded = all.filter(|(_, waiter)| is_down(&waiter.demand.model));
            displaced.extend(stranded.map(|(serial, _)| serial));
        }
        displaced.sort_by_cached_key(|serial| {
            let waiter = self.waiters.by_serial.get(serial)?;
            Some(self.waiters.claim(waiter, state.time.now).key)
        });
        for serial in displaced {
            self.reconsider(state, serial);
        }
    }

    /// For a change that opens no room, and so should not pay for a pass.
    pub fn postpone_recheck(&mut self, now: f64) {
        self.last_pass = now;
    }

    pub fn forget_idle_tenants(&mut self, now: f64) {
        let (max_wait, queues) = (self.max_wait(), &mut self.waiters.by_base_model);
        queues.retain(|_, queue| queue.forget_idle(now, max_wait));
    }

    /// Places whoever can go now. The work that is done in vain is bounded, whatever the number of
    /// requests, tenants and adapters.
    pub fn run(&mut self, state: &mut SchedulerState) {
        for correction in state.answers.corrections.drain(..) {
            if let Some(queue) = self.waiters.by_base_model.get_mut(&correction.base_model) {
                queue.correct(&mut state.loads, correction.tenant, correction.tokens);
            }
        }
        let is_time = mem::take(&mut state.openings.is_news)
            || state.time.now - self.last_pass >= RECHECK_SECONDS;
        if !self.waiters.by_serial.is_empty() && is_time {
            self.pass(state);
        }
        state.openings.anywhere = false;
    }

    fn pass(&mut self, state: &mut SchedulerState) {
        self.last_pass = state.time.now;
        self.demote_the_late(state);

        let tries =
            (SCORINGS_PER_PASS / state.loads.0.len().max(1)).clamp(FEWEST_TRIES, MOST_TRIES);
        let queues = self.waiters.by_base_model.iter();
        let busy = queues.filter_map(|(&id, queue)| (queue.waiting > 0).then_some(id));
        for base_model in SmallVec::<[_; 4]>::from_iter(busy) {
            self.look_around(state, base_model, tries);
        }
        self.advance_lines(state, tries);
    }

    fn demote_the_late(&mut self, state: &mut SchedulerState) {
        while let Some(serial) = self.waiters.newly_late(state.time.now)
            && let Some(mut waiter) = self.waiters.remove(state, serial)
        {
            (waiter.claim.key.is_late, waiter.late_micros) = (true, None);
            self.waiters.add(state, waiter);
            if let Some((serial, refusal)) = self.hopeless(state, serial) {
                self.refuse(state, serial, refusal);
            }
        }
    }

    /// Lets the first requests choose afresh, until `tries` of them still have to wait.
    fn look_around(&mut self, state: &mut SchedulerState, base_model: BaseModelId, tries: usize) {
        let mut tried = SmallVec::<[u64; MOST_TRIES]>::new();
        while tried.len() < tries {
            let front = self.waiters.by_base_model[&base_model].line.front(tries);
            let Some(serial) = front.map(|key| key.serial).find(|one| !tried.contains(one)) else {
                return;
            };
            if !looks_everywhere(state) && self.suits_latest_opening(state, serial) == Some(false) {
                tried.push(serial);
                continue;
            }
            tried.extend(self.reconsider(state, serial).map(|_| serial));
        }
    }

    /// Gives each endpoint's room to the first in its line. Only `moves` of them may prefer another.
    fn advance_lines(&mut self, state: &mut SchedulerState, mut moves: usize) {
        for slot in self.slots_to_advance(state) {
            while let Some(load) = &state.loads.0[slot]
                && let Some((key, needed)) = next_in_line(state, load)
                && has_room(state, load, needed, key)
            {
                match self.reconsider(state, key.serial) {
                    None => {}
                    Some(other) if other.slot() != slot && moves > 0 => moves -= 1,
                    Some(_) => break,
                }
            }
        }
    }

    fn slots_to_advance(
        &mut self,
        state: &SchedulerState,
    ) -> SmallVec<[usize; LONGEST_WHOLE_LIST]> {
        let count = state.loads.0.len();
        if looks_everywhere(state) {
            return (0..count).collect();
        }
        self.next_slot = (self.next_slot + LINES_PER_PASS) % count;
        let in_turn = (0..LINES_PER_PASS).map(|step| (self.next_slot + step) % count);
        state.openings.latest().take(1).chain(in_turn).collect()
    }

    /// Whether the endpoint whose load has just fallen has the kind of room that a waiter lacks.
    fn suits_latest_opening(&self, state: &SchedulerState, serial: u64) -> Option<bool> {
        let waiter = self.waiters.by_serial.get(&serial)?;
        let opened = state.loads.0[state.openings.latest().next()?].as_ref()?;
        let awaited = state.loads.0[waiter.waits_for.slot()].as_ref()?;
        let is_other_side = opened.target.role.opposite() == Some(awaited.target.role)
            && state.settings.prefill_decode_split == Split::Always;
        let key = self.waiters.claim(waiter, state.time.now).key;
        Some(!is_other_side && has_room(state, opened, waiter.needed, key))
    }

    /// Chooses afresh for a waiter. If it still has to wait, returns the endpoint that it waits for.
    fn reconsider(&mut self, state: &mut SchedulerState, serial: u64) -> Option<EndpointKey> {
        let waiter = self.waiters.by_serial.get(&serial)?;
        let (claim, work) = (self.waiters.claim(waiter, state.time.now), waiter.work);
        let matches = waiter.demand.prompt.matches_in(&state.affinity.index);
        let scope = match state.openings.anywhere {
            true => Scope::Whole,
            false => Scope::Shortlist(Some(waiter.waits_for)),
        };
        match select(state, &waiter.demand, &matches, claim, scope) {
            Ok(Decision::WaitFor(endpoint, needed)) => {
                self.waiters.redirect(state, claim, endpoint, needed);
                return Some(endpoint);
            }
            Ok(Decision::Go(choice)) => {
                let max_wait = self.max_wait();
                if let Some(lane) = self.waiters.lane_mut(claim) {
                    lane.note_placed(work, state.time.now, max_wait);
                }
                let waiter = self.waiters.remove(state, serial)?;
                let grant = self.grant(state, &waiter.demand, &matches, choice, claim);
                self.verdicts.push((waiter.reply, Ok(grant)));
            }
            Err(refusal) => self.refuse(state, serial, refusal),
        }
        None
    }

    /// Also returns when the request becomes late, if that is still to come.
    fn next_claim(
        &mut self,
        state: &SchedulerState,
        demand: &Demand,
        work: f64,
    ) -> (Claim, Option<u64>) {
        let (now, arrived) = (state.time.now, state.time.seconds_at(demand.arrived));
        let model = state.models.get(&demand.model);
        let speed = model.and_then(|model| model.prefill_speed.per_second());
        let deadline = arrived + demand.ttft_target(state.targets.ttft).as_secs_f64();
        let has_deadline = state.settings.policy.rules().predicts_prefills;
        let late_micros = has_deadline.then(|| latest_start_micros(deadline, work, speed));
        let is_late = late_micros.is_some_and(|micros| micros as f64 <= now * 1e6);

        let (tenant, weight, max_wait) = (demand.tenant_id(), demand.weight(), self.max_wait());
        let base_model = model.map_or(0, |model| model.base_model);
        let queue = self.waiters.by_base_model.entry(base_model).or_default();
        queue.note_visit(tenant, weight, now, max_wait);
        self.last_serial += 1;
        let key = QueueKey {
            priority: demand.priority,
            virtual_time: queue.start_time(tenant, weight, demand.priority),
            is_late,
            due_micros: due_micros(arrived, work, speed, self.config.max_wait),
            serial: self.last_serial,
            tenant,
        };
        let claim = Claim {
            key,
            base_model,
            limit: queue.limit_for(tenant, weight, now),
        };
        (claim, late_micros.filter(|_| !is_late))
    }

    /// Allocates, and charges the tenant if others may be waiting for the same room.
    fn grant(
        &mut self,
        state: &mut SchedulerState,
        demand: &Demand,
        matches: &Matches,
        choice: Choice,
        claim: Claim,
    ) -> Grant {
        let grant = Grant::new(state, demand, matches, choice, claim);
        // Its work was counted as if it went to its longest match.
        let work_after = |cached| prefill_work(grant.prompt_tokens, cached);
        let missed = work_after(matches.at(choice.first.slot())) - work_after(matches.longest);
        if missed > 0.0 {
            let more = Traffic {
                work: missed,
                ..Traffic::default()
            };
            state.sizing.offer(claim.base_model, more, state.time.now);
        }
        if claim.is_contested()
            && let Some(queue) = self.waiters.by_base_model.get_mut(&claim.base_model)
            && queue.waiting > 0
        {
            let uncached = grant.prompt_tokens - grant.predicted_cached;
            let tokens = f64::from(uncached) + demand.expected_output() as f64;
            queue.open(claim.key.tenant, demand.weight(), claim.key.virtual_time);
            queue.charge(&mut state.loads, claim.key.tenant, tokens, state.time.now);
        }
        grant
    }

    /// Picks out a waiter if the work ahead of it will outlast its wait: at the engines' full
    /// speed, or at the pace of a lane that has stood for long.
    fn hopeless(&self, state: &SchedulerState, serial: u64) -> Option<(u64, Refusal)> {
        if !state.settings.policy.rules().predicts_prefills {
            return None;
        }
        let (now, max_wait) = (state.time.now, self.max_wait());
        let waiter = self.waiters.by_serial.get(&serial)?;
        let lane = self.waiters.lane(waiter.claim)?;
        let ahead = lane.work_before(waiter.claim.key)?;
        let seconds = match lane.is_standing(now, max_wait) {
            true => lane.seconds_for(ahead, now, max_wait),
            false => ahead / state.full_prefill_speed(&waiter.demand.model)?,
        };
        let retry_after = Duration::try_from_secs_f64(seconds.min(max_wait)).ok()?;
        (now + seconds > waiter.queued + max_wait)
            .then_some((serial, Refusal::WouldTimeOut { retry_after }))
    }

    /// Picks out the request to shed, if the `newcomer` has overfilled the queue.
    fn surplus(&self, state: &SchedulerState, newcomer: Claim) -> Option<(u64, Refusal)> {
        if self.waiters.by_serial.len() <= self.config.max_requests {
            return None;
        }
        let serial = self.waiters.least_wanted(newcomer)?;
        let retry_after = self.retry_after(serial, state.time.now);
        Some((serial, Refusal::QueueFull { retry_after }))
    }

    fn refuse(&mut self, state: &mut SchedulerState, serial: u64, refusal: Refusal) {
        if let Some(waiter) = self.waiters.remove(state, serial) {
            self.verdicts.push((waiter.reply, Err(refusal)));
        }
    }

    fn max_wait(&self) -> f64 {
        self.config.max_wait.as_secs_f64()
    }
}

/// In a large fleet, only a tick pays for that.
fn looks_everywhere(state: &SchedulerState) -> bool {
    state.loads.0.len() <= LONGEST_WHOLE_LIST || state.openings.anywhere
}
