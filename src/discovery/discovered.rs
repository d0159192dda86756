//! Engines that an orchestrator runs, as Pods or as jobs, and the instances that they stand for.

use std::{
    collections::HashSet,
    num::NonZeroU16,
    time::{Duration, SystemTime},
};

use serde::Serialize;

use crate::fleet::{Address, EndpointSpec, InstanceId, InstanceSpec, Role};

/// Where vLLM listens unless told otherwise.
pub(super) const DEFAULT_PORT: NonZeroU16 = NonZeroU16::new(8000).unwrap();

/// An engine that is about to be killed gets no new requests for this long before,
pub const DRAIN_LEAD: Duration = Duration::from_secs(30);
/// and loses those that it still has this long before.
const MOVE_LEAD: Duration = Duration::from_secs(10);
pub const NEAR_ITS_LIMIT: &str = "near its time limit";

/// What an orchestrator says about one Pod or job, whether or not it is an instance now.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DiscoveredEngine {
    pub id: InstanceId,
    pub role: Option<Role>,
    pub phase: &'static str,
    pub reason: Option<String>,
    /// Present while it may take requests.
    #[serde(skip)]
    pub spec: Option<InstanceSpec>,
    /// The end of a Pod's grace period, or of a job's time limit.
    #[serde(skip)]
    pub killed_at: Option<SystemTime>,
}

impl DiscoveredEngine {
    /// An engine that takes no requests.
    pub fn idle(
        id: InstanceId,
        role: Option<Role>,
        phase: &'static str,
        reason: Option<String>,
    ) -> Self {
        Self {
            id,
            role,
            phase,
            reason,
            spec: None,
            killed_at: None,
        }
    }

    /// Takes an engine out shortly before it is killed, and says how soon its requests should move.
    pub fn retire_if_due(&mut self, now: SystemTime) -> Option<Duration> {
        let left = self.killed_at?.duration_since(now).unwrap_or_default();
        if left <= DRAIN_LEAD && self.spec.take().is_some() {
            (self.phase, self.reason) = ("terminating", Some(NEAR_ITS_LIMIT.into()));
        }
        self.spec.is_none().then(|| left.saturating_sub(MOVE_LEAD))
    }

    pub fn invalid(id: InstanceId, role: Option<Role>, error: impl ToString) -> Self {
        Self::idle(id, role, "invalid", Some(error.to_string()))
    }

    /// An engine that is up on `host`. `tag` looks up a label, an annotation or a word of a comment.
    pub fn running<'a>(
        id: InstanceId,
        role: Role,
        host: &str,
        default_port: u16,
        tag: impl Fn(&str) -> Option<&'a str>,
    ) -> Self {
        match describe(id.clone(), role, host, default_port, tag) {
            Ok(spec) => Self {
                spec: Some(spec),
                ..Self::idle(id, Some(role), "running", None)
            },
            Err(error) => Self::invalid(id, Some(role), error),
        }
    }
}

fn describe<'a>(
    id: InstanceId,
    role: Role,
    host: &str,
    default_port: u16,
    tag: impl Fn(&str) -> Option<&'a str>,
) -> anyhow::Result<InstanceSpec> {
    let tag = |name| tag(name).map(str::trim).filter(|value| !value.is_empty());
    let list = |name| {
        tag(name)
            .into_iter()
            .flat_map(|value| value.split(','))
            .map(str::trim)
    };
    let number = |name: &'static str| {
        let read = |value: &str| {
            value
                .parse::<u16>()
                .map_err(|_| anyhow::anyhow!("bad {name} {value:?}: expected a number up to 65535"))
        };
        list(name).map(read).collect::<anyhow::Result<Vec<u16>>>()
    };
    let tls = match tag("scheme").map(str::to_ascii_lowercase).as_deref() {
        None | Some("http") => false,
        Some("https") => true,
        Some(other) => anyhow::bail!("bad scheme {other:?}: expected http or https"),
    };
    let mut ports = number("port")?;
    if ports.is_empty() {
        ports.push(default_port);
    }
    let (ranks, bootstrap_ports) = (number("ranks")?, number("bootstrap-port")?);
    let mut event_ports = number("kv-events")?;
    event_ports.extend(number("kv_events")?);
    // A list gives each port its own value, and a single value serves them all.
    let nth = |values: &[u16], n: usize| values.get(n).or(values.last()).copied();
    let mut spec = InstanceSpec::new(id, role, Vec::new());
    for (n, port) in ports.into_iter().enumerate() {
        spec.endpoints.push(EndpointSpec {
            ranks: nth(&ranks, n).map(u32::from),
            bootstrap_port: nth(&bootstrap_ports, n),
            kv_events: nth(&event_ports, n),
            ..Address::new(tls, host, port)?.into()
        });
    }
    spec.models = list("model").map(Into::into).collect();
    spec.protocol = tag("protocol").map(str::parse).transpose()?;
    spec.group = tag("group").map(Into::into);
    spec.hourly_price = tag("hourly-price").map(|price| price.parse().unwrap_or(f64::NAN));
    spec.movable = match tag("movable").map(str::to_ascii_lowercase).as_deref() {
        None => None,
        Some("true") => Some(true),
        Some("false") => Some(false),
        Some(other) => anyhow::bail!("bad movable {other:?}: expected true or false"),
    };
    spec.validate()?;
    Ok(spec)
}

