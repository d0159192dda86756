//! Chooses endpoints for a request.

use super::{
    Demand, Policy, Refusal, Settings, Shape, Split,
    pool::{Candidate, Lane, Pool},
};
use crate::fleet::{Endpoint, EndpointKey, InstanceId, Registry, Role, State};

pub(super) fn check_pin(
    registry: &Registry,
    model: &str,
    role: Role,
    id: &InstanceId,
) -> Result<(), Refusal> {
    let bad = |why, transient| {
        Err(Refusal::BadPin {
            role,
            why,
            transient,
        })
    };
    let Some(instance) = registry.instance(id) else {
        return bad("does not exist", false);
    };
    if instance.spec().role != role {
        bad("has another role", false)
    } else if registry.state_of(instance) != State::Active {
        bad("is not active", true)
    } else if !registry
        .endpoints_of(instance)
        .any(|e| e.target().serves(model))
    {
        bad("does not serve this model", false)
    } else {
        Ok(())
    }
}

fn weight(endpoint: &Endpoint) -> u64 {
    let load = endpoint.load();
    load.tokens
        + if endpoint.target().role == Role::Prefill {
            0
        } else {
            load.kv
        }
}

pub(super) fn best(
    registry: &Registry,
    policy: Policy,
    lane: &Lane,
    avoid: &[EndpointKey],
    extra: impl Fn(&Candidate, &Endpoint) -> Option<(u8, u64)>,
) -> Option<((u8, u64), usize)> {
    let count = lane.candidates.len();
    (0..count)
        .map(|step| (lane.turn.get() + step) % count)
        .filter_map(|at| {
            let candidate = &lane.candidates[at];
            let endpoint = registry.endpoint(candidate.key)?;
            let (shun, load) = extra(candidate, endpoint)?;
            let own = u8::from(avoid.contains(&candidate.key)) * 2
                + u8::from(endpoint.is_on_trial() && endpoint.load().requests > 0);
            let load = if policy == Policy::RoundRobin {
                0
            } else {
                load + weight(endpoint)
            };
            Some(((shun + own, load), at))
        })
        .min_by_key(|(score, _)| *score)
}

pub(super) fn take(lane: &Lane, at: usize) -> Candidate {
    lane.turn.set(at + 1);
    lane.candidates[at]
}

pub(super) fn select(
    registry: &Registry,
    settings: &Settings,
    pool: &Pool,
    demand: &Demand,
) -> Result<(EndpointKey, Option<EndpointKey>), Refusal> {
    for (role, id) in demand.pins.iter() {
        check_pin(registry, &demand.model, role, id)?;
    }
    let allows = |endpoint: &Endpoint, partner: Option<Role>| {
        let target = endpoint.target();
        demand.only.is_none_or(|only| only(target))
            && (partner.is_some() || demand.shape == Shape::OneLeg || target.serves_alone())
            && demand
                .pins
                .iter()
                .all(|(role, id)| Some(role) == partner || *id == target.instance)
    };
    let decodes: Vec<_> = pool
        .groups
        .iter()
        .map(|group| {
            best(
                registry,
                settings.policy,
                &group.decodes,
                &demand.avoid,
                |_, e| allows(e, Some(Role::Prefill)).then_some((0, 0)),
            )
        })
        .collect();
    let lanes: &[&Lane] = match demand.shape {
        Shape::Any if settings.prefill_decode_split == Split::Never && demand.pins.is_empty() => {
            &[&pool.unsplit, &pool.main]
        }
        Shape::Any => &[&pool.main],
        Shape::OneLeg => &[&pool.hybrids, &pool.prefills, &pool.decodes],
        _ => &[&pool.hybrids, &pool.decodes, &pool.prefills],
    };
    let found = lanes
        .iter()
        .filter_map(|lane| {
            let (score, at) = best(
                registry,
                settings.policy,
                lane,
                &demand.avoid,
                |candidate, e| match candidate.group {
                    Some(group) => decodes[group]
                        .filter(|_| allows(e, Some(Role::Decode)))
                        .map(|(score, _)| score),
                    None => allows(e, None).then_some((0, 0)),
                },
            )?;
            Some((score.0, lane, at))
        })
        .min_by_key(|found| found.0);
    let Some((_, lane, at)) = found else {
        return Err(demand
            .pins
            .iter()
            .last()
            .map_or(Refusal::Unsuitable, |(role, _)| Refusal::BadPin {
                role,
                why: "cannot serve this request",
                transient: false,
            }));
    };
    let first = take(lane, at);
    Ok((
        first.key,
        first
            .group
            .and_then(|group| Some(take(&pool.groups[group].decodes, decodes[group]?.1).key)),
    ))
}
