//! Which requests to send, and which instances no request could reach.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{member::Member, report::Problem};
use crate::fleet::Role;

/// Up to this many pairs of one model and group, each is tried.
const EVERY_PAIR_UP_TO: usize = 16;

/// One request: through a pair, or to a hybrid.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub prefill: Option<&'a Member>,
    /// The D or the hybrid.
    pub answerer: &'a Member,
    pub model: &'a Arc<str>,
}

fn in_role(members: &[Member], role: Role) -> impl Iterator<Item = &Member> {
    members
        .iter()
        .filter(move |member| member.reachable && member.role == role)
}

/// Every pair of a small fleet; of a large one, enough pairs to use each instance.
pub fn routes(members: &[Member]) -> Vec<Route<'_>> {
    let mut pools: BTreeMap<_, [Vec<&Member>; 2]> = BTreeMap::new();
    for (side, role) in [Role::Prefill, Role::Decode].into_iter().enumerate() {
        for member in in_role(members, role) {
            for model in &member.models {
                pools
                    .entry((model, member.protocol, &member.group))
                    .or_default()[side]
                    .push(member);
            }
        }
    }
    let mut tried = BTreeSet::new();
    let mut routes = Vec::new();
    for ((model, ..), [prefills, decodes]) in pools {
        for (p, d) in sample(prefills.len(), decodes.len()) {
            if tried.insert((&prefills[p].id, &decodes[d].id)) {
                routes.push(Route {
                    prefill: Some(prefills[p]),
                    answerer: decodes[d],
                    model,
                });
            }
        }
    }
    let alone = |answerer| {
        Some(Route {
            prefill: None,
            answerer,
            model: answerer.models.first()?,
        })
    };
    routes.extend(in_role(members, Role::Hybrid).filter_map(alone));
    routes
}

fn sample(prefills: usize, decodes: usize) -> Vec<(usize, usize)> {
    if prefills * decodes <= EVERY_PAIR_UP_TO {
        (0..prefills * decodes)
            .map(|at| (at / decodes, at % decodes))
            .collect()
    } else {
        (0..prefills.max(decodes))
            .map(|at| (at % prefills, at % decodes))
            .collect()
    }
}

/// Each P or D without a partner, or else a fleet that serves nothing.
pub fn gaps(members: &[Member]) -> Vec<Problem> {
    if members.iter().all(|member| member.role == Role::Encode) {
        let fix = "name engines with --prefill and --decode, with --hybrid, or in a --config file";
        return vec![Problem::new(
            "fleet",
            "it has no prefill, decode or hybrid instance",
            fix,
        )];
    }
    let mut gaps = Vec::new();
    for (role, opposite) in [(Role::Prefill, Role::Decode), (Role::Decode, Role::Prefill)] {
        let partners = Vec::from_iter(in_role(members, opposite));
        // A partner that is down has been reported already.
        if partners.is_empty() && members.iter().any(|member| member.role == opposite) {
            continue;
        }
        let unpaired = in_role(members, role).filter(|member| {
            partners
                .iter()
                .all(|partner| member.pairs_with(partner).is_none())
        });
        gaps.extend(unpaired.map(|member| why_unpaired(member, opposite, &partners)));
    }
    gaps
}

fn why_unpaired(member: &Member, opposite: Role, partners: &[&Member]) -> Problem {
    let shares_a_model = |partner: &&&Member| !partner.models.is_disjoint(&member.models);
    let mut candidates = partners.iter().filter(shares_a_model);
    let nearest = candidates
        .clone()
        .find(|partner| partner.protocol == member.protocol);
    let protocol = |member: &Member| {
        member
            .protocol
            .map_or("unknown", |protocol| protocol.name())
    };
    let group = |member: &Member| {
        member
            .group
            .as_ref()
            .map_or("no group".to_owned(), |group| format!("group {group:?}"))
    };
    let (problem, fix) = match (nearest, candidates.next(), partners.first()) {
        (Some(partner), ..) => (
            format!(
                "the groups differ: it is in {}, and {} in {}",
                group(member),
                partner.id,
                group(partner)
            ),
            "put a prefill and a decode instance in each group".to_owned(),
        ),
        (_, Some(partner), _) => (
            format!(
                "the protocols differ: it speaks {}, and {} {}",
                protocol(member),
                partner.id,
                protocol(partner)
            ),
            "run both with one engine and connector, and name it with --protocol".to_owned(),
        ),
        (.., Some(partner)) => (
            format!(
                "the models differ: it serves {:?}, and {} {:?}",
                member.models, partner.id, partner.models
            ),
            "start both with the same model and --served-model-name".to_owned(),
        ),
        (None, None, None) => (
            format!("there is no {opposite} instance to pair it with"),
            format!("add one with --{opposite}, or register this one with --hybrid"),
        ),
    };
    Problem::new(&member.id, problem, fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_fleet_has_every_pair_tried() {
        assert_eq!(sample(2, 2), [(0, 0), (0, 1), (1, 0), (1, 1)]);
        assert_eq!(sample(3, 0), []);
    }

    #[test]
    fn a_large_fleet_has_every_instance_used() {
        let (prefills, decodes): (BTreeSet<_>, BTreeSet<_>) = sample(7, 40).into_iter().unzip();

        assert_eq!(
            (sample(7, 40).len(), prefills.len(), decodes.len()),
            (40, 7, 40)
        );
    }
}
