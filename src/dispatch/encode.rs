//! The encode stage: every item of media at once, each under its own lease.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{
    attempt::{Attempt, new_nonce},
    failure::Failure,
    headers::ServedBy,
    leg::{Leg, Phase},
};
use crate::{
    fleet::{EndpointKey, Role},
    protocol::{Call, Route, Usage, encode},
    schedule::{EncodeDemand, Refusal},
    wire::Edits,
};

/// Bounds the connections that one request can open.
const ITEMS_AT_ONCE: usize = 64;

pub fn is_wanted(attempt: &Attempt) -> bool {
    let job = &attempt.job;
    job.route == Route::Chat && (job.has_encoder || job.wishes.encode_pin.is_some())
}

/// Returns the override for whoever prefills. That engine encodes any item that no E has.
pub async fn run(
    attempt: &Attempt,
    avoid: &[EndpointKey],
    is_last: bool,
    served_by: &mut ServedBy,
) -> Result<Edits, Failure> {
    let stage = Stage {
        attempt,
        avoid,
        is_last,
        served_by: Mutex::new(served_by),
    };
    let items = encode::items(&attempt.sequence);
    if let Some(pin) = &attempt.job.wishes.encode_pin {
        let role = attempt
            .job
            .shared
            .scheduler
            .read(|registry| Some(registry.instance(pin)?.spec().role));
        // Without media no E is leased, so nothing else would notice.
        if items.is_empty() && role != Some(Role::Encode) {
            return Err(Refusal::BadPin {
                role: Role::Encode,
                why: "does not exist",
                transient: false,
            }
            .into());
        }
    }
    let calls = stream::iter(0..items.len()).map(|index| stage.encode(items[index]));
    let replies: Vec<Option<Bytes>> = calls.buffer_unordered(ITEMS_AT_ONCE).try_collect().await?;
    Ok(encode::merged(replies.into_iter().flatten()))
}

struct Stage<'a> {
    attempt: &'a Attempt,
    avoid: &'a [EndpointKey],
    is_last: bool,
    served_by: Mutex<&'a mut ServedBy>,
}

impl Stage<'_> {
    async fn encode(&self, item: encode::Item<'_>) -> Result<Option<Bytes>, Failure> {
        let job = &self.attempt.job;
        let pin = job.wishes.encode_pin.as_ref();
        let demand = EncodeDemand {
            model: &job.model,
            media: item.as_prompt(),
            pin,
            avoid: self.avoid,
        };
        let Some(lease) = job.shared.scheduler.lease_encoder(demand)? else {
            return Ok(None);
        };
        // The last attempt is not spent on an E that has failed already.
        if self.is_last && pin.is_none() && self.avoid.contains(&lease.target().key) {
            return Ok(None);
        }
        self.served_by.lock().add(lease.target());

        // Each item is a request of its own to its engine, so it needs its own id.
        let attempt = Attempt {
            nonce: new_nonce(),
            ..self.attempt.clone()
        };
        let mut leg = Leg::start(&attempt, lease);
        let outgoing =
            leg.outgoing(Call::default().at_rank(leg.target().engine, leg.target().rank));
        let exchange = async {
            let mut reply = attempt
                .send_body(outgoing, item.body(&attempt.sequence, &job.model), || {})
                .await?;
            Ok(reply.whole(attempt.reply_limit()).await?)
        };
        let reply = attempt
            .within(Phase::FirstToken, pin!(exchange))
            .await
            .map_err(|cause| leg.fail(cause))?;
        leg.served(Usage::default());
        Ok(Some(reply))
    }
}
