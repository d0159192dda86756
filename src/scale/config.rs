//! The `[[pools]]` tables.

use std::{
    collections::BTreeMap, num::NonZeroU16, path::PathBuf, str::FromStr, sync::Arc, time::Duration,
};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::template::has_port;
use crate::{fleet::Role, protocol::Protocol, wire::duration};

pub const MAX_POOL_SIZE: usize = 1024;
const MAX_NAME_BYTES: usize = 40;
/// A job is drained 30 s before its time limit, and needs some time to serve before that.
const SHORTEST_TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum LauncherKind {
    Process,
    Slurm,
    Kubernetes,
}

impl TryFrom<String> for LauncherKind {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let unknown =
            |_| format!("unknown launcher {name:?}: expected process, slurm or kubernetes");
        name.trim().parse().map_err(unknown)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(ascii_case_insensitive)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    LeaderWorkerSet,
}

/// Written as kubectl takes it: `deployment/decode`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: String,
}

impl TryFrom<String> for Workload {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (kind, name) = text.trim().split_once('/').unwrap_or_default();
        let kind = WorkloadKind::from_str(kind)
            .ok()
            .filter(|_| is_plain_name(name));
        let name = name.to_owned();
        kind.map(|kind| Self { kind, name })
            .ok_or("expected deployment/NAME, statefulset/NAME or leaderworkerset/NAME")
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    pub name: String,
    pub role: Role,
    pub model: Arc<str>,
    #[serde(default)]
    pub min: usize,
    pub max: usize,
    #[serde(default = "minutes::<10>", deserialize_with = "duration::positive")]
    pub idle_after: Duration,
    /// From when an engine runs until it passes its probe.
    #[serde(default = "minutes::<30>", deserialize_with = "duration::positive")]
    pub start_timeout: Duration,
    pub launcher: LauncherKind,

    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// For each engine, and under Slurm for each of its nodes.
    pub gpus: Option<u16>,
    pub protocol: Option<Protocol>,
    pub group: Option<Arc<str>>,
    pub movable: Option<bool>,
    pub hourly_price: Option<f64>,

    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    pub constraint: Option<String>,
    pub nodes: Option<NonZeroU16>,
    #[serde(default, deserialize_with = "duration::some_positive")]
    pub time_limit: Option<Duration>,
    #[serde(default)]
    pub sbatch_options: Vec<String>,
    pub log_dir: Option<PathBuf>,

    pub workload: Option<Workload>,
}

fn minutes<const COUNT: u64>() -> Duration {
    Duration::from_secs(60 * COUNT)
}

/// Safe in a file's name, a job's name and a URL.
pub(super) fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.bytes().all(is_plain)
}

impl PoolConfig {
    /// The key that is wrong, and why.
    pub fn mistake(&self) -> Option<(&'static str, String)> {
        use LauncherKind::*;
        let texts = self.command.iter().chain(self.env.values());
        let is_variable = |name: &String| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let runs_commands = self.launcher != Kubernetes;
        let rules = [
            (
                "name",
                is_plain_name(&self.name) && self.name.len() <= MAX_NAME_BYTES,
                "at most 40 letters, digits, dashes, dots and underscores",
            ),
            (
                "model",
                !self.model.trim().is_empty(),
                "the name under which its engines serve the model",
            ),
            ("max", self.max <= MAX_POOL_SIZE, "at most 1024"),
            ("min", self.min <= self.max, "no more than max"),
            (
                "command",
                !runs_commands || self.command.first().is_some_and(|it| !it.is_empty()),
                "a program and its arguments",
            ),
            (
                "command",
                !runs_commands || texts.clone().any(|text| has_port(text)),
                "{port} in an argument or in env, since Baton chooses each engine's port",
            ),
            (
                "command",
                !texts.clone().any(|text| text.contains('\0')),
                "no NUL character",
            ),
            (
                "env",
                self.env.keys().all(is_variable),
                "names of letters, digits and underscores",
            ),
            (
                "hourly_price",
                self.hourly_price
                    .is_none_or(|price| price.is_finite() && price >= 0.0),
                "zero or more",
            ),
            (
                "time_limit",
                self.time_limit
                    .is_none_or(|limit| limit >= SHORTEST_TIME_LIMIT),
                "a minute at least",
            ),
            (
                "workload",
                runs_commands || self.workload.is_some(),
                "what to scale, such as \"deployment/decode\"",
            ),
        ];
        let broken = rules.into_iter().find(|rule| !rule.1);
        let broken = broken.map(|(key, _, expected)| (key, format!("expected {expected}")));

        let (commands, slurm) = (&[Process, Slurm][..], &[Slurm][..]);
        let keys = [
            ("command", !self.command.is_empty(), commands),
            ("env", !self.env.is_empty(), commands),
            ("gpus", self.gpus.is_some(), commands),
            ("protocol", self.protocol.is_some(), commands),
            ("group", self.group.is_some(), commands),
            ("movable", self.movable.is_some(), commands),
            ("hourly_price", self.hourly_price.is_some(), commands),
            ("partition", self.partition.is_some(), slurm),
            ("qos", self.qos.is_some(), slurm),
            ("account", self.account.is_some(), slurm),
            ("constraint", self.constraint.is_some(), slurm),
            ("nodes", self.nodes.is_some(), slurm),
            ("time_limit", self.time_limit.is_some(), slurm),
            ("sbatch_options", !self.sbatch_options.is_empty(), slurm),
            ("log_dir", self.log_dir.is_some(), slurm),
            ("workload", self.workload.is_some(), &[Kubernetes]),
        ];
        let foreign = keys
            .into_iter()
            .find(|(_, is_set, users)| *is_set && !users.contains(&self.launcher));
        let foreign = foreign.map(|(key, ..)| {
            (
                key,
                format!("the launcher {} does not take this key", self.launcher),
            )
        });
        foreign.or(broken)
    }
}
