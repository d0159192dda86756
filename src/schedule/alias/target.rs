//! Chooses which of an alias's models serves a conversation.
//!
//! The choice is weighted rendezvous hashing, so nothing is remembered: replicas and restarts agree,
//! and when one weight rises, conversations move only to that model.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;
use smallvec::SmallVec;
use twox_hash::XxHash3_64;

use super::{
    table::{Alias, AliasChange, Aliases},
    weights::{AliasError, Weights},
};
use crate::{
    fleet::Readiness,
    schedule::{
        demand::{ModelOffer, Refusal},
        scheduler::Scheduler,
    },
};

#[derive(Debug, Serialize)]
pub struct AliasTarget {
    pub model: Arc<str>,
    pub runnable: bool,
    /// Its part of new conversations now, with what it has taken over from targets that cannot run.
    pub share: f64,
}

/// The models with any weight, in this conversation's order of preference.
fn ranked(alias: &Alias, conversation: u64) -> SmallVec<[(f64, &Arc<str>); 4]> {
    let mut draws = SmallVec::from_iter(alias.weighted_targets().map(|(model, share)| {
        let hash = XxHash3_64::oneshot_with_seed(
            XxHash3_64::oneshot(model.as_bytes()),
            &conversation.to_le_bytes(),
        );
        let uniform = ((hash >> 11) + 1) as f64 / (1u64 << 53) as f64;
        (-uniform.ln() / share, model)
    }));
    draws.sort_by(|one: &(f64, _), other| one.0.total_cmp(&other.0));
    draws
}

impl Scheduler {
    pub fn aliases(&self) -> Arc<Aliases> {
        self.0.aliases.load_full()
    }

    pub fn set_configured_aliases(&self, configured: &BTreeMap<String, Weights>) {
        (self.0.aliases).rcu(|old| Aliases::new(configured.clone(), old.changes.clone()));
    }

    pub fn set_alias_changes(&self, changes: &BTreeMap<String, AliasChange>) {
        (self.0.aliases).rcu(|old| Aliases::new(old.configured.clone(), changes.clone()));
    }

    /// The alias that a request means by `name`. A real model always keeps its name.
    pub fn alias(&self, name: &str) -> Option<Arc<Alias>> {
        let alias = self.0.aliases.load().matching(name)?.clone();
        let is_real = self.0.read(|state, _| match alias.is_pattern() {
            // A model's outage must not send its requests to some other model.
            true => state.models.get(name).is_some(),
            false => state.models.is_listed(name),
        });
        (!is_real).then_some(alias)
    }

    /// Why the alias cannot do what it says.
    pub fn alias_error(&self, alias: &Alias) -> Option<AliasError> {
        let is_real = self.0.read(|state, _| state.models.is_listed(&alias.name));
        let hides = is_real.then(|| AliasError::HidesModel(alias.name.clone()));
        hides.or_else(|| alias.shares.as_ref().err().cloned())
    }

    /// Names its models with a weight that are neither in the fleet nor `expected`. That is no reason
    /// to refuse an alias, since engines may come later.
    pub fn unknown_targets_error(
        &self,
        alias: &Alias,
        expected: &[Arc<str>],
    ) -> Option<AliasError> {
        let models = alias.weighted_targets().map(|(model, _)| model);
        let models = models.filter(|model| !expected.contains(model));
        let unknown: Vec<_> = self.0.read(|state, _| {
            let unknown = models.filter(|model| state.models.get(model).is_none());
            unknown.cloned().collect()
        });
        (!unknown.is_empty()).then_some(AliasError::UnknownTargets(unknown))
    }

    /// Whether `next` may take the place of the aliases in force.
    pub fn check_aliases(&self, next: &Aliases) -> Result<(), AliasError> {
        let current = self.aliases();
        if let Some((_, error)) = next.error_since(&current) {
            return Err(error);
        }
        let mut added = next.all().filter(|it| current.named(&it.name).is_none());
        added
            .find_map(|it| self.alias_error(it))
            .map_or(Ok(()), Err)
    }

    /// The first runnable model in the conversation's order, apart from `first`.
    pub fn other_alias_target(
        &self,
        alias: &Alias,
        conversation: u64,
        first: &str,
    ) -> Option<ModelOffer> {
        let mut others = ranked(alias, conversation)
            .into_iter()
            .filter(|(_, it)| ***it != *first);
        others.find_map(|(_, model)| self.model(Some(model)).ok())
    }

    /// The first runnable model in the conversation's order. If there is none, the model whose refusal or
    /// waking the request should meet.
    pub fn alias_target(&self, alias: &Alias, conversation: u64) -> Result<Arc<str>, Refusal> {
        let ranked = ranked(alias, conversation);
        let (chosen, asleep) = self.0.read(|state, _| {
            let mut asleep = None;
            for &(_, model) in &ranked {
                match state.models.runnable(Some(model)) {
                    Ok(_) => return (Some(model), asleep),
                    Err(Refusal::Asleep) => asleep = asleep.or(Some(model)),
                    Err(_) => {}
                }
            }
            let mut models = ranked.iter().map(|&(_, model)| model);
            let known = models.find(|model| state.models.get(model).is_some());
            (asleep.or(known), asleep)
        });
        // Otherwise a pool that has fallen to zero would never get its share back.
        if let Some(model) = asleep {
            self.note_use(model);
        }
        chosen
            .cloned()
            .ok_or(Refusal::NotRunnable(Readiness::Empty))
    }

    pub fn alias_targets(&self, alias: &Alias) -> Vec<AliasTarget> {
        let mut targets = self.0.read(|state, _| {
            Vec::from_iter(alias.targets().map(|(model, share)| {
                let runnable = state.models.runnable(Some(model)).is_ok();
                AliasTarget {
                    model: model.clone(),
                    runnable,
                    share: if runnable { share } else { 0.0 },
                }
            }))
        });
        let total: f64 = targets.iter().map(|target| target.share).sum();
        for target in &mut targets {
            target.share /= total.max(f64::MIN_POSITIVE);
        }
        targets
    }
}
