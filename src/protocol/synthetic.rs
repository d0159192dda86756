//! Events that Baton writes itself: the error that ends a cut stream, and a whole answer retold
//! as a stream.

use serde_json::{Value, json};

use super::{Route, Sequence, event::DONE};
use crate::wire::{ErrorBody, Json, write_event};

/// Ends a stream with an error in the shape that the route's clients raise on.
pub fn error_event(route: Route, error: ErrorBody<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    let body = error.to_json(route.error_shape());
    match route {
        Route::Messages => write_event(&mut out, Some("error"), &body),
        Route::Responses => {
            // The documented event is flat, but OpenAI's clients raise only on a nested `error`.
            let mut event = json!({"type": "error", "code": error.code, "message": error.message, "param": error.param});
            event["error"] =
                serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"].take();
            write_event(&mut out, Some("error"), event.to_string().as_bytes());
        }
        _ => write_event(&mut out, None, &body),
    }
    out
}

/// The message in an engine's error reply, in any of the shapes that engines use.
pub fn engine_message(reply: &[u8]) -> Option<String> {
    let reply = Json::parse(reply)?;
    let places: [&[&str]; 4] = [&["error", "message"], &["message"], &["detail"], &["error"]];
    places
        .into_iter()
        .find_map(|path| Some(reply.at(path)?.as_str()?.into_owned()))
}

/// The event that ends a good stream, for an engine that leaves it out. Responses has none that
/// Baton could write, since its last event holds the whole answer.
pub fn closing_event(route: Route) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    match route {
        Route::Chat | Route::Completions | Route::Generate | Route::Tokens => {
            write_event(&mut out, None, DONE)
        }
        Route::Messages => write_event(
            &mut out,
            Some("message_stop"),
            br#"{"type":"message_stop"}"#,
        ),
        Route::Responses | Route::OneLeg(..) => return None,
    }
    Some(out)
}

/// The stream that would have given `answer`. `None` if it is not an answer of the route.
pub fn answer_as_events(sequence: &Sequence, answer: &[u8]) -> Option<Vec<u8>> {
    let answer = serde_json::from_slice::<Value>(answer)
        .ok()
        .filter(Value::is_object)?;
    match sequence.route() {
        Route::Chat | Route::Completions => chunks(sequence, answer),
        Route::Responses => Some(response_events(answer)),
        _ => None,
    }
}

fn chunks(sequence: &Sequence, mut chunk: Value) -> Option<Vec<u8>> {
    let usage = chunk.as_object_mut()?.shift_remove("usage");
    let choice = chunk.pointer_mut("/choices/0")?.as_object_mut()?;
    if let Some(mut message) = choice.shift_remove("message") {
        let calls = message
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        for (index, call) in calls.filter_map(Value::as_object_mut).enumerate() {
            call.insert("index".to_owned(), index.into());
        }
        choice.insert("delta".to_owned(), message);
        chunk["object"] = "chat.completion.chunk".into();
    }
    let mut out = Vec::new();
    write_event(&mut out, None, chunk.to_string().as_bytes());
    if let Some(usage) = usage
        && sequence.wants_usage()
    {
        (chunk["choices"], chunk["usage"]) = (json!([]), usage);
        write_event(&mut out, None, chunk.to_string().as_bytes());
    }
    write_event(&mut out, None, DONE);
    Some(out)
}

fn response_events(response: Value) -> Vec<u8> {
    let (mut out, mut number) = (Vec::new(), 0);
    let mut emit = |kind: &str, place: &Value, key: &str, value: &Value| {
        let mut event = place.clone();
        (event["type"], event["sequence_number"], event[key]) =
            (kind.into(), number.into(), value.clone());
        write_event(&mut out, Some(kind), event.to_string().as_bytes());
        number += 1;
    };
    let emptied = |whole: &Value, key: &str, empty: Value| {
        let mut opening = whole.clone();
        if let Some(filled) = opening.get_mut(key) {
            *filled = empty;
        }
        opening
    };
    let list = |holder: &Value, key: &str| {
        holder[key]
            .as_array()
            .cloned()
            .unwrap_or_default()
            .into_iter()
            .enumerate()
    };

    let opening = emptied(
        &emptied(&response, "output", json!([])),
        "status",
        "in_progress".into(),
    );
    emit("response.created", &json!({}), "response", &opening);
    for (output_index, item) in list(&response, "output") {
        let place = json!({"output_index": output_index});
        emit(
            "response.output_item.added",
            &place,
            "item",
            &emptied(&item, "content", json!([])),
        );
        for (content_index, part) in
            list(&item, "content").filter(|(_, part)| part["type"] == "output_text")
        {
            let place = json!({"item_id": item["id"], "output_index": output_index, "content_index": content_index, "logprobs": []});
            emit(
                "response.content_part.added",
                &place,
                "part",
                &emptied(&part, "text", "".into()),
            );
            emit("response.output_text.delta", &place, "delta", &part["text"]);
            emit("response.output_text.done", &place, "text", &part["text"]);
            emit("response.content_part.done", &place, "part", &part);
        }
        emit("response.output_item.done", &place, "item", &item);
    }
    let ending = if response["status"] == "incomplete" {
        "response.incomplete"
    } else {
        "response.completed"
    };
    emit(ending, &json!({}), "response", &response);
    out
}
