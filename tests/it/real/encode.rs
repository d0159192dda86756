//! A vLLM E, and a hybrid that uses its encodings.

use std::fs;

use baton::internals::fleet::Role;
use serde_json::json;

use super::{published, start};
use crate::harness::*;

/// PNG images of one colour.
const IMAGES: [(&str, &str); 2] = [
    (
        "red",
        "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAEUlEQVR42mP4z8CAFTEMLQkAKP8/wc53yE8AAAAASUVORK5CYII=",
    ),
    (
        "blue",
        "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAEElEQVR42mNgYPiPAw0pCQCpcD/B/MtF/AAAAABJRU5ErkJggg==",
    ),
];

fn encodings_loaded() -> usize {
    let log = fs::read_to_string(published("BATON_TEST_VLLM_HYBRID_LOG")).unwrap();
    log.matches("Success load encoder cache").count()
}

#[tokio::test]
#[ignore = "needs a fresh start of tests/real/vllm-encode.sh"]
async fn the_hybrid_describes_each_image_from_the_encoders_work() {
    let builder = TestFleet::builder()
        .external("e", Role::Encode, &published("BATON_TEST_VLLM_ENCODE"))
        .external("h", Role::Hybrid, &published("BATON_TEST_VLLM_HYBRID"));
    let fleet = start(builder).await;

    for (colour, png) in IMAGES {
        let content = json!([
            {"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{png}")}},
            {"type": "text", "text": "What colour is this? Answer with one word."},
        ]);
        let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0});
        let loaded = encodings_loaded();

        let answer = fleet.api.post(CHAT, &body).await;

        assert_eq!(answer.header("x-baton-encode"), "e", "{answer:?}");
        assert!(answer.text().to_lowercase().contains(colour), "{answer:?}");
        assert_eq!(encodings_loaded(), loaded + 1);
    }
    fleet.idle().await;
}
