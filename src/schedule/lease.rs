//! The owned handles: a lease on an allocated workload, and a ticket for a place in the queue.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::sync::oneshot;

use super::{
    Legs, Placement, Refusal, Scheduler,
    claim::{Claim, Grant},
    queue::Rank,
};
use crate::{
    fleet::{Target, Verdict},
    protocol::Usage,
};

/// One leg's hold on its endpoint. Dropping it releases whatever is left.
#[derive(Debug)]
#[must_use = "dropping a lease releases its workload"]
pub struct Lease {
    scheduler: Scheduler,
    claim: Box<Claim>,
    verdict: Option<Verdict>,
    usage: Usage,
}

impl Lease {
    pub(super) fn new(scheduler: &Scheduler, claim: Box<Claim>) -> Self {
        Self {
            scheduler: scheduler.clone(),
            claim,
            verdict: None,
            usage: Usage::default(),
        }
    }

    pub fn target(&self) -> &Arc<Target> {
        &self.claim.target
    }

    /// Prefill has ended: releases the prompt's share of `tokens`, and learns from the time that it
    /// took. A lease that ends unserved before this withdraws its prefix from the index.
    pub fn prefilled(&mut self, usage: Usage) {
        if self.claim.is_prefilling() {
            self.scheduler
                .change(|ledger| ledger.end_prefill(&mut self.claim, usage));
        }
    }

    /// Releases the rest, and reports what the leg showed of its endpoint.
    pub fn finish(mut self, verdict: Option<Verdict>, usage: Usage) {
        (self.verdict, self.usage) = (verdict, usage);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.scheduler
            .change(|ledger| ledger.release(&mut self.claim, self.verdict, self.usage));
    }
}

impl Placement {
    pub(super) fn new(scheduler: &Scheduler, grant: Grant) -> Self {
        let first = Lease::new(scheduler, grant.first);
        Self {
            legs: match grant.decode {
                Some((claim, protocol)) => Legs::Pair {
                    prefill: first,
                    decode: Lease::new(scheduler, claim),
                    protocol,
                },
                None => Legs::Alone(first),
            },
            reason: grant.reason,
            prompt_tokens: grant.prompt_tokens,
            predicted_cached: grant.predicted_cached,
        }
    }
}

/// A place in the queue, which resolves when the request is placed. Dropping it leaves the queue.
#[derive(Debug)]
#[must_use = "dropping a ticket leaves the queue"]
pub struct Ticket {
    pub(super) scheduler: Scheduler,
    /// Absent once answered.
    pub(super) rank: Option<Rank>,
    pub(super) answer: oneshot::Receiver<Result<Placement, Refusal>>,
}

impl Future for Ticket {
    type Output = Result<Placement, Refusal>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(Pin::new(&mut self.answer).poll(context));
        self.rank = None;
        Poll::Ready(answer.unwrap_or(Err(Refusal::NoInstances)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(rank) = self.rank {
            self.scheduler.change(|ledger| ledger.leave(rank));
        }
    }
}
