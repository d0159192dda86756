//! The request keys, and their values, under which each method can resume a stream.
//!
//! The lists follow the schemas of vLLM 0.35 and SGLang 1.0, OpenAI's and Anthropic's. A key that is
//! not listed rules resuming out: it might add to the answer or keep state, and the continuation
//! would then be a wrong answer that looks whole.

use super::{method::Method, stop_strings::stop_strings};
use crate::{
    protocol::{Route, Sequence, request::is_handoff_key},
    wire::Json,
};

/// Baton looks for stop strings in each piece of a continuation, unless they are more or longer.
const MOST_STOP_STRINGS: usize = 32;
const LONGEST_STOP_STRING: usize = 256;

/// The first of [`Method::ALL`] that is safe for the request.
pub fn best_method(request: &Sequence) -> Option<Method> {
    if matches!(
        request.route(),
        Route::Generate | Route::Tokens | Route::OneLeg(..)
    ) {
        return None;
    }
    let mut given =
        (request.members()).filter(|&(key, value)| !is_unset(value) && !is_handoff_key(key));
    given.try_fold(Method::Text, |best, (key, value)| {
        Some(best.max(method_for(request, key, value)?))
    })
}

/// `false` is a value like any other: it may switch off something that is on by default.
fn is_unset(value: Json<'_>) -> bool {
    value.is_blank() && value.raw() != b"false"
}

fn method_for(request: &Sequence, key: &[u8], value: Json<'_>) -> Option<Method> {
    let any_if = |is_safe: bool| is_safe.then_some(Method::Text);
    let replay_unless = |is_safe: bool| any_if(is_safe).or(Some(Method::Replay));
    let is_text_format = |format: Json<'_>| format.get("type").is_some_and(|kind| kind.is("text"));
    match key {
        // Keys that a continuation repeats or extends.
        b"model"
        | b"messages"
        | b"input"
        | b"system"
        | b"instructions"
        | b"stream"
        | b"stream_options"
        | b"stream_interval"
        | b"continue_final_message"
        | b"lora_path"
        | b"previous_response_id"
        | b"parallel_tool_calls"
        | b"max_tool_calls" => any_if(true),
        b"prompt" => any_if(request.route() == Route::Completions),
        b"max_tokens" | b"max_completion_tokens" | b"max_output_tokens" | b"min_tokens" => {
            any_if(value.as_u64().is_some())
        }
        b"add_generation_prompt" => {
            replay_unless(value.is_true() || request.is_true("continue_final_message"))
        }
        b"stop" | b"stop_sequences" => replay_unless(can_follow_stop_strings(request)),

        // Sampling. Penalties that count only the output start afresh, which bends no meaning.
        b"temperature"
        | b"top_p"
        | b"top_k"
        | b"min_p"
        | b"seed"
        | b"logit_bias"
        | b"allowed_token_ids"
        | b"frequency_penalty"
        | b"presence_penalty"
        | b"repetition_penalty"
        | b"length_penalty"
        | b"ignore_eos"
        | b"stop_token_ids"
        | b"include_stop_str_in_output"
        | b"no_stop_trim" => any_if(true),

        // How the prompt is rendered. Reasoning that is shown rules the text out by itself.
        b"add_special_tokens"
        | b"documents"
        | b"reasoning_effort"
        | b"reasoning"
        | b"thinking"
        | b"thinking_token_budget"
        | b"verbosity"
        | b"context_management"
        | b"mm_processor_kwargs"
        | b"media_io_kwargs"
        | b"images_config"
        | b"video_config"
        | b"min_dynamic_patch"
        | b"max_dynamic_patch"
        | b"use_audio_in_video" => any_if(true),
        b"chat_template_kwargs" => {
            let is_known =
                |key: &[u8]| matches!(key, b"enable_thinking" | b"thinking" | b"reasoning_effort");
            any_if(value.members().all(|(key, _)| is_known(key))).or(Some(Method::Tokens))
        }

        // Labels, and hints for caching and scheduling.
        b"user"
        | b"metadata"
        | b"client_metadata"
        | b"store"
        | b"safety_identifier"
        | b"custom_labels"
        | b"session_id"
        | b"priority"
        | b"service_tier"
        | b"cache_salt"
        | b"cache_control"
        | b"extra_key"
        | b"prompt_cache_key"
        | b"prompt_cache_retention" => any_if(true),

        // A tool that the engine runs itself must not run twice.
        b"tools" => any_if(!value.items().any(|tool| {
            let kind = tool.get("type").and_then(Json::escaped);
            matches!(kind, Some(b"mcp" | b"code_interpreter"))
        })),

        // A grammar would start afresh in a continuation.
        b"tool_choice" | b"function_call" => {
            let choice = value.get("type").unwrap_or(value);
            replay_unless(choice.is("auto") || choice.is("none"))
        }
        b"response_format" => replay_unless(is_text_format(value)),
        b"text" | b"output_config" => replay_unless(value.get("format").is_none_or(is_text_format)),
        b"structured_outputs"
        | b"guided_json"
        | b"guided_regex"
        | b"guided_choice"
        | b"guided_grammar"
        | b"regex"
        | b"ebnf"
        | b"json_schema" => Some(Method::Replay),

        // The prompt or the answer has tokens that its text does not show.
        b"input_ids" | b"truncate_prompt_tokens" => Some(Method::Replay),
        b"truncation" => replay_unless(value.is("disabled")),
        b"include_reasoning"
        | b"separate_reasoning"
        | b"stream_reasoning"
        | b"skip_special_tokens"
        | b"spaces_between_special_tokens" => replay_unless(value.is_true()),

        // Only at their defaults, since they add to the answer.
        b"n" | b"best_of" => any_if(value.as_u64() == Some(1)),
        b"modalities" => any_if(value.is_array() && value.items().all(|kind| kind.is("text"))),
        b"include" => any_if(
            value
                .items()
                .all(|extra| extra.is("reasoning.encrypted_content")),
        ),
        b"top_logprobs" => any_if(request.route() != Route::Responses || value.as_u64() == Some(0)),
        b"routed_experts_start_len" | b"routed_experts_prompt_start" => {
            any_if(value.as_u64() == Some(0))
        }
        b"logprobs" | b"echo" | b"use_beam_search" | b"watermarking" | b"background" => {
            any_if(value.is_blank())
        }
        _ => any_if(key.starts_with(b"return_") && value.is_blank()),
    }
}

fn can_follow_stop_strings(request: &Sequence) -> bool {
    let changes_stopping = request.is_true("include_stop_str_in_output")
        || request.is_true("no_stop_trim")
        || request.get("min_tokens").and_then(Json::as_u64) > Some(0);
    let mut strings = stop_strings(request).enumerate();
    !changes_stopping
        && strings
            .all(|(at, stop)| at < MOST_STOP_STRINGS && stop.raw().len() <= LONGEST_STOP_STRING)
}
