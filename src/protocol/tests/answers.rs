//! Reading what real engines answered, and the few rewrites of it.

use http::StatusCode;
use serde_json::{Value, json};

use super::{capture, sequence};
use crate::{
    protocol::{Cut, PrefillDetails, Protocol, Route, Usage, merge::Merger, read_event, synthetic},
    wire::sse_events,
};

/// One letter an event: opening or other (`.`), output, finish, error, terminal.
fn outline(route: Route, stream: &[u8]) -> (String, Usage) {
    let mut usage = Usage::default();
    let letters = sse_events(stream).filter_map(|event| {
        let data = event.data()?;
        let read = read_event(route, &data);
        usage = read
            .usage
            .map(|found| Usage::read(route, found))
            .unwrap_or_default()
            .or(usage);
        Some(match read {
            _ if read.cut.is_some() => 'e',
            _ if read.terminal => 't',
            _ if read.finished => 'f',
            _ if read.output => 'o',
            _ => '.',
        })
    });
    (letters.collect(), usage)
}

#[test]
fn real_streams_are_read_for_what_they_are() {
    for (name, route, letters, counts) in [
        (
            "vllm-chat-stream.sse",
            Route::Chat,
            ".oooof.t",
            Some((27, 5)),
        ),
        (
            "vllm-completions-stream.sse",
            Route::Completions,
            "oooof.t",
            Some((21, 5)),
        ),
        (
            "llama-chat-stream.sse",
            Route::Chat,
            ".oooooof.t",
            Some((13, 6)),
        ),
        (
            "vllm-messages-stream.sse",
            Route::Messages,
            "..oooo.ft",
            Some((27, 4)),
        ),
        (
            "vllm-responses-stream.sse",
            Route::Responses,
            "....ooo...t",
            Some((28, 3)),
        ),
        ("vllm-bad-handoff-chat-stream.sse", Route::Chat, ".et", None),
        (
            "vllm-bad-handoff-messages-stream.sse",
            Route::Messages,
            ".e",
            Some((8, 0)),
        ),
        (
            "vllm-bad-handoff-responses-stream.sse",
            Route::Responses,
            "..",
            None,
        ),
    ] {
        let (read, usage) = outline(route, &capture(name));
        assert_eq!(
            (&*read, usage.prompt.zip(usage.completion)),
            (letters, counts),
            "{name}"
        );
    }
}

