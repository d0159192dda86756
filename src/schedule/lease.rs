//! The owned handle on an allocated workload.

use std::{mem, sync::Arc};

use super::{Scheduler, ledger::Claim};
use crate::{
    fleet::{Target, Verdict},
    protocol::Usage,
};

#[derive(Debug)]
#[must_use = "dropping a lease releases its workload"]
pub struct Lease {
    scheduler: Scheduler,
    claim: Claim,
    verdict: Option<Verdict>,
}

impl Lease {
    pub(super) fn new(scheduler: &Scheduler, claim: Claim) -> Self {
        Self {
            scheduler: scheduler.clone(),
            claim,
            verdict: None,
        }
    }

    pub fn target(&self) -> &Arc<Target> {
        &self.claim.target
    }

    /// Prefill has ended: releases the prompt's share of `tokens`.
    pub fn prefilled(&mut self, _usage: Usage) {
        let tokens = mem::take(&mut self.claim.prompt);
        self.scheduler.update(|registry, _| {
            registry.change_load(self.claim.target.key, |load| load.tokens -= tokens)
        });
    }

    /// Releases the rest, and reports what the leg showed of its endpoint.
    pub fn finish(mut self, verdict: Option<Verdict>, _usage: Usage) {
        self.verdict = verdict;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let claim = &self.claim;
        self.scheduler.update(|registry, now| {
            if let Some(verdict) = self.verdict {
                registry.report(claim.target.key, verdict, now);
            }
            registry.change_load(claim.target.key, |load| {
                load.requests -= 1;
                load.tokens -= claim.prompt + claim.output;
                load.kv -= claim.kv;
            });
        });
    }
}
