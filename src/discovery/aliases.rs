//! Changes aliases for the admin API and for a reload, and warns of one that meets a real model.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    overrides::InvalidOverride,
    registrations::{RegistrationError, Registrations},
};
use crate::schedule::{AliasChange, Aliases, Scheduler, Weights, check_alias};

impl Registrations {
    /// Sets an alias, or with `None` deletes it.
    pub async fn set_alias(
        &self,
        name: &str,
        models: Option<Weights>,
    ) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        let configured = self.scheduler.aliases().configured.clone();
        let (replaces, changes) = (configured.get(name).cloned(), &mut draft.overrides.aliases);
        if let Some(models) = &models {
            check_alias(name, models).map_err(InvalidOverride::from)?;
        }
        match models == replaces {
            true => changes.remove(name),
            false => changes.insert(name.into(), AliasChange { models, replaces }),
        };
        let next = Aliases::new(configured, changes.clone());
        (self.scheduler.check_aliases(&next)).map_err(InvalidOverride::from)?;
        self.commit_difference(draft).await
    }

    /// An alias that the file has changed replaces the admin API's version of it, for good.
    pub async fn reconfigure_aliases(
        &self,
        configured: &BTreeMap<String, Weights>,
    ) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        let old = self.scheduler.aliases();
        self.scheduler.set_configured_aliases(configured);
        let changes = &mut draft.overrides.aliases;
        changes.retain(|name, change| {
            // It may have been made through a replica that had this file sooner.
            let is_newer = change.applies_to(configured.get(name));
            is_newer || old.configured.get(name) == configured.get(name)
        });
        self.commit_difference(draft).await
    }
}

/// For ever. An engine may list a model only after an alias has taken that name.
pub async fn warn_of_broken_aliases(scheduler: Scheduler) {
    let (mut changes, mut known) = (scheduler.changes(), BTreeSet::new());
    loop {
        let aliases = scheduler.aliases();
        let errors = aliases.all().filter_map(|it| scheduler.alias_error(it));
        let errors = BTreeSet::from_iter(errors.map(|error| error.to_string()));
        for error in errors.difference(&known) {
            tracing::error!(%error, "an alias is not in use");
        }
        known = errors;
        if changes.changed().await.is_err() {
            return;
        }
    }
}
