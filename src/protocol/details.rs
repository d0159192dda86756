//! What only P knows about a prompt, carried over where D's reply would lack or misstate it.

use bytes::Bytes;

use super::{Event, Protocol, Route, Sequence, Usage, usage::cached_path};
use crate::wire::Json;

const GENERATE_LOGPROBS: [&str; 3] = [
    "input_token_logprobs",
    "input_top_logprobs",
    "input_token_ids_logprobs",
];
const COMPLETION_LOGPROBS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

#[derive(Debug)]
pub struct PrefillDetails {
    route: Route,
    /// D counts KV that it was handed as a cache hit, or reports none.
    cached: Option<u32>,
    /// P's answer, kept while D's may need its prompt logprobs.
    logprobs: Option<Bytes>,
}

impl PrefillDetails {
    /// Whether D's answer cannot be relayed before P's has come.
    pub fn are_awaited(protocol: Protocol, sequence: &Sequence) -> bool {
        protocol == Protocol::Sglang
            && match sequence.route() {
                Route::Generate => sequence.is_true("return_logprob"),
                Route::Completions => {
                    sequence.is_true("echo") && sequence.get("logprobs").is_some()
                }
                _ => false,
            }
    }

    pub fn new(protocol: Protocol, sequence: &Sequence, usage: Usage, answer: &Bytes) -> Self {
        let asked = match sequence.route() {
            Route::Tokens => {
                (sequence.get("sampling_params")).and_then(|it| it.get("prompt_logprobs"))
            }
            _ => sequence.get("prompt_logprobs"),
        };
        let wants_logprobs = Self::are_awaited(protocol, sequence) || asked.is_some();
        let in_handoff = || {
            Json::parse(answer)?
                .at(&["kv_transfer_params", "remote_prefill_cached_tokens"])?
                .as_count()
        };
        // A P that reports no figure is taken to have computed the whole prompt.
        let cached = match protocol {
            Protocol::Sglang => None,
            Protocol::VllmNixl => usage.cached.or_else(in_handoff).or(Some(0)),
            _ => usage.cached.or(Some(0)),
        };
        Self {
            route: sequence.route(),
            cached,
            logprobs: wants_logprobs.then(|| answer.clone()),
        }
    }

    /// The cached tokens that are reported in place of D's figure. SGLang's D has P's already.
    pub fn cached(&self) -> Option<u32> {
        self.cached
    }

    /// The JSON of an answer or event of D, `data`, with the details in place. `None` if it has
    /// them or no place for them. `event` is what was read from `data`.
    pub fn apply(&mut self, event: &Event<'_>, data: &[u8]) -> Option<Vec<u8>> {
        let with_cached = event.usage.and_then(|usage| self.with_cached(usage, data));
        let with_logprobs = self.with_logprobs(with_cached.as_deref().unwrap_or(data));
        with_logprobs.or(with_cached)
    }

    fn with_cached(&self, usage: Json<'_>, data: &[u8]) -> Option<Vec<u8>> {
        let stated = Usage::read(self.route, usage);
        // The opening event of Messages has a usage without any cache figures yet.
        let is_complete = self.route != Route::Messages || stated.completion > Some(0);
        let cached = self
            .cached
            .filter(|&cached| is_complete && cached != stated.cached.unwrap_or(0))?;
        let count = cached.to_string();
        let fixed = match *cached_path(self.route) {
            [details, key] => match usage.get(details) {
                Some(details) => details.with_member_in(usage.raw(), key, count.as_bytes())?,
                None => usage.with_member_in(
                    usage.raw(),
                    details,
                    format!(r#"{{"{key}":{count}}}"#).as_bytes(),
                )?,
            },
            [key] => {
                let input = usage
                    .get("input_tokens")?
                    .as_count()?
                    .saturating_add(stated.cached.unwrap_or(0));
                let input = input.saturating_sub(cached).to_string();
                let usage = usage.with_member_in(usage.raw(), "input_tokens", input.as_bytes())?;
                Json::parse(&usage)?.with_member_in(&usage, key, count.as_bytes())?
            }
            _ => return None,
        };
        usage.replaced_in(data, &[&fixed])
    }

    fn with_logprobs(&mut self, data: &[u8]) -> Option<Vec<u8>> {
        let answer = self.logprobs.clone()?;
        let prefill = Json::parse(&answer)?;
        let choice_logprobs: Locate = |answer| answer.get("choices")?.first()?.get("logprobs");
        match self.route {
            // Every event repeats the whole of `meta_info`.
            Route::Generate => {
                let meta_info: Locate = |answer| answer.get("meta_info");
                let merged = prepended(prefill, data, meta_info, &GENERATE_LOGPROBS, 0);
                with_flat_logprobs(meta_info(prefill)?, merged.unwrap_or_else(|| data.to_vec()))
            }
            Route::Completions
                if prefill
                    .get("choices")?
                    .first()?
                    .get("prompt_logprobs")
                    .is_none() =>
            {
                let merged = prepended(prefill, data, choice_logprobs, &COMPLETION_LOGPROBS, 1)?;
                self.logprobs = None;
                Some(merged)
            }
            Route::Completions => filled(prefill, data, |answer| answer.get("choices")?.first()),
            _ => filled(prefill, data, |answer| Some(answer)),
        }
    }
}

type Locate = for<'a> fn(Json<'a>) -> Option<Json<'a>>;

/// Puts P's entries, less those of its own `generated` tokens, before D's in each list of `keys`.
fn prepended(
    prefill: Json<'_>,
    data: &[u8],
    holder: Locate,
    keys: &[&str],
    generated: usize,
) -> Option<Vec<u8>> {
    let mut merged: Option<Vec<u8>> = None;
    for key in keys {
        let Some(earlier) = holder(prefill)?.get(key) else {
            continue;
        };
        let mut entries = Vec::from_iter(earlier.items().map(Json::raw));
        entries.truncate(entries.len().saturating_sub(generated));
        let text = merged.as_deref().unwrap_or(data);
        let later = holder(Json::parse(text)?)?;
        entries.extend(
            later
                .get(key)
                .into_iter()
                .flat_map(Json::items)
                .map(Json::raw),
        );
        merged = Some(later.with_member_in(
            text,
            key,
            &[b"[", &entries.join(&b',')[..], b"]"].concat(),
        )?);
    }
    merged
}

/// Flat arrays, with their shape and encoding, cannot be joined. D's are empty, so P's replace them.
fn with_flat_logprobs(prefill: Json<'_>, data: Vec<u8>) -> Option<Vec<u8>> {
    let mut flat = prefill
        .members()
        .filter(|(key, _)| key.starts_with(b"input_top_logprobs_"));
    flat.try_fold(data, |data, (key, value)| {
        let meta_info = Json::parse(&data)?.get("meta_info")?;
        meta_info.with_member_in(&data, str::from_utf8(key).ok()?, value.raw())
    })
}

/// Copies vLLM's `prompt_logprobs` to a whole answer of D that has none.
fn filled(prefill: Json<'_>, data: &[u8], holder: Locate) -> Option<Vec<u8>> {
    let logprobs = holder(prefill)?.get("prompt_logprobs")?;
    let answer = Json::parse(data)?;
    let is_whole = answer.get("usage").is_some()
        && answer
            .get("choices")
            .is_some_and(|choices| !choices.is_blank());
    let lacking =
        holder(answer).filter(|holder| is_whole && holder.get("prompt_logprobs").is_none())?;
    lacking.with_member_in(data, "prompt_logprobs", logprobs.raw())
}
