//! The parts of a request that an engine would tokenize, in the order it would read them.

use memchr::{memchr, memmem};
use smallvec::SmallVec;

use super::{Engine, Route, Sequence};
use crate::wire::Json;

/// Rough costs. An item's length in base64 says little about how many tokens it becomes.
const IMAGE_TOKENS: u32 = 1024;
const AUDIO_TOKENS: u32 = 768;
/// About half a minute of uncompressed speech.
const AUDIO_BYTES: usize = 1 << 20;
const VIDEO_TOKENS: u32 = 8192;
const DOCUMENT_TOKENS: u32 = 4096;
/// Any more count as text, and are left for whoever prefills to encode or refuse.
const MAX_MEDIA: usize = 1024;

/// A piece of a prompt, as raw JSON text. Joined in order, the parts of a conversation's next turn
/// extend those of the last one: closing brackets and quotes are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PromptPart<'a> {
    Text(&'a [u8]),
    /// A list of token ids, whose count is exact.
    TokenIds {
        text: &'a [u8],
        count: u32,
    },
    /// An image, a sound or a video, with an estimate for its kind.
    Media {
        text: &'a [u8],
        tokens: u32,
    },
}

/// What engines do with the block that opens Claude Code's `system`, and differs in each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BillingHeader {
    Dropped,
    Tokenized,
}

impl BillingHeader {
    pub fn on(mut engines: impl Iterator<Item = Engine>) -> Self {
        match engines.all(|engine| engine == Engine::Sglang) {
            true => Self::Tokenized,
            false => Self::Dropped,
        }
    }
}

/// The blocks of `system` after a billing header, if it opens with one.
fn after_billing_header(system: Json<'_>) -> Option<&[u8]> {
    let first = system.first()?;
    let text = first.get("text")?.escaped()?;
    let (_, rest) = first.surroundings(system.listed()?)?;
    text.starts_with(b"x-anthropic-billing-header")
        .then_some(rest)
}

/// Agents move their `cache_control` marks to the latest messages in each turn, and no engine
/// tokenizes them. Inside a string the quotes would be escaped, so each match is a key.
fn push_without_cache_marks<'a>(parts: &mut Parts<'a>, mut text: &'a [u8]) {
    const KEY: &[u8] = b"\"cache_control\"";
    // Anthropic allows four. The bound keeps a body of nothing but marks cheap.
    const MAX_MARKS: usize = 64;
    for _ in 0..MAX_MARKS {
        let Some(start) = memmem::find(text, KEY) else {
            break;
        };
        let (before, value) = (text[..start].trim_ascii_end(), &text[start + KEY.len()..]);
        let value = value
            .trim_ascii_start()
            .strip_prefix(b":")
            .map(<[u8]>::trim_ascii_start);
        let Some(end) = value
            .filter(|value| value.starts_with(b"{"))
            .and_then(|value| Some(&value[memchr(b'}', value)? + 1..]))
        else {
            parts.push(PromptPart::Text(&text[..start + KEY.len()]));
            text = &text[start + KEY.len()..];
            continue;
        };
        let (before, after) = match before.strip_suffix(b",") {
            Some(before) => (before, end),
            None => (
                &text[..start],
                end.strip_prefix(b",").unwrap_or(end).trim_ascii_start(),
            ),
        };
        parts.push(PromptPart::Text(before));
        text = after;
    }
    parts.push(PromptPart::Text(text));
}

type Parts<'a> = SmallVec<[PromptPart<'a>; 4]>;

fn media_tokens(part: Json<'_>) -> Option<u32> {
    match part.get("type")?.escaped()? {
        b"image_url" | b"input_image" | b"image" | b"image_embeds" => Some(IMAGE_TOKENS),
        b"audio_url" | b"input_audio" => Some(AUDIO_TOKENS),
        b"video_url" => Some(VIDEO_TOKENS),
        b"file" | b"input_file" | b"document" => Some(DOCUMENT_TOKENS),
        _ => None,
    }
}

