//! The ways in which a simulated request ends badly, and each engine's error bodies.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::{Value, json};

use crate::protocol::Engine;

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::NOT_FOUND => "NotFoundError",
            status if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        }
    }

    pub fn openai(&self) -> Value {
        let code = self.status.as_u16();
        json!({"error": {"message": self.message, "type": self.kind(), "param": null, "code": code}})
    }

    pub fn anthropic(&self) -> Value {
        json!({"type": "error", "error": {"type": self.kind(), "message": self.message}})
    }

    pub fn response(&self, engine: Engine, path: &str) -> Response {
        let flat = engine == Engine::Trtllm
            || (engine == Engine::Sglang && path == "/v1/chat/completions");
        let body = if path.starts_with("/v1/messages") {
            self.anthropic()
        } else if flat {
            let mut body = self.openai()["error"].take();
            body["object"] = json!("error");
            body
        } else {
            self.openai()
        };
        (self.status, Json(body)).into_response()
    }
}

/// Why work on a request stopped early.
#[derive(Debug)]
pub(super) enum Halt {
    Failed(Failure),
    Reset,
    CutEvent,
    EndEarly,
    Recomputed,
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
