//! The ways to resume a stream, and the reasons for which none may work.

use strum::IntoStaticStr;

use crate::protocol::{Engine, Route};

/// In the order in which they are tried. A request that allows one allows those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Method {
    /// The prompt is extended by the delivered text, on the client's own route.
    Text,
    /// vLLM generates from the answer's token ids, and its own parsers turn them into events.
    Tokens,
    /// The request is sent again, and must repeat exactly what has been delivered.
    Replay,
}

impl Method {
    pub const ALL: [Self; 3] = [Self::Text, Self::Tokens, Self::Replay];

    pub fn works_on(self, route: Route, engine: Engine) -> bool {
        match (self, route) {
            (_, Route::Generate | Route::Tokens | Route::OneLeg(..)) => false,
            (Self::Text, Route::Chat | Route::Completions) => engine.continues(),
            (Self::Text, Route::Responses) | (Self::Tokens, Route::Chat | Route::Messages) => {
                engine == Engine::Vllm
            }
            (Self::Text | Self::Tokens, _) => false,
            (Self::Replay, _) => true,
        }
    }
}

/// Why a stream that was cut ended with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum NotResumed {
    Disabled,
    /// Its route, or one of its request's keys, is not known to be safe.
    UnsupportedRequest,
    /// It has shown something other than text, reasoning and tool calls.
    UnsupportedOutput,
    /// Its request gave way to others in memory.
    RequestDropped,
    TooLong,
    /// Another engine would fail in the same way.
    PermanentError,
    OutOfAttempts,
    NoEngine,
    /// The engines did not repeat what had been delivered.
    Diverged,
}
