//! Reads and validates a generation request as the imitated engine would.

use serde_json::Value;
use twox_hash::XxHash3_64;

use super::{
    failure::Failure,
    model::Grammar,
    prompt::Transcript,
    sequence::{Sampling, Sequence},
    text::tokenize,
};
use crate::protocol::Engine;

const MOST_SEQUENCES: usize = 1024;
const HIDDEN_REASONING_TOKENS: u32 = 2;

/// In SGLang, a list under one of these keys has an entry for each prompt of a batch.
const SGLANG_BATCH_KEYS: &str = "cache_salt custom_logit_processor extra_key kv_hints \
    logprob_start_len lora_path return_logprob return_sampling_mask sampling_params \
    top_logprobs_num";

/// TensorRT-LLM answers 400 to any other key.
const TRTLLM_KEYS: &str = "add_generation_prompt background cache_salt chat_template_kwargs \
    disaggregated_params echo frequency_penalty ignore_eos input instructions logit_bias logprobs \
    max_completion_tokens max_output_tokens max_tokens messages metadata min_tokens model n \
    presence_penalty previous_response_id prompt prompt_token_ids response_format seed stop store \
    stream stream_options temperature tool_choice tools top_k top_logprobs top_p user";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Generate,
    Tokens,
}

impl Api {
    pub fn at(path: &str, engine: Engine) -> Option<Self> {
        match path {
            "/v1/chat/completions" => Some(Self::Chat),
            "/v1/completions" => Some(Self::Completions),
            "/v1/responses" => Some(Self::Responses),
            "/v1/messages" if engine != Engine::Trtllm => Some(Self::Messages),
            "/generate" if engine == Engine::Sglang => Some(Self::Generate),
            "/inference/v1/generate" if engine == Engine::Vllm => Some(Self::Tokens),
            _ => None,
        }
    }
}

pub(super) struct ParsedRequest {
    pub api: Api,
    pub body: Value,
    /// Empty unless the API takes a conversation.
    pub transcript: Transcript,
    pub prompts: Vec<Vec<u32>>,
    /// Whether the prompts came as a list, even of one.
    pub listed: bool,
    /// For each prompt, the adapter that SGLang applies.
    pub adapters: Vec<Option<String>>,
    pub samples: usize,
    pub sampling: Sampling,
    pub stream: bool,
}

impl ParsedRequest {
    /// `history` is the conversation of the stored response that this one follows.
    pub fn read(
        api: Api,
        engine: Engine,
        body: Value,
        history: Transcript,
    ) -> Result<Self, Failure> {
        check_keys(&body, engine)?;
        let stream = body["stream"] == true;
        if !stream && !body["stream_options"].is_null() {
            return Err(Failure::bad_request(
                "Stream options can only be defined when `stream=True`.",
            ));
        }
        let transcript = match api {
            Api::Chat | Api::Messages => Transcript::of_chat(&body, engine)?,
            Api::Responses => history.with_input(&body, engine)?,
            Api::Completions | Api::Generate | Api::Tokens => Transcript::default(),
        };
        let (prompts, listed) = match api {
            Api::Completions => read_prompts(&body["prompt"])?,
            Api::Tokens => read_prompts(&body["token_ids"])?,
            Api::Generate if body["text"].is_null() => read_prompts(&body["input_ids"])?,
            Api::Generate => read_prompts(&body["text"])?,
            Api::Chat if engine == Engine::Sglang && !body["input_ids"].is_null() => {
                read_prompts(&body["input_ids"])?
            }
            _ if engine == Engine::Trtllm && !body["prompt_token_ids"].is_null() => {
                read_prompts(&body["prompt_token_ids"])?
            }
            _ => (vec![tokenize(&transcript.text)], false),
        };
        if engine == Engine::Sglang {
            check_batch(&body, listed.then_some(prompts.len()))?;
        }
        let options = match api {
            Api::Generate | Api::Tokens => entry(&body["sampling_params"], 0),
            _ => &body,
        };
        let samples = count(options, "n", 1)?.unwrap_or(1) as usize;
        if samples.saturating_mul(prompts.len()) > MOST_SEQUENCES {
            let message = format!("a request may hold at most {MOST_SEQUENCES} sequences");
            return Err(Failure::bad_request(message));
        }
        Ok(Self {
            api,
            transcript,
            adapters: vec![None; prompts.len()],
            prompts,
            listed,
            samples,
            sampling: read_sampling(api, options)?,
            stream,
            body,
        })
    }

    pub fn check_length(&self, max_model_len: usize) -> Result<(), Failure> {
        let prompt = self.prompts.iter().map(Vec::len).max().unwrap_or(0);
        let output = self.sampling.limit.unwrap_or(self.sampling.at_least) as usize;
        if prompt + output > max_model_len {
            return Err(Failure::bad_request(format!(
                "{prompt} prompt tokens and max_tokens={output} exceed max_model_len={max_model_len}."
            )));
        }
        Ok(())
    }

    /// A key's value for one prompt.
    pub fn option(&self, key: &str, prompt: usize) -> &Value {
        entry(&self.body[key], prompt)
    }

