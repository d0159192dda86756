//! What each tenant has used since the router started.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;
use serde::Serialize;
use strum::VariantArray;

use crate::{schedule::DEFAULT_TENANT, telemetry::requests::timeline::Outcome};

/// Further tenants are counted as the default one.
const MAX_TENANTS: usize = 4096;

/// What a request is charged with when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SettledTokens {
    pub prompt: u64,
    /// The part of `prompt` that was found in a cache.
    pub cached: u64,
    pub output: u64,
}

#[derive(Debug, Serialize)]
pub struct TenantUsage {
    pub name: Arc<str>,
    /// Finished, however they ended.
    pub requests: u64,
    pub rejected: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    #[serde(skip)]
    pub by_outcome: [u64; Outcome::VARIANTS.len()],
}

#[derive(Default)]
pub struct TenantCounters {
    by_outcome: [AtomicU64; Outcome::VARIANTS.len()],
    prompt_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    output_tokens: AtomicU64,
}

impl TenantCounters {
    pub fn count(&self, outcome: Outcome) {
        self.by_outcome[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn add(&self, tokens: SettledTokens) {
        self.prompt_tokens.fetch_add(tokens.prompt, Relaxed);
        self.cached_tokens.fetch_add(tokens.cached, Relaxed);
        self.output_tokens.fetch_add(tokens.output, Relaxed);
    }

    fn read(&self, name: &Arc<str>) -> TenantUsage {
        let by_outcome = self.by_outcome.each_ref().map(|count| count.load(Relaxed));
        TenantUsage {
            name: name.clone(),
            requests: by_outcome.iter().sum(),
            rejected: by_outcome[Outcome::Rejected as usize],
            prompt_tokens: self.prompt_tokens.load(Relaxed),
            cached_tokens: self.cached_tokens.load(Relaxed),
            output_tokens: self.output_tokens.load(Relaxed),
            by_outcome,
        }
    }
}

#[derive(Default)]
pub struct CountersByTenant {
    named: RwLock<BTreeMap<Arc<str>, Arc<TenantCounters>>>,
    /// For the requests that have no tenant, which need no look-up.
    pub default: Arc<TenantCounters>,
}

impl CountersByTenant {
    pub fn of(&self, tenant: &Arc<str>) -> Arc<TenantCounters> {
        if let Some(counters) = self.named.read().get(tenant) {
            return counters.clone();
        }
        let mut named = self.named.write();
        if named.len() >= MAX_TENANTS {
            return self.default.clone();
        }
        let counters = named
            .entry(tenant.clone())
            .or_insert_with(|| match &**tenant {
                DEFAULT_TENANT => self.default.clone(),
                _ => Arc::default(),
            });
        counters.clone()
    }

    /// In order of name. Beside other tenants, the default one is listed only once it is in use.
    pub fn usage(&self) -> Vec<TenantUsage> {
        let mut all = self.named.read().clone();
        let name = DEFAULT_TENANT.into();
        if all.is_empty() || self.default.read(&name).requests > 0 {
            all.insert(name, self.default.clone());
        }
        Vec::from_iter(all.iter().map(|(name, counters)| counters.read(name)))
    }
}
