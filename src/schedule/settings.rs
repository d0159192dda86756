//! What an operator may change while the router runs.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error(
        "unknown setting {0:?}: expected policy, batch_cap, kv_budget_fraction, prefill_decode_split or priority_routing"
    )]
    UnknownKey(String),
    #[error("bad {key} {value}: expected {expected}")]
    BadValue {
        key: &'static str,
        value: String,
        expected: &'static str,
    },
}

impl SettingsError {
    pub fn key(&self) -> &str {
        match self {
            Self::UnknownKey(key) => key,
            Self::BadValue { key, .. } => key,
        }
    }

    fn bad(key: &'static str, value: impl Into<Value>, expected: &'static str) -> Self {
        Self::BadValue {
            key,
            value: value.into().to_string().chars().take(80).collect(),
            expected,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", try_from = "String")]
pub enum Policy {
    RoundRobin,
    LoadBalance,
    #[default]
    CacheAware,
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::RoundRobin, Self::LoadBalance, Self::CacheAware];

    pub fn name(self) -> &'static str {
        match self {
            Self::RoundRobin => "round-robin",
            Self::LoadBalance => "load-balance",
            Self::CacheAware => "cache-aware",
        }
    }
}

impl FromStr for Policy {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let found = Self::ALL.into_iter().find(|policy| policy.name() == name);
        found.ok_or_else(|| {
            SettingsError::bad("policy", text, "round-robin, load-balance or cache-aware")
        })
    }
}

impl TryFrom<String> for Policy {
    type Error = SettingsError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// When a request goes through a pair, and when a D answers it alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Split {
    #[default]
    Always,
    /// A D serves short prompts itself, and every prompt while it has no P.
    Auto,
    Never,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Always, Self::Auto, Self::Never];

    pub fn name(self) -> &'static str {
        match self {
            Self::Always => "always",
            Self::Auto => "auto",
            Self::Never => "never",
        }
    }
}

impl FromStr for Split {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |split: &Self| split.name().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            SettingsError::bad("prefill_decode_split", text, "always, auto or never")
        })
    }
}

impl TryFrom<String> for Split {
    type Error = SettingsError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Settings {
    pub policy: Policy,
    /// Requests in flight on each endpoint.
    pub batch_cap: Option<u32>,
    /// The share of a D's or a hybrid's KV capacity that requests may fill.
    pub kv_budget_fraction: Option<f64>,
    pub prefill_decode_split: Split,
    /// Whether the queue honours `x-baton-priority`.
    pub priority_routing: bool,
}

impl Settings {
    /// These settings with a JSON patch applied. A null restores a key's default.
    pub fn patched(&self, patch: &Map<String, Value>) -> Result<Self, SettingsError> {
        let mut next = self.clone();
        for (key, value) in patch {
            let given = Some(value).filter(|value| !value.is_null());
            match key.as_str() {
                "policy" => next.policy = named(given)?,
                "batch_cap" => next.batch_cap = given.map(batch_cap).transpose()?,
                "kv_budget_fraction" => {
                    next.kv_budget_fraction = given.map(kv_budget_fraction).transpose()?;
                }
                "prefill_decode_split" => next.prefill_decode_split = named(given)?,
                "priority_routing" => {
                    next.priority_routing =
                        given.map_or(Some(false), Value::as_bool).ok_or_else(|| {
                            SettingsError::bad("priority_routing", value.clone(), "true or false")
                        })?;
                }
                _ => return Err(SettingsError::UnknownKey(key.chars().take(80).collect())),
            }
        }
        Ok(next)
    }

    pub(super) fn has_caps(&self) -> bool {
        self.batch_cap.is_some() || self.kv_budget_fraction.is_some()
    }

    /// Checks the ranges of settings that did not come through [`Self::patched`].
    pub fn validate(&self) -> Result<(), SettingsError> {
        if let Some(cap) = self.batch_cap {
            batch_cap(&cap.into())?;
        }
        if let Some(fraction) = self.kv_budget_fraction {
            kv_budget_fraction(&fraction.into())?;
        }
        Ok(())
    }
}

fn named<T: FromStr + Default>(value: Option<&Value>) -> Result<T, T::Err> {
    match value {
        None => Ok(T::default()),
        Some(Value::String(name)) => name.parse(),
        Some(other) => other.to_string().parse(),
    }
}

fn batch_cap(value: &Value) -> Result<u32, SettingsError> {
    match value.as_f64() {
        Some(cap @ 1.0..=512.0) if cap.fract() == 0.0 => Ok(cap as u32),
        _ => Err(SettingsError::bad(
            "batch_cap",
            value.clone(),
            "a whole number from 1 to 512",
        )),
    }
}

fn kv_budget_fraction(value: &Value) -> Result<f64, SettingsError> {
    match value.as_f64() {
        Some(fraction @ 0.1..=1.0) => Ok(fraction),
        _ => Err(SettingsError::bad(
            "kv_budget_fraction",
            value.clone(),
            "a number from 0.1 to 1",
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patch(settings: &Settings, patch: Value) -> Result<Settings, SettingsError> {
        settings.patched(patch.as_object().unwrap())
    }

    #[test]
    fn a_patch_changes_its_own_keys_and_null_unsets() {
        let first = json!({"batch_cap": 8, "policy": "Round_Robin"});
        let capped = patch(&Settings::default(), first).unwrap();
        assert_eq!(capped.batch_cap, Some(8));

        let uncapped = patch(&capped, json!({"batch_cap": null})).unwrap();
        assert_eq!(uncapped.batch_cap, None);
        assert_eq!(uncapped.policy, Policy::RoundRobin);
    }

    #[test]
    fn a_bad_value_names_its_key_and_what_is_allowed() {
        for (key, value, expected) in [
            ("batch_cap", json!(0), "1 to 512"),
            ("batch_cap", json!(1.5), "1 to 512"),
            ("kv_budget_fraction", json!(1.1), "0.1 to 1"),
            ("policy", json!(7), "cache-aware"),
            ("prefill_decode_split", json!("often"), "always, auto"),
            ("priority_routing", json!("yes"), "true or false"),
            ("colour", json!("red"), "batch_cap"),
        ] {
            let error = patch(&Settings::default(), json!({key: value})).unwrap_err();
            assert_eq!(error.key(), key);
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
