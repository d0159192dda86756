//! Instances behind a DNS name, such as a headless service: one for each address.

use std::{collections::HashSet, io, net::IpAddr, time::Duration};

use futures_util::future::join_all;
use serde::Deserialize;

use super::{back_off::BackOff, instance_config::InstanceConfig, sources::Sources};
use crate::{
    fleet::{Address, EndpointSpec, InstanceSpec, Source},
    schedule::Scheduler,
};

const INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);

/// An instance whose `url` holds the name. Each address becomes `ID@ADDRESS`, where the id is
/// the URL's host and port unless one is given.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "InstanceConfig")]
pub struct DnsConfig {
    pattern: InstanceSpec,
    server: EndpointSpec,
}

impl TryFrom<InstanceConfig> for DnsConfig {
    type Error = Box<dyn std::error::Error>;

    fn try_from(written: InstanceConfig) -> Result<Self, Self::Error> {
        let given_id = written.id.clone();
        let mut pattern = written.into_spec(given_id.clone().unwrap_or("dns".parse()?))?;
        let [server] = pattern.endpoints.as_slice() else {
            return Err("a DNS source takes one url".into());
        };
        let server = server.clone();
        pattern.id = given_id.map_or_else(|| server.url.authority().parse(), Ok)?;
        let config = Self { pattern, server };
        config
            .instance_at([u16::MAX; 8].into())
            .ok_or("the name is too long for an instance id: give a shorter id")?;
        Ok(config)
    }
}

impl DnsConfig {
    fn instance_at(&self, ip: IpAddr) -> Option<InstanceSpec> {
        let named = &self.server.url;
        let origin = Address::new(named.is_tls(), &ip.to_string(), named.port()).ok()?;
        let url = format!("{origin}{}", named.base_path()).parse().ok()?;
        Some(InstanceSpec {
            id: format!("{}@{ip}", self.pattern.id).parse().ok()?,
            endpoints: vec![EndpointSpec {
                url,
                ..self.server.clone()
            }],
            ..self.pattern.clone()
        })
    }

    fn has_found(&self, spec: &InstanceSpec) -> bool {
        spec.id
            .rsplit_once('@')
            .is_some_and(|(id, _)| *id == *self.pattern.id)
    }
}

/// For ever: follows the names.
pub async fn watch_dns(configs: Vec<DnsConfig>, scheduler: Scheduler, sources: Sources) {
    let mut back_off = BackOff::new(INTERVAL, LONGEST_WAIT);
    loop {
        let answers = join_all(configs.iter().map(|config| resolve(&config.server.url))).await;
        let known = scheduler.read(|registry| {
            let own = registry
                .instances()
                .filter(|known| known.source() == Source::Dns && !known.is_draining());
            own.map(|known| known.spec().clone()).collect()
        });
        let (listing, problems) = listing(&configs, &answers, known);
        sources.reconcile(&scheduler, Source::Dns, listing);
        if problems.is_empty() {
            sources.succeeded("dns");
        } else {
            sources.failed("dns", problems.join("; "));
        }
        if problems.len() < configs.len() {
            back_off.reset();
        }
        tokio::time::sleep(back_off.next_wait()).await;
    }
}

async fn resolve(url: &Address) -> io::Result<Vec<IpAddr>> {
    let found =
        tokio::time::timeout(TIMEOUT, tokio::net::lookup_host((url.host(), url.port()))).await??;
    Ok(found.map(|socket| socket.ip()).collect())
}

/// The instances that the answers stand for, and what went wrong.
fn listing(
    configs: &[DnsConfig],
    answers: &[io::Result<Vec<IpAddr>>],
    mut known: Vec<InstanceSpec>,
) -> (Vec<InstanceSpec>, Vec<String>) {
    let (mut listing, mut unanswered, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    for (config, answer) in configs.iter().zip(answers) {
        match answer {
            Ok(ips) => {
                // A dual-stack Pod has an address in each family, and is still one engine.
                let wants_v4 = ips.iter().any(IpAddr::is_ipv4);
                let ips = ips.iter().filter(|ip| ip.is_ipv4() == wants_v4);
                listing.extend(ips.filter_map(|&ip| config.instance_at(ip)));
            }
            Err(error) => {
                unanswered.push(config);
                problems.push(format!(
                    "cannot resolve {}: {error}",
                    config.server.url.host()
                ));
            }
        }
    }
    // A name with no address left looks like an outage, so its instances stay, unless another
    // name has inherited their address.
    let taken: HashSet<_> = listing
        .iter()
        .flat_map(|spec| &spec.endpoints)
        .map(|server| &server.url)
        .collect();
    known.retain(|spec| {
        unanswered.iter().any(|config| config.has_found(spec))
            && !spec
                .endpoints
                .iter()
                .any(|server| taken.contains(&server.url))
    });
    listing.append(&mut known);
    (listing, problems)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configs() -> [DnsConfig; 2] {
        [
            "role = 'prefill'\nurl = 'p.svc:8000,ranks=2'",
            "id = 'd'\nrole = 'decode'\nurl = 'd.svc:8000'",
        ]
        .map(|table| toml::from_str(table).unwrap())
    }

    fn found(ips: &[&str]) -> io::Result<Vec<IpAddr>> {
        Ok(ips.iter().map(|ip| ip.parse().unwrap()).collect())
    }

    fn ids(listing: &[InstanceSpec]) -> Vec<&str> {
        listing.iter().map(|spec| &*spec.id).collect()
    }

    #[test]
    fn each_address_of_one_family_becomes_an_instance() {
        let answers = [
            found(&["192.0.2.1", "2001:db8::1", "192.0.2.2"]),
            found(&["2001:db8::3"]),
        ];

        let (listing, problems) = listing(&configs(), &answers, Vec::new());

        assert_eq!(
            ids(&listing),
            [
                "p.svc:8000@192.0.2.1",
                "p.svc:8000@192.0.2.2",
                "d@2001:db8::3"
            ]
        );
        assert_eq!(
            listing[0].endpoints,
            ["192.0.2.1:8000,ranks=2".parse().unwrap()]
        );
        assert!(problems.is_empty());
    }

    #[test]
    fn a_failed_look_up_keeps_its_instances_but_for_an_address_that_moved() {
        let answers = [found(&["192.0.2.1", "192.0.2.2"]), found(&["192.0.2.3"])];
        let (before, _) = listing(&configs(), &answers, Vec::new());

        let answers = [Err(io::Error::other("no answer")), found(&["192.0.2.2"])];
        let (after, problems) = listing(&configs(), &answers, before);

        assert_eq!(ids(&after), ["d@192.0.2.2", "p.svc:8000@192.0.2.1"]);
        assert_eq!(problems, ["cannot resolve p.svc: no answer"]);
    }

    #[test]
    fn a_source_takes_one_name() {
        let error =
            toml::from_str::<DnsConfig>("role = 'decode'\nendpoints = ['a:1', 'b:1']").unwrap_err();
        assert!(error.to_string().contains("one url"));
    }
}