/// Leaves each address to the newest engine that claims it. An orchestrator may hand an address on
/// before it reports that the last holder has gone.
pub(super) fn settle_addresses(oldest_first: &mut [DiscoveredEngine]) {
    let mut taken = HashSet::new();
    for engine in oldest_first.iter_mut().rev() {
        let mut servers = engine.spec.iter().flat_map(|spec| &spec.endpoints);
        if let Some(server) = servers.find(|server| !taken.insert(server.url.clone())) {
            engine.reason = Some(format!("a newer engine has the address {}", server.url));
            (engine.phase, engine.spec) = ("superseded", None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Protocol;

    fn tagged(id: &str, role: Role, tags: &[(&str, &str)]) -> DiscoveredEngine {
        let tag = |name: &str| {
            tags.iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| *value)
        };
        DiscoveredEngine::running(id.parse().unwrap(), role, "fd00::1", 8000, tag)
    }

    #[test]
    fn tags_describe_the_instance() {
        let tags = [
            ("port", "8000, 8001"),
            ("ranks", "4"),
            ("bootstrap-port", "8998,8999"),
            ("scheme", "HTTPS"),
            ("model", "a,b"),
            ("protocol", "sglang"),
            ("group", "v2"),
            ("hourly-price", "2.5"),
            ("movable", "True"),
        ];
        let spec = tagged("p", Role::Prefill, &tags).spec.unwrap();
        let servers = [
            "https://[fd00::1]:8000,ranks=4,bootstrap_port=8998",
            "https://[fd00::1]:8001,ranks=4,bootstrap_port=8999",
        ];
        assert_eq!(
            spec.endpoints,
            servers.map(|text| text.parse::<EndpointSpec>().unwrap())
        );
        assert_eq!(spec.movable, Some(true));
        assert_eq!(spec.models.join(" "), "a b");
        assert_eq!(spec.protocol, Some(Protocol::Sglang));
        assert_eq!(
            (spec.group.as_deref(), spec.hourly_price),
            (Some("v2"), Some(2.5))
        );
    }

    #[test]
    fn a_bad_tag_keeps_the_engine_out_and_says_why() {
        for (tag, expected) in [
            (("port", "http"), "bad port"),
            (("port", "0"), "1 to 65535"),
            (("ranks", "0"), "1 to 1024"),
            (("scheme", "grpc"), "http or https"),
            (("protocol", "smoke"), "unknown protocol"),
            (("hourly-price", "free"), "hourly_price"),
            (("movable", "maybe"), "true or false"),
        ] {
            let engine = tagged("p", Role::Prefill, &[tag]);
            assert_eq!((engine.phase, engine.spec), ("invalid", None));
            assert!(engine.reason.unwrap().contains(expected), "{tag:?}");
        }
    }

    #[test]
    fn an_engine_drains_before_it_is_killed_and_its_requests_then_move() {
        let now = SystemTime::UNIX_EPOCH;
        for (left, phase, moves_within) in [
            (31, "running", None),
            (30, "terminating", Some(20)),
            (5, "terminating", Some(0)),
        ] {
            let mut engine = tagged("d", Role::Decode, &[]);
            engine.killed_at = Some(now + Duration::from_secs(left));
            let within = engine.retire_if_due(now).map(|within| within.as_secs());
            assert_eq!((engine.phase, within), (phase, moves_within));
        }
    }

    #[test]
    fn an_inherited_address_belongs_to_the_newer_engine() {
        let mut engines = [
            tagged("p", Role::Prefill, &[]),
            tagged("d", Role::Decode, &[]),
        ];
        settle_addresses(&mut engines);
        let outline = engines.map(|engine| (engine.phase, engine.spec.is_some()));
        assert_eq!(outline, [("superseded", false), ("running", true)]);
    }
}
