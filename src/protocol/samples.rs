//! Splits a request for several sequences into one request each, since a hand-off serves only one.

use super::{RequestError, Route, Sequence};
use crate::wire::{Edits, Json};

/// In SGLang, a list under one of these keys has an entry for each prompt of a batch.
const COMPLETIONS_BATCH_KEYS: [&str; 4] = ["prompt", "cache_salt", "extra_key", "lora_path"];
const GENERATE_BATCH_KEYS: [&str; 30] = [
    "text",
    "input_ids",
    "input_embeds",
    "audio_data",
    "bidir_prefix_len",
    "cache_salt",
    "custom_logit_processor",
    "decision_layout",
    "extra_key",
    "image_data",
    "kv_hints",
    "logprob_start_len",
    "lora_id",
    "lora_path",
    "mm_content_hashes",
    "mm_hashes",
    "mm_routing_labels",
    "modalities",
    "multi_item_delimiter_indices",
    "positional_embed_overrides",
    "return_hidden_states",
    "return_logprob",
    "return_sampling_mask",
    "sampling_logprobs_mode",
    "sampling_params",
    "token_ids_logprob",
    "token_indices_to_pool",
    "top_logprobs_num",
    "video_data",
    "watermark",
];

/// The sequences of a request, in the order of its choices: prompt by prompt.
#[derive(Debug)]
pub struct Samples {
    pub sequences: Vec<Sequence>,
    pub per_prompt: usize,
}

impl Samples {
    /// `None` if the request is one sequence already.
    pub fn of(whole: &Sequence, limit: usize) -> Result<Option<Self>, RequestError> {
        let batch_keys: &[&str] = match whole.route() {
            Route::Chat | Route::Tokens => &[],
            Route::Completions => &COMPLETIONS_BATCH_KEYS,
            Route::Generate => &GENERATE_BATCH_KEYS,
            _ => return Ok(None),
        };
        let batch = batch_size(whole);
        let (prompts, per_prompt) = (batch.unwrap_or(1), samples_per_prompt(whole)?);
        let asked = prompts.saturating_mul(per_prompt);
        if asked > limit.max(1) {
            return Err(RequestError::TooManySequences { asked, limit });
        }
        // `/generate` answers even a batch of one with a list, which only the merger writes.
        if asked == 1 && !(batch.is_some() && whole.route() == Route::Generate) {
            return Ok(None);
        }
        let mut each_prompt = vec![Edits::default(); prompts];
        for key in batch_keys.iter().filter(|_| batch.is_some()) {
            distribute(whole, key, &mut each_prompt)?;
        }
        if whole.get("sampling_params").is_some_and(Json::is_array) {
            for edits in &each_prompt {
                if samples_per_prompt(&whole.edited(edits))? != per_prompt {
                    return Err(RequestError::WrongType("n", "the same for every prompt"));
                }
            }
        }
        let sequences = each_prompt.iter().flat_map(|edits| {
            let mut prompt = whole.edited(edits);
            prompt.is_sample = true;
            (0..per_prompt).map(move |index| match per_prompt {
                1 => prompt.clone(),
                _ => prompt.edited(&sample(&prompt, index)),
            })
        });
        Ok(Some(Self {
            sequences: sequences.collect(),
            per_prompt,
        }))
    }
}

impl Sequence {
    /// How many choices an engine finishes in answer to it.
    pub fn choices(&self) -> usize {
        if self.is_sample {
            return 1;
        }
        let prompts = batch_size(self).unwrap_or(1);
        prompts.saturating_mul(samples_per_prompt(self).unwrap_or(usize::MAX))
    }
}

/// The number of prompts, if they come as a list. A flat list of integers is one prompt.
fn batch_size(whole: &Sequence) -> Option<usize> {
    let (list, first) = match whole.route() {
        Route::Completions => whole.get("prompt").map(|list| (list, list))?,
        Route::Generate => match whole.get("text").or_else(|| whole.get("input_ids")) {
            Some(list) => (list, list),
            // One prompt of embeddings is a list of lists already.
            None => whole
                .get("input_embeds")
                .and_then(|list| Some((list, list.first()?)))?,
        },
        _ => return None,
    };
    matches!(first.listed()?, [b'"' | b'[', ..]).then(|| list.items().count())
}

fn samples_per_prompt(whole: &Sequence) -> Result<usize, RequestError> {
    // Engines would take "3" for 3, and then share one hand-off among three sequences.
    let read = |n: Option<Json<'_>>| match n.map_or(Some(1), Json::as_count) {
        Some(n) => Ok(n.max(1) as usize),
        None => Err(RequestError::WrongType("n", "a whole number")),
    };
    if !matches!(whole.route(), Route::Generate | Route::Tokens) {
        return read(whole.get("n"));
    }
    let params = whole.sampling_params()?;
    read(params.as_ref().and_then(|params| params.get("n")))
}

/// Gives each prompt its own entry of the list under `key`, if there is one.
fn distribute(
    whole: &Sequence,
    key: &'static str,
    each_prompt: &mut [Edits],
) -> Result<(), RequestError> {
    let body = &whole.request.body;
    let Some((list, first)) = body.get(key).and_then(|list| Some((list, list.first()?))) else {
        return Ok(());
    };
    // A flat list of ids is for every prompt.
    if matches!(key, "input_ids" | "token_ids_logprob") && !first.is_array() {
        return Ok(());
    }
    if list.items().count() != each_prompt.len() {
        return Err(RequestError::WrongType(
            key,
            "a list with one entry for each prompt",
        ));
    }
    // A batch may give a prompt's only item bare, where a single request needs a list.
    let needs_list = key == "modalities" || key.starts_with("mm_");
    for (edits, entry) in each_prompt.iter_mut().zip(list.items()) {
        let value = match entry.escaped() {
            Some(_) if needs_list => [b"[", entry.raw(), b"]"].concat().into(),
            _ => body.share(entry),
        };
        *edits = std::mem::take(edits).set(key, value);
    }
    Ok(())
}

/// Each sample gets a seed of its own, as vLLM gives it, or all would be the same text.
fn sample(prompt: &Sequence, index: usize) -> Edits {
    let single = Edits::default().set("n", "1");
    let params = prompt.sampling_params().ok().flatten();
    let seed_in_params = |key| params.as_ref()?.get(key).and_then(read_seed);
    match prompt.route() {
        Route::Generate if params.is_some() => {
            let seed = seed_in_params("sampling_seed").map(|seed| seed.wrapping_add(index as i64));
            prompt.in_sampling_params(&match seed {
                Some(seed) => single.set("sampling_seed", seed.to_string()),
                None => single,
            })
        }
        Route::Tokens => prompt.in_sampling_params(&seeded(single, seed_in_params("seed"), index)),
        _ => seeded(
            single.remove("best_of"),
            prompt.get("seed").and_then(read_seed),
            index,
        ),
    }
}

fn seeded(single: Edits, first_seed: Option<i64>, index: usize) -> Edits {
    match first_seed {
        None => single,
        // vLLM reads -1 as no seed, so no sample may be given it. SGLang would seed all with it.
        Some(-1) => single.remove("seed"),
        Some(first) => {
            let seed = first.wrapping_add(index as i64);
            single.set(
                "seed",
                (seed + i64::from(first < 0 && seed >= -1)).to_string(),
            )
        }
    }
}

/// Engines also take `"5"` and `5.0`.
fn read_seed(seed: Json<'_>) -> Option<i64> {
    let text = str::from_utf8(seed.escaped().unwrap_or(seed.raw())).ok()?;
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