#[test]
fn every_way_of_failing_under_a_200_is_seen() {
    let error = |status| Some(Cut::Error(StatusCode::from_u16(status).unwrap()));
    for (route, data, cut) in [
        (
            Route::Chat,
            r#"{"object":"error","message":"x","code":400}"#,
            error(400),
        ),
        (Route::Chat, r#"{"error":{"code":"oops"}}"#, error(502)),
        (
            Route::Chat,
            r#"{"choices":[{"finish_reason":"abort"}]}"#,
            Some(Cut::Aborted),
        ),
        (
            Route::Chat,
            r#"{"choices":[{"finish_reason":"stop","stop_reason":"recomputed"}]}"#,
            Some(Cut::Recomputed),
        ),
        (
            Route::Generate,
            r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#,
            error(503),
        ),
        (
            Route::Responses,
            r#"{"type":"response.failed"}"#,
            error(502),
        ),
        (
            Route::Chat,
            r#"{"choices":[{"delta":{"content":"{\"error\":1} data: [DONE]"}}],"error":null}"#,
            None,
        ),
    ] {
        assert_eq!(read_event(route, data.as_bytes()).cut, cut, "{data}");
    }
}

#[test]
fn reasoning_and_tool_calls_are_content_that_cannot_be_continued() {
    for delta in [
        r#"{"reasoning":"a"}"#,
        r#"{"reasoning_content":"a"}"#,
        r#"{"content":null,"tool_calls":[{}]}"#,
    ] {
        let data = format!(r#"{{"choices":[{{"delta":{delta}}}]}}"#);
        let read = read_event(Route::Chat, data.as_bytes());
        assert!(read.output && read.opaque, "{delta}");
    }
}

fn amended(
    protocol: Protocol,
    route: Route,
    request: &Value,
    prefill: &Value,
    decode: &Value,
) -> Option<Value> {
    let (prefill, decode) = (prefill.to_string(), decode.to_string());
    let usage = Usage {
        cached: Some(16),
        ..Usage::default()
    };
    let mut details =
        PrefillDetails::new(protocol, &sequence(route, request), usage, &prefill.into());
    let amended = details.apply(&read_event(route, decode.as_bytes()), decode.as_bytes())?;
    Some(serde_json::from_slice(&amended).unwrap())
}

#[test]
fn cached_tokens_are_those_of_p() {
    let none = json!({});
    let chat = |details| json!({"usage": {"prompt_tokens": 40, "prompt_tokens_details": details}});
    let fix = |route, decode| amended(Protocol::VllmMooncake, route, &none, &none, &decode);
    let right = chat(json!({"cached_tokens": 16}));
    assert_eq!(
        fix(Route::Chat, chat(json!({"cached_tokens": 40}))).unwrap(),
        right
    );
    assert_eq!(fix(Route::Chat, chat(Value::Null)).unwrap(), right);
    assert_eq!(fix(Route::Chat, right), None);

    let messages = |input, cached| json!({"type": "message_delta", "usage": {"input_tokens": input, "output_tokens": 1, "cache_read_input_tokens": cached}});
    assert_eq!(
        fix(Route::Messages, messages(0, 40)).unwrap(),
        messages(24, 16)
    );
}

#[test]
fn prompt_logprobs_come_from_an_sglang_p() {
    let generate = |logprobs| json!({"meta_info": {"input_token_logprobs": logprobs}});
    let request = json!({"return_logprob": true});
    let merged = amended(
        Protocol::Sglang,
        Route::Generate,
        &request,
        &generate(json!([1, 2])),
        &generate(json!([3])),
    );
    assert_eq!(merged.unwrap(), generate(json!([1, 2, 3])));

    let completion = |tokens| json!({"choices": [{"logprobs": {"tokens": tokens}}]});
    let (prefill, decode) = (
        completion(json!(["prompt", "first"])),
        completion(json!(["first", "second"])),
    );
    let merged = amended(
        Protocol::Sglang,
        Route::Completions,
        &json!({"echo": true, "logprobs": 0}),
        &prefill,
        &decode,
    );
    assert_eq!(
        merged.unwrap(),
        completion(json!(["prompt", "first", "second"]))
    );
}

#[test]
fn merged_usage_counts_each_prompt_once() {
    let usage = |prompt: u32, completion: u32, cached: u32| {
        json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
               "prompt_tokens_details": {"cached_tokens": cached}})
    };
    let answer = |(id, prompt)| {
        json!({"id": id, "choices": [{"index": 0, "text": id}], "usage": usage(prompt, 3, 1)})
            .to_string()
            .into()
    };
    let answers = [("a", 10), ("b", 10), ("c", 20), ("d", 20)].map(answer);
    let merged = Merger::new(Route::Completions, 4, 2)
        .whole(answers.into())
        .unwrap();
    let choices = Vec::from_iter(
        ["a", "b", "c", "d"]
            .iter()
            .enumerate()
            .map(|(index, text)| json!({"index": index, "text": text})),
    );
    assert_eq!(
        serde_json::from_slice::<Value>(&merged).unwrap(),
        json!({"id": "a", "choices": choices, "usage": usage(30, 12, 2)})
    );
}

#[test]
fn a_whole_answer_can_be_retold_as_a_stream() {
    let with_usage = json!({"stream_options": {"include_usage": true}});
    for (route, name, letters) in [
        (Route::Chat, "vllm-decode-reply.json", "f.t"),
        (
            Route::Responses,
            "vllm-responses-prefill-reply.json",
            "...o...t",
        ),
    ] {
        let events =
            synthetic::answer_as_events(&sequence(route, &with_usage), &capture(name)).unwrap();
        let (read, usage) = outline(route, &events);
        assert_eq!(read, letters);
        assert!(usage.prompt >= Some(27));
    }
}
