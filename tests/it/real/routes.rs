//! Token ids through a real vLLM pair, and forms to a real Whisper.

use baton::internals::fleet::Role;
use serde_json::json;

use super::{
    published, start,
    vllm::{engine_api, server},
};
use crate::{
    harness::{Answer, TestFleet},
    serving::{
        audio::{TRANSCRIPTIONS, form, upload},
        engine_routes::{TOKENS, token_ids},
    },
};

const WHISPER: &str = "openai/whisper-tiny";

#[tokio::test]
#[ignore = "needs tests/real/vllm-routes.sh"]
async fn token_ids_get_the_direct_answer_from_transferred_kv() {
    let builder = TestFleet::builder().external("p", Role::Prefill, &server("PREFILL"));
    let fleet = start(builder.external("d", Role::Decode, &server("DECODE"))).await;
    let alias = json!({"models": {published("BATON_TEST_MODEL"): 1}});
    fleet.admin.put("/aliases/policy", &alias).await;
    let computed_by_decode = async || {
        let metrics = engine_api("DECODE").get("/metrics").await;
        metrics.metric(
            "vllm:prompt_tokens_by_source_total",
            &[r#"source="local_compute""#],
        )
    };

    for (stream, samples) in [(false, 1), (true, 1), (false, 2), (true, 2)] {
        let prompt = Vec::from_iter((0..40).map(|_| fastrand::u32(1000..20_000)));
        let params = json!({"max_tokens": 6, "min_tokens": 6, "temperature": 0});
        let mut body = json!({"token_ids": prompt, "sampling_params": params, "stream": stream});
        let direct = engine_api("PREFILL").post(TOKENS, &body).await;
        let before = computed_by_decode().await;
        (body["model"], body["sampling_params"]["n"]) = ("policy".into(), samples.into());

        let routed = fleet.api.post(TOKENS, &body).await;

        assert_eq!(token_ids(&direct, 0).len(), 6, "{direct:?}");
        for index in 0..samples {
            assert_eq!(
                token_ids(&routed, index),
                token_ids(&direct, 0),
                "{routed:?}"
            );
        }
        assert_eq!(computed_by_decode().await, before);
        assert_eq!(fleet.record(&routed).await["tokens"]["output"], 6 * samples);
    }
}

/// One second of a tone, as 16-bit WAV at 16 kHz.
fn tone() -> Vec<u8> {
    let samples =
        (0..16_000).flat_map(|at| (((at as f32 * 0.17).sin() * 9000.0) as i16).to_le_bytes());
    let words = |values: &[u32]| Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
    let format = words(&[16, 0x0001_0001, 16_000, 32_000, 0x0010_0002]);
    let head = [
        b"RIFF",
        &words(&[32_036])[..],
        b"WAVEfmt ",
        &format,
        b"data",
        &words(&[32_000]),
    ];
    head.concat().into_iter().chain(samples).collect()
}

#[tokio::test]
#[ignore = "needs tests/real/vllm-routes.sh"]
async fn a_form_that_names_an_alias_gets_the_direct_transcript() {
    let fleet = start(TestFleet::builder().external("w", Role::Hybrid, &server("WHISPER"))).await;
    fleet
        .admin
        .put("/aliases/whisper-1", &json!({"models": {WHISPER: 1}}))
        .await;
    let pieces = |answer: &Answer| (answer.status, answer.json["text"].clone(), answer.texts());

    for path in [TRANSCRIPTIONS, "/v1/audio/translations"] {
        for stream in ["false", "true"] {
            let naming = |model| {
                let fields = [
                    ("model", model),
                    ("language", "en"),
                    ("stream", stream),
                    ("max_completion_tokens", "8"),
                ];
                form(&tone(), &fields)
            };
            let direct = upload(engine_api("WHISPER"), path, naming(WHISPER)).await;
            let routed = upload(fleet.api, path, naming("whisper-1")).await;

            assert_eq!(direct.status, 200, "{direct:?}");
            assert_eq!(routed.events.is_empty(), stream == "false");
            assert_eq!(pieces(&routed), pieces(&direct), "{routed:?}");
        }
    }
}