/// The media in a list of messages, each with its estimate. A tool's result may hold some too.
pub(super) fn media_in(messages: Json<'_>) -> Vec<(Json<'_>, u32)> {
    fn content(holder: Json<'_>) -> impl Iterator<Item = Json<'_>> {
        holder.get("content").into_iter().flat_map(Json::items)
    }
    let parts = messages
        .items()
        .flat_map(content)
        .flat_map(|part| [part].into_iter().chain(content(part)));
    parts
        .filter_map(|part| Some((part, media_tokens(part)?)))
        .take(MAX_MEDIA)
        .collect()
}

impl Sequence {
    pub fn prompt(&self, billing_header: BillingHeader) -> Parts<'_> {
        let keys: &[&str] = match self.route() {
            Route::Chat => &["tools", "messages"],
            Route::Completions => &["prompt"],
            Route::Responses => &["tools", "instructions", "input"],
            Route::Messages => &["tools", "system", "messages"],
            Route::Generate => &["text", "input_ids"],
            Route::Tokens => &["token_ids"],
            Route::OneLeg(..) => &["messages", "prompt", "input", "query", "documents"],
        };
        let mut parts = Parts::new();
        // An adapter changes the KV of everything after it.
        parts.extend(
            self.get("lora_path")
                .map(|adapter| PromptPart::Text(adapter.raw())),
        );
        if let Some(form) = &self.request.form {
            let text = form.values("file").last().unwrap_or_default();
            let tokens =
                AUDIO_TOKENS.saturating_mul(text.len().div_ceil(AUDIO_BYTES).max(1) as u32);
            parts.push(PromptPart::Media { text, tokens });
        }
        if self.route() == Route::Generate {
            self.push_attached_media(&mut parts);
        }
        for (&key, value) in keys.iter().filter_map(|key| Some((key, self.get(key)?))) {
            let may_drop = key == "system" && billing_header == BillingHeader::Dropped;
            match may_drop.then(|| after_billing_header(value)).flatten() {
                Some(rest) => parts.push(PromptPart::Text(rest)),
                None => self.push_value(&mut parts, value),
            }
        }
        if self.request.has_cache_marks {
            for part in std::mem::take(&mut parts) {
                match part {
                    PromptPart::Text(text) => push_without_cache_marks(&mut parts, text),
                    other => parts.push(other),
                }
            }
        }
        parts
    }

    /// What keeps this prompt's cache apart from that of an equal one.
    pub fn cache_salt(&self) -> &[u8] {
        self.get("cache_salt")
            .or_else(|| self.get("extra_key"))
            .map_or(&[], Json::raw)
    }

    fn push_attached_media<'a>(&'a self, parts: &mut Parts<'a>) {
        for (key, tokens) in [
            ("image_data", IMAGE_TOKENS),
            ("audio_data", AUDIO_TOKENS),
            ("video_data", VIDEO_TOKENS),
        ] {
            let Some(value) = self.get(key) else { continue };
            let items = value.items().chain((!value.is_array()).then_some(value));
            parts.extend(items.take(MAX_MEDIA).map(|item| PromptPart::Media {
                text: item.raw(),
                tokens,
            }));
        }
    }

    fn push_value<'a>(&self, parts: &mut Parts<'a>, value: Json<'a>) {
        let [_, inside @ .., _] = value.raw() else {
            return;
        };
        let mut rest = inside.trim_ascii_end();
        if !value.is_array() {
            return parts.push(PromptPart::Text(inside));
        }
        let first_value = rest
            .iter()
            .find(|byte| !byte.is_ascii_whitespace() && **byte != b'[');
        if first_value.is_some_and(u8::is_ascii_digit) {
            let count = memchr::memchr_iter(b',', rest).count() + 1;
            return parts.push(PromptPart::TokenIds {
                text: rest,
                count: count.try_into().unwrap_or(u32::MAX),
            });
        }
        if self.request.may_have_media {
            for (media, tokens) in media_in(value) {
                // Media inside other media has been counted with it.
                let Some((before, after)) = media.surroundings(rest) else {
                    continue;
                };
                parts.extend([
                    PromptPart::Text(before),
                    PromptPart::Media {
                        text: media.raw(),
                        tokens,
                    },
                ]);
                rest = after;
            }
        }
        parts.push(PromptPart::Text(rest));
    }
}
