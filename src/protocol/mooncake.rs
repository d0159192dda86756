//! `vllm-mooncake`: P and D get a shared transfer id at once, and D is told which engine holds the
//! KV, as named by P's bootstrap server.

use serde_json::json;

use super::{Call, Concurrent, Engine, Handoff, Plan, Route, plan::one_token};
use crate::wire::{Edits, Json};

pub(super) const PLAN: Plan = Plan::Concurrent(Concurrent {
    calls,
    strands_decode,
    answers_after_transfer: false,
});

fn calls(handoff: &Handoff<'_>) -> Result<(Call, Call), &'static str> {
    let Handoff {
        sequence,
        prefill,
        decode,
        ..
    } = handoff;
    let engine_id = prefill
        .engine_id
        .ok_or("its bootstrap server has not named its engine: check bootstrap_port")?;
    let transfer_id = format!("xfer-{:016x}", handoff.nonce);

    let to_prefill =
        json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": transfer_id});
    let capped = one_token(sequence).set("kv_transfer_params", to_prefill.to_string());
    // P keeps its KV only if it finishes by length, so its one token must not end the text.
    let capped = match sequence.route() {
        Route::Chat | Route::Completions => capped.set("min_tokens", "1"),
        Route::Responses => capped.set("ignore_eos", "true"),
        Route::Tokens => {
            let limits = Edits::default()
                .set("max_tokens", "1")
                .set("min_tokens", "1");
            capped.then(&sequence.in_sampling_params(&limits))
        }
        _ => capped,
    };

    let host = if prefill.host.contains(':') {
        format!("[{}]", prefill.host)
    } else {
        prefill.host.to_owned()
    };
    let to_decode = json!({
        "do_remote_decode": false,
        "do_remote_prefill": true,
        "transfer_id": transfer_id,
        "remote_bootstrap_addr": format!("http://{host}:{}", prefill.bootstrap_port()),
        "remote_engine_id": engine_id,
    });
    Ok((
        Call::from(capped).at_rank(Engine::Vllm, prefill.rank.or(Some(0))),
        Call::from(Edits::default().set("kv_transfer_params", to_decode.to_string()))
            .at_rank(Engine::Vllm, decode.rank),
    ))
}

/// Messages has no key that forbids an early end, so there it is caught afterwards.
fn strands_decode(route: Route, reply: &[u8]) -> bool {
    route == Route::Messages
        && Json::parse(reply)
            .and_then(|reply| reply.get("stop_reason"))
            .is_some_and(|reason| !reason.is("max_tokens"))
}
