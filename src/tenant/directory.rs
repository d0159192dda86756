//! The tenants by key and by name. A reload replaces their terms, and keeps their accounts.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use http::HeaderName;
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};
use tokio::{sync::Notify, time::Instant};
use tower::retry::budget::TpsBudget;
use twox_hash::XxHash3_64;

use super::{
    quota::{Quota, QuotaReport},
    terms::{QuotaLimits, Terms, check_name},
};
use crate::schedule::{DEFAULT_TENANT, TenantShare};

/// The most names that the header may add to the listed ones, for the life of the process.
const MAX_UNLISTED: usize = 1024;
const RETRY_WINDOW: Duration = Duration::from_secs(10);
/// Lets a quiet tenant retry too, when there are few recent requests to take a share of.
const RETRIES_PER_SECOND_AT_LEAST: u32 = 10;

/// What the configuration says about callers. No two tenants have the same name or key.
#[derive(Default)]
pub struct Roster {
    /// In which a trusted gateway names the tenant.
    pub header: Option<HeaderName>,
    /// Keys that belong to no tenant, such as the gateway's.
    pub plain_keys: Vec<String>,
    /// Each tenant, with its keys.
    pub listed: Vec<(Terms, Vec<String>)>,
}

/// A tenant as one version of the configuration has it.
pub struct Tenant {
    pub terms: Terms,
    /// What the scheduler needs of the terms. Absent for a tenant that is alone.
    pub share: Option<Arc<TenantShare>>,
    /// Keeps its sessions and request names apart from others'. It is the same on every replica.
    pub scope: u64,
    /// Set for `default` on a router without tenants, which then does no bookkeeping between them.
    pub is_alone: bool,
    pub account: Arc<Account>,
}

/// What a tenant is using. It lasts through reloads.
pub struct Account {
    pub retry_budget: TpsBudget,
    /// The size of the bodies of its requests whose answers have not begun.
    pub body_bytes: Arc<AtomicUsize>,
    pub(super) quota: Mutex<Quota>,
    pub(super) quota_changed: Arc<Notify>,
}

/// Every account that has been opened, by name in lower case.
struct Accounts {
    by_name: Mutex<HashMap<String, Arc<Account>>>,
    retry_share: f32,
    quota_changed: Arc<Notify>,
}

impl Accounts {
    fn tenant(&self, terms: Terms, is_alone: bool) -> Arc<Tenant> {
        let (name, now) = (terms.name.to_lowercase(), Instant::now().into_std());
        let scope = match name.as_str() {
            DEFAULT_TENANT => 0,
            name => XxHash3_64::oneshot(name.as_bytes()),
        };
        let open = || Account {
            retry_budget: TpsBudget::new(
                RETRY_WINDOW,
                RETRIES_PER_SECOND_AT_LEAST,
                self.retry_share,
            ),
            body_bytes: Arc::default(),
            quota: Mutex::new(Quota::new(now)),
            quota_changed: self.quota_changed.clone(),
        };
        let account = self
            .by_name
            .lock()
            .entry(name)
            .or_insert_with(|| open().into())
            .clone();
        account.quota.lock().set_limits(terms.limits, now);
        let share = TenantShare {
            name: terms.name.clone(),
            weight: terms.weight,
            ttft_target: terms.ttft_target,
        };
        Arc::new(Tenant {
            share: (!is_alone).then(|| share.into()),
            terms,
            scope,
            is_alone,
            account,
        })
    }
}

/// One version of the configuration. Names match in any letter case.
pub struct Directory {
    pub header: Option<HeaderName>,
    pub default: Arc<Tenant>,
    /// Whether some tenant may not see every model.
    pub hides_models: bool,
    /// By the key's digest, so the time of a look-up says nothing of any key. Plain keys have no tenant.
    by_key: HashMap<[u8; 32], Option<Arc<Tenant>>>,
    listed: HashMap<String, Arc<Tenant>>,
    unlisted: RwLock<HashMap<String, Arc<Tenant>>>,
    /// For names beyond the limit: `default`, but without its choice of priority.
    overflow: Arc<Tenant>,
    accounts: Arc<Accounts>,
}

impl Directory {
    fn new(roster: Roster, accounts: Arc<Accounts>) -> Self {
        let is_alone = roster.header.is_none() && roster.listed.is_empty();
        let plain_keys = roster.plain_keys.iter();
        let mut by_key = HashMap::from_iter(plain_keys.map(|key| (digest(key), None)));
        let mut listed = HashMap::new();
        for (terms, keys) in roster.listed {
            let tenant = accounts.tenant(terms, is_alone);
            by_key.extend(keys.iter().map(|key| (digest(key), Some(tenant.clone()))));
            listed.insert(tenant.terms.name.to_lowercase(), tenant);
        }
        let default = listed.entry(DEFAULT_TENANT.to_owned());
        let default = default
            .or_insert_with(|| accounts.tenant(Terms::default(), is_alone))
            .clone();
        let overflow = Terms {
            priority: default.terms.priority.or(Some(0)),
            ..default.terms.clone()
        };
        Self {
            header: roster.header,
            default,
            hides_models: listed.values().any(|tenant| tenant.terms.models.is_some()),
            by_key,
            listed,
            unlisted: RwLock::default(),
            overflow: accounts.tenant(overflow, is_alone),
            accounts,
        }
    }

