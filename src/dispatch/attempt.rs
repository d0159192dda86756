//! One try at one sequence, with ids of its own: a hand-off is never replayed.

use std::{
    pin::Pin,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use http::Method;
use tokio::time::{Instant, timeout_at};

use super::{
    Reply, after,
    client::{Head, Reuse},
    config::in_bytes,
    job::Job,
    leg::{Cause, Phase},
};
use crate::{
    fleet::Target,
    protocol::{Call, Handoff, Peer, Sequence},
    wire::Rope,
};

#[derive(Clone)]
pub struct Attempt {
    pub job: Arc<Job>,
    pub sequence: Sequence,
    /// Counted from 1.
    pub number: u32,
    pub reuse: Reuse,
    pub started: Instant,
    pub nonce: u64,
}

/// Where a leg goes and what it sends.
pub struct Outgoing {
    pub to: Arc<Target>,
    pub traceparent: Option<String>,
    pub call: Call,
}

/// Random, also between replicas that start alike.
pub fn new_nonce() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| getrandom::u64().unwrap_or_default());
    fastrand::u64(..) ^ *SALT
}

impl Attempt {
    pub fn handoff<'a>(&'a self, prefill: &'a Target, decode: &'a Target) -> Handoff<'a> {
        let peer = |target: &'a Target| Peer {
            host: target.address.host(),
            rank: target.rank,
            bootstrap_port: target.bootstrap_port,
            engine_id: target.engine_id.as_deref(),
        };
        let secret = self.job.shared.config.trtllm_key.as_deref();
        Handoff {
            sequence: &self.sequence,
            nonce: self.nonce,
            prefill: peer(prefill),
            decode: peer(decode),
            secret,
        }
    }

    /// Sends the sequence, and waits for the head of a successful reply.
    pub async fn send(&self, outgoing: Outgoing, on_sent: impl FnOnce()) -> Result<Reply, Cause> {
        let has_body = self.job.method == Method::POST;
        let body = if has_body {
            self.sequence.body(&outgoing.call.overrides)
        } else {
            Rope::default()
        };
        self.send_body(outgoing, body, on_sent).await
    }

    pub async fn send_body(
        &self,
        outgoing: Outgoing,
        body: Rope,
        on_sent: impl FnOnce(),
    ) -> Result<Reply, Cause> {
        let (address, head) = (&outgoing.to.address, self.head(&outgoing));
        let reply = self
            .job
            .shared
            .client
            .send(address, head, body, self.reuse, on_sent)
            .await?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let refusal = Box::pin(reply.into_response(self.reply_limit())).await?;
        Err(Cause::Refused(refusal.status(), Box::new(refusal)))
    }

    /// Sends the sequence, and reads the whole reply.
    pub async fn fetch(&self, outgoing: Outgoing) -> Result<Bytes, Cause> {
        Ok(self
            .send(outgoing, || {})
            .await?
            .whole(self.reply_limit())
            .await?)
    }

    pub fn reply_limit(&self) -> usize {
        in_bytes(self.job.shared.config.limits.reply)
    }

    /// Gives `work` until the deadline of `phase`, counted from the start of the attempt.
    pub async fn within<T>(
        &self,
        phase: Phase,
        work: Pin<&mut impl Future<Output = Result<T, Cause>>>,
    ) -> Result<T, Cause> {
        let limit = phase.limit(&self.job.shared.config.timeouts);
        timeout_at(after(self.started, limit), work)
            .await
            .unwrap_or(Err(Cause::Late(phase, limit)))
    }

    fn head(&self, outgoing: &Outgoing) -> Head {
        let job = &self.job;
        let mut head = Head::new(&job.method, &outgoing.to.address, &job.path);
        head.lines.push("content-type", b"application/json");
        let mut id = *b"baton-0000000000000000";
        if hex::encode_to_slice(self.nonce.to_be_bytes(), &mut id[6..]).is_ok() {
            head.lines.push("x-request-id", &id);
        }
        let own_trace = outgoing.traceparent.as_ref().map(String::as_bytes);
        if let Some(traceparent) = own_trace.or(job.wishes.traceparent.as_deref()) {
            head.lines.push("traceparent", traceparent);
        }
        for (name, value) in &outgoing.call.headers {
            head.lines.push(name, value.as_bytes());
        }
        head.lines.extend(&job.wishes.forwarded);
        head
    }
}
