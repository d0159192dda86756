//! A client's request, and one sequence of it. Baton validates only the keys that it reads.

use std::sync::Arc;

use bytes::Bytes;

use super::Route;
use crate::wire::{Edits, Form, FormError, Json, JsonError, Object, Rope};

/// Engines keep the last of a repeated key. Baton must not act on another one than they do.
const READ_KEYS: [&str; 23] = [
    "model",
    "stream",
    "stream_options",
    "messages",
    "prompt",
    "input",
    "text",
    "input_ids",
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
    const KEY: &str = "sampling_params";
    let member = |holder: &Object, name| Some(Object::parse(holder.share(holder.get(name)?)));
    let Some(Ok(params)) = member(body, KEY) else {
        return Err(RequestError::WrongType(KEY, "an object of options"));
    };
    match member(&params, "extra_args") {
        None => Ok(()),
        Some(Ok(extra)) if !extra.members().any(|(key, _)| is_handoff_key(key)) => Ok(()),
        Some(_) => Err(RequestError::WrongType(
            KEY,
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

/// What one hand-off serves: a whole request, one of its samples, or the rest of a cut answer.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub(super) request: Arc<Request>,
    edits: Edits,
    /// Whether it was split from a request for several, and so is known to be one.
    pub(super) is_sample: bool,
}

impl From<Request> for Sequence {
    fn from(request: Request) -> Self {
        Self {
            request: Arc::new(request),
            edits: Edits::default(),
            is_sample: false,
        }
    }
}

impl Sequence {
    pub fn route(&self) -> Route {
        self.request.route
    }

    /// A top-level member. A null one counts as absent.
    pub fn get(&self, name: &str) -> Option<Json<'_>> {
        match self.edits.lookup(name.as_bytes()) {
            Some(edited) => Json::parse(edited?).filter(|value| !value.is_null()),
            None => self.request.body.get(name),
        }
    }

    /// The client's top-level members, as they stand in this sequence.
    pub(super) fn members(&self) -> impl Iterator<Item = (&[u8], Json<'_>)> {
        self.request
            .body
            .members()
            .filter_map(|(name, value)| match self.edits.lookup(name) {
                Some(edited) => Some((name, Json::parse(edited?)?)),
                None => Some((name, value)),
            })
    }

    /// The options of the two `generate` routes, in the body's own buffer. Of a list, those of the first prompt.
    pub(super) fn sampling_params(&self) -> Result<Option<Object>, RequestError> {
        const KEY: &str = "sampling_params";
        let Some(params) = self.get(KEY) else {
            return Ok(None);
        };
        let buffer = self
            .edits
            .lookup(KEY.as_bytes())
            .flatten()
            .unwrap_or(self.request.body.text());
        let params = Object::parse(buffer.slice_ref(params.first().unwrap_or(params).raw()));
        params
            .map(Some)
            .map_err(|_| RequestError::WrongType(KEY, "an object of options, or a list of them"))
    }

    /// The edit that makes these changes inside `sampling_params`.
    pub(super) fn in_sampling_params(&self, changes: &Edits) -> Edits {
        const KEY: &str = "sampling_params";
        let Ok(Some(params)) = self.sampling_params() else {
            return Edits::default();
        };
        let changes = self.edits.inside(KEY).then(changes);
        Edits::default().set_edited(KEY, params.text().clone(), changes)
    }

    pub fn content_type(&self) -> &str {
        (self.request.form.as_ref()).map_or("application/json", |form| form.content_type())
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(Json::is_true)
    }

    /// The size of the client's body, in bytes.
    pub fn size(&self) -> usize {
        let form = self.request.form.as_ref().map(|form| form.text());
        form.unwrap_or(self.request.body.text()).len()
    }

    /// An engine's tool parser may send nothing until a whole call has been generated.
    pub fn declares_tools(&self) -> bool {
        ["tools", "functions"]
            .into_iter()
            .any(|key| self.get(key).is_some_and(|tools| !tools.is_blank()))
    }

    pub fn is_streamed(&self) -> bool {
        self.is_true("stream")
    }

    /// Whether its stream should end with an event that holds the usage.
    pub fn wants_usage(&self) -> bool {
        let options = self.get("stream_options");
        options
            .and_then(|options| options.get("include_usage"))
            .is_some_and(Json::is_true)
    }

    /// The keys that limit output on this route, strongest first.
    pub(super) fn limit_keys(&self) -> &'static [&'static str] {
        match self.route() {
            Route::Chat => &["max_completion_tokens", "max_tokens"],
            Route::Completions | Route::Messages => &["max_tokens"],
            Route::Responses => &["max_output_tokens"],
            Route::Generate | Route::Tokens | Route::OneLeg(_) => &[],
        }
    }

    /// The most tokens that the answer may have, if the request says.
    pub fn max_output(&self) -> Option<u32> {
        match self.route() {
            Route::Generate => self.get("sampling_params")?.get("max_new_tokens"),
            Route::Tokens => self.get("sampling_params")?.get("max_tokens"),
            _ => self.limit_keys().iter().find_map(|key| self.get(key)),
        }?
        .as_count()
    }

    /// Whether it needs several sequences that cannot be split: they compete, or outlive the call.
    pub fn must_run_alone(&self) -> bool {
        let count = |key| self.get(key).and_then(Json::as_u64).unwrap_or(1);
        match self.route() {
            Route::Chat | Route::Completions => {
                self.is_true("use_beam_search") || count("best_of") > count("n")
            }
            Route::Responses => self.is_true("background"),
            Route::Generate => {
                let params = self.sampling_params().ok().flatten();
                params.and_then(|params| params.get("beam_width")?.as_u64()) > Some(1)
            }
            Route::Messages | Route::Tokens | Route::OneLeg(_) => false,
        }
    }

    /// The body for one leg: the client's bytes, less the hand-off keys, with `overrides`.
    pub fn body(&self, overrides: &Edits) -> Rope {
        if let Some(form) = &self.request.form {
            let model = self.get("model").and_then(Json::as_str);
            return form.with_value("model", model.unwrap_or_default().as_bytes());
        }
        if self.edits.is_empty() {
            return self.request.body.splice(is_handoff_key, overrides);
        }
        self.request
            .body
            .splice(is_handoff_key, &self.edits.clone().then(overrides))
    }

    pub(super) fn edited(&self, edits: &Edits) -> Self {
        Self {
            request: self.request.clone(),
            edits: self.edits.clone().then(edits),
            is_sample: self.is_sample,
        }
    }
}
