//! A key or the trusted header decides whose request it is.

use serde_json::Value;

use super::rig::*;
use crate::harness::{Call, TestFleet};

async fn tenant_of(fleet: &TestFleet, call: Call) -> Value {
    let answer = call.await;
    assert!(answer.is_complete(), "{answer:?}");
    let path = format!("/requests/{}", answer.header("x-baton-request-id"));
    fleet.admin.get(&path).await.json["tenant"].take()
}

#[tokio::test]
async fn a_tenants_key_decides_and_only_a_plain_key_may_name_a_tenant() {
    let config = format!(
        "tenant_header = 'X-Team'\nauth.api_key = 'key-of-gateway'\n{}{}",
        tenant("search", ""),
        tenant("batch", "")
    );
    let fleet = hybrid_with(&config).await;
    let chat = || fleet.chat("hello");

    for (call, expected) in [
        (chat().by("search"), "search"),
        (chat().header("x-api-key", "key-of-batch"), "batch"),
        (chat().by("batch").header("x-team", "search"), "batch"),
        (
            chat().by("gateway").header("x-api-key", "key-of-batch"),
            "batch",
        ),
        (chat().by("gateway"), "default"),
        (chat().by("gateway").header("x-team", ""), "default"),
        (chat().by("gateway").header("x-team", "SEARCH"), "search"),
        (
            chat().by("gateway").header("x-team", "newcomer"),
            "newcomer",
        ),
    ] {
        assert_eq!(tenant_of(&fleet, call).await, expected);
    }
    assert_code(
        &chat().header("x-team", "search").await,
        401,
        "missing_api_key",
    );
    assert_code(&chat().by("nobody").await, 401, "invalid_api_key");
    for seen in fleet.hybrid().requests() {
        for name in ["authorization", "x-api-key", "x-team"] {
            assert_eq!(seen.header(name), None);
        }
    }
}

#[tokio::test]
async fn a_name_from_the_header_is_bounded_and_stays_text() {
    let fleet = hybrid_with("tenant_header = 'x-team'").await;
    let from = |name: &str| fleet.chat("hello").header("x-team", name);

    for name in [r#"<b>"a\b"</b>"#, &"n".repeat(64)] {
        assert_eq!(tenant_of(&fleet, from(name)).await, name);
        assert_eq!(row(fleet.admin, name).await["requests"], 1);
    }
    for call in [
        from(&"n".repeat(65)),
        from("a\tb"),
        from("a").header("x-team", "b"),
    ] {
        assert_code(&call.await, 400, "invalid_header");
    }
    let label = r#"tenant="<b>\"a\\b\"</b>""#;
    assert_eq!(
        fleet
            .metrics()
            .await
            .metric("baton_tenant_requests_total", &[label]),
        1.0
    );
}

#[tokio::test]
async fn each_unlisted_name_gets_the_terms_of_default_and_a_quota_of_its_own() {
    let config = "tenant_header = 'x-team'\n[[tenants]]\nname = 'default'\ntokens_per_minute = 100";
    let fleet = hybrid_with(config).await;
    let from = |name| {
        fleet
            .api
            .post(COMPLETIONS, &sized(80, 8, false))
            .header("x-team", name)
    };

    assert!(from("first").await.is_complete());
    assert_code(&from("First").await, 429, "quota_exceeded");
    assert!(from("second").await.is_complete());
}

#[tokio::test]
async fn llm_ds_fairness_header_counts_under_both_its_names_and_its_sidecar_headers_go() {
    let [present, older] = [
        "x-llm-d-inference-fairness-id",
        "x-gateway-inference-fairness-id",
    ];
    let sidecar = [
        "x-prefiller-host-port",
        "x-encoder-hosts-ports",
        "x-data-parallel-host-port",
        "x-kv-cache-source-host-port",
    ];
    let fleet = hybrid_with(&format!("tenant_header = '{present}'")).await;
    for (given, tenant) in [
        (&[present][..], present),
        (&[older], older),
        (&[older, present], present),
    ] {
        let names = given.iter().chain(&sidecar);
        let answer = names
            .fold(fleet.chat("hello"), |call, name| call.header(name, name))
            .await;

        assert_eq!(fleet.record(&answer).await["tenant"], tenant);
        let seen = fleet.hybrid().requests().pop().unwrap();
        assert_eq!(
            given
                .iter()
                .chain(&sidecar)
                .find_map(|name| seen.header(name)),
            None
        );
    }
}