    pub fn has_keys(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// `None` for an unknown key, and `Some(None)` for a plain one.
    pub fn owner_of(&self, key: &[u8]) -> Option<Option<&Arc<Tenant>>> {
        self.by_key.get(&digest(key)).map(Option::as_ref)
    }

    /// A name that is not listed gets the terms of `default`, and an account of its own.
    pub fn named(&self, name: &str) -> Arc<Tenant> {
        let folded = name.to_lowercase();
        let unlisted = || self.unlisted.read().get(&folded).cloned();
        if let Some(known) = self.listed.get(&folded).cloned().or_else(unlisted) {
            return known;
        }
        let mut unlisted = self.unlisted.write();
        if unlisted.len() >= MAX_UNLISTED {
            return self.overflow.clone();
        }
        let open = || {
            let terms = Terms {
                name: name.into(),
                ..self.overflow.terms.clone()
            };
            self.accounts.tenant(terms, false)
        };
        unlisted.entry(folded).or_insert_with(open).clone()
    }

    /// It leaves out a `default` that the configuration says nothing of.
    pub fn listed_names(&self) -> impl Iterator<Item = Arc<str>> {
        let all = self.listed.values().map(|tenant| &tenant.terms);
        all.filter(|terms| **terms != Terms::default())
            .map(|terms| terms.name.clone())
    }
}

fn digest(key: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(key).into()
}

/// The shared handle on the current [`Directory`].
#[derive(Clone)]
pub struct Tenants(Arc<ArcSwap<Directory>>);

impl Tenants {
    /// `retry_share` is the share of each tenant's recent requests that may be retried.
    pub fn new(roster: Roster, retry_share: f32) -> Self {
        let accounts = Accounts {
            by_name: Mutex::default(),
            // The budget panics outside this range, and its sums overflow on a tiny share.
            retry_share: if retry_share >= 0.001 {
                retry_share.min(1000.0)
            } else {
                0.0
            },
            quota_changed: Arc::default(),
        };
        Self(ArcSwap::from_pointee(Directory::new(roster, accounts.into())).into())
    }

    pub fn current(&self) -> Guard<Arc<Directory>> {
        self.0.load()
    }

    pub fn reload(&self, roster: Roster) {
        let old = self.0.load_full();
        let new = Directory::new(roster, old.accounts.clone());
        // These keep their places, so that reloads do not raise the limit on names.
        for tenant in old.unlisted.read().values() {
            new.named(&tenant.terms.name);
        }
        self.0.store(new.into());
    }

    /// For the other replicas: a report on each tenant that has a quota.
    pub fn quota_reports(&self) -> HashMap<Arc<str>, QuotaReport> {
        let (directory, now) = (self.current(), Instant::now().into_std());
        let unlisted = directory.unlisted.read();
        let all = directory.listed.values().chain(unlisted.values());
        all.filter(|tenant| tenant.terms.limits != QuotaLimits::default())
            .map(|tenant| {
                (
                    tenant.terms.name.clone(),
                    tenant.account.quota.lock().report(now),
                )
            })
            .collect()
    }

    /// Completes once a report may have changed. It is for one caller.
    pub async fn quota_changed(&self) {
        let changed = self.current().accounts.quota_changed.clone();
        changed.notified().await;
    }

    pub fn hear(&self, replica: &str, reports: HashMap<Arc<str>, QuotaReport>) {
        let (directory, now) = (self.current(), Instant::now().into_std());
        for (name, report) in reports {
            let tenant = match directory.header {
                Some(_) if check_name(&name).is_ok() => Some(directory.named(&name)),
                _ => directory.listed.get(&name.to_lowercase()).cloned(),
            };
            if let Some(tenant) = tenant.filter(|tenant| !Arc::ptr_eq(tenant, &directory.overflow))
            {
                tenant.account.quota.lock().hear(replica, report, now);
            }
        }
        directory.accounts.quota_changed.notify_one();
    }

    /// The store is out of reach, so no report is worth waiting for.
    pub fn forget_replicas(&self) {
        for account in self.current().accounts.by_name.lock().values() {
            account.quota.lock().forget_peers();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_limit_count_as_default_without_its_choice_of_priority() {
        let tenants = Tenants::new(Roster::default(), 0.2);
        let first = tenants.current().named("Team 0");
        for number in 1..MAX_UNLISTED {
            tenants.current().named(&format!("team {number}"));
        }

        tenants.reload(Roster::default());

        let directory = tenants.current();
        let late = directory.named("one too many");
        assert_eq!(
            (&*late.terms.name, late.terms.priority_for(Some(-5))),
            ("default", 0)
        );
        assert_eq!(directory.default.terms.priority_for(Some(-5)), -5);
        assert!(Arc::ptr_eq(
            &directory.named("team 0").account,
            &first.account
        ));
    }
}
