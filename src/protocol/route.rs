//! The inference routes that Baton forwards. Engines keep admin routes on the same port, so
//! anything that is not listed here is never passed on.

use crate::wire::ErrorShape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
    Generate,
    /// A route that generates nothing, so one engine answers it.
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

impl Route {
    const DISAGGREGATED: [Self; 5] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::Generate,
    ];

    pub fn from_path(path: &str) -> Option<Self> {
        Self::DISAGGREGATED
            .into_iter()
            .chain(ONE_LEG.into_iter().map(Self::OneLeg))
            .find(|route| route.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/generate",
            Self::OneLeg(path) => path,
        }
    }

    pub fn error_shape(self) -> ErrorShape {
        ErrorShape::for_path(self.path())
    }
}
