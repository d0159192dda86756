//! Checks the instances that a client has pinned.

use crate::{
    fleet::{Instance, Registry, Role, State},
    schedule::{demand::Refusal, settings::Split},
};

/// Refuses a pin unless it names an active instance of that role and model.
pub fn check_pin(
    registry: &Registry,
    split: Split,
    model: &str,
    role: Role,
    id: &str,
) -> Result<(), Refusal> {
    let has_role = |found: &Instance| {
        let may_serve_whole = split == Split::Elastic && found.serving_as().opposite().is_some();
        found.serving_as() == role || (role == Role::Hybrid && may_serve_whole)
    };
    let serves_model = |found| {
        registry
            .endpoints_of(found)
            .any(|one| one.target().serves(model))
    };
    let (why, transient) = match registry.instance(id) {
        None => ("does not exist", false),
        Some(found) if !has_role(found) => ("has another role", false),
        Some(found) if registry.state_of(found) != State::Active => ("is not active", true),
        Some(found) if !serves_model(found) => ("does not serve this model", false),
        Some(_) => return Ok(()),
    };
    Err(Refusal::BadPin {
        role,
        why,
        transient,
    })
}
