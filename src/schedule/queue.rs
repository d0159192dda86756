//! Requests that wait for a place, and the order in which they get one.
//!
//! Each waits in the line of one endpoint, its *home*, where nobody of a later rank may pass it.
//! The home is not binding: the choice is made afresh when the request's turn comes, and the first
//! few of each model look around whenever room opens anywhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use tokio::sync::oneshot;

use super::{
    Demand, Placement, QueueConfig, Refusal,
    claim::Grant,
    ledger::Ledger,
    pace::{Rate, prefill_work},
    select::Decision,
    station::Need,
};
use crate::fleet::EndpointKey;

/// A request yields to later ones for this many times its own prefill time.
const PATIENCE: f64 = 10.0;
/// Sizes are rounded down to this much work, so that similar requests keep their order.
const SIZE_STEP: f64 = 256.0;
/// Tokens per second, for ordering alone, until a speed has been learned.
const ASSUMED_SPEED: f64 = 10_000.0;
/// One pass gives up on a model after scoring about this many endpoints in vain.
const SCORINGS_PER_PASS: usize = 512;
/// Windows also open as time passes, which is checked no more often than this.
const RECHECK_SECONDS: f64 = 0.001;

/// A request's place in the order. Less goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    priority: i64,
    /// When it stops yielding to new arrivals.
    due_micros: u64,
    serial: u64,
}

impl Rank {
    pub fn is_due(self, now: f64) -> bool {
        self.due_micros as f64 <= now * 1e6
    }
}

type Answer = Result<Placement, Refusal>;

struct Waiter {
    demand: Demand,
    home: EndpointKey,
    reply: oneshot::Sender<Answer>,
}

pub(super) enum Entrance {
    Granted(Grant),
    Queued(Rank, oneshot::Receiver<Answer>),
}

pub(super) struct Queue {
    pub config: QueueConfig,
    waiters: BTreeMap<Rank, Waiter>,
    by_model: BTreeMap<Arc<str>, BTreeSet<Rank>>,
    last_pass: f64,
    /// Answers to deliver once the lock is released.
    pub answered: Vec<(oneshot::Sender<Answer>, Result<Grant, Refusal>)>,
}

impl Queue {
    pub fn new(config: QueueConfig) -> Self {
        Self {
            config,
            waiters: BTreeMap::new(),
            by_model: BTreeMap::new(),
            last_pass: 0.0,
            answered: Vec::new(),
        }
    }

    pub fn depth(&self, model: &str) -> usize {
        self.by_model.get(model).map_or(0, BTreeSet::len)
    }

    fn next_of(&self, model: &str, after: Bound<Rank>) -> Option<Rank> {
        self.by_model
            .get(model)?
            .range((after, Bound::Unbounded))
            .next()
            .copied()
    }
}

impl Ledger {
    pub(super) fn submit(&mut self, demand: &Demand) -> Result<Entrance, Refusal> {
        self.look_up(&demand.prompt);
        let rank = self.rank(demand);
        match self.select(demand, rank)? {
            Decision::Go(choice) => Ok(Entrance::Granted(self.grant(demand, choice))),
            Decision::WaitFor(..) if self.queue.waiters.len() >= self.queue.config.max_requests => {
                Err(Refusal::QueueFull)
            }
            Decision::WaitFor(home, need) => {
                let (reply, answer) = oneshot::channel();
                self.enqueue(
                    rank,
                    Waiter {
                        demand: demand.clone(),
                        home,
                        reply,
                    },
                    need,
                );
                Ok(Entrance::Queued(rank, answer))
            }
        }
    }

    pub(super) fn leave(&mut self, rank: Rank) {
        self.may_have_room |= self.dequeue(rank).is_some();
    }

    /// After the fleet has changed: finds new homes, and refuses those that can no longer be served.
    pub(super) fn rehome(&mut self, mut homeless: Vec<Rank>) {
        for (model, ranks) in &self.queue.by_model {
            if self.pools.runnable(Some(model)).is_err() {
                homeless.extend(ranks);
            }
        }
        homeless.sort_unstable();
        for rank in homeless {
            self.reconsider(rank);
        }
    }

