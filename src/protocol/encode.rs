//! vLLM's encode stage: each image, sound or video goes to an E in a chat request of its own, and
//! what the encoders answer is merged for whoever prefills.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{PromptPart, Route, Sequence, prompt::media_in};
use crate::wire::{Edits, Json, Object, Rope, quoted};

const PARAMS: &str = "ec_transfer_params";

/// One part of a message that an E can encode.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    part: Json<'a>,
    tokens: u32,
}

/// Only chat has media in the form that an E takes. On other routes, P encodes for itself.
pub fn items(sequence: &Sequence) -> Vec<Item<'_>> {
    let request = &sequence.request;
    let messages = (request.route == Route::Chat && request.may_have_media)
        .then(|| request.body.get("messages"));
    let is_encodable = |part: Json<'_>| {
        matches!(
            part.get("type").and_then(Json::escaped),
            Some(b"image_url" | b"audio_url" | b"input_audio" | b"video_url")
        )
    };
    let media = messages.flatten().map(media_in).unwrap_or_default();
    media
        .into_iter()
        .filter(|(part, _)| is_encodable(*part))
        .map(|(part, tokens)| Item { part, tokens })
        .collect()
}

impl<'a> Item<'a> {
    pub fn as_prompt(self) -> PromptPart<'a> {
        PromptPart::Media {
            text: self.part.raw(),
            tokens: self.tokens,
        }
    }

    /// The request for its E. The options that are copied change the item's cache key.
    pub fn body(self, sequence: &Sequence, model: &str) -> Rope {
        let original = &sequence.request.body;
        let mut body = Rope::default();
        body.push_copy(b"{\"model\":");
        body.push_copy(&quoted(model));
        body.push_copy(br#","stream":false,"messages":[{"role":"user","content":["#);
        body.push_slice(original.text(), self.part.raw());
        body.push_copy(b"]}]");
        for key in ["mm_processor_kwargs", "media_io_kwargs"] {
            if let Some(options) = original.get(key) {
                body.push_copy(format!(",\"{key}\":").as_bytes());
                body.push_slice(original.text(), options.raw());
            }
        }
        body.push_copy(b"}");
        body
    }
}

/// The override that passes on what the encoders answered. A connector that shares storage
/// answers nothing, and needs none.
pub fn merged(replies: impl IntoIterator<Item = Bytes>) -> Edits {
    let replies = Vec::from_iter(
        replies
            .into_iter()
            .filter_map(|reply| Object::parse(reply).ok()),
    );
    let by_hash: BTreeMap<&[u8], Json<'_>> = replies
        .iter()
        .filter_map(|reply| reply.get(PARAMS))
        .flat_map(Json::members)
        .collect();
    if by_hash.is_empty() {
        return Edits::default();
    }
    let members = Vec::from_iter(
        by_hash
            .into_iter()
            .map(|(hash, place)| [b"\"", hash, b"\":", place.raw()].concat()),
    );
    Edits::default().set(PARAMS, [b"{", &members.join(&b',')[..], b"}"].concat())
}
