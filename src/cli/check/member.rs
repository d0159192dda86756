//! An instance as the probes found it.

use std::{collections::BTreeSet, sync::Arc};

use serde::Serialize;

use super::report::Problem;
use crate::{
    fleet::{Address, Instance, InstanceId, Registry, Role, State},
    protocol::Protocol,
};

#[derive(Debug, Serialize)]
pub struct Member {
    pub id: InstanceId,
    pub role: Role,
    pub urls: BTreeSet<Address>,
    /// Whether any of its servers passed its probe.
    pub reachable: bool,
    pub models: BTreeSet<Arc<str>>,
    pub protocol: Option<Protocol>,
    pub group: Option<Arc<str>>,
    pub bootstrap_port: Option<u16>,
    pub warnings: BTreeSet<String>,
    /// Each server that failed its probe, and why.
    #[serde(skip)]
    failures: BTreeSet<(Address, String)>,
}

impl Member {
    pub fn all(registry: &Registry) -> Vec<Self> {
        let mut members = Vec::from_iter(
            registry
                .instances()
                .map(|instance| Self::of(registry, instance)),
        );
        members.sort_by_key(|member| member.role);
        members
    }

    fn of(registry: &Registry, instance: &Instance) -> Self {
        let spec = instance.spec();
        let targets = || {
            registry
                .endpoints_of(instance)
                .map(|endpoint| endpoint.target())
        };
        let failed = registry
            .endpoints_of(instance)
            .filter(|endpoint| endpoint.state() != State::Active);
        Self {
            id: spec.id.clone(),
            role: spec.role,
            urls: targets().map(|target| target.address.clone()).collect(),
            reachable: registry.state_of(instance) == State::Active,
            models: targets().flat_map(|target| target.models.clone()).collect(),
            protocol: targets().find_map(|target| target.protocol),
            group: spec.group.clone(),
            bootstrap_port: targets().find_map(|target| target.bootstrap_port),
            warnings: targets()
                .filter_map(|target| instance.facts(&target.address)?.warning.clone())
                .collect(),
            failures: failed
                .map(|endpoint| {
                    (
                        endpoint.target().address.clone(),
                        endpoint
                            .problem()
                            .unwrap_or("its probe timed out")
                            .to_owned(),
                    )
                })
                .collect(),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.failures.iter().map(|(url, cause)| {
            let fix = format!(
                "start the engine or let it finish loading, and make sure that {url}/health and /v1/models answer from this machine"
            );
            Problem::new(&self.id, cause, fix)
        })
    }

    /// The first model on which it could be paired with `other`.
    pub fn pairs_with<'a>(&'a self, other: &'a Self) -> Option<&'a Arc<str>> {
        let agrees = self.protocol == other.protocol && self.group == other.group;
        self.models
            .intersection(&other.models)
            .next()
            .filter(|_| agrees)
    }
}
