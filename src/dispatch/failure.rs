//! The one error of a request. It records who is at fault and whether a retry is safe, so that
//! status mapping, retries, health and metrics never read its message.

use std::{
    num::NonZero,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::{
    fleet::{EndpointKey, Role, Suspects},
    protocol::RequestError,
    schedule::Refusal,
    telemetry::Outcome,
    tenant::OverQuota,
    wire::{ErrorBody, JsonError},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Client,
    /// No engine's: Baton itself fell short, or met one of its limits.
    Baton,
    /// There is no room or no engine for the request now.
    Capacity,
    /// An engine's back-pressure. It says nothing of its health, and a retry must go elsewhere.
    Busy(EndpointKey),
    /// The way to an engine failed: a name look-up, or a pooled connection that closed just as it
    /// was reused. That happens to healthy engines too.
    Network(EndpointKey),
    /// An engine failed, but the request may be what made it fail.
    Engine(Suspects, Symptom),
    /// D gave up a request's KV to make room, which is how it is meant to work.
    Preempted,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// It never saw the request.
    Unreachable,
    /// A time-out of a leg that began at this time.
    Silence(Instant),
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// If the tenant's retry budget allows.
    Budgeted,
    /// The engine lost work that was under way, as when it dies. One such retry is free.
    FreeOnce,
    /// No engine did any work, so a retry adds no load.
    Free,
    /// The keep-alive race was lost, which is survived even with retries switched off.
    StaleConnection,
    /// This request cannot be handed off.
    Alone,
    /// An engine of this role and context length refused it, perhaps as too long.
    WithLongerContext(Role, u32),
}

#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub retry: Retry,
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<&'static str>,
    /// Baton's own words: no engine address, and no text of a prompt or an answer.
    pub message: String,
    /// When the same request can expect to be served, in seconds. Without it, the client is told 1.
    pub retry_after: Option<NonZero<u32>>,
    /// What the engine answered, which the client gets in place of an error of Baton's.
    pub reply: Option<Box<Response<Bytes>>>,
}

impl Failure {
    pub fn new(
        fault: Fault,
        status: StatusCode,
        code: &'static str,
        message: impl ToString,
    ) -> Self {
        Self {
            fault,
            retry: Retry::Never,
            status,
            code,
            param: None,
            message: message.to_string(),
            retry_after: None,
            reply: None,
        }
    }

    pub fn bad_request(code: &'static str, message: impl ToString) -> Self {
        Self::new(Fault::Client, StatusCode::BAD_REQUEST, code, message)
    }

    pub fn not_found(code: &'static str, message: impl ToString) -> Self {
        Self::new(Fault::Client, StatusCode::NOT_FOUND, code, message)
    }

    pub fn too_busy(code: &'static str, message: impl ToString) -> Self {
        Self::new(
            Fault::Capacity,
            StatusCode::TOO_MANY_REQUESTS,
            code,
            message,
        )
    }

    /// Not a status that clients retry by themselves, which would undo the stop.
    pub fn stopped() -> Self {
        Self::new(
            Fault::Operator,
            StatusCode::GONE,
            "request_stopped",
            "the request was stopped by an operator",
        )
    }

    #[must_use]
    pub fn about(self, param: &'static str) -> Self {
        Self {
            param: Some(param),
            ..self
        }
    }

    #[must_use]
    pub fn retry_after(self, wait: Duration) -> Self {
        Self {
            retry_after: NonZero::new(wait.as_secs_f64().ceil() as u32),
            ..self
        }
    }

    /// Whether another engine could do better with the same request.
    pub fn is_transient(&self) -> bool {
        !matches!(self.retry, Retry::Never | Retry::WithLongerContext(..))
    }

    pub fn outcome(&self) -> Outcome {
        match self.fault {
            Fault::Client => Outcome::ClientError,
            Fault::Capacity | Fault::Busy(_) => Outcome::Rejected,
            Fault::Baton | Fault::Network(_) | Fault::Preempted | Fault::Engine(..) => {
                Outcome::Failed
            }
            Fault::Operator => Outcome::Stopped,
        }
    }

    pub fn body(&self) -> ErrorBody<'_> {
        ErrorBody {
            status: self.status,
            code: self.code,
            param: self.param,
            message: &self.message,
        }
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        let code = match error {
            RequestError::Json(JsonError::TooDeep(_)) => "nesting_too_deep",
            RequestError::Json(_) => "invalid_json",
            RequestError::Form(_) => "invalid_form",
            RequestError::Duplicate(_) => "duplicate_key",
            RequestError::WrongType(..) => "invalid_type",
            RequestError::TooManySequences { .. } => "too_many_sequences",
        };
        Self {
            param: error.param(),
            ..Self::bad_request(code, error)
        }
    }
}

impl From<OverQuota> for Failure {
    fn from(over: OverQuota) -> Self {
        Self::too_busy("quota_exceeded", over).retry_after(over.retry_after())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let unavailable = |code| {
            Self::new(
                Fault::Capacity,
                StatusCode::SERVICE_UNAVAILABLE,
                code,
                refusal,
            )
        };
        match refusal {
            Refusal::NoInstances => unavailable("no_instances"),
            Refusal::NotRunnable(_) | Refusal::Asleep => unavailable("model_not_ready"),
            Refusal::UnknownModel => Self::not_found("model_not_found", refusal).about("model"),
            Refusal::ModelRequired => Self::bad_request("model_required", refusal).about("model"),
            Refusal::QueueFull { retry_after } => {
                Self::too_busy("queue_full", refusal).retry_after(retry_after)
            }
            Refusal::WouldTimeOut { retry_after } => {
                Self::too_busy("queue_timeout", refusal).retry_after(retry_after)
            }
            Refusal::BadPin {
                transient: true, ..
            } => unavailable("pin_unavailable"),
            Refusal::BadPin {
                transient: false, ..
            } => Self::bad_request("bad_pin", refusal),
            Refusal::Unsuitable => Self::bad_request("unsupported_request", refusal),
        }
    }
}
