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
    OneLeg(&'static str),
}

const ONE_LEG: [&str; 15] = [
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/v1/classify",
    "/classify",
    "/pooling",
    "/tokenize",
    "/detokenize",
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
];

/// Their bodies are multipart forms.
const AUDIO: [&str; 2] = ["/v1/audio/transcriptions", "/v1/audio/translations"];
/// SGLang's, under its present name and its older one.
const MODEL_INFO: [&str; 2] = ["/model_info", "/get_model_info"];

impl Route {
    const DISAGGREGATED: [Self; 6] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::Generate,
        Self::Tokens,
    ];

    pub fn from_path(path: &str) -> Option<Self> {
        Self::DISAGGREGATED
            .into_iter()
            .chain(
                ONE_LEG
                    .into_iter()
                    .chain(AUDIO)
                    .chain(MODEL_INFO)
                    .map(Self::OneLeg),
            )
            .find(|route| route.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/generate",
            Self::Tokens => "/inference/v1/generate",
            Self::OneLeg(path) => path,
        }
    }

    pub fn takes_form(self) -> bool {
        matches!(self, Self::OneLeg(path) if AUDIO.contains(&path))
    }

    pub fn describes_model(self) -> bool {
        matches!(self, Self::OneLeg(path) if MODEL_INFO.contains(&path))
    }

    /// Whether its answers are lists of `choices`, whose streams have a usage only on request.
    pub fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Tokens)
    }

    pub fn error_shape(self) -> ErrorShape {
        ErrorShape::for_path(self.path())
    }
}