    /// Places whoever can go now. The work that is done in vain is bounded, whatever the depth.
    pub(super) fn run_queue(&mut self) {
        let is_time = std::mem::take(&mut self.may_have_room)
            || self.now - self.queue.last_pass >= RECHECK_SECONDS;
        if self.queue.waiters.is_empty() || !is_time {
            return;
        }
        self.queue.last_pass = self.now;
        let tries = (SCORINGS_PER_PASS / self.stations.0.len().max(1)).clamp(1, 16);

        for model in Vec::from_iter(self.queue.by_model.keys().cloned()) {
            let (mut after, mut left) = (Bound::Unbounded, tries);
            while left > 0
                && let Some(rank) = self.queue.next_of(&model, after)
            {
                left -= usize::from(self.reconsider(rank).is_some());
                after = Bound::Excluded(rank);
            }
        }

        let mut moves_left = tries;
        for slot in 0..self.stations.0.len() {
            while let Some(rank) = self.ready_waiter(slot) {
                match self.reconsider(rank) {
                    None => {}
                    Some(home) if home.slot() != slot && moves_left > 0 => moves_left -= 1,
                    Some(_) => break,
                }
            }
        }
    }

    /// The first in an endpoint's line, if the endpoint would take it now.
    fn ready_waiter(&self, slot: usize) -> Option<Rank> {
        let station = self.stations.0[slot].as_ref()?;
        let (rank, need) = station.first_waiter()?;
        self.admits(station, need, rank).then_some(rank)
    }

    /// Chooses afresh for a waiter. Returns its home if it still waits.
    fn reconsider(&mut self, rank: Rank) -> Option<EndpointKey> {
        let waiter = self.queue.waiters.get(&rank)?;
        self.index.look_up(
            waiter.demand.prompt.fingerprint.as_deref(),
            &mut self.matches,
        );
        let choice = match self.select(&waiter.demand, rank) {
            Ok(Decision::WaitFor(home, need)) => {
                let left = std::mem::replace(&mut self.queue.waiters.get_mut(&rank)?.home, home);
                self.leave_line(left, rank);
                self.stations[home].add_waiter(rank, need);
                return Some(home);
            }
            Ok(Decision::Go(choice)) => Ok(choice),
            Err(refusal) => Err(refusal),
        };
        let waiter = self.dequeue(rank)?;
        let answer = choice.map(|choice| self.grant(&waiter.demand, choice));
        self.queue.answered.push((waiter.reply, answer));
        None
    }

    /// Arrival plus size, so that short prompts pass long ones but only for so long.
    fn rank(&mut self, demand: &Demand) -> Rank {
        let work = prefill_work(demand.prompt.tokens(), self.matches.longest);
        let speed = self
            .pools
            .get(&demand.model)
            .map(|pool| pool.pace.get())
            .and_then(Rate::speed);
        let seconds = (work / SIZE_STEP).floor() * SIZE_STEP / speed.unwrap_or(ASSUMED_SPEED);
        let yields_for = (PATIENCE * seconds).min(self.queue.config.max_wait.as_secs_f64() / 2.0);
        Rank {
            priority: if self.settings.priority_routing {
                demand.priority
            } else {
                0
            },
            due_micros: ((self.seconds_at(demand.arrived) + yields_for) * 1e6) as u64,
            serial: self.next_serial(),
        }
    }

    fn enqueue(&mut self, rank: Rank, waiter: Waiter, need: Need) {
        self.stations[waiter.home].add_waiter(rank, need);
        self.queue
            .by_model
            .entry(waiter.demand.model.clone())
            .or_default()
            .insert(rank);
        self.queue.waiters.insert(rank, waiter);
    }

    fn dequeue(&mut self, rank: Rank) -> Option<Waiter> {
        let waiter = self.queue.waiters.remove(&rank)?;
        self.leave_line(waiter.home, rank);
        let ranks = self.queue.by_model.get_mut(&waiter.demand.model)?;
        ranks.remove(&rank);
        if ranks.is_empty() {
            self.queue.by_model.remove(&waiter.demand.model);
        }
        Some(waiter)
    }

    fn leave_line(&mut self, home: EndpointKey, rank: Rank) {
        if let Some(station) = self.stations.get_mut(home) {
            station.remove_waiter(rank);
        }
    }
}
