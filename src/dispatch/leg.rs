//! One call to one engine: its lease, its record, and the request that it sends.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use http::Method;

use super::{
    attempt::Attempt, clock::now, context::RequestContext, failure::Failure, leg_error::LegError,
};
use crate::{
    client::{Head, Reply},
    fleet::{EndpointKey, Target},
    protocol::{Call, Usage},
    schedule::Lease,
    telemetry::LegRecord,
    wire::Rope,
};

/// Dropping it releases its lease, and records the call as cancelled.
pub struct Leg {
    context: Arc<RequestContext>,
    sequence_index: usize,
    started: Instant,
    target: Arc<Target>,
    lease: Option<Lease>,
    record: Option<LegRecord>,
    /// The other side of a hand-off that is still under way.
    pub partner: Option<EndpointKey>,
}

impl Leg {
    pub fn start(attempt: &Attempt, lease: Lease) -> Self {
        let target = lease.target().clone();
        let (context, started) = (attempt.context.clone(), now());
        let record = context.record.leg(&target, attempt.number, started);
        Self {
            context,
            sequence_index: attempt.index,
            started,
            target,
            lease: Some(lease),
            record: Some(record),
            partner: None,
        }
    }

    /// Starts P and D together. Each waits for the other, and so shares the blame for a failure.
    pub fn start_partners(attempt: &Attempt, prefill: Lease, decode: Lease) -> (Self, Self) {
        let (mut prefill, mut decode) =
            (Self::start(attempt, prefill), Self::start(attempt, decode));
        (prefill.partner, decode.partner) = (Some(decode.target.key), Some(prefill.target.key));
        (prefill, decode)
    }

    pub fn target(&self) -> &Arc<Target> {
        &self.target
    }

    pub fn request(&self, call: Call) -> LegRequest {
        let stamp = self.lease.as_ref().and_then(Lease::stamp);
        LegRequest {
            to: self.target.clone(),
            traceparent: self.record.as_ref().and_then(LegRecord::traceparent),
            call: call.stamped(self.target.dialect(), stamp),
        }
    }

    pub fn prefilled(&mut self, usage: Usage) {
        if let Some(lease) = &mut self.lease {
            lease.prefilled(usage);
        }
    }

    /// The answer has grown by about this many tokens.
    pub fn progressed(&mut self, tokens: u32) {
        if let Some(lease) = &mut self.lease {
            lease.progressed(tokens);
        }
    }

    /// A P has answered. Its count of the prompt is recorded now, in case the client leaves.
    pub fn prefill_answered(&mut self, usage: Usage) {
        self.prefilled(usage);
        self.answered();
        self.context.meter.prefilled(self.sequence_index, usage);
        let completion = None;
        self.context.record.usage(Usage {
            completion,
            ..usage
        });
    }

    /// The call is over, although its lease may still hold KV.
    fn answered(&mut self) {
        if let Some(record) = self.record.take() {
            record.end(None, now());
        }
    }

    /// Ends the leg well, and releases its lease.
    pub fn served(&mut self, usage: Usage) {
        self.answered();
        if let Some(lease) = self.lease.take() {
            lease.served(usage);
        }
    }

    /// Ends the leg, releases its lease, and decides what the error means for the request.
    pub fn fail(&mut self, error: LegError) -> Failure {
        let failure = error.into_failure(&self.target, self.partner, self.started);
        let client_id = self.context.options.client_id.as_deref();
        self.context
            .state
            .failure_log
            .write(&failure, &self.target, client_id);
        if let Some(record) = self.record.take() {
            record.end(Some(&failure.message), now());
        }
        self.lease = None;
        failure
    }
}

/// Where a leg goes and what it sends. It does not borrow the [`Leg`], so a call can outlive it.
pub struct LegRequest {
    pub to: Arc<Target>,
    pub traceparent: Option<String>,
    pub call: Call,
}

impl LegRequest {
    /// Sends the attempt's sequence, and waits for the head of a successful reply.
    pub async fn send(
        mut self,
        attempt: &Attempt,
        on_sent: impl FnOnce(),
    ) -> Result<Reply, LegError> {
        let (sequence, model) = (&attempt.sequence, &attempt.context.model);
        self.call.overrides =
            sequence.addressed(model, self.to.sglang_base_of(model), self.call.overrides);
        let body = match attempt.context.method {
            Method::POST => sequence.body(&self.call.overrides),
            _ => Rope::default(),
        };
        self.send_body(attempt, body, on_sent).await
    }

    pub async fn send_body(
        self,
        attempt: &Attempt,
        body: Rope,
        on_sent: impl FnOnce(),
    ) -> Result<Reply, LegError> {
        let (client, head) = (&attempt.context.state.client, self.head(attempt));
        let reply = client
            .send(&self.to.address, head, body, attempt.reuse, on_sent)
            .await?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let refusal = Box::pin(reply.into_response(attempt.reply_limit())).await?;
        Err(LegError::Status(refusal.status(), Box::new(refusal)))
    }

    /// Sends the attempt's sequence, and reads the whole reply.
    pub async fn fetch(self, attempt: &Attempt) -> Result<Bytes, LegError> {
        let mut reply = self.send(attempt, || {}).await?;
        Ok(reply.whole(attempt.reply_limit()).await?)
    }

    fn head(&self, attempt: &Attempt) -> Head {
        let context = &attempt.context;
        // A continuation may take another route than its client did.
        let route = attempt.sequence.route();
        let path = if route == context.route {
            &context.path
        } else {
            route.path()
        };
        let mut head = Head::new(&context.method, &self.to.address, path);
        (head.lines).push("content-type", attempt.sequence.content_type().as_bytes());
        let mut id = *b"baton-0000000000000000";
        if hex::encode_to_slice(attempt.nonce.to_be_bytes(), &mut id[6..]).is_ok() {
            head.lines.push("x-request-id", &id);
        }
        let own_trace = self.traceparent.as_ref().map(String::as_bytes);
        if let Some(traceparent) = own_trace.or(context.options.traceparent.as_deref()) {
            head.lines.push("traceparent", traceparent);
        }
        for (name, value) in &self.call.headers {
            head.lines.push(name, value.as_bytes());
        }
        head.lines.extend(&context.options.forwarded);
        head
    }
}
