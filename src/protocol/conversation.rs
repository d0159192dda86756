//! Tells conversations apart by how they open, which is the same in every turn.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::Sequence;
use crate::wire::Json;

impl Sequence {
    /// A hash of the user's first message and of `user`, if the request has messages.
    pub fn conversation(&self, seed: u64) -> Option<u64> {
        let input = self
            .get("input")
            .filter(|_| self.route().takes_input_items());
        let messages = self.get("messages").or(input)?;
        let content = match messages.is_array() {
            true => opening(messages)?,
            false => messages,
        };

        let mut hash = XxHash3_64::with_seed(seed);
        hash.write(self.get("user").map_or(&[], Json::raw));
        // Clients turn a text into a list of parts and back, as they move their cache marks.
        hash.write(content.escaped().unwrap_or_default());
        let parts = content.items().chain([content]);
        for (key, value) in parts.flat_map(Json::members) {
            if !matches!(key, b"type" | b"cache_control") {
                hash.write(value.escaped().unwrap_or(value.raw()));
            }
        }
        Some(hash.finish())
    }
}

/// The content of the user's first message. Many clients put the time in the system prompt, and open
/// every chat with the same greeting. A history without a user is known by its first other item.
fn opening(messages: Json<'_>) -> Option<Json<'_>> {
    let mut first = None;
    for message in messages.items() {
        let [role, content] = message.pick(["role", "content"]);
        let is_from = |name| role.is_some_and(|role| role.is(name));
        if is_from("user") && content.is_some() {
            return content;
        } else if !is_from("system") && !is_from("developer") {
            first = first.or(content).or(Some(message));
        }
    }
    first
}
