//! Tells conversations apart by how they open, which is the same in every turn.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::Sequence;
use crate::wire::Json;

impl Sequence {
    /// A hash of the first message and of `user`, if the request has messages. The system prompt is
    /// left out, since many clients put the time in it.
    pub fn conversation(&self, seed: u64) -> Option<u64> {
        let input = self
            .get("input")
            .filter(|_| self.route().takes_input_items());
        let messages = self.get("messages").or(input)?;
        let is_instruction = |role: Json<'_>| role.is("system") || role.is("developer");
        let mut spoken =
            (messages.items()).filter(|it| !it.get("role").is_some_and(is_instruction));
        let content = match messages.is_array() {
            true => spoken.next()?.get("content")?,
            false => messages,
        };

        let mut hash = XxHash3_64::with_seed(seed);
        hash.write(self.get("user").map_or(&[], Json::raw));
        // Clients turn a text into a list of parts and back, as they move their cache marks.
        hash.write(content.escaped().unwrap_or_default());
        for (key, value) in content.items().flat_map(Json::members) {
            if !matches!(key, b"type" | b"cache_control") {
                hash.write(value.escaped().unwrap_or(value.raw()));
            }
        }
        Some(hash.finish())
    }
}
