//! The inference routes that Baton forwards. Engines keep admin routes on the same port, so
//! anything that is not listed here is never passed on.

use crate::wire::ErrorShape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
    /// SGLang's own route.
    Generate,
    /// vLLM's route from token ids to token ids.
    Tokens,
    /// A route that has no hand-off, so one engine answers it.
    OneLeg(&'static str, Task),
}

/// What an engine does on a route that has no hand-off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    Embed,
    Score,
    Tokenize,
    /// Its body is a multipart form.
    Transcribe,
    /// Only SGLang has these routes.
    DescribeModel,
    /// Reads, cancels or deletes a stored Responses answer.
    Recall,
}

impl Route {
    pub const STORED_RESPONSE: Self = Self::OneLeg("/v1/responses/{id}", Task::Recall);
    pub const RESPONSES_INPUT: Self = Self::OneLeg("/v1/responses/input_tokens", Task::Tokenize);

    const ALL: [Self; 25] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::Generate,
        Self::Tokens,
        Self::OneLeg("/v1/embeddings", Task::Embed),
        Self::OneLeg("/v1/rerank", Task::Score),
        Self::OneLeg("/v2/rerank", Task::Score),
        Self::OneLeg("/rerank", Task::Score),
        Self::OneLeg("/v1/score", Task::Score),
        Self::OneLeg("/score", Task::Score),
        Self::OneLeg("/v1/classify", Task::Score),
        Self::OneLeg("/classify", Task::Score),
        Self::OneLeg("/pooling", Task::Score),
        Self::OneLeg("/tokenize", Task::Tokenize),
        Self::OneLeg("/detokenize", Task::Tokenize),
        Self::OneLeg("/v1/tokenize", Task::Tokenize),
        Self::OneLeg("/v1/detokenize", Task::Tokenize),
        Self::OneLeg("/v1/messages/count_tokens", Task::Tokenize),
        Self::RESPONSES_INPUT,
        Self::OneLeg("/v1/audio/transcriptions", Task::Transcribe),
        Self::OneLeg("/v1/audio/translations", Task::Transcribe),
        Self::OneLeg("/model_info", Task::DescribeModel),
        Self::OneLeg("/get_model_info", Task::DescribeModel),
    ];

    pub fn from_path(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|route| route.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/generate",
            Self::Tokens => "/inference/v1/generate",
            Self::OneLeg(path, _) => path,
        }
    }

    pub fn takes_form(self) -> bool {
        matches!(self, Self::OneLeg(_, Task::Transcribe))
    }

    /// Whether its body is that of the Responses API.
    pub fn takes_input_items(self) -> bool {
        self == Self::Responses || self == Self::RESPONSES_INPUT
    }

    /// Whether its answers are lists of `choices`, whose streams have a usage only on request.
    pub fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Tokens)
    }

    pub fn error_shape(self) -> ErrorShape {
        ErrorShape::for_path(self.path())
    }
}