    pub fn is_background(&self) -> bool {
        self.api == Api::Responses && self.body["background"] == true
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// Every sample of the first prompt, then of the second, and so on.
    pub fn sequences(&self) -> Vec<Sequence> {
        let samples = |(prompt, adapter): (&Vec<u32>, &Option<String>)| {
            let weights = adapter
                .as_ref()
                .map_or(0, |name| XxHash3_64::oneshot(name.as_bytes()));
            let sampling = Sampling {
                weights,
                ..self.sampling.clone()
            };
            vec![Sequence::new(prompt, sampling); self.samples]
        };
        self.prompts
            .iter()
            .zip(&self.adapters)
            .flat_map(samples)
            .collect()
    }
}

fn entry(value: &Value, prompt: usize) -> &Value {
    if value.is_array() {
        &value[prompt]
    } else {
        value
    }
}

/// `batch` is the number of prompts, if they came as a list.
fn check_batch(body: &Value, batch: Option<usize>) -> Result<(), Failure> {
    // A flat list of ids is for every prompt.
    let nested = body["token_ids_logprob"][0]
        .is_array()
        .then_some("token_ids_logprob");
    let mut keys = SGLANG_BATCH_KEYS.split(' ').chain(nested);
    match keys.find(|&key| {
        body[key]
            .as_array()
            .is_some_and(|list| Some(list.len()) != batch)
    }) {
        Some(key) => Err(Failure::bad_request(format!(
            "The length of {key} should be equal to the batch size."
        ))),
        None => Ok(()),
    }
}

fn check_keys(body: &Value, engine: Engine) -> Result<(), Failure> {
    let Some(object) = body.as_object() else {
        return Err(Failure::bad_request("the body must be a JSON object"));
    };
    let unknown = |key: &&String| !TRTLLM_KEYS.split(' ').any(|known| known == *key);
    match object.keys().find(unknown) {
        Some(key) if engine == Engine::Trtllm => Err(Failure::bad_request(format!(
            "Extra inputs are not permitted: {key}"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn read_prompts(value: &Value) -> Result<(Vec<Vec<u32>>, bool), Failure> {
    let one = |prompt: &Value| {
        let tokens = match prompt {
            Value::String(text) => tokenize(text),
            ids => serde_json::from_value(ids.clone()).unwrap_or_default(),
        };
        let message = "a prompt must be non-empty text or a list of token ids";
        (!tokens.is_empty())
            .then_some(tokens)
            .ok_or_else(|| Failure::bad_request(message))
    };
    match value.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => {
            Ok((list.iter().map(one).collect::<Result<_, _>>()?, true))
        }
        _ => Ok((vec![one(value)?], false)),
    }
}

fn read_sampling(api: Api, options: &Value) -> Result<Sampling, Failure> {
    let limit = |key| count(options, key, 1);
    let limit = match api {
        Api::Chat => limit("max_completion_tokens")?.or(limit("max_tokens")?),
        Api::Completions => limit("max_tokens")?.or(Some(16)),
        Api::Tokens => limit("max_tokens")?,
        Api::Responses => limit("max_output_tokens")?,
        Api::Messages => {
            Some(limit("max_tokens")?.ok_or(Failure::bad_request("max_tokens is required"))?)
        }
        Api::Generate => limit("max_new_tokens")?.or(Some(128)),
    };
    let minimum = match api {
        Api::Chat | Api::Completions | Api::Tokens => count(options, "min_tokens", 0)?.unwrap_or(0),
        Api::Generate => count(options, "min_new_tokens", 0)?.unwrap_or(0),
        Api::Responses | Api::Messages => 0,
    };
    if limit.is_some_and(|limit| minimum > limit) {
        return Err(Failure::bad_request(
            "min_tokens must be less than or equal to max_tokens",
        ));
    }
    let ignores_end = api != Api::Messages && options["ignore_eos"] == true;
    let at_least = limit.filter(|_| ignores_end).unwrap_or(minimum);
    let hides_reasoning = api == Api::Chat && options["include_reasoning"] == false;
    Ok(Sampling {
        limit,
        at_least,
        hidden: u32::from(hides_reasoning) * HIDDEN_REASONING_TOKENS,
        weights: 0,
        grammar: read_grammar(options),
        stop_strings: read_stop_strings(options),
        is_parsed: matches!(api, Api::Chat | Api::Messages | Api::Responses),
    })
}

fn read_grammar(options: &Value) -> Option<Grammar> {
    let choice = &options["tool_choice"];
    let choice = choice["type"].as_str().or(choice.as_str());
    let formats = [
        &options["response_format"],
        &options["text"]["format"],
        &options["output_config"]["format"],
    ];
    if matches!(choice, Some("required" | "any" | "tool" | "function")) {
        return Some(Grammar::ToolCall);
    }
    let is_json =
        |format: &&Value| format["type"] == "json_schema" || format["type"] == "json_object";
    formats.iter().any(is_json).then_some(Grammar::Json)
}

fn read_stop_strings(options: &Value) -> Vec<String> {
    let given = [&options["stop"], &options["stop_sequences"]].into_iter();
    let all = given.flat_map(|stop| {
        stop.as_array()
            .map_or(std::slice::from_ref(stop), Vec::as_slice)
    });
    let strings = all
        .filter_map(Value::as_str)
        .filter(|stop| !stop.is_empty());
    strings.map(str::to_owned).collect()
}

fn count(options: &Value, key: &str, least: u32) -> Result<Option<u32>, Failure> {
    if options[key].is_null() {
        return Ok(None);
    }
    let number = options[key].as_u64().and_then(|n| u32::try_from(n).ok());
    let message = || format!("{key} must be an integer of at least {least}");
    let valid = number.filter(|&number| number >= least);
    valid
        .map(Some)
        .ok_or_else(|| Failure::bad_request(message()))
}
