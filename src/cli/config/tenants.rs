//! The `[[tenants]]` tables and `tenant_header`.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, bail};
use http::HeaderName;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    auth::{AuthConfig, Secret, read_key_file, secrets},
    layers::Problem,
};
use crate::{
    schedule::DEFAULT_TENANT,
    tenant::{QuotaLimits, Roster, Terms, check_name},
    wire::duration,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantConfig {
    name: String,
    #[serde(default, deserialize_with = "secrets")]
    api_key: Vec<Secret>,
    pub(super) api_key_file: Option<PathBuf>,
    weight: Option<f64>,
    priority: Option<i64>,
    max_requests: Option<NonZero<u32>>,
    tokens_per_minute: Option<NonZero<u64>>,
    models: Option<BTreeSet<String>>,
    #[serde(default, deserialize_with = "duration::some_positive")]
    ttft_target: Option<Duration>,
}

pub fn header<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<HeaderName>, D::Error> {
    let name = String::deserialize(reader)?.trim().parse::<HeaderName>();
    match name.map_err(|_| Error::custom("expected a header's name, such as \"x-team\""))? {
        // Its values appear in logs and metrics.
        name if name == "authorization" || name == "x-api-key" => {
            Err(Error::custom("expected a header that holds no key"))
        }
        name => Ok(Some(name)),
    }
}

impl TenantConfig {
    fn terms(&self) -> Terms {
        let is_default = self.name.eq_ignore_ascii_case(DEFAULT_TENANT);
        Terms {
            name: if is_default {
                DEFAULT_TENANT
            } else {
                &self.name
            }
            .into(),
            weight: self.weight.unwrap_or(1.0),
            priority: self.priority.or((!is_default).then_some(0)),
            limits: QuotaLimits {
                max_requests: self.max_requests,
                tokens_per_minute: self.tokens_per_minute,
            },
            models: self.models.clone(),
            ttft_target: self.ttft_target,
        }
    }

    /// The field that is wrong, and what was expected there.
    fn mistake(&self) -> Option<(&'static str, &'static str)> {
        if let Err(expected) = check_name(&self.name) {
            Some(("name", expected))
        } else if self
            .weight
            .is_some_and(|weight| !(1e-6..=1e6).contains(&weight))
        {
            Some(("weight", "a number above zero, from 0.000001 to 1000000"))
        } else if self.models.as_ref().is_some_and(BTreeSet::is_empty) {
            Some(("models", "at least one model; leave it out to allow all"))
        } else if !self.api_key.is_empty() && self.api_key_file.is_some() {
            Some(("api_key", "this or api_key_file, not both"))
        } else {
            None
        }
    }
}

/// Who has each key: a tenant by name, or else `auth`.
#[derive(Default)]
struct KeyOwners<'a>(HashMap<Secret, Option<&'a str>>);

impl<'a> KeyOwners<'a> {
    /// The keys that are written in place, and not in files.
    fn in_place(tenants: &'a [TenantConfig], auth: &AuthConfig) -> Result<Self, Problem> {
        let mut owners = Self(auth.api_key.iter().map(|key| (key.clone(), None)).collect());
        for (index, tenant) in tenants.iter().enumerate() {
            for key in &tenant.api_key {
                let claimed = owners.claim(key, Some(&tenant.name));
                claimed
                    .map_err(|error| Problem::new(format!("tenants[{index}].api_key"), error))?;
            }
        }
        Ok(owners)
    }

    fn claim(&mut self, key: &Secret, claimant: Option<&'a str>) -> anyhow::Result<()> {
        match *self.0.entry(key.clone()).or_insert(claimant) {
            owner if owner == claimant => Ok(()),
            Some(name) => bail!("duplicate key: the tenant {name:?} has it too"),
            None => bail!("duplicate key: it is one of the client keys of [auth] too"),
        }
    }
}

pub(super) fn validate(tenants: &[TenantConfig], auth: &AuthConfig) -> Result<(), Problem> {
    let mut names = HashSet::new();
    for (index, tenant) in tenants.iter().enumerate() {
        let problem =
            |field, message: &str| Problem::new(format!("tenants[{index}].{field}"), message);
        if let Some((field, expected)) = tenant.mistake() {
            return Err(problem(field, &format!("expected {expected}")));
        }
        if !names.insert(tenant.name.to_lowercase()) {
            let message = format!(
                "duplicate name: an earlier tenant is called {:?} too",
                tenant.name
            );
            return Err(problem("name", &message));
        }
    }
    KeyOwners::in_place(tenants, auth).map(drop)
}

/// Reads the files of client keys. A duplicate in one is blamed on its line there.
pub(super) fn read_roster(
    header: Option<HeaderName>,
    tenants: &[TenantConfig],
    auth: &AuthConfig,
) -> anyhow::Result<Roster> {
    let mut owners = KeyOwners::in_place(tenants, auth)?;
    let mut keys_of = |owner, in_place: &[Secret], file: &Option<PathBuf>| {
        let keys = match file {
            Some(file) => read_key_file(file, |key| owners.claim(key, owner))?,
            None => in_place.to_vec(),
        };
        anyhow::Ok(Vec::from_iter(keys.into_iter().map(Secret::expose)))
    };
    let plain_keys =
        keys_of(None, &auth.api_key, &auth.api_key_file).context("auth.api_key_file")?;
    let mut listed = Vec::new();
    for (index, tenant) in tenants.iter().enumerate() {
        let keys = keys_of(Some(&tenant.name), &tenant.api_key, &tenant.api_key_file);
        let keys = keys.with_context(|| format!("tenants[{index}].api_key_file"))?;
        listed.push((tenant.terms(), keys));
    }
    Ok(Roster {
        header,
        plain_keys,
        listed,
    })
}
