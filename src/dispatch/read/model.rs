//! Decides which model a request means, among those that its tenant may use.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    dispatch::{clock::now, failure::Failure, state::DispatchState, wake},
    protocol::Sequence,
    schedule::{ModelOffer, Refusal, Scheduler},
    telemetry::Record,
    tenant::Terms,
    wire::Json,
};

/// Waits for a model that is asleep, for as long as a first token may take. `granted` is a model that an
/// alias has led to, which the tenant need not be allowed by name.
pub async fn find_model(
    state: &DispatchState,
    terms: &Terms,
    granted: Option<&str>,
    sequence: &Sequence,
    record: &Record,
) -> Result<ModelOffer, Failure> {
    let scheduler = &state.scheduler;
    let name = match look_up(scheduler, terms, granted, sequence, record) {
        Err((Refusal::Asleep, Some(name))) => name,
        found => return Ok(found.map_err(|(refusal, _)| refusal)?),
    };
    record.queued(now());
    Box::pin(wake::wait(
        scheduler,
        &name,
        state.config.timeouts.first_token,
    ))
    .await?;
    Ok(scheduler.model(Some(&name))?)
}

/// A model that the tenant may not use is refused just like one that does not exist. A refusal comes
/// with the model's name, if that is known.
fn look_up(
    scheduler: &Scheduler,
    terms: &Terms,
    granted: Option<&str>,
    sequence: &Sequence,
    record: &Record,
) -> Result<ModelOffer, (Refusal, Option<Arc<str>>)> {
    if terms.models.is_some() && !may_use_adapters(terms, sequence) {
        return Err((Refusal::UnknownModel, None));
    }
    let named = sequence.model(|adapter, base| is_sglang_adapter(scheduler, adapter, base));
    let implied;
    let name = match named.as_deref() {
        Some(name) if !terms.may_use(name) && granted != Some(name) => {
            return Err((Refusal::UnknownModel, None));
        }
        None if terms.models.is_some() => {
            implied = only_model(scheduler, terms).map_err(|refusal| (refusal, None))?;
            Some(&*implied)
        }
        named => named,
    };
    let offer = scheduler.model(name);
    // A known model's outage belongs in its own figures.
    let known = match &offer {
        Ok(offer) => Some(offer.name.clone()),
        Err(_) => scheduler.known_model(name),
    };
    if let Some(model) = &known {
        record.identify(model, sequence.is_streamed());
    }
    offer.map_err(|refusal| (refusal, known))
}

/// SGLang's `lora_path` names an adapter, or lists one for each prompt.
fn may_use_adapters(terms: &Terms, sequence: &Sequence) -> bool {
    let given = sequence.get("lora_path").into_iter();
    let mut names = given
        .flat_map(|path| path.items().chain([path]))
        .filter_map(Json::as_str);
    names.all(|name| name.is_empty() || terms.may_use(&name))
}

/// An adapter that has lost all its engines still counts, so that its outage shows.
pub fn is_sglang_adapter(scheduler: &Scheduler, name: &str, base: Option<&str>) -> bool {
    scheduler.known_model(Some(name)).is_some()
        && scheduler.read(|registry| {
            let targets = || registry.endpoints().map(|endpoint| endpoint.target());
            let mut bases = targets().filter_map(|target| target.sglang_base_of(name));
            bases.any(|own| base.is_none_or(|base| base == own))
                || !targets().any(|target| target.serves(name))
        })
}

/// It is never an adapter: for a body that names no model, an engine would use its base model.
fn only_model(scheduler: &Scheduler, terms: &Terms) -> Result<Arc<str>, Refusal> {
    if let Some(model) = scheduler.known_model(None) {
        return terms
            .may_use(&model)
            .then_some(model)
            .ok_or(Refusal::UnknownModel);
    }
    let mut allowed: BTreeSet<Arc<str>> = scheduler.read(|registry| {
        let targets = registry.endpoints().map(|endpoint| endpoint.target());
        let models = targets.flat_map(|target| &target.base_models);
        models
            .filter(|model| terms.may_use(model))
            .cloned()
            .collect()
    });
    let only = allowed.pop_first().filter(|_| allowed.is_empty());
    only.ok_or(Refusal::ModelRequired)
}
