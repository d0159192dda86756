//! Chat and text completions, and vLLM's answers in token ids, which have the same shape.

use serde_json::{Value, json};

use super::answer::{Answer, call_id, data_event};
use crate::{
    protocol::Engine,
    sim::engine::{
        parser::{PartKind, Piece},
        request::Api,
        sequence::{Delta, Finish},
        text::TOOL_NAME,
    },
};

fn envelope(answer: &Answer, choices: Vec<Value>) -> Value {
    if answer.request.api == Api::Tokens {
        return answer.with_own_handoff(json!({"request_id": answer.id, "choices": choices}));
    }
    let object = match (answer.request.api, answer.request.stream) {
        (Api::Chat, true) => "chat.completion.chunk",
        (Api::Chat, false) => "chat.completion",
        _ => "text_completion",
    };
    answer.with_own_handoff(json!({
        "id": answer.id,
        "object": object,
        "created": answer.created,
        "model": answer.model,
        "choices": choices,
    }))
}

/// A chat's delta, or its whole message if `pieces` are its parts.
pub fn chat_delta(pieces: &[Piece], answer_id: &str, engine: Engine) -> Value {
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for piece in pieces {
        match piece.kind {
            PartKind::Reasoning => reasoning += &piece.text,
            PartKind::Text => content += &piece.text,
            PartKind::Call(index) if piece.opens => {
                let function = json!({"name": TOOL_NAME, "arguments": piece.text});
                let id = call_id(answer_id, index);
                calls.push(
                    json!({"index": index, "id": id, "type": "function", "function": function}),
                );
            }
            PartKind::Call(index) => {
                calls.push(json!({"index": index, "function": {"arguments": piece.text}}))
            }
        }
    }
    let mut delta = json!({"content": content});
    if !reasoning.is_empty() {
        let key = if engine == Engine::Vllm {
            "reasoning"
        } else {
            "reasoning_content"
        };
        delta[key] = json!(reasoning);
    }
    if !calls.is_empty() {
        delta["tool_calls"] = json!(calls);
    }
    delta
}

fn choice(answer: &Answer, index: usize, pieces: &[Piece], tokens: &[u32]) -> Value {
    let (sequence, mut output) = (
        &answer.sequences[index],
        chat_delta(pieces, &answer.id, answer.engine),
    );
    let (key, content) = match (answer.request.api, answer.request.stream) {
        (Api::Chat, true) => ("delta", output),
        (Api::Chat, false) => {
            output["role"] = json!("assistant");
            ("message", output)
        }
        (Api::Tokens, _) => ("token_ids", json!(tokens)),
        _ => ("text", output["content"].take()),
    };
    let (finish, stop) = match (sequence.finish, sequence.stop_string.as_deref()) {
        (None, _) => (None, None),
        (Some(Finish::Length), _) => (Some("length"), None),
        (Some(Finish::Stop), None) if sequence.parser.calls > 0 => (Some("tool_calls"), None),
        (Some(Finish::Stop), stop) => (Some("stop"), stop),
        (Some(Finish::Recomputed), _) => (Some("stop"), Some("recomputed")),
    };
    json!({"index": index, key: content, "logprobs": null, "finish_reason": finish, "stop_reason": stop})
}

fn returns_token_ids(answer: &Answer) -> bool {
    answer.engine == Engine::Vllm && answer.request.body["return_token_ids"] == true
}

fn with_usage(answer: &Answer, mut body: Value) -> Value {
    let (prompt, output) = (answer.request.prompt_tokens(), answer.output_tokens());
    let details = json!({"cached_tokens": answer.cached_tokens()});
    body["usage"] = json!({
        "prompt_tokens": prompt,
        "total_tokens": prompt + output,
        "completion_tokens": output,
        "prompt_tokens_details": answer.reports_cached.then_some(details),
    });
    body
}

pub fn whole(answer: &Answer) -> Value {
    let sequences = answer.sequences.iter().enumerate();
    let choices = sequences.map(|(index, sequence)| {
        let parts = sequence.parser.parts.iter().enumerate();
        let whole = parts.map(|(part, whole)| Piece {
            part,
            kind: whole.kind,
            opens: true,
            text: whole.text.clone(),
        });
        choice(answer, index, &Vec::from_iter(whole), &sequence.tokens)
    });
    with_usage(answer, envelope(answer, choices.collect()))
}

pub fn roles(answer: &Answer) -> String {
    let role = |index| {
        let delta = json!({"role": "assistant", "content": ""});
        let choice =
            json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
        let mut chunk = envelope(answer, vec![choice]);
        if returns_token_ids(answer) {
            chunk["prompt_token_ids"] = json!(answer.request.prompts[0]);
        }
        data_event(&chunk)
    };
    (0..answer.sequences.len()).map(role).collect()
}

pub fn delta(answer: &Answer, index: usize, delta: &Delta) -> String {
    let mut choice = choice(answer, index, &delta.pieces, &delta.tokens);
    if returns_token_ids(answer) {
        choice["token_ids"] = json!(delta.tokens);
    }
    let chunk = envelope(answer, vec![choice]);
    let options = &answer.request.body["stream_options"];
    if options["include_usage"] == true && options["continuous_usage_stats"] == true {
        return data_event(&with_usage(answer, chunk));
    }
    data_event(&chunk)
}

pub fn usage_event(answer: &Answer) -> String {
    if answer.request.body["stream_options"]["include_usage"] != true {
        return String::new();
    }
    data_event(&with_usage(answer, envelope(answer, Vec::new())))
}
