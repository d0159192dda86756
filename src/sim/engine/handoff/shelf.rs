//! KV that waits to be collected: each entry serves one claim, once.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::sim::engine::Counts;

/// A key that was used longer ago is still refused, but as unknown.
const REMEMBERED_KEYS: usize = 1024;

/// Names one sequence's KV. Both sides work it out from their own leg.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub key: String,
    /// Covers the model, the prompt and whatever else the two legs must agree on.
    pub proof: String,
}

/// What travels from P to D.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kv {
    pub claim: Claim,
    pub cached_tokens: usize,
}

#[derive(Default)]
struct Entries {
    held: HashMap<String, (Kv, Instant)>,
    used: VecDeque<String>,
}

impl Entries {
    fn knows(&self, key: &str) -> bool {
        self.held.contains_key(key) || self.used.iter().any(|used| used == key)
    }

    fn remove(&mut self, key: &str) -> Option<Kv> {
        let (kv, _) = self.held.remove(key)?;
        self.used.push_front(key.to_owned());
        self.used.truncate(REMEMBERED_KEYS);
        Some(kv)
    }
}

pub struct Shelf {
    entries: watch::Sender<Entries>,
    counts: watch::Sender<Counts>,
    lease: Duration,
}

impl Shelf {
    pub fn new(lease: Duration, counts: watch::Sender<Counts>) -> Self {
        Self {
            entries: watch::Sender::default(),
            counts,
            lease,
        }
    }

    fn change<R: Default>(&self, change: impl FnOnce(&mut Entries) -> R) -> R {
        let mut result = R::default();
        self.entries.send_modify(|entries| {
            result = change(entries);
            let held = entries.held.len();
            self.counts.send_modify(|counts| counts.kv_held = held);
        });
        result
    }

    pub fn put(&self, kv: Kv) -> Result<(), String> {
        let added = self.change(|entries| {
            let key = kv.claim.key.clone();
            !entries.knows(&key) && entries.held.insert(key, (kv, Instant::now())).is_none()
        });
        added
            .then_some(())
            .ok_or_else(|| "the hand-off's id was used before".to_owned())
    }

    /// `patient` waits for KV that P has not finished yet.
    pub async fn take(&self, claim: &Claim, patient: bool) -> Result<Kv, String> {
        if patient {
            self.until(|entries| entries.knows(&claim.key)).await;
        }
        match self.change(|entries| entries.remove(&claim.key)) {
            Some(kv) if kv.claim.proof == claim.proof => Ok(kv),
            Some(_) => Err("the hand-off was altered, or is for another prompt".to_owned()),
            None if self.entries.borrow().knows(&claim.key) => {
                Err("the hand-off was used before, or has expired".to_owned())
            }
            None => Err("no such hand-off".to_owned()),
        }
    }

    /// Offers KV for as long as the caller waits.
    pub async fn hold_out(&self, kv: Kv) -> Result<(), String> {
        let key = kv.claim.key.clone();
        self.put(kv)?;
        let _withdraw = Withdraw(self, &key);
        let offered = Instant::now();
        self.until(|entries| !entries.held.contains_key(&key)).await;
        if offered.elapsed() >= self.lease {
            return Err("no D came to collect the hand-off".to_owned());
        }
        Ok(())
    }

    async fn until(&self, reached: impl FnMut(&Entries) -> bool) {
        let mut entries = self.entries.subscribe();
        timeout(self.lease, entries.wait_for(reached)).await.ok();
    }

    pub fn expire(&self) {
        let expired = self.change(|entries| {
            let old = entries.held.iter();
            let old = old.filter(|(_, (_, since))| since.elapsed() >= self.lease);
            let keys: Vec<String> = old.map(|(key, _)| key.clone()).collect();
            keys.iter().filter_map(|key| entries.remove(key)).count()
        });
        self.counts
            .send_modify(|counts| counts.kv_expired += expired);
    }
}

struct Withdraw<'a>(&'a Shelf, &'a str);

impl Drop for Withdraw<'_> {
    fn drop(&mut self) {
        self.0.change(|entries| entries.remove(self.1));
    }
}
