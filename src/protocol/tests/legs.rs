//! What each protocol sends to P and to D.

use serde_json::{Value, json};

use super::{capture, sent, sequence};
use crate::{
    protocol::{AfterPrefill, Call, Handoff, Peer, Plan, Protocol, Route, Sequence},
    wire::{Json, Object},
};

fn handoff(sequence: &Sequence) -> Handoff<'_> {
    let prefill = Peer {
        host: "fd00::5",
        rank: Some(2),
        bootstrap_port: None,
        engine_id: Some("e2"),
    };
    let decode = Peer {
        host: "d0",
        rank: Some(1),
        ..Peer::default()
    };
    Handoff {
        sequence,
        nonce: u64::MAX,
        prefill,
        decode,
        secret: None,
    }
}

fn after(
    protocol: Protocol,
    handoff: &Handoff<'_>,
    reply: impl Into<bytes::Bytes>,
) -> Result<AfterPrefill, &'static str> {
    let Plan::Sequential(plan) = protocol.plan() else {
        panic!("{protocol} is not sequential")
    };
    (plan.after_prefill)(handoff, &Object::parse(reply.into()).unwrap())
}

fn together(protocol: Protocol, sequence: &Sequence) -> (Call, Call) {
    let Plan::Concurrent(plan) = protocol.plan() else {
        panic!("{protocol} is not concurrent")
    };
    (plan.calls)(&handoff(sequence)).unwrap()
}

#[test]
fn a_nixl_prefill_is_capped_by_the_keys_of_its_route() {
    let Plan::Sequential(plan) = Protocol::VllmNixl.plan() else {
        panic!()
    };
    for (route, body, mut expected) in [
        (
            Route::Chat,
            json!({"min_tokens": 8, "stream": true, "stream_options": {}}),
            json!({"max_tokens": 1}),
        ),
        (
            Route::Chat,
            json!({"max_completion_tokens": 9}),
            json!({"max_completion_tokens": 1, "max_tokens": 1}),
        ),
        (Route::Responses, json!({}), json!({"max_output_tokens": 1})),
        (
            Route::Messages,
            json!({"max_tokens": 9}),
            json!({"max_tokens": 1}),
        ),
    ] {
        let request = sequence(route, &body);
        expected["stream"] = false.into();
        expected["kv_transfer_params"] =
            json!({"do_remote_decode": true, "do_remote_prefill": false});
        assert_eq!(
            sent(&request, &(plan.prefill)(&handoff(&request)).overrides),
            expected
        );
    }
}

#[test]
fn a_real_nixl_hand_off_reaches_decode_verbatim() {
    let request = sequence(Route::Chat, &json!({"kv_transfer_params": "forged"}));
    for name in [
        "vllm-prefill-reply.json",
        "vllm-messages-prefill-reply.json",
        "vllm-responses-prefill-reply.json",
    ] {
        let reply = capture(name);
        let Ok(AfterPrefill::Decode(call)) =
            after(Protocol::VllmNixl, &handoff(&request), reply.clone())
        else {
            panic!("{name}")
        };
        let params = Json::parse(&reply)
            .unwrap()
            .get("kv_transfer_params")
            .unwrap()
            .raw();
        assert_eq!(
            request.body(&call.overrides).to_bytes(),
            [b"{\"kv_transfer_params\":", params, b"}"].concat()
        );
        assert_eq!(call.headers, [("x-data-parallel-rank", "1".to_owned())]);
    }
    let without = after(
        Protocol::VllmNixl,
        &handoff(&request),
        capture("vllm-decode-reply.json"),
    );
    assert!(matches!(without, Ok(AfterPrefill::NoHandoff(_))));
}

#[test]
fn both_sglang_legs_name_one_room_and_the_rank_of_p() {
    let request = sequence(Route::Chat, &json!({"max_tokens": 9}));
    let (prefill, decode) = together(Protocol::Sglang, &request);
    let expected = |rank| {
        json!({"max_tokens": 9, "bootstrap_host": "fd00::5", "bootstrap_port": 8998, "bootstrap_room": i64::MAX,
               "disagg_prefill_dp_rank": 2, "routed_dp_rank": rank})
    };
    assert_eq!(sent(&request, &prefill.overrides), expected(2));
    assert_eq!(sent(&request, &decode.overrides), expected(1));
}

#[test]
fn a_mooncake_decode_is_told_which_engine_holds_its_kv() {
    let request = sequence(Route::Chat, &json!({"min_tokens": 8}));
    let (prefill, decode) = together(Protocol::VllmMooncake, &request);
    let (prefill, decode) = (
        sent(&request, &prefill.overrides),
        sent(&request, &decode.overrides),
    );
    assert_eq!(
        (&prefill["min_tokens"], &decode["min_tokens"]),
        (&json!(1), &json!(8))
    );
    assert_eq!(
        decode["kv_transfer_params"],
        json!({"do_remote_decode": false, "do_remote_prefill": true, "transfer_id": prefill["kv_transfer_params"]["transfer_id"],
               "remote_bootstrap_addr": "http://[fd00::5]:8998", "remote_engine_id": "e2"}),
    );
}

fn trtllm_reply(finish_reason: &str, params: &Value) -> String {
    let choice =
        json!({"text": "", "finish_reason": finish_reason, "disaggregated_params": params});
    json!({"choices": [choice], "prompt_token_ids": [1, 2], "usage": {"prompt_tokens": 2}})
        .to_string()
}

#[test]
fn a_trtllm_decode_gets_token_ids_exact_ids_and_a_signature() {
    let request = sequence(Route::Completions, &json!({"prompt": "hi"}));
    let params = json!({"request_type": "context_only", "ctx_request_id": i64::MAX, "encoded_opaque_state": "AAEC", "ctx_usage": null});
    let signing = Handoff {
        secret: Some("key"),
        ..handoff(&request)
    };
    let Ok(AfterPrefill::Decode(call)) =
        after(Protocol::Trtllm, &signing, trtllm_reply("length", &params))
    else {
        panic!()
    };
    assert_eq!(
        sent(&request, &call.overrides),
        json!({"prompt": [1, 2], "disaggregated_params": {"request_type": "generation_only", "ctx_request_id": i64::MAX,
               "encoded_opaque_state": "AAEC", "ctx_usage": {"prompt_tokens": 2}}}),
    );
    // Computed with Python's hmac from {"ctx_info_endpoint":null,"encoded_opaque_state":"AAEC"}.
    assert_eq!(
        call.headers[0].1,
        "sha256=fa49a822a82b078f617df381777544cbd1efa676336a60f1eef9e421d1661574"
    );
}

#[test]
fn a_trtllm_prefill_that_stops_is_the_answer_unless_a_tail_remains() {
    let request = sequence(Route::Completions, &json!({}));
    let next = |reason, params| {
        after(
            Protocol::Trtllm,
            &handoff(&request),
            trtllm_reply(reason, &params),
        )
    };
    let Ok(AfterPrefill::Finished(answer)) = next("stop", json!({"ctx_request_id": 1})) else {
        panic!()
    };
    assert_eq!(
        answer,
        r#"{"choices":[{"text":"","finish_reason":"stop"}],"usage":{"prompt_tokens":2}}"#
    );
    assert!(matches!(
        next("stop", json!({"ctx_request_id": 1, "remote_tail_start": 0})),
        Ok(AfterPrefill::Decode(_))
    ));
    assert!(next("length", json!({})).is_err());
}
