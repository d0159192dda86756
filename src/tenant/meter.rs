//! One request's use of its tenant's quota: admitted, reserved by estimate, counted, and settled.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};
use tokio::time::sleep;

use super::{
    directory::Tenant,
    quota::{OverQuota, Quota, Room},
    terms::QuotaLimits,
};
use crate::protocol::{Samples, Usage};

/// A stream that outgrows its reservation reserves this much more at a time.
const TOP_UP: u64 = 256;
/// A request waits about this long for other replicas to report, and then looks again.
const PAUSE: Duration = Duration::from_millis(5);
/// After this long it takes contested room anyway.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The tokens that a request is expected to use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub prompt: u64,
    pub output: u64,
}

/// The tokens that a request has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settlement {
    pub prompt: u64,
    /// A part of `prompt`.
    pub cached: u64,
    pub output: u64,
}

/// What is known of one sequence.
#[derive(Clone, Copy, Default)]
struct Tally {
    counted: Usage,
    /// Set once an engine has been called.
    estimated_prompt: Option<u32>,
    has_answered: bool,
}

#[derive(Default)]
struct Reading {
    /// Empty until the request is known to use tokens, and again once it is settled.
    sequences: SmallVec<[Tally; 1]>,
    /// How many consecutive sequences are samples of one prompt, which counts once.
    per_prompt: usize,
    admitted: Option<Instant>,
    estimate: Estimate,
    /// What the quota has been charged so far, if the tenant's tokens are limited.
    reserved: Option<u64>,
}

impl Reading {
    fn prompts(&self) -> impl Iterator<Item = &[Tally]> {
        self.sequences.chunks(self.per_prompt.max(1))
    }

    /// An engine that answers without a count has read the prompt all the same.
    fn used(&self) -> Settlement {
        let mut used = Settlement::default();
        for samples in self.prompts() {
            let counted = samples.iter().find(|one| one.counted.prompt.is_some());
            if let Some(tally) = counted.or_else(|| samples.iter().find(|one| one.has_answered)) {
                let prompt = tally.counted.prompt.or(tally.estimated_prompt).unwrap_or(0);
                used.prompt += u64::from(prompt);
                used.cached += u64::from(tally.counted.cached.unwrap_or(0).min(prompt));
            }
            let outputs = samples.iter().filter_map(|one| one.counted.completion);
            used.output += outputs.map(u64::from).sum::<u64>();
        }
        used
    }

    /// Work that no engine has counted, and that would otherwise be a way around the quota: a prompt
    /// that its client abandoned, or an answer that is generated in the background.
    fn uncounted(&self, was_abandoned: bool) -> u64 {
        let is_unheard = |one: &Tally| one.counted.prompt.is_none() && !one.has_answered;
        let abandoned = self
            .prompts()
            .filter(|samples| was_abandoned && samples.iter().all(is_unheard));
        let prompts =
            abandoned.filter_map(|samples| samples.iter().find_map(|one| one.estimated_prompt));
        let lacks_output = |one: &&Tally| one.has_answered && one.counted.completion.is_none();
        let unread = self.sequences.iter().filter(lacks_output).count() as u64;
        let outputs = unread * self.estimate.output / self.sequences.len().max(1) as u64;
        prompts.map(u64::from).sum::<u64>() + outputs
    }
}

/// Sequences are numbered from 0. Whoever makes a meter must [settle](Self::settle) it.
pub struct Meter {
    pub tenant: Arc<Tenant>,
    reading: Mutex<Reading>,
}

