//! A registered instance: its description, who registered it, and what its servers have said.

use std::{collections::HashMap, fmt, str::FromStr};

use serde::Serialize;

use super::{Address, EndpointKey, EndpointSpec, EngineFacts, InstanceSpec, MAX_RANKS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Active,
    Unhealthy,
    Paused,
    Draining,
}

impl State {
    pub const ALL: [Self; 5] = [
        Self::Pending,
        Self::Active,
        Self::Unhealthy,
        Self::Paused,
        Self::Draining,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Active => "active",
            Self::Unhealthy => "unhealthy",
            Self::Paused => "paused",
            Self::Draining => "draining",
        }
    }
}

impl FromStr for State {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL
            .into_iter()
            .find(|state| state.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            format!(
                "unknown state {text:?}: expected one of {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Who registered an instance. A source changes only its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Flags, variables and the configuration file.
    Config,
    Api,
    Motor,
    Dns,
    Kubernetes,
    Slurm,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Api => "api",
            Self::Motor => "motor",
            Self::Dns => "dns",
            Self::Kubernetes => "kubernetes",
            Self::Slurm => "slurm",
        }
    }
}

#[derive(Debug)]
pub struct Instance {
    pub(super) spec: InstanceSpec,
    pub(super) source: Source,
    pub(super) paused: bool,
    pub(super) draining: bool,
    pub(super) endpoints: Vec<EndpointKey>,
    pub(super) facts: HashMap<Address, EngineFacts>,
}

impl Instance {
    pub fn spec(&self) -> &InstanceSpec {
        &self.spec
    }

    pub fn source(&self) -> Source {
        self.source
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// What one of its servers has said about itself, once it has been asked.
    pub fn facts(&self, server: &Address) -> Option<&EngineFacts> {
        self.facts.get(server)
    }

    /// The ranks to schedule on one of its servers; a lone `None` if it is not data-parallel.
    pub(super) fn ranks(&self, server: &EndpointSpec) -> Vec<Option<u32>> {
        let detected = self.facts(&server.url).and_then(|facts| facts.ranks);
        match (server.rank, server.ranks.or(detected)) {
            (None, Some(count @ 2..)) => (0..count.min(MAX_RANKS)).map(Some).collect(),
            (rank, _) => vec![rank],
        }
    }
}
