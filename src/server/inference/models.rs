//! `/v1/models`: the models and aliases that a tenant may use, as their engines describe them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::{
    fleet::{ModelCard, Target},
    schedule::{Alias, Scheduler},
    tenant::Terms,
};

const KINDS_COMPARED: usize = 8;

/// Absent for a model that is configured, and that no engine lists.
type Cards = BTreeMap<Arc<str>, Option<ModelCard>>;

pub fn list(scheduler: &Scheduler, terms: &Terms) -> String {
    let (cards, aliases) = (cards(scheduler), scheduler.aliases());
    let mut names = BTreeSet::from_iter(cards.keys().map(|model| &**model));
    names.extend(aliases.all().map(|alias| &*alias.name));
    // A tenant's own list may have names that only a pattern matches.
    names.extend(terms.models.iter().flatten().map(String::as_str));
    let described = names
        .iter()
        .filter_map(|id| describe(scheduler, terms, &cards, id));
    let data = Vec::from_iter(described).join(",");
    format!(r#"{{"object":"list","data":[{data}]}}"#)
}

/// `id` is as it stands in the path.
pub fn one(scheduler: &Scheduler, terms: &Terms, id: &str) -> Option<String> {
    let id = percent_decode_str(id).decode_utf8().ok()?;
    describe(scheduler, terms, &cards(scheduler), &id)
}

fn describe(scheduler: &Scheduler, terms: &Terms, cards: &Cards, id: &str) -> Option<String> {
    let mut plain = json!({"id": id, "object": "model", "created": 0, "owned_by": "baton"});
    if let Some(alias) = scheduler.alias(id) {
        if let Some(length) = shortest_context(&alias, cards) {
            plain["max_model_len"] = length.into();
        }
        return terms.may_use_alias(&alias, id).then(|| plain.to_string());
    }
    let card = cards.get(id).filter(|_| terms.may_use(id))?.as_ref();
    Some(card.map_or_else(|| plain.to_string(), |card| card.json.to_string()))
}

/// A client cannot know which target will serve it.
fn shortest_context(alias: &Alias, cards: &Cards) -> Option<u32> {
    let weighted = alias.targets().filter(|&(_, share)| share > 0.0);
    let lengths = weighted.filter_map(|(model, _)| cards.get(model)?.as_ref()?.context_length);
    lengths.min()
}

fn cards(scheduler: &Scheduler) -> Cards {
    let known = scheduler.readiness();
    let mut described = BTreeMap::from_iter(known.models.keys().map(|model| (model.clone(), None)));
    scheduler.read(|registry| {
        let mut kinds: Vec<&Target> = Vec::new();
        for target in registry.endpoints().map(|endpoint| &**endpoint.target()) {
            // Replicas of one engine, with all their adapters, are read once.
            let is_alike = |it: &&Target| {
                it.context_length == target.context_length && it.models == target.models
            };
            if kinds.iter().rev().take(KINDS_COMPARED).any(is_alike) {
                continue;
            }
            let instance = registry.instance(&target.instance);
            let facts = instance.and_then(|instance| instance.facts(&target.address));
            kinds.extend(
                facts
                    .is_some_and(|it| !it.models.is_empty())
                    .then_some(target),
            );
            for model in &target.models {
                let shown = described.entry(model.clone()).or_default();
                // Long prompts go to the replica with the longest context, so its card is shown.
                let length = |card: &ModelCard| card.context_length;
                let card = facts.and_then(|facts| facts.card(model));
                if card.map(length) > shown.as_ref().map(length) {
                    *shown = card.cloned();
                }
            }
        }
    });
    described
}
