//! An alias as it is written, and what can be wrong with it.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

pub(super) const MAX_ALIASES: usize = 1024;
pub(super) const MAX_TARGETS: usize = 64;
const MAX_NAME_BYTES: usize = 256;
const MAX_WEIGHT: f64 = 1e9;

/// By the name of a model, or of another alias.
pub type Weights = BTreeMap<String, Weight>;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Weight(pub(super) f64);

impl TryFrom<Value> for Weight {
    type Error = &'static str;

    fn try_from(written: Value) -> Result<Self, Self::Error> {
        match written.as_f64() {
            Some(weight) if (0.0..=MAX_WEIGHT).contains(&weight) => Ok(Self(weight)),
            // TOML reads `Qwen2.5 = 1` as a table.
            None if written.is_object() => {
                Err("expected a weight; a model's name that has a dot needs quotes")
            }
            _ => Err("expected a weight from 0 to 1000000000"),
        }
    }
}

impl Serialize for Weight {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        match self.0.fract() == 0.0 {
            true => writer.serialize_u64(self.0 as u64),
            false => writer.serialize_f64(self.0),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AliasError {
    #[error(
        "expected a name of 1 to {MAX_NAME_BYTES} bytes, with no control characters, no space at either end, and a * only at its end"
    )]
    BadName,
    #[error("expected the name of a model or of an alias, and not {0:?}")]
    BadTarget(String),
    #[error("the alias {0:?} has no weight: expected at least one model with a weight above zero")]
    NoWeight(String),
    #[error("the alias {0:?} leads to more than {MAX_TARGETS} models")]
    TooManyTargets(String),
    #[error("there may be at most {MAX_ALIASES} aliases")]
    TooMany,
    #[error("the aliases loop: {}", .0.join(" -> "))]
    Loop(Vec<String>),
    #[error("the alias {0:?} would hide the real model of that name")]
    HidesModel(String),
    #[error("the alias leads to names that no engine, pool or alias has: {0:?}")]
    UnknownTargets(Vec<Arc<str>>),
}

/// Checks what can be known of an alias without the others.
pub fn check_alias(name: &str, models: &Weights) -> Result<(), AliasError> {
    let is_plain = |name: &str| {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && name == name.trim()
            && !name.contains(char::is_control)
    };
    if !is_plain(name) || name.strip_suffix('*').unwrap_or(name).contains('*') {
        Err(AliasError::BadName)
    } else if models.len() > MAX_TARGETS {
        Err(AliasError::TooManyTargets(name.into()))
    } else if let Some(target) = models.keys().find(|target| !is_plain(target)) {
        Err(AliasError::BadTarget(
            target.chars().take(MAX_NAME_BYTES).collect(),
        ))
    } else if models.values().all(|weight| weight.0 == 0.0) {
        Err(AliasError::NoWeight(name.into()))
    } else {
        Ok(())
    }
}
