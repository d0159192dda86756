//! Whether an endpoint can take a request now: its line, the operator's caps, its room for answers
//! and its prefill window.

use crate::{
    fleet::{Endpoint, EngineGauges, Role},
    schedule::{
        load::{endpoint::EndpointLoad, line::RoomNeeded},
        order::{QueueKey, TenantId},
        state::SchedulerState,
    },
};

pub fn has_room(
    state: &SchedulerState,
    load: &EndpointLoad,
    needed: RoomNeeded,
    key: QueueKey,
) -> bool {
    let fits_window = |work| {
        // Replicas share no order, so a request that is overdue stops yielding to the others.
        let ahead = if key.is_due(state.time.now) {
            load.backlog.own_work(state.time.now)
        } else {
            load.backlog.work(state.time.now)
        };
        let waiting = load.line.on_time_work();
        load.backlog.admits(work, ahead, waiting, state.time.now)
    };
    next_in_line(state, load).is_none_or(|(first, _)| key <= first)
        && can_hold(state, load, needed, key.tenant)
        && (!needed.is_paced || needed.prefill_work.is_none_or(fits_window))
}

/// The first in an endpoint's line, passing over a tenant that already has all it may have there.
pub fn next_in_line(state: &SchedulerState, load: &EndpointLoad) -> Option<(QueueKey, RoomNeeded)> {
    let mut heads = load.line.heads();
    heads.find(|(key, _)| !has_its_share(state, load, key.tenant))
}

/// Whether the request fits, leaving aside the line and the prefill window.
pub fn can_hold(
    state: &SchedulerState,
    load: &EndpointLoad,
    needed: RoomNeeded,
    tenant: TenantId,
) -> bool {
    let fits = |capacity| {
        let held = load.workload(&state.registry).kv;
        load.decode
            .fits(needed.kv, held, capacity, target_gap(state, load))
    };
    is_within_caps(state, load, needed)
        && !has_its_share(state, load, tenant)
        && (!needed.is_paced || !needed.answers || capacity(state, load).is_none_or(fits))
}

pub fn is_within_caps(state: &SchedulerState, load: &EndpointLoad, needed: RoomNeeded) -> bool {
    let held = || load.workload(&state.registry);
    let fits_batch = |cap: u32| held().requests < cap.into();
    let fits_budget = |fraction: f64| {
        let (gauges, held) = (gauges(state, load), held().kv);
        // A request larger than the whole budget runs alone.
        let together = held.saturating_add(needed.kv) as f64;
        let fits = |size| held == 0 || together <= fraction * size as f64;
        !needed.answers
            || (gauges.kv_capacity.is_none_or(fits)
                && gauges.kv_usage.is_none_or(|usage| usage <= fraction))
    };
    state.settings.batch_cap.is_none_or(fits_batch)
        && state.settings.kv_budget_fraction.is_none_or(fits_budget)
}

/// Answers cannot be taken back, so a tenant with competitors leaves them some of the room.
fn has_its_share(state: &SchedulerState, load: &EndpointLoad, tenant: TenantId) -> bool {
    let Some(holding) = load.decode.holdings.get(&tenant) else {
        return false;
    };
    let Some(limit) = holding.limit.filter(|limit| state.time.now < limit.until) else {
        return false;
    };
    let kv_room = capacity(state, load).map(|capacity| {
        let room = load.decode.limit(capacity, target_gap(state, load));
        let budget = state.settings.kv_budget_fraction;
        budget.map_or(room, |fraction| room.min(fraction * capacity as f64))
    });
    let fills = |held: u64, room: f64| held as f64 >= limit.share * room;
    kv_room.is_some_and(|room| fills(holding.kv, room))
        || (state.settings.batch_cap).is_some_and(|cap| fills(holding.requests, cap.into()))
}

/// A hybrid's gap mostly shows its prefills, so holding back its KV would not shorten the gap.
fn target_gap(state: &SchedulerState, load: &EndpointLoad) -> f64 {
    match load.target.role {
        Role::Decode => state.targets.itl.as_secs_f64(),
        _ => f64::INFINITY,
    }
}

/// The share of an endpoint that its answers take, if one of its limits is known.
pub fn answers_use(state: &SchedulerState, load: &EndpointLoad) -> Option<f64> {
    let is_decode = load.target.role == Role::Decode;
    let workload = load.workload(&state.registry);
    let kv = match is_decode {
        true => workload.kv.saturating_sub(load.decode.starting_kv),
        false => load.decode.answering_kv,
    };
    let target_gap = state.targets.itl.as_secs_f64();
    let by_kv = load
        .decode
        .utilisation(kv, capacity(state, load), target_gap);
    let cap = state.settings.batch_cap.filter(|_| is_decode);
    let by_cap = cap.map(|cap| workload.requests as f64 / f64::from(cap));
    let known = [by_kv, by_cap, (kv == 0).then_some(0.0)];
    known.into_iter().flatten().reduce(f64::max)
}

pub fn capacity(state: &SchedulerState, load: &EndpointLoad) -> Option<u64> {
    gauges(state, load).kv_capacity.filter(|&tokens| tokens > 0)
}

fn gauges(state: &SchedulerState, load: &EndpointLoad) -> EngineGauges {
    let endpoint = state.registry.endpoint(load.key);
    endpoint.map(Endpoint::gauges).unwrap_or_default()
}
