//! The aliases in force: those of the file with the admin API's changes, each followed to real models.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::weights::{AliasError, MAX_ALIASES, MAX_TARGETS, Weights};

/// What `PUT` or `DELETE /aliases/{name}` has done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AliasChange {
    /// Absent if the file's alias was deleted.
    pub models: Option<Weights>,
    /// What the file said then. Once the file says something else, the file applies again.
    pub replaces: Option<Weights>,
}

impl AliasChange {
    /// Whether the file says of this alias what it said when the change was made.
    pub fn applies_to(&self, in_file: Option<&Weights>) -> bool {
        self.replaces.as_ref() == in_file
    }
}

/// Each real model's part of an alias's traffic. The parts add up to 1.
type Shares = BTreeMap<Arc<str>, f64>;

#[derive(Debug)]
pub struct Alias {
    pub name: String,
    pub models: Weights,
    pub is_from_api: bool,
    /// Changes that were each sound, through two replicas say, can add up to an error.
    pub shares: Result<Shares, AliasError>,
}

impl Alias {
    pub fn is_pattern(&self) -> bool {
        self.name.ends_with('*')
    }

    pub fn targets(&self) -> impl Iterator<Item = (&Arc<str>, f64)> {
        let shares = self.shares.iter().flatten();
        shares.map(|(model, &share)| (model, share))
    }

    pub fn weighted_targets(&self) -> impl Iterator<Item = (&Arc<str>, f64)> {
        self.targets().filter(|&(_, share)| share > 0.0)
    }
}

#[derive(Debug, Default)]
pub struct Aliases {
    pub configured: BTreeMap<String, Weights>,
    pub changes: BTreeMap<String, AliasChange>,
    by_name: BTreeMap<String, Arc<Alias>>,
    /// Longest first.
    patterns: Vec<Arc<Alias>>,
    /// These name real models, even while no engine has said so.
    targets: BTreeSet<Arc<str>>,
}

impl Aliases {
    pub fn new(
        configured: BTreeMap<String, Weights>,
        changes: BTreeMap<String, AliasChange>,
    ) -> Self {
        let mut written = BTreeMap::from_iter(configured.iter());
        for (name, change) in &changes {
            match &change.models {
                _ if !change.applies_to(configured.get(name)) => None,
                Some(models) => written.insert(name, models),
                None => written.remove(name),
            };
        }
        let mut walk = Walk {
            written: &written,
            path: Vec::new(),
            done: BTreeMap::new(),
        };
        let by_name = BTreeMap::from_iter(written.iter().map(|(&name, &models)| {
            let alias = Alias {
                name: name.clone(),
                models: models.clone(),
                is_from_api: configured.get(name) != Some(models),
                shares: walk.shares(name),
            };
            (name.clone(), Arc::new(alias))
        }));
        let mut patterns = Vec::from_iter(by_name.values().filter(|it| it.is_pattern()).cloned());
        patterns.sort_by_key(|pattern| usize::MAX - pattern.name.len());
        let targets = by_name.values().flat_map(|alias| alias.targets());
        Self {
            targets: targets.map(|(model, _)| model.clone()).collect(),
            configured,
            changes,
            by_name,
            patterns,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Alias>> {
        self.by_name.values()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Alias>> {
        self.by_name.get(name)
    }

    /// The alias of exactly this name, or else the longest pattern that fits it. A model that an alias
    /// leads to fits no pattern.
    pub fn matching(&self, name: &str) -> Option<&Arc<Alias>> {
        let fits = |it: &&Arc<Alias>| name.starts_with(it.name.trim_end_matches('*'));
        let pattern = || self.patterns.iter().find(fits);
        (self.named(name)).or_else(|| pattern().filter(|_| !self.targets.contains(name)))
    }

    /// The first error that these aliases have and `earlier` had not, with the alias that has it.
    pub fn error_since(&self, earlier: &Self) -> Option<(&str, AliasError)> {
        self.all().find_map(|alias| {
            let error = match earlier.named(&alias.name) {
                None if self.by_name.len() > MAX_ALIASES => AliasError::TooMany,
                Some(before) if before.shares.is_err() && before.models == alias.models => {
                    return None;
                }
                _ => alias.shares.as_ref().err()?.clone(),
            };
            Some((&*alias.name, error))
        })
    }
}

/// Follows aliases through other aliases, visiting each once.
struct Walk<'a> {
    written: &'a BTreeMap<&'a String, &'a Weights>,
    path: Vec<&'a String>,
    done: BTreeMap<&'a String, Result<Shares, AliasError>>,
}

impl<'a> Walk<'a> {
    fn shares(&mut self, name: &'a String) -> Result<Shares, AliasError> {
        let Some(&models) = self.written.get(name) else {
            return Ok(Shares::from([(name.as_str().into(), 1.0)]));
        };
        if let Some(shares) = self.done.get(name) {
            return shares.clone();
        }
        if let Some(start) = self.path.iter().position(|&seen| seen == name) {
            let circle = self.path[start..].iter().copied().chain([name]);
            return Err(AliasError::Loop(circle.cloned().collect()));
        }
        if self.path.len() == MAX_TARGETS {
            return Err(AliasError::TooManyTargets(self.path[0].clone()));
        }
        self.path.push(name);
        let shares = self.mix(name, models);
        self.path.pop();
        self.done.insert(name, shares.clone());
        shares
    }

    fn mix(&mut self, name: &str, models: &'a Weights) -> Result<Shares, AliasError> {
        let total: f64 = models.values().map(|weight| weight.0).sum();
        let mut mixed = Shares::new();
        for (target, weight) in models {
            for (model, share) in self.shares(target)? {
                *mixed.entry(model).or_default() += share * weight.0 / total;
            }
        }
        match mixed.len() <= MAX_TARGETS {
            true => Ok(mixed),
            false => Err(AliasError::TooManyTargets(name.into())),
        }
    }
}
