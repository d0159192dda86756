//! `/v1/models`: the fleet's models, as their engines describe them.

use std::{collections::BTreeMap, sync::Arc};

use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::schedule::Scheduler;

pub fn list(scheduler: &Scheduler) -> String {
    let cards = Vec::from_iter(cards(scheduler).into_values());
    format!(r#"{{"object":"list","data":[{}]}}"#, cards.join(","))
}

/// `id` is as it stands in the path.
pub fn one(scheduler: &Scheduler, id: &str) -> Option<String> {
    cards(scheduler).remove(&*percent_decode_str(id).decode_utf8().ok()?)
}

fn cards(scheduler: &Scheduler) -> BTreeMap<Arc<str>, String> {
    let mut described: BTreeMap<Arc<str>, Option<Arc<str>>> = BTreeMap::new();
    scheduler.read(|registry| {
        for target in registry.endpoints().map(|endpoint| endpoint.target()) {
            for model in &target.models {
                let card = described.entry(model.clone()).or_default();
                if card.is_none() {
                    let facts = registry
                        .instance(&target.instance)
                        .and_then(|instance| instance.facts(&target.address));
                    let found =
                        facts.and_then(|facts| facts.models.iter().find(|card| card.id == *model));
                    *card = found.map(|card| card.json.clone());
                }
            }
        }
    });
    let describe = |(id, card): (Arc<str>, Option<Arc<str>>)| {
        // A model that is configured may be one that no engine lists.
        let plain =
            || json!({"id": id, "object": "model", "created": 0, "owned_by": "baton"}).to_string();
        let card = card.map_or_else(plain, |card| card.to_string());
        (id, card)
    };
    described.into_iter().map(describe).collect()
}
