//! What an event or a whole answer means: content, an end, or a failure under a 200.

use http::StatusCode;

use super::{Route, Usage};
use crate::wire::Json;

/// The data of the event that ends a chat, completions or `/generate` stream.
pub(super) const DONE: &[u8] = b"[DONE]";

pub(super) fn is_done(data: &[u8]) -> bool {
    data.trim_ascii() == DONE
}

/// The keys under which an engine answers with a hand-off. Each names addresses inside the fleet.
pub(super) fn is_handoff(key: &[u8]) -> bool {
    matches!(
        key,
        b"kv_transfer_params" | b"ec_transfer_params" | b"disaggregated_params"
    )
}

/// Why an answer that came with a 200 is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// An error of the engine's own, with the status that it names or else 502.
    Error(StatusCode),
    Aborted,
    /// An Ascend D gave up its KV, and expects the router to continue the answer.
    Recomputed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event<'a> {
    /// It carries generated text, reasoning or a tool call.
    pub output: bool,
    /// It carries something that cannot be continued from its text alone.
    pub opaque: bool,
    /// The plain text in it, as a JSON string.
    pub text: Option<Json<'a>>,
    /// A sequence has finished.
    pub finished: bool,
    /// The stream has ended properly.
    pub terminal: bool,
    /// It carries a hand-off of the engine's own, which is not for the client.
    pub has_handoff: bool,
    pub cut: Option<Cut>,
    pub usage: Option<Json<'a>>,
    /// The id under which an engine stores a Responses answer.
    pub response_id: Option<Json<'a>>,
}

impl Event<'_> {
    /// The token counts in it, if any.
    pub fn counts(&self, route: Route) -> Usage {
        self.usage
            .map(|usage| Usage::read(route, usage))
            .unwrap_or_default()
    }

    /// Whether a stream's status and opening events should wait no longer.
    pub fn is_content(&self) -> bool {
        self.output || self.opaque || self.finished || self.terminal
    }
}

/// Reads the data of one event of a stream.
pub fn read_event(route: Route, data: &[u8]) -> Event<'_> {
    if is_done(data) {
        return Event {
            terminal: true,
            ..Event::default()
        };
    }
    let Some(json) = Json::parse(data) else {
        return Event {
            opaque: !data.trim_ascii().is_empty(),
            ..Event::default()
        };
    };
    match route {
        Route::Responses => read_responses_event(json),
        Route::Messages => read_messages_event(json),
        _ => read_answer(route, json.members()),
    }
}

/// Reads the members of a whole answer. On most routes, a stream's events have the same shape.
pub fn read_answer<'a>(
    route: Route,
    members: impl Iterator<Item = (&'a [u8], Json<'a>)>,
) -> Event<'a> {
    let mut event = Event::default();
    let (mut is_flat_error, mut code) = (false, None);
    for (key, value) in members.filter(|(_, value)| !value.is_null()) {
        match (route, key) {
            (_, b"usage") => event.usage = Some(value),
            _ if is_handoff(key) => event.has_handoff = true,
            (Route::OneLeg(..), _) => {}
            (_, b"error") if !value.is_blank() => event.cut = Some(read_error(value)),
            (_, b"object") => is_flat_error = value.raw() == b"\"error\"",
            (_, b"code") => code = Some(value),
            (_, b"choices") if route.has_choices() => value
                .items()
                .for_each(|choice| read_choice(&mut event, route, choice)),
            (Route::Responses, b"id") => event.response_id = Some(value),
            (Route::Generate, b"text" | b"output_ids") => event.output |= !value.is_blank(),
            (Route::Generate, b"meta_info") => read_meta_info(&mut event, value),
            _ => {}
        }
    }
    if is_flat_error {
        event.cut = Some(error_with(code));
    }
    event
}

/// An error object names its status by a number, or by one of Anthropic's or OpenAI's names.
fn read_error(error: Json<'_>) -> Cut {
    let code = error.get("code");
    let named = |name: &[u8]| match name {
        b"invalid_request_error" | b"invalid_prompt" | b"context_length_exceeded" => Some(400),
        b"authentication_error" => Some(401),
        b"billing_error" => Some(402),
        b"permission_error" => Some(403),
        b"not_found_error" => Some(404),
        b"request_too_large" => Some(413),
        b"rate_limit_error" | b"rate_limit_exceeded" => Some(429),
        b"api_error" => Some(500),
        b"timeout_error" => Some(504),
        b"overloaded_error" => Some(529),
        _ => None,
    };
    let status =
        named(code.and_then(Json::escaped).unwrap_or_default()).or_else(|| named(kind(error)));
    match status.and_then(|status| StatusCode::from_u16(status).ok()) {
        Some(status) if code.and_then(Json::as_u64).is_none() => Cut::Error(status),
        _ => error_with(code),
    }
}