impl Meter {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        let reading = Mutex::default();
        Self { tenant, reading }
    }

    /// Takes one of the tenant's `max_requests`. They are counted without a limit too, since a reload
    /// may set one.
    pub async fn admit(&self) -> Result<(), OverQuota> {
        if !self.tenant.is_alone {
            let start = |quota: &mut Quota, _| quota.start_request();
            self.take_room(Quota::room_for_request, start).await?;
            self.reading.lock().admitted = Some(now());
        }
        Ok(())
    }

    /// Starts counting the tokens of this many sequences, and reserves them if they are limited.
    pub async fn reserve(
        &self,
        sequences: usize,
        per_prompt: usize,
        estimate: impl FnOnce() -> Estimate,
    ) -> Result<(), OverQuota> {
        if let Some(limit) = self.tenant.terms.limits.tokens_per_minute {
            let estimate = estimate();
            // Output is only a guess, and must not shut the tenant out for minutes.
            let tokens = (estimate.prompt + estimate.output)
                .min(limit.get())
                .max(estimate.prompt);
            self.take_room(
                |quota, now| quota.room_for_tokens(tokens, now),
                |quota, now| quota.spend(tokens as i64, now),
            )
            .await?;
            let mut reading = self.reading.lock();
            (reading.estimate, reading.reserved) = (estimate, Some(tokens));
        }
        let mut reading = self.reading.lock();
        (reading.sequences, reading.per_prompt) =
            (smallvec![Tally::default(); sequences], per_prompt);
        Ok(())
    }

    /// Before any answer: the request is now these samples, or else one sequence.
    pub fn split_again(&self, samples: Option<&Samples>) {
        let (count, per_prompt) = samples.map_or((1, 1), |it| (it.sequences.len(), it.per_prompt));
        let mut reading = self.reading.lock();
        if !reading.sequences.is_empty() {
            (reading.sequences, reading.per_prompt) =
                (smallvec![Tally::default(); count], per_prompt);
        }
    }

    /// A burst that reaches every replica at once would pass each one's check. So the last of the
    /// room is taken a little at a time, with pauses in which the others' reports arrive.
    async fn take_room(
        &self,
        check: impl Fn(&mut Quota, Instant) -> Result<Room, OverQuota>,
        take: impl Fn(&mut Quota, Instant),
    ) -> Result<(), OverQuota> {
        let began = now();
        loop {
            {
                let (mut quota, now) = (self.tenant.account.quota.lock(), now());
                if check(&mut quota, now)? == Room::Certain || now - began >= LONGEST_WAIT {
                    take(&mut quota, now);
                    break;
                }
            }
            Box::pin(sleep(PAUSE.mul_f64(1.0 + fastrand::f64()))).await;
        }
        self.tell_replicas();
        Ok(())
    }

    fn tell_replicas(&self) {
        if self.tenant.terms.limits != QuotaLimits::default() {
            self.tenant.account.quota_changed.notify_one();
        }
    }

    /// An engine is called. The estimate for a continuation, whose prompt is longer, is ignored.
    pub fn called(&self, sequence: usize, estimated_prompt: u32) {
        if let Some(tally) = self.reading.lock().sequences.get_mut(sequence) {
            tally.estimated_prompt.get_or_insert(estimated_prompt);
        }
    }

    /// A P has counted the prompt. The count for a continuation is ignored.
    pub fn prefilled(&self, sequence: usize, usage: Usage) {
        if let Some(tally) = self.reading.lock().sequences.get_mut(sequence)
            && !tally.has_answered
        {
            (tally.counted.prompt, tally.counted.cached) = (usage.prompt, usage.cached);
        }
    }

    /// The counts of the whole answer so far. Each that is given replaces the one before.
    pub fn answered(&self, sequence: usize, usage: Usage) {
        let mut reading = self.reading.lock();
        let Some(tally) = reading.sequences.get_mut(sequence) else {
            return;
        };
        (tally.counted, tally.has_answered) = (usage.or(tally.counted), true);
        let Some(reserved) = reading.reserved else {
            return;
        };
        let used = reading.used();
        if let Some(excess @ 1..) = (used.prompt + used.output).checked_sub(reserved) {
            reading.reserved = Some(reserved + excess + TOP_UP);
            self.tenant
                .account
                .quota
                .lock()
                .spend((excess + TOP_UP) as i64, now());
            self.tell_replicas();
        }
    }

    /// Frees the request's place, and replaces its reservation by what it used. Later reports are ignored.
    pub fn settle(&self, was_abandoned: bool) -> Settlement {
        let reading = std::mem::take(&mut *self.reading.lock());
        let used = reading.used();
        if let Some(admitted) = reading.admitted {
            let (mut quota, now) = (self.tenant.account.quota.lock(), now());
            let was_served = reading.sequences.iter().any(|one| one.has_answered);
            quota.end_request(was_served.then(|| now - admitted));
            if let Some(reserved) = reading.reserved {
                let charge = used.prompt + used.output + reading.uncounted(was_abandoned);
                quota.spend(charge as i64 - reserved as i64, now);
            }
            drop(quota);
            self.tell_replicas();
        }
        used
    }
}

fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
