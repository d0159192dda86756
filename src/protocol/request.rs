//! Reads a client's request. Baton validates only the keys that it reads.

use bytes::Bytes;

use super::Route;
use crate::wire::{Form, FormError, Json, JsonError, Object};

pub(super) const SAMPLING_PARAMS: &str = "sampling_params";

/// Engines keep the last of a repeated key. Baton must not act on another one than they do.
const READ_KEYS: [&str; 25] = [
    "model",
    "stream",
    "stream_options",
    "messages",
    "prompt",
    "input",
    "text",
    "input_ids",
    "token_ids",
    "lora_path",
    "system",
    "instructions",
    "tools",
    "cache_salt",
    "n",
    "best_of",
    "seed",
    "sampling_params",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "min_tokens",
    "continue_final_message",
    "previous_response_id",
    "background",
];

/// The top-level keys that only a router may send, of every protocol.
pub(super) fn is_handoff_key(key: &[u8]) -> bool {
    matches!(
        key,
        b"kv_transfer_params"
            | b"ec_transfer_params"
            | b"request_id"
            | b"bootstrap_host"
            | b"bootstrap_port"
            | b"bootstrap_room"
            | b"bootstrap_pair_key"
            | b"decode_tp_size"
            | b"routed_dp_rank"
            | b"data_parallel_rank"
            | b"disagg_prefill_dp_rank"
            | b"rid"
            | b"disaggregated_params"
            | b"prompt_token_ids"
            | b"prompt_token_ids_b64"
    )
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the request body cannot be read: {0}")]
    Json(#[from] JsonError),
    #[error("the form cannot be read: {0}")]
    Form(#[from] FormError),
    #[error("the request has a duplicate key \"{0}\"")]
    Duplicate(&'static str),
    #[error("\"{0}\" must be {1}")]
    WrongType(&'static str, &'static str),
    #[error(
        "the request asks for {asked} sequences (prompts times \"n\"), and the limit is {limit}"
    )]
    TooManySequences { asked: usize, limit: usize },
}

impl RequestError {
    pub fn param(&self) -> Option<&'static str> {
        match self {
            Self::Json(_) | Self::Form(_) => None,
            Self::Duplicate(key) | Self::WrongType(key, _) => Some(key),
            Self::TooManySequences { .. } => Some("n"),
        }
    }
}

#[derive(Debug)]
pub struct Request {
    pub(super) route: Route,
    /// For a form, the fields that Baton reads.
    pub(super) body: Object,
    pub(super) form: Option<Box<Form>>,
    pub(super) may_have_media: bool,
    pub(super) has_cache_marks: bool,
}

impl Request {
    /// Stands in for the body of a call that has none.
    pub fn empty(route: Route) -> Result<Self, RequestError> {
        Self::parse(route, Bytes::from_static(b"{}"), usize::MAX)
    }

    pub fn parse(route: Route, body: Bytes, max_depth: usize) -> Result<Self, RequestError> {
        let (mut may_have_media, mut has_cache_marks) = (false, false);
        let body = Object::scan(body, max_depth, |key| {
            may_have_media |= hints_at_media(key);
            has_cache_marks |= key == b"\"cache_control\"";
        })?;
        let mut seen = [false; READ_KEYS.len()];
        for (name, value) in body.members() {
            let Some(index) = READ_KEYS.iter().position(|key| key.as_bytes() == name) else {
                continue;
            };
            if std::mem::replace(&mut seen[index], true) {
                return Err(RequestError::Duplicate(READ_KEYS[index]));
            }
            check_type(READ_KEYS[index], value)?;
        }
        if route == Route::Tokens {
            check_sampling_params(&body)?;
        }
        Ok(Self {
            route,
            body,
            form: None,
            may_have_media,
            has_cache_marks,
        })
    }

    pub fn parse_form(
        route: Route,
        content_type: &[u8],
        body: Bytes,
    ) -> Result<Self, RequestError> {
        let form = Form::parse(content_type, body)?;
        let field = |name| match Vec::from_iter(form.values(name))[..] {
            [] => Ok(""),
            [value] => str::from_utf8(value).or(Err(RequestError::WrongType(name, "UTF-8 text"))),
            _ => Err(RequestError::Duplicate(name)),
        };
        let (model, stream) = (field("model")?, field("stream")?);
        let stream = stream.eq_ignore_ascii_case("true") || stream == "1";
        let read = serde_json::json!({"model": model, "stream": stream}).to_string();
        Ok(Self {
            form: Some(Box::new(form)),
            ..Self::parse(route, read.into(), usize::MAX)?
        })
    }
}

/// vLLM also takes a hand-off from `sampling_params.extra_args`.
fn check_sampling_params(body: &Object) -> Result<(), RequestError> {
    let member = |holder: &Object, name| Some(Object::parse(holder.share(holder.get(name)?)));
    let Some(Ok(params)) = member(body, SAMPLING_PARAMS) else {
        return Err(RequestError::WrongType(
            SAMPLING_PARAMS,
            "an object of options",
        ));
    };
    match member(&params, "extra_args") {
        None => Ok(()),
        Some(Ok(extra)) if !extra.members().any(|(key, _)| is_handoff_key(key)) => Ok(()),
        Some(_) => Err(RequestError::WrongType(
            SAMPLING_PARAMS,
            "free of hand-off keys in its extra_args",
        )),
    }
}

/// Lets the one scan of a body tell whether its messages need a closer look.
fn hints_at_media(quoted_key: &[u8]) -> bool {
    matches!(
        quoted_key,
        b"\"image_url\""
            | b"\"audio_url\""
            | b"\"video_url\""
            | b"\"input_audio\""
            | b"\"image_embeds\""
            | b"\"source\""
            | b"\"file_data\""
    )
}

fn check_type(key: &'static str, value: Json<'_>) -> Result<(), RequestError> {
    let (is_right, expected) = match key {
        "model" | "previous_response_id" => (value.as_str().is_some(), "a string"),
        "stream" | "background" => (matches!(value.raw(), b"true" | b"false"), "true or false"),
        _ => return Ok(()),
    };
    if is_right || value.is_null() {
        Ok(())
    } else {
        Err(RequestError::WrongType(key, expected))
    }
}
