//! `sglang`: P and D get the same request at once, and meet in a numbered room on P's bootstrap
//! server. P caps itself at one token.

use super::{Call, Concurrent, Engine, Handoff, Plan};
use crate::wire::{Edits, quoted};

pub(super) const PLAN: Plan = Plan::Concurrent(Concurrent {
    calls,
    strands_decode: |_, _| false,
    answers_after_transfer: true,
});

fn calls(handoff: &Handoff<'_>) -> Result<(Call, Call), &'static str> {
    let Handoff {
        prefill, decode, ..
    } = handoff;
    // A room is a positive signed integer, and zero means "not ready".
    let room = (handoff.nonce >> 1).max(1);
    let mut meeting = Edits::default()
        .set("bootstrap_host", quoted(prefill.host))
        .set("bootstrap_port", prefill.bootstrap_port().to_string())
        .set("bootstrap_room", room.to_string());
    // Without this, both sides would derive P's rank from the room.
    if let Some(rank) = prefill.rank {
        meeting = meeting.set("disagg_prefill_dp_rank", rank.to_string());
    }
    let call = |rank| Call::from(meeting.clone()).at_rank(Engine::Sglang, rank);
    Ok((call(prefill.rank), call(decode.rank)))
}
