//! One call to one engine: its lease, its record, and what each way of failing means.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};

use super::{
    Timeouts, TransportError,
    attempt::{Attempt, Outgoing},
    failure::{Failure, Fault, Retry},
    now,
};
use crate::{
    fleet::{EndpointKey, Target, Verdict},
    protocol::{Call, Cut, Usage},
    schedule::Lease,
    telemetry::LegRecord,
    wire::EventTooLarge,
};

/// How a leg went wrong.
#[derive(Debug)]
pub enum Cause {
    Transport(TransportError),
    /// An error that the engine answered, with the status that it means. The response's own status
    /// differs when the error came inside a stream.
    Refused(StatusCode, Box<Response<Bytes>>),
    Cut(Cut),
    Late(Phase, Duration),
    EventTooLarge(EventTooLarge),
    /// The engine answered, but not with what the protocol needs.
    Unusable(&'static str),
    /// P let go of its KV because its one token ended the text.
    EndedEarly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    FirstToken,
    Stall,
    Answer,
}

impl Phase {
    pub fn limit(self, timeouts: &Timeouts) -> Duration {
        match self {
            Self::FirstToken => timeouts.first_token,
            Self::Stall => timeouts.stall,
            Self::Answer => timeouts.answer,
        }
    }
}

impl From<TransportError> for Cause {
    fn from(error: TransportError) -> Self {
        Self::Transport(error)
    }
}

pub struct Leg {
    target: Arc<Target>,
    lease: Option<Lease>,
    record: Option<LegRecord>,
    /// The other side of a hand-off that is still under way.
    pub partner: Option<EndpointKey>,
}

impl Leg {
    pub fn start(attempt: &Attempt, lease: Lease) -> Self {
        let target = lease.target().clone();
        let record = attempt.job.record.leg(&target, attempt.number, now());
        Self {
            target,
            lease: Some(lease),
            record: Some(record),
            partner: None,
        }
    }

    pub fn target(&self) -> &Arc<Target> {
        &self.target
    }

    pub fn outgoing(&self, call: Call) -> Outgoing {
        let traceparent = self.record.as_ref().and_then(LegRecord::traceparent);
        Outgoing {
            to: self.target.clone(),
            traceparent,
            call,
        }
    }

    pub fn prefilled(&mut self, usage: Usage) {
        if let Some(lease) = &mut self.lease {
            lease.prefilled(usage);
        }
    }

    /// The call is over, although its lease may still hold KV.
    pub fn answered(&mut self) {
        if let Some(record) = self.record.take() {
            record.end(None, now());
        }
    }

    pub fn served(&mut self, usage: Usage) {
        self.answered();
        if let Some(lease) = self.lease.take() {
            lease.finish(Some(Verdict::Served), usage);
        }
    }

    /// Ends the leg, and decides what its failure means for the request.
    pub fn fail(&mut self, cause: Cause) -> Failure {
        let (fault, retry) = self.blame(&cause);
        let (status, code, what) = describe(&cause);
        let message = format!("the {} engine {what}", self.target.role);
        tracing::debug!(instance = ?&*self.target.instance, "{message}");
        if let Some(record) = self.record.take() {
            record.end(Some(&message), now());
        }
        self.lease = None;
        let reply = if let Cause::Refused(_, reply) = cause {
            Some(reply)
        } else {
            None
        };
        Failure {
            fault,
            retry,
            status,
            code,
            param: None,
            message,
            reply,
        }
    }

    fn blame(&self, cause: &Cause) -> (Fault, Retry) {
        let key = self.target.key;
        let either = self
            .partner
            .map_or(Fault::Engine(key), |partner| Fault::Handoff {
                failed: key,
                partner,
            });
        match cause {
            Cause::Transport(TransportError::Stale) => (Fault::Stale(key), Retry::Free),
            Cause::Transport(TransportError::Connect(error)) if is_local_shortage(error) => {
                (Fault::Baton, Retry::Never)
            }
            Cause::Transport(
                TransportError::Connect(_)
                | TransportError::ConnectTimeout(_)
                | TransportError::Tls(_),
            ) => (Fault::Engine(key), Retry::Free),
            // The request drew a reply this large, and would again.
            Cause::Transport(TransportError::TooLarge(_)) | Cause::EventTooLarge(_) => {
                (Fault::Baton, Retry::Never)
            }
            Cause::Refused(status, _) | Cause::Cut(Cut::Error(status)) => match status.as_u16() {
                429 | 503 => (Fault::Busy(key), Retry::Budgeted),
                ..=499 | 501 => (Fault::Client, Retry::Never),
                _ => (either, Retry::Budgeted),
            },
            Cause::Cut(Cut::Recomputed) => (Fault::Preempted, Retry::Budgeted),
            Cause::Late(Phase::Answer, _) => (either, Retry::Never),
            Cause::Transport(_) | Cause::Cut(Cut::Aborted) | Cause::Late(..) => {
                (either, Retry::Budgeted)
            }
            Cause::Unusable(_) => (Fault::Engine(key), Retry::Budgeted),
            Cause::EndedEarly => (Fault::Baton, Retry::Alone),
        }
    }
}

/// Whether Baton ran out of file descriptors, which no engine is to blame for.
fn is_local_shortage(error: &std::io::Error) -> bool {
    const TOO_MANY_OPEN_FILES: [Option<i32>; 2] = [Some(23), Some(24)];
    TOO_MANY_OPEN_FILES.contains(&error.raw_os_error())
}

fn describe(cause: &Cause) -> (StatusCode, &'static str, String) {
    let bad_gateway = |code, what: String| (StatusCode::BAD_GATEWAY, code, what);
    match cause {
        Cause::Transport(
            error @ (TransportError::Connect(_) | TransportError::ConnectTimeout(_)),
        ) => bad_gateway("engine_unreachable", format!("is unreachable: {error}")),
        Cause::Transport(TransportError::Tls(_)) => bad_gateway(
            "engine_unreachable",
            "is unreachable: the TLS handshake failed".to_owned(),
        ),
        Cause::Transport(error @ TransportError::Stale) => {
            bad_gateway("stale_connection", format!("failed: {error}"))
        }
        Cause::Transport(error) => bad_gateway("engine_connection", format!("failed: {error}")),
        Cause::Refused(status, _) => (*status, "engine_error", format!("answered {status}")),
        Cause::Cut(Cut::Error(status)) => (
            *status,
            "engine_error",
            format!("reported an error in its answer: {status}"),
        ),
        Cause::Cut(Cut::Aborted) => bad_gateway("answer_cut", "aborted its answer".to_owned()),
        Cause::Cut(Cut::Recomputed) => bad_gateway(
            "answer_cut",
            "was preempted before its answer was complete".to_owned(),
        ),
        Cause::Late(phase, limit) => {
            let (code, what) = match phase {
                Phase::FirstToken => ("first_token_timeout", "gave no first token within"),
                Phase::Stall => ("stall_timeout", "stalled for"),
                Phase::Answer => ("answer_timeout", "gave no answer within"),
            };
            (
                StatusCode::GATEWAY_TIMEOUT,
                code,
                format!("{what} {}", humantime::format_duration(*limit)),
            )
        }
        Cause::EventTooLarge(error) => bad_gateway("event_too_large", format!("failed: {error}")),
        Cause::Unusable(why) => bad_gateway("bad_handoff", format!("cannot be used: {why}")),
        Cause::EndedEarly => bad_gateway(
            "bad_handoff",
            "ended the text with its one token, and kept no KV".to_owned(),
        ),
    }
}
