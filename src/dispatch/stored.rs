//! Which engine holds each stored Responses answer. Only that one can follow it up.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    fleet::{EndpointKey, Target},
    wire::Json,
};

/// The oldest are forgotten first.
const REMEMBERED: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Holder {
    pub endpoint: EndpointKey,
    pub serves_alone: bool,
    pub model: Arc<str>,
}

/// Ids are kept as hashes, so that an engine's long one takes no more room.
#[derive(Default)]
pub struct StoredResponses(Mutex<(HashMap<u128, Holder>, VecDeque<u128>)>);

impl StoredResponses {
    pub fn remember(&self, id: Option<Json<'_>>, target: &Target, model: &Arc<str>) {
        let Some(id) = id.and_then(Json::as_str) else {
            return;
        };
        let id = xxh3_128(id.as_bytes());
        let holder = Holder {
            endpoint: target.key,
            serves_alone: target.serves_alone(),
            model: model.clone(),
        };
        let (holders, by_age) = &mut *self.0.lock();
        if holders.insert(id, holder).is_none() {
            by_age.push_back(id);
        }
        if by_age.len() > REMEMBERED
            && let Some(oldest) = by_age.pop_front()
        {
            holders.remove(&oldest);
        }
    }

    pub fn holder(&self, id: &str) -> Option<Holder> {
        self.0.lock().0.get(&xxh3_128(id.as_bytes())).cloned()
    }
}
