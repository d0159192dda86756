//! Multipart forms on the audio routes.

use baton::internals::{
    fleet::{Role, State},
    sim::engine::EngineConfig,
};
use http::Method;
use serde_json::json;

use crate::{
    harness::{Call, Http, ScriptedEngine, TestFleet},
    tenants::rig::{OnBehalf, assert_code, hybrid_with, tenant},
};

pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
const CONTENT_TYPE: &str = "multipart/form-data; boundary=cut";
const SOUND: &[u8] = b"RIFF\xff\0\r\n--cu\r\nname=\"model\"";

/// The file comes first, as curl's users often write it.
pub fn form(sound: &[u8], fields: &[(&str, &str)]) -> Vec<u8> {
    let head = |name| format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"");
    let mut text = format!("{}; filename=\"a.wav\"\r\n\r\n", head("file")).into_bytes();
    text.extend(sound);
    for (name, value) in fields {
        text.extend(format!("\r\n{}\r\n\r\n{value}", head(name)).bytes());
    }
    [&text[..], b"\r\n--cut--\r\n"].concat()
}

pub fn upload(api: Http, path: &str, form: Vec<u8>) -> Call {
    let call = api.call(Method::POST, path);
    call.header("content-type", CONTENT_TYPE).body(form)
}

#[tokio::test]
async fn a_form_goes_to_its_model_byte_for_byte_and_an_alias_changes_only_that_field() {
    let whisper = EngineConfig {
        role: Role::Hybrid,
        models: vec!["whisper".into()],
        remembered_requests: 1,
        ..EngineConfig::default()
    };
    let builder = TestFleet::builder().pair().engine("ear", whisper);
    let fleet = builder.start().await;
    let alias = json!({"models": {"whisper": 1}});
    fleet.admin.put("/aliases/whisper-1", &alias).await;
    let naming = |model| form(SOUND, &[("model", model), ("language", "fr")]);

    for (path, model) in [
        (TRANSCRIPTIONS, "whisper"),
        ("/v1/audio/translations", "whisper-1"),
    ] {
        let answer = upload(fleet.api, path, naming(model)).await;

        let heard = format!("whisper heard {} bytes.", SOUND.len());
        assert_eq!(answer.json["text"], heard, "{answer:?}");
        let seen = fleet.engine("ear").requests().remove(0);
        assert_eq!(
            (&*seen.path, seen.header("content-type")),
            (path, Some(CONTENT_TYPE))
        );
        assert_eq!(seen.body, naming("whisper"));
    }
}

#[tokio::test]
async fn a_broken_form_is_refused_with_its_cause() {
    let fleet = hybrid_with(&tenant("team", "models = ['sim']")).await;
    let whole = form(SOUND, &[("model", "sim")]);
    let twice = form(SOUND, &[("model", "sim"), ("model", "other")]);
    let send = |form| upload(fleet.api, TRANSCRIPTIONS, form);
    let refusals = [
        (
            send(whole[..whole.len() - 8].to_vec()),
            400,
            "invalid_form",
            "closing boundary",
        ),
        (
            send(b"sound".to_vec()),
            400,
            "invalid_form",
            "does not begin",
        ),
        (
            fleet.api.post(TRANSCRIPTIONS, &json!({})),
            400,
            "invalid_form",
            "multipart/form-data",
        ),
        (send(twice), 400, "duplicate_key", "model"),
        (
            send(form(SOUND, &[("model", "other")])),
            404,
            "model_not_found",
            "model",
        ),
    ];
    for (call, status, code, cause) in refusals {
        let answer = call.by("team").await;
        assert_code(&answer, status, code);
        assert!(answer.error_message().contains(cause), "{answer:?}");
    }
    assert_eq!(fleet.hybrid().requests().len(), 0);
    assert_eq!(send(form(SOUND, &[])).by("team").await.status, 200);
}

#[tokio::test]
async fn a_transcript_in_plain_text_may_begin_like_json() {
    let mut engine = ScriptedEngine::start().await;
    let builder = TestFleet::builder().external("ear", Role::Hybrid, &engine.url());
    let fleet = builder.start().await;
    fleet.until_state("ear", State::Active).await;
    let pending = upload(fleet.api, TRANSCRIPTIONS, form(SOUND, &[])).spawn();

    let reply =
        "HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: 10\r\n\r\n[music] Hi";
    engine.next().await.write(reply).await;

    let answer = pending.answer().await;
    assert_eq!((answer.status, &*answer.body), (200, "[music] Hi"));
}
