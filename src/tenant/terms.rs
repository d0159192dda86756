//! What the operator grants a tenant.

use std::{collections::BTreeSet, num::NonZero, sync::Arc, time::Duration};

use crate::schedule::{Alias, Scheduler};

/// The tenant of callers that no key and no header assigns to another.
pub const DEFAULT_TENANT: &str = "default";
const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub name: Arc<str>,
    /// Its share when tenants compete.
    pub weight: f64,
    /// Lower goes first. Absent for a tenant that may ask for any priority.
    pub priority: Option<i64>,
    pub limits: QuotaLimits,
    /// Absent for a tenant that may use every model.
    pub models: Option<BTreeSet<String>>,
    pub ttft_target: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QuotaLimits {
    pub max_requests: Option<NonZero<u32>>,
    pub tokens_per_minute: Option<NonZero<u64>>,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            name: DEFAULT_TENANT.into(),
            weight: 1.0,
            priority: None,
            limits: QuotaLimits::default(),
            models: None,
            ttft_target: None,
        }
    }
}

impl Terms {
    pub fn may_use(&self, model: &str) -> bool {
        (self.models.as_ref()).is_none_or(|models| models.contains(model))
    }

    /// A pattern is granted whole, or for one name that it matches. But `*` also matches the name of a
    /// real model that has left.
    pub fn may_use_alias(&self, alias: &Alias, asked: &str) -> bool {
        self.may_use(&alias.name) || (alias.name != "*" && self.may_use(asked))
    }

    /// Whether it may use the model by its own name, or through an alias.
    pub fn may_reach(&self, model: &str, scheduler: &Scheduler) -> bool {
        let leads_there = |name: &String| {
            let alias = scheduler
                .alias(name)
                .filter(|it| self.may_use_alias(it, name));
            alias.is_some_and(|alias| alias.targets().any(|(target, _)| **target == *model))
        };
        self.may_use(model) || self.models.iter().flatten().any(leads_there)
    }

    /// A request may ask to go later than its tenant's others, and never earlier.
    pub fn priority_for(&self, asked: Option<i64>) -> i64 {
        asked.max(self.priority).unwrap_or(0)
    }
}

/// A name appears in labels, logs and pages. The error says what was expected.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let is_plain = name == name.trim() && !name.contains(char::is_control);
    match is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        true => Ok(()),
        false => {
            Err("a name of 1 to 64 bytes, with no control characters and no space at either end")
        }
    }
}
