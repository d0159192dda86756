//! One sequence of a request: the client's body, with Baton's edits laid over it.

use std::sync::Arc;

use super::{
    Route,
    request::{Request, RequestError, SAMPLING_PARAMS, is_handoff_key},
};
use crate::wire::{Edits, Json, Object, Rope};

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
        let Some(params) = self.get(SAMPLING_PARAMS) else {
            return Ok(None);
        };
        let buffer = self
            .edits
            .lookup(SAMPLING_PARAMS.as_bytes())
            .flatten()
            .unwrap_or(self.request.body.text());
        let params = Object::parse(buffer.slice_ref(params.first().unwrap_or(params).raw()));
        params.map(Some).map_err(|_| {
            RequestError::WrongType(SAMPLING_PARAMS, "an object of options, or a list of them")
        })
    }

    /// The edit that makes these changes inside `sampling_params`.
    pub(super) fn in_sampling_params(&self, changes: &Edits) -> Edits {
        let Ok(Some(params)) = self.sampling_params() else {
            return Edits::default();
        };
        let changes = self.edits.inside(SAMPLING_PARAMS).then(changes);
        Edits::default().set_edited(SAMPLING_PARAMS, params.text().clone(), changes)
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
            Route::Generate | Route::Tokens | Route::OneLeg(..) => &[],
        }
    }

    /// The most tokens that the answer may have, if the request says.
    pub fn max_output(&self) -> Option<u32> {
        let in_params = |key| self.sampling_params().ok()??.get(key)?.as_count();
        match self.route() {
            Route::Generate => in_params("max_new_tokens"),
            Route::Tokens => in_params("max_tokens"),
            _ => self
                .limit_keys()
                .iter()
                .find_map(|key| self.get(key))?
                .as_count(),
        }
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
            Route::Messages | Route::Tokens | Route::OneLeg(..) => false,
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
