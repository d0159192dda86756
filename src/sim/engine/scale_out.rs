//! vLLM's `render` and `derender` routes, which turn a request into token ids and ids into events.

use http::StatusCode;
use serde_json::{Value, json};

use super::{
    SeenRequest,
    failure::Failure,
    model::Model,
    parser::Parser,
    process::Process,
    reply::chat_delta,
    request::{Api, ParsedRequest},
    text::detokenize,
};
use crate::protocol::Engine;

const DERENDER: &str = "/v1/chat/completions/derender";
pub(super) const PATHS: [&str; 3] = [
    "/v1/chat/completions/render",
    "/v1/messages/render",
    DERENDER,
];

pub(super) fn check_enabled(process: &Process) -> Result<(), Failure> {
    let disabled = || Failure::new(StatusCode::FORBIDDEN, "Scale-out endpoints are disabled.");
    process.config.scale_out.then_some(()).ok_or_else(disabled)
}

pub(super) fn answer(process: &Process, request: &SeenRequest) -> Result<Value, Failure> {
    check_enabled(process)?;
    let body = request.json();
    process.model(&body)?;
    match Api::at(request.path.trim_end_matches("/render"), Engine::Vllm) {
        Some(api) => render(process, api, body),
        None => derender(&body).ok_or_else(|| Failure::bad_request("invalid derender request")),
    }
}

fn render(process: &Process, api: Api, body: Value) -> Result<Value, Failure> {
    let request = ParsedRequest::read(api, Engine::Vllm, body, Default::default())?;
    let (sampling, context) = (&request.sampling, process.config.max_model_len);
    request.check_length(context)?;
    let room = context - request.prompt_tokens();
    Ok(json!({
        "token_ids": request.prompts[0],
        "features": (!request.transcript.media.is_empty()).then_some(json!({})),
        "sampling_params": {
            "max_tokens": sampling.limit.map_or(room, |limit| limit as usize),
            "min_tokens": sampling.at_least,
            "stop": sampling.stop_strings,
            "structured_outputs": sampling.grammar.map(|_| json!({})),
        },
    }))
}

/// Like the real one, it parses the whole answer again, and knows nothing of stop strings.
fn derender(body: &Value) -> Option<Value> {
    let ids = |list: &Value| serde_json::from_value::<Vec<u32>>(list.clone()).ok();
    let choice = &body["generate_chunk"]["choices"][0];
    let (prompt, new) = (ids(&body["prompt_token_ids"])?, ids(&choice["token_ids"])?);
    let earlier = ids(&body["stream_state"]["output_token_ids"]).unwrap_or_default();
    body["chat_request"]["messages"]
        .as_array()
        .filter(|_| body["stream"] == true)?;

    let mut parser = Parser::new(Model::after(&prompt, 0, None).is_reasoning());
    let mut parse = |tokens: &[u32]| {
        let texts: Option<Vec<_>> = tokens.iter().copied().map(detokenize).collect();
        Some(Vec::from_iter(
            texts?.into_iter().filter_map(|text| parser.read(text)),
        ))
    };
    parse(&earlier)?;
    let delta = chat_delta(&parse(&new)?, "derendered", Engine::Vllm);
    let choice = json!({"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]});
    Some(json!({
        "chunk": {"id": "derendered", "object": "chat.completion.chunk", "choices": [choice]},
        "stream_state": {"output_token_ids": ([earlier, new].concat())},
    }))
}
