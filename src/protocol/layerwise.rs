//! `vllm-layerwise` (vLLM Ascend): D allocates blocks and posts their place to a callback URL, then
//! P pushes its KV there layer by layer. The engines match the legs by their request id.

use bytes::Bytes;
use serde_json::json;

use super::{Call, Callback, Engine, Handoff, Plan, Route, plan::one_token};
use crate::wire::Edits;

pub(super) const PLAN: Plan = Plan::Callback(Callback { decode, prefill });

fn decode(handoff: &Handoff<'_>, url: &str) -> Call {
    let params = json!({"do_remote_decode": false, "do_remote_prefill": true, "metaserver": url});
    let edits = Edits::default().set("kv_transfer_params", params.to_string());
    Call::from(named(handoff, edits)).at_rank(Engine::Vllm, handoff.decode.rank)
}

fn prefill(handoff: &Handoff<'_>, posted: Bytes) -> Call {
    let edits = one_token(handoff.sequence).set("kv_transfer_params", posted);
    Call::from(named(handoff, edits)).at_rank(Engine::Vllm, handoff.prefill.rank)
}

/// Responses ignores the `X-Request-Id` header that names a request on the other routes.
fn named(handoff: &Handoff<'_>, edits: Edits) -> Edits {
    match handoff.sequence.route() {
        Route::Responses => edits.set("request_id", format!("\"resp_{:016x}\"", handoff.nonce)),
        _ => edits,
    }
}
