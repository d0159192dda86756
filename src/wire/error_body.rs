//! The JSON in which Baton reports its own errors to clients.

use bytes::Bytes;
use http::StatusCode;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorShape {
    OpenAi,
    Anthropic,
}

impl ErrorShape {
    pub fn for_path(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

/// An error of Baton's own. Its message must name the cause and no engine address.
#[derive(Clone, Copy, Debug)]
pub struct ErrorBody<'a> {
    pub status: StatusCode,
    pub code: &'a str,
    pub param: Option<&'a str>,
    pub message: &'a str,
}

impl ErrorBody<'_> {
    pub fn to_json(self, shape: ErrorShape) -> Bytes {
        let Self {
            code,
            param,
            message,
            ..
        } = self;
        let kind = self.kind(shape);
        let body = match shape {
            ErrorShape::OpenAi => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            ErrorShape::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
        };
        body.to_string().into()
    }

    fn kind(self, shape: ErrorShape) -> &'static str {
        match (self.status.as_u16(), shape) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, _) => "not_found_error",
            (413, ErrorShape::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (..500, _) => "invalid_request_error",
            (_, ErrorShape::Anthropic) => "api_error",
            (_, ErrorShape::OpenAi) => "server_error",
        }
    }
}
