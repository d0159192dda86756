//! The chunks of chat and text completions.

use serde_json::{Value, json};

use crate::{
    protocol::{
        Route,
        event::DONE,
        resume::transcript::{Block, Finish, Kind, Transcript},
    },
    wire::{Json, write_event},
};

const REASONING_KEYS: [&str; 2] = ["reasoning", "reasoning_content"];
/// SGLang's name for `stop_reason`.
const MATCHED_STOP: &str = "matched_stop";

pub fn read(transcript: &mut Transcript, chunk: Json<'_>) -> Option<()> {
    for choice in chunk.get("choices").into_iter().flat_map(Json::items) {
        let [index, text, delta, message, reason, stop, sglang_stop] = choice.pick([
            "index",
            "text",
            "delta",
            "message",
            "finish_reason",
            "stop_reason",
            MATCHED_STOP,
        ]);
        if index.and_then(Json::as_u64) > Some(0) {
            return None;
        }
        if let Some(text) = text {
            transcript.append(Kind::Text, &text.as_str()?)?;
        }
        if let Some(delta) = delta.or(message) {
            read_delta(transcript, delta)?;
        }
        if let Some(reason) = given(reason) {
            let matched = stop.or(sglang_stop).map(Json::to_value).unwrap_or_default();
            transcript.finish = Some(Finish::new(&reason.as_str()?, matched));
        }
    }
    Some(())
}

fn given(value: Option<Json<'_>>) -> Option<Json<'_>> {
    value.filter(|value| !value.is_blank())
}

fn read_delta(transcript: &mut Transcript, delta: Json<'_>) -> Option<()> {
    let (mut reasonings, mut content, mut calls) = ([None; 2], None, None);
    for (key, value) in delta.members().filter(|(_, value)| !value.is_blank()) {
        match key {
            b"role" => {}
            b"reasoning" => reasonings[0] = Some(value),
            b"reasoning_content" => reasonings[1] = Some(value),
            b"content" => content = Some(value),
            b"tool_calls" => calls = Some(value),
            _ => return None,
        }
    }
    if let Some(reasoning) = reasonings[0].or(reasonings[1]) {
        if transcript.reasoning_keys.is_empty() {
            let used = REASONING_KEYS.into_iter().zip(reasonings);
            transcript.reasoning_keys = used
                .filter_map(|(key, value)| value.and(Some(key)))
                .collect();
        }
        transcript.append(Kind::Reasoning, &reasoning.as_str()?)?;
    }
    if let Some(content) = content {
        transcript.append(Kind::Text, &content.as_str()?)?;
    }
    let mut calls = calls.into_iter().flat_map(Json::items);
    calls.try_for_each(|call| read_call(transcript, call))
}

/// Only calls that come one after another, each with its whole name at first, can be retold.
fn read_call(transcript: &mut Transcript, call: Json<'_>) -> Option<()> {
    let [number, id, function] = call.pick(["index", "id", "function"]);
    let [name, arguments] = function?.pick(["name", "arguments"]);
    let (number, name) = (number?.as_u64()?, given(name).and_then(Json::as_str));
    if number == transcript.calls {
        let kind = Kind::ToolCall {
            id: id?.as_str()?.into_owned(),
            name: name?.into_owned(),
        };
        transcript.open(kind, transcript.next_index(), Value::Null);
    } else if number.checked_add(1) != Some(transcript.calls)
        || !matches!(
            &transcript.blocks.last()?.kind,
            Kind::ToolCall { name: known, .. } if name.is_none_or(|name| name == *known)
        )
    {
        return None;
    }
    match arguments {
        Some(arguments) => transcript.extend(&arguments.as_str()?),
        None => Some(()),
    }
}

pub fn tell(
    transcript: &mut Transcript,
    out: &mut Vec<u8>,
    like: &Block,
    opens: bool,
    text: &str,
) -> Option<()> {
    let delta = match &like.kind {
        Kind::Text => json!({"content": text}),
        Kind::Reasoning => (transcript.reasoning_keys.iter())
            .map(|&key| (key, text))
            .collect(),
        Kind::ToolCall { id, name } if opens => {
            let function = json!({"name": name, "arguments": text});
            let call = json!({"index": transcript.calls, "id": id, "type": "function", "function": function});
            json!({"tool_calls": [call]})
        }
        Kind::ToolCall { .. } => {
            let call = json!({"index": transcript.calls - 1, "function": {"arguments": text}});
            json!({"tool_calls": [call]})
        }
    };
    let choice = choice(transcript.route, delta);
    write(transcript, out, Some(choice), false)
}

pub fn close(
    transcript: &mut Transcript,
    out: &mut Vec<u8>,
    finish: &Finish,
    wants_usage: bool,
) -> Option<()> {
    if transcript.finish.is_none() {
        let mut choice = choice(transcript.route, json!({}));
        let first = &transcript.opening()["choices"][0];
        let key = first
            .get(MATCHED_STOP)
            .map_or("stop_reason", |_| MATCHED_STOP);
        (choice["finish_reason"], choice[key]) = (json!(finish.reason), finish.matched.clone());
        write(transcript, out, Some(choice), false)?;
    }
    if wants_usage && !transcript.has_final_usage && transcript.prompt_tokens.is_some() {
        write(transcript, out, None, true)?;
    }
    write_event(out, None, DONE);
    Some(())
}

fn choice(route: Route, delta: Value) -> Value {
    let (key, output) = match route {
        Route::Chat => ("delta", delta),
        _ => ("text", delta["content"].as_str().unwrap_or("").into()),
    };
    json!({"index": 0, key: output, "logprobs": null, "finish_reason": null})
}

fn write(
    transcript: &mut Transcript,
    out: &mut Vec<u8>,
    choice: Option<Value>,
    with_usage: bool,
) -> Option<()> {
    let mut chunk = transcript.opening();
    chunk["choices"] = Value::from_iter(choice);
    // The first chunk has a usage if the client asked for one in every chunk.
    if with_usage || chunk["usage"].is_object() {
        chunk["usage"] = usage(transcript);
    }
    let data = chunk.to_string().into_bytes();
    write_event(out, None, &data);
    read(transcript, Json::parse(&data)?)
}

fn usage(transcript: &Transcript) -> Value {
    let prompt = u64::from(transcript.prompt_tokens.unwrap_or(0));
    let output = u64::from(transcript.tokens);
    let mut usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output});
    if let Some(cached) = transcript.cached_tokens {
        usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
    }
    if let Some(reasoning) = transcript.reasoning_tokens {
        usage["completion_tokens_details"] = json!({"reasoning_tokens": reasoning});
    }
    usage
}
