//! Chooses endpoints for the legs that never queue: encoding media, and freeing a hand-off.

use super::{
    pick::{Fit, Pick},
    pins::check_pin,
    policy::tokens_and_kv,
};
use crate::{
    fleet::{EndpointKey, Role, Target},
    schedule::{
        demand::{EncodeDemand, Refusal},
        prefix::matches::Matches,
        state::SchedulerState,
    },
};

pub fn select_encoder(
    state: &SchedulerState,
    demand: &EncodeDemand,
    matches: &Matches,
    tokens: u32,
) -> Result<Option<EndpointKey>, Refusal> {
    if let Some(id) = demand.pin {
        let split = state.settings.prefill_decode_split;
        check_pin(&state.registry, split, demand.model, Role::Encode, id)?;
    }
    let model = state.models.runnable(Some(demand.model))?;
    let encode_cost = state.settings.policy.rules().encode_cost;
    let pick = Pick::best(&model.encoders, |candidate| {
        let load = &state.loads[candidate.key];
        let unseen = tokens.saturating_sub(matches.at(candidate.key.slot()));
        let cost = encode_cost(load.workload(&state.registry), unseen);
        let is_allowed = demand.pin.is_none_or(|id| *id == load.target.instance);
        is_allowed.then(|| Fit::of(&state.registry, load, demand.avoid, cost))
    });
    Ok(pick.map(Pick::take))
}

pub fn select_spare_decoder(
    state: &SchedulerState,
    model: &str,
    prefill: &Target,
    avoid: EndpointKey,
) -> Option<EndpointKey> {
    // A group ends when its last P leaves, so the partners are sought among every D.
    let pick = Pick::best(&state.models.get(model)?.decodes, |candidate| {
        let load = &state.loads[candidate.key];
        let cost = tokens_and_kv(load.workload(&state.registry));
        let is_partner = load.key != avoid && load.target.pairing() == prefill.pairing();
        is_partner.then(|| Fit::of(&state.registry, load, &[], cost))
    });
    pick.map(|pick| pick.candidate().key)
}
