//! `baton calibrate` against simulated engines of known speeds, and against odd servers.

use baton::internals::sim::{
    calibrate::{Calibration, STEPS, calibrate},
    engine::{EngineConfig, Profile, SimEngine},
    replay::LiveTarget,
};
use serde_json::{Value, json};

use crate::harness::{Http, Process, ScriptedEngine, baton, use_virtual_time, within};

/// Slow enough that the clock's steps of a millisecond hardly show.
fn known() -> Profile {
    Profile {
        prefill_step_seconds: 0.04,
        prefill_tokens_per_second: 2000.0,
        decode_step_seconds: 0.06,
        request_seconds: 0.002,
        kv_read_seconds: 1e-5,
        ..Profile::INSTANT
    }
}

async fn calibrated(url: &str, key: Option<&str>) -> Result<Calibration, String> {
    let run = async {
        let engine = LiveTarget::connect(url.parse()?, None, key.map(Into::into)).await?;
        let mut steps = 0;
        let calibration = calibrate(&engine, |_| steps += 1).await?;
        assert_eq!(steps, STEPS);
        anyhow::Ok(calibration)
    };
    run.await.map_err(|error| format!("{error:#}"))
}

#[tokio::test]
async fn a_small_engine_behind_a_key_gives_back_its_speeds_and_size() {
    use_virtual_time();
    let config = EngineConfig {
        timing: known(),
        max_model_len: 1000,
        cache_tokens: 64_000,
        api_key: Some("sesame".to_owned()),
        ..EngineConfig::default()
    };
    let engine = SimEngine::start(config).await.unwrap();

    let calibration = calibrated(&engine.url(), Some("sesame")).await.unwrap();

    let found: Profile = toml::from_str(&calibration.to_string()).unwrap();
    let figures = |it: &Profile| {
        let fixed = it.network_seconds + it.prefill_step_seconds;
        let gap = |requests: f64, kv: f64| {
            it.decode_step_seconds + requests * it.request_seconds + kv * it.kv_read_seconds
        };
        let first = fixed + 800.0 / it.prefill_tokens_per_second + 64e4 * it.attention_seconds;
        [first, gap(1.0, 100.0), gap(20.0, 2000.0), gap(6.0, 5000.0)]
    };
    for (measured, real) in figures(&found).into_iter().zip(figures(&known())) {
        assert!((measured / real - 1.0).abs() < 0.1, "{calibration}");
    }
    assert_eq!((found.kv_tokens, found.cache_tokens), (64_000, 64_000));
    assert_eq!(calibration.warnings(), [""; 0]);
}

#[tokio::test]
async fn a_missing_key_is_named() {
    let config = EngineConfig {
        api_key: Some("sesame".to_owned()),
        ..EngineConfig::default()
    };
    let engine = SimEngine::start(config).await.unwrap();
    let error = within(calibrated(&engine.url(), None)).await.unwrap_err();
    assert!(
        error.contains("401") && error.contains("--api-key"),
        "{error}"
    );
}

#[tokio::test]
async fn an_odd_answer_is_explained() {
    let only_token = r#"data: {"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}"#;
    for (status, cause) in [
        (None, "it must honour ignore_eos"),
        (Some(200), "not a stream"),
        (
            Some(400),
            "status 400 Bad Request: {\"error\":\"no template\"}",
        ),
    ] {
        let mut engine = ScriptedEngine::start().await;
        let url = engine.url();
        let answer = async {
            let call = engine.next().await;
            match status {
                Some(status) => call.reply(status, &json!({"error": "no template"})).await,
                None => call.stream([only_token, "\n\n"]).await,
            }
        };
        let (outcome, ()) = tokio::join!(within(calibrated(&url, None)), answer);
        let error = outcome.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn an_unreachable_engine_leaves_no_profile() {
    let engine = SimEngine::start(EngineConfig::default()).await.unwrap();
    engine.kill().await;

    let output = within(baton(&["calibrate", &engine.url()]).output())
        .await
        .unwrap();

    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("cannot reach")
    );
}

#[tokio::test]
async fn replay_and_sim_take_the_same_profile() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "request_seconds = 2e-4\ncache_tokens = 1600").unwrap();
    let profile = format!("--profile={}", file.path().display());

    let mut replay = baton(&["replay", "--json", "--requests=2", &profile]);
    let report = within(replay.output()).await.unwrap().stdout;
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(report["profile"]["request_seconds"], 2e-4);

    let mut sim = Process::spawn(&mut baton(&["sim", "--listen=127.0.0.1:0", &profile]));
    let engine = Http(sim.addresses_in_line_with("Simulated").await[0]);
    let metrics = engine.get("/metrics").await;
    assert_eq!(
        metrics.metric("vllm:cache_config_info", &["num_gpu_blocks=\"100\""]),
        1.0
    );
}
