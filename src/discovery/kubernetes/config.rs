//! The `[kubernetes]` table.

use std::{collections::BTreeMap, num::NonZeroU16, path::PathBuf};

use serde::{Deserialize, Deserializer, de::Error};

use crate::fleet::Role;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesConfig {
    /// Baton's own namespace, or the kubeconfig's, when absent.
    pub namespace: Option<String>,
    /// The name of an InferencePool, whose Pods are engines with or without `role_label`.
    #[serde(deserialize_with = "object_name")]
    pub inference_pool: Option<String>,
    /// Narrows the Pods that carry `role_label`, or those of the pool.
    pub selector: Option<String>,
    pub role_label: String,
    /// Values of `role_label` that are not a role's name.
    pub roles: BTreeMap<String, Role>,
    pub group_label: String,
    /// For Pods that name no port of their own.
    pub port: Option<NonZeroU16>,
    /// When absent: the service account inside a cluster, and kubectl's configuration outside.
    pub kubeconfig: Option<PathBuf>,
}

/// It goes into a field selector, where other characters have a meaning.
fn object_name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(from)?;
    let is_allowed = |letter| matches!(letter, 'a'..='z' | '0'..='9' | '-' | '.');
    if name.is_empty() || !name.chars().all(is_allowed) {
        return Err(D::Error::custom(format!(
            "bad name {name:?}: expected lower-case letters, digits, - and ., without a namespace"
        )));
    }
    Ok(Some(name))
}

impl Default for KubernetesConfig {
    fn default() -> Self {
        Self {
            namespace: None,
            inference_pool: None,
            selector: None,
            role_label: "baton/role".into(),
            roles: BTreeMap::new(),
            group_label: "baton/group".into(),
            port: None,
            kubeconfig: None,
        }
    }
}
