//! Frees a hand-off that nobody will collect, which P would otherwise hold until its time-out.
//!
//! P has no route for that, so a D is asked for one token with it. A hand-off that has been written
//! to a D is never touched again: that D frees it, and a replay could return another prompt's KV.

use std::sync::Arc;

use super::{
    Reply, TransportError,
    attempt::{Attempt, Outgoing},
    client::Reuse,
    leg::Cause,
};
use crate::{
    fleet::Target,
    protocol::{AfterPrefill, Sequential},
    wire::Object,
};

/// Starts the chore if it is dropped between P's answer and the call to D.
pub struct Unclaimed<'a> {
    attempt: &'a Attempt,
    plan: Sequential,
    prefill: &'a Arc<Target>,
    decode: &'a Arc<Target>,
    decode_has_failed: bool,
    arriving: Option<Reply>,
    read: Option<Object>,
}

impl<'a> Unclaimed<'a> {
    pub fn new(
        attempt: &'a Attempt,
        plan: Sequential,
        prefill: &'a Arc<Target>,
        decode: &'a Arc<Target>,
    ) -> Self {
        Self {
            attempt,
            plan,
            prefill,
            decode,
            decode_has_failed: false,
            arriving: None,
            read: None,
        }
    }

    /// Reads P's reply. Once that has begun the prefill is over, so the chore would read the rest.
    pub async fn read(&mut self, reply: Reply) -> Result<(Reply, Object), Cause> {
        let body = self
            .arriving
            .insert(reply)
            .whole(self.attempt.reply_limit())
            .await;
        let reply = self.arriving.take().ok_or(TransportError::Closed)?;
        Ok((
            reply,
            Object::parse(body?).map_err(|_| Cause::Unusable("its reply is not a JSON object"))?,
        ))
    }

    pub fn hold(&mut self, reply: Object) {
        self.read = Some(reply);
    }

    /// D has been sent the hand-off.
    pub fn sent(&mut self) {
        self.read = None;
    }

    /// The call to D is over. If it never got the hand-off, another D must collect that.
    pub fn avoid_decode(&mut self) {
        self.decode_has_failed = true;
    }
}

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        let (arriving, read) = (self.arriving.take(), self.read.take());
        if arriving.is_none() && read.is_none() {
            return;
        }
        let attempt = Attempt {
            reuse: Reuse::Never,
            ..self.attempt.clone()
        };
        let (plan, prefill, decode) = (self.plan, self.prefill.clone(), self.decode.clone());
        let decode_has_failed = self.decode_has_failed;
        self.attempt.job.shared.spawn_chore(async move {
            let reply = match arriving {
                Some(mut reply) => {
                    Object::parse(reply.whole(attempt.reply_limit()).await.ok()?).ok()?
                }
                None => read?,
            };
            let job = &attempt.job;
            let spare = match decode_has_failed {
                true => Some(
                    job.shared
                        .scheduler
                        .lease_spare_decoder(&job.model, &prefill, decode.key)?,
                ),
                false => None,
            };
            let to = spare
                .as_ref()
                .map_or(decode, |lease| lease.target().clone());
            let Ok(AfterPrefill::Decode(call)) =
                (plan.after_prefill)(&attempt.handoff(&prefill, &to), &reply)
            else {
                return None;
            };
            attempt
                .fetch(Outgoing {
                    to,
                    traceparent: None,
                    call: call.shortest(&attempt.sequence),
                })
                .await
                .ok()
        });
    }
}
