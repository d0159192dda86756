//! The `[[aliases]]` tables.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::layers::Problem;
use crate::schedule::{AliasError, Aliases, Weights, check_alias};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AliasConfig {
    name: String,
    #[serde(default)]
    models: Weights,
}

pub(super) fn by_name(aliases: &[AliasConfig]) -> BTreeMap<String, Weights> {
    let entry = |alias: &AliasConfig| (alias.name.clone(), alias.models.clone());
    aliases.iter().map(entry).collect()
}

/// `is_model` says whether the rest of the file has a model of that name.
pub(super) fn validate(
    aliases: &[AliasConfig],
    is_model: impl Fn(&str) -> bool,
) -> Result<(), Problem> {
    let first_named = |name: &str| aliases.iter().position(|alias| alias.name == name);
    let problem = |index: usize, error: AliasError| {
        let key = match error {
            AliasError::BadName | AliasError::HidesModel(_) | AliasError::TooMany => "name",
            _ => "models",
        };
        Problem::new(format!("aliases[{index}].{key}"), error)
    };
    for (index, AliasConfig { name, models }) in aliases.iter().enumerate() {
        check_alias(name, models).map_err(|error| problem(index, error))?;
        if is_model(name) {
            return Err(problem(index, AliasError::HidesModel(name.clone())));
        }
        if first_named(name) != Some(index) {
            let message = format!("duplicate name: an earlier alias is called {name:?} too");
            return Err(Problem::new(format!("aliases[{index}].name"), message));
        }
    }
    let together = Aliases::new(by_name(aliases), BTreeMap::new());
    match together.error_since(&Aliases::default()) {
        Some((name, error)) => Err(problem(first_named(name).unwrap_or(0), error)),
        None => Ok(()),
    }
}