fn error_with(code: Option<Json<'_>>) -> Cut {
    let code = code
        .and_then(Json::as_u64)
        .filter(|code| (400..600).contains(code));
    let status = code.and_then(|code| StatusCode::from_u16(code as u16).ok());
    Cut::Error(status.unwrap_or(StatusCode::BAD_GATEWAY))
}

fn read_choice<'a>(event: &mut Event<'a>, route: Route, choice: Json<'a>) {
    let fields = choice.members().filter(|(_, value)| !value.is_blank());
    let read_output = |event: &mut Event<'a>, key: &[u8], value: Json<'a>| {
        event.output = true;
        if matches!(key, b"content" | b"text") && value.escaped().is_some() && event.text.is_none()
        {
            event.text = Some(value);
        } else {
            event.opaque = true;
        }
    };
    for (key, value) in fields {
        match key {
            b"text" => read_output(event, key, value),
            b"token_ids" if route == Route::Tokens => read_output(event, key, value),
            b"delta" | b"message" => {
                for (key, value) in value
                    .members()
                    .filter(|(key, value)| *key != b"role" && !value.is_blank())
                {
                    read_output(event, key, value);
                }
            }
            b"finish_reason" if value.is("abort") => event.cut = Some(Cut::Aborted),
            b"finish_reason" if value.is("error") => event.cut = Some(error_with(None)),
            b"finish_reason" => event.finished = true,
            b"stop_reason" if value.is("recomputed") => event.cut = Some(Cut::Recomputed),
            _ => event.has_handoff |= is_handoff(key),
        }
    }
}

fn read_meta_info<'a>(event: &mut Event<'a>, meta_info: Json<'a>) {
    event.usage = Some(meta_info);
    let Some(finish) = meta_info.get("finish_reason") else {
        return;
    };
    if finish.get("type").is_some_and(|kind| kind.is("abort")) {
        event.cut = Some(error_with(finish.get("status_code")));
    } else {
        event.finished = true;
    }
}

fn kind(json: Json<'_>) -> &[u8] {
    json.get("type").and_then(Json::escaped).unwrap_or_default()
}

fn read_responses_event(json: Json<'_>) -> Event<'_> {
    let mut event = Event::default();
    match kind(json) {
        delta if delta.ends_with(b".delta") => event.output = true,
        b"response.created" => event.response_id = json.at(&["response", "id"]),
        b"response.output_item.added" => {
            event.output = json
                .get("item")
                .is_some_and(|item| !matches!(kind(item), b"message" | b"reasoning"));
        }
        b"response.completed" | b"response.incomplete" => {
            let response = read_answer(
                Route::Responses,
                json.get("response").into_iter().flat_map(Json::members),
            );
            (event.terminal, event.usage, event.has_handoff) =
                (true, response.usage, response.has_handoff);
        }
        b"response.failed" | b"response.cancelled" | b"error" => {
            let nested = json
                .at(&["response", "error"])
                .or_else(|| json.get("error"));
            event.cut = Some(read_error(nested.unwrap_or(json)))
        }
        _ => event.cut = json.get("error").map(read_error),
    }
    event
}

fn read_messages_event(json: Json<'_>) -> Event<'_> {
    let mut event = Event::default();
    match kind(json) {
        b"message_start" => event.usage = json.at(&["message", "usage"]),
        b"content_block_start" => {
            event.output = json
                .get("content_block")
                .is_some_and(|block| !matches!(kind(block), b"text" | b"thinking"));
        }
        b"content_block_delta" => {
            event.output = true;
            let delta = json
                .get("delta")
                .filter(|delta| kind(*delta) == b"text_delta");
            event.text = delta.and_then(|delta| delta.get("text"));
        }
        b"message_delta" => (event.finished, event.usage) = (true, json.get("usage")),
        b"message_stop" => event.terminal = true,
        _ => event.cut = json.get("error").map(read_error),
    }
    event
}
