//! The headers of a response: what may not pass from the engine, and who served the request.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use crate::{
    dispatch::read::headers::{instance_header, is_hop_by_hop},
    fleet::{EndpointKey, Role, Target},
};

/// Drops what must not pass from an engine's reply to the client.
pub fn clean_reply(headers: &mut HeaderMap) {
    let is_dropped = |name: &&HeaderName| {
        let name = name.as_str();
        // vLLM lets in every web page by default, and that is for `cors_origins` to decide.
        is_hop_by_hop(name, headers)
            || name.starts_with("x-baton-")
            || name.starts_with("access-control-")
    };
    let dropped: SmallVec<[HeaderName; 4]> = headers.keys().filter(is_dropped).cloned().collect();
    for name in dropped {
        headers.remove(name);
    }
}

/// The instances that worked on a request.
#[derive(Clone, Debug, Default)]
pub struct ServedBy(SmallVec<[Arc<Target>; 2]>);

impl ServedBy {
    pub fn add(&mut self, target: &Arc<Target>) {
        if self.0.iter().all(|known| known.instance != target.instance) {
            self.0.push(target.clone());
        }
    }

    pub fn endpoints(&self) -> impl Iterator<Item = EndpointKey> {
        self.0.iter().map(|target| target.key)
    }

    /// The D, or the engine that served alone.
    pub fn answering(&self) -> Option<Arc<Target>> {
        self.0.last().cloned()
    }

    pub fn keep_only_encoders(&mut self) {
        self.0.retain(|target| target.role == Role::Encode);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|target| self.add(target));
    }

    /// One header for each role. Several instances in a role are listed with commas.
    pub fn write(&self, headers: &mut HeaderMap) {
        for target in &self.0 {
            let name = instance_header(target.role);
            let value = match headers.get(&name) {
                Some(earlier) => HeaderValue::from_bytes(
                    &[earlier.as_bytes(), target.instance.as_bytes()].join(&b", "[..]),
                ),
                None => HeaderValue::from_bytes(target.instance.as_bytes()),
            };
            if let Ok(value) = value {
                headers.insert(name, value);
            }
        }
    }
}
