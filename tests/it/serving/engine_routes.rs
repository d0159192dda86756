//! The routes that only one engine has: vLLM's route for token ids, and SGLang's `/model_info`.

use baton::internals::{
    fleet::Role,
    protocol::{Engine, Protocol},
    sim::engine::{EngineConfig, Fault, Phase},
};
use serde_json::{Value, json};

use crate::{
    harness::{Answer, FleetBuilder, TestFleet},
    tenants::rig::{OnBehalf, assert_code, billed, tenant, with_tenants},
};

pub const TOKENS: &str = "/inference/v1/generate";

fn scaled_out(fleet: FleetBuilder) -> FleetBuilder {
    fleet.engines(|engine| engine.scale_out = true)
}

fn body(params: Value, stream: bool) -> Value {
    json!({"token_ids": [5, 6, 7, 8], "sampling_params": params, "stream": stream})
}

/// Of the choice `index`, from a whole answer or from a stream.
pub fn token_ids(answer: &Answer, index: usize) -> Vec<Value> {
    let chunks = answer.events.iter().chain([&answer.json]);
    let choices = chunks
        .filter_map(|chunk| chunk["choices"].as_array())
        .flatten();
    let own = choices.filter(|choice| choice["index"] == index);
    own.flat_map(|choice| choice["token_ids"].as_array().unwrap().clone())
        .collect()
}

#[tokio::test]
async fn token_ids_go_through_a_pair_of_each_vllm_protocol() {
    let plain = scaled_out(TestFleet::builder())
        .with(1, Role::Hybrid)
        .start()
        .await;
    let params = json!({"max_tokens": 6, "min_tokens": 6});
    let expected = token_ids(
        &plain.api.post(TOKENS, &body(params.clone(), false)).await,
        0,
    );
    assert_eq!(expected.len(), 6);

    for protocol in Protocol::ALL
        .into_iter()
        .filter(|it| it.engine() == Engine::Vllm)
    {
        let fleet = scaled_out(TestFleet::builder())
            .protocol(protocol)
            .pair()
            .start()
            .await;
        fleet.decode().inject(Phase::Prefilled, Fault::Status(500));
        for stream in [true, false] {
            let answer = fleet.api.post(TOKENS, &body(params.clone(), stream)).await;

            assert_eq!(token_ids(&answer, 0), expected, "{protocol}: {answer:?}");
            let to_decode = fleet.decode().requests().pop().unwrap().json();
            assert_eq!(to_decode["sampling_params"], params);
        }
        assert_eq!(fleet.decode().counts().served_alone, 0);
        fleet.settled().await;
    }
}

#[tokio::test]
async fn each_sample_of_token_ids_has_its_own_hand_off_and_seed_and_is_billed() {
    let fleet = scaled_out(with_tenants(&tenant("team", "")))
        .pair()
        .start()
        .await;
    let params = json!({"max_tokens": 3, "min_tokens": 3, "n": 2, "seed": 7});

    let answer = fleet.api.post(TOKENS, &body(params, true)).by("team").await;

    assert_eq!([0, 1].map(|index| token_ids(&answer, index).len()), [3, 3]);
    assert!(!answer.body.contains("usage"), "{answer:?}");
    let asked = fleet.prefill().requests().into_iter();
    let mut asked = Vec::from_iter(asked.map(|seen| seen.json()["sampling_params"].take()));
    asked.sort_by_key(|params| params["seed"].as_i64());
    assert_eq!(
        asked,
        [7, 8].map(|seed| json!({"max_tokens": 1, "n": 1, "seed": seed}))
    );
    assert_eq!(billed(fleet.admin, "team").await, [4, 6]);
}

#[tokio::test]
async fn token_ids_cannot_bring_a_hand_off_of_their_own_or_go_to_another_engine() {
    let fleet = TestFleet::builder()
        .protocol(Protocol::Sglang)
        .pair()
        .start()
        .await;
    let forged = json!({"extra_args": {"kv_transfer_params": {"remote_host": "elsewhere"}}});
    for (params, code) in [
        (forged, "invalid_type"),
        (json!([{}]), "invalid_type"),
        (json!({}), "unsupported_request"),
    ] {
        assert_code(
            &fleet.api.post(TOKENS, &body(params, false)).await,
            400,
            code,
        );
    }
}

#[tokio::test]
async fn model_info_comes_from_an_sglang_engine_of_the_model_that_is_asked_about() {
    let builder = TestFleet::builder().protocol(Protocol::Sglang).pair();
    let fleet = builder.start().await;
    for path in ["/model_info", "/get_model_info"] {
        assert_eq!(fleet.api.get(path).await.json["model_path"], "sim");
    }

    let other = EngineConfig {
        role: Role::Hybrid,
        models: vec!["org/other".into()],
        ..EngineConfig::default()
    };
    let builder = TestFleet::builder().protocol(Protocol::Sglang).pair();
    let fleet = builder.engine("vllm", other).start().await;
    let about = |query| fleet.api.get(&format!("/model_info{query}"));
    assert_eq!(about("?model=sim").await.json["model_path"], "sim");
    assert_code(&about("").await, 400, "model_required");
    assert_code(
        &about("?model=org%2Fother").await,
        400,
        "unsupported_request",
    );
}
