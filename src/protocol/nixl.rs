//! `vllm-nixl`: P answers with an opaque object that tells D where to pull the KV from.

use super::{AfterPrefill, Call, Engine, Handoff, Plan, Sequential, plan::one_token};
use crate::wire::{Edits, Object};

pub(super) const PLAN: Plan = Plan::Sequential(Sequential {
    prefill,
    after_prefill,
});

fn prefill(handoff: &Handoff<'_>) -> Call {
    let params = r#"{"do_remote_decode":true,"do_remote_prefill":false}"#;
    Call::from(one_token(handoff.sequence).set("kv_transfer_params", params))
        .at_rank(Engine::Vllm, handoff.prefill.rank)
}

fn after_prefill(handoff: &Handoff<'_>, reply: &Object) -> Result<AfterPrefill, &'static str> {
    let decode = |edits| Call::from(edits).at_rank(Engine::Vllm, handoff.decode.rank);
    Ok(
        match reply
            .get("kv_transfer_params")
            .filter(|params| params.is_object() && !params.is_blank())
        {
            Some(params) => AfterPrefill::Decode(decode(
                Edits::default().set("kv_transfer_params", reply.share(params)),
            )),
            None => AfterPrefill::NoHandoff(decode(Edits::default())),
        },
    )
}
