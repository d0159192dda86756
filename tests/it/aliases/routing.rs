//! Which model serves an alias's request.

use baton::internals::{
    fleet::State,
    sim::engine::{Fault, Phase},
};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{alias, last_request, served_by, serving, turn, two_versions};
use crate::{
    harness::{CHAT, TestFleet, eventually},
    tenants::rig::{OnBehalf, assert_code, billed, sized, tenant, with_tenants},
};

const CONVERSATIONS: usize = 200;

async fn versions(fleet: &TestFleet, number: usize) -> Vec<String> {
    let turns = (0..CONVERSATIONS).map(|it| served_by(turn(fleet.api, "coder", it, number)));
    join_all(turns).await
}

async fn set_canary(fleet: &TestFleet, percent: u32) {
    let body = json!({"models": {"v1": 100 - percent, "v2": percent}});
    assert_eq!(fleet.admin.put("/aliases/coder", &body).await.status, 200);
}

fn on_canary(versions: &[String]) -> usize {
    versions.iter().filter(|version| *version == "v2").count()
}

#[tokio::test]
async fn a_canary_goes_to_all_and_back_and_conversations_move_only_with_the_weights() {
    let fleet = two_versions(&alias("coder", "v1 = 95, v2 = 5")).await;
    let at_first = versions(&fleet, 0).await;
    assert!((3..=20).contains(&on_canary(&at_first)), "{at_first:?}");
    assert_eq!(versions(&fleet, 1).await, at_first);

    tokio::join!(set_canary(&fleet, 50), versions(&fleet, 2));
    let halved = versions(&fleet, 3).await;
    assert!((80..=120).contains(&on_canary(&halved)));
    let has_gone_back = |(then, now): (&String, &String)| then == "v2" && now == "v1";
    assert!(!at_first.iter().zip(&halved).any(has_gone_back));

    set_canary(&fleet, 100).await;
    assert_eq!(on_canary(&versions(&fleet, 4).await), CONVERSATIONS);
    set_canary(&fleet, 5).await;
    assert_eq!(versions(&fleet, 5).await, at_first);
}

#[tokio::test]
async fn a_session_keeps_its_version_whatever_it_sends() {
    let fleet = two_versions(&alias("coder", "v1 = 1, v2 = 1")).await;
    let mut seen = Vec::new();
    for session in 0..12 {
        let ask = |it| turn(fleet.api, "coder", it, 0).header("session-id", &session.to_string());
        let mut versions = join_all((0..6).map(ask).map(served_by)).await;
        versions.dedup();
        assert_eq!(versions.len(), 1);
        seen.extend(versions);
    }
    assert!((1..12).contains(&on_canary(&seen)));
}

#[tokio::test]
async fn an_opening_is_the_same_as_text_and_as_a_marked_list_of_parts() {
    let fleet = two_versions(&alias("coder", "v1 = 1, v2 = 1")).await;
    for number in 0..16 {
        let ask = |content: Value| {
            let messages = [json!({"role": "user", "content": content})];
            let body = json!({"model": "coder", "messages": messages, "max_tokens": 1});
            served_by(fleet.api.post("/v1/messages", &body))
        };
        let text = format!("Task\n{number}");
        let part = json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
        assert_eq!(ask(json!([part])).await, ask(json!(text)).await);
    }
}

#[tokio::test]
async fn a_conversation_is_known_by_its_users_first_message_or_else_by_its_first_item() {
    let fleet = two_versions(&alias("coder", "v1 = 1, v2 = 1")).await;
    let ask = |messages: Value| {
        let body = json!({"model": "coder", "messages": messages, "max_tokens": 1});
        served_by(fleet.api.post(CHAT, &body))
    };
    let greeting = json!({"role": "assistant", "content": "How can I help?"});
    let result = json!({"role": "tool", "tool_call_id": "1", "content": "Done"});
    let mut without_a_user = Vec::new();
    for number in 0..16 {
        let task = json!({"role": "user", "content": format!("Task {number}")});
        let function = json!({"name": "open", "arguments": number.to_string()});
        let calls = [json!({"id": "1", "type": "function", "function": function})];
        let call = json!({"role": "assistant", "content": null, "tool_calls": calls});

        let version = ask(json!([task])).await;
        assert_eq!(ask(json!([greeting, task])).await, version);
        assert_eq!(ask(json!([call, result, task])).await, version);

        let version = ask(json!([call, result])).await;
        assert_eq!(ask(json!([call, result, call, result])).await, version);
        without_a_user.push(version);
    }
    assert!((1..16).contains(&on_canary(&without_a_user)));
}

#[tokio::test]
async fn a_pattern_leaves_alone_a_target_whose_engines_have_not_been_seen() {
    let fleet = two_versions(&(alias("*", "v1 = 1") + &alias("coder", "v1 = 1, v3 = 0"))).await;

    assert_code(&turn(fleet.api, "v3", 0, 0).await, 404, "model_not_found");
}

#[tokio::test]
async fn the_engine_the_reply_and_the_figures_have_the_real_name() {
    let fleet = two_versions(&(alias("claude-*", "coder = 1") + &alias("coder", "v2 = 1"))).await;

    let answer = turn(fleet.api, "claude-sonnet-4", 0, 0).await;

    assert_eq!(last_request(fleet.engine("v2"))["model"], "v2");
    assert_eq!(answer.json["model"], "v2");
    assert_eq!(fleet.record(&answer).await["model"], "v2");
    assert!(!fleet.metrics().await.body.contains("claude"));
}

#[tokio::test]
async fn a_real_model_wins_over_an_alias_and_that_over_the_longest_pattern() {
    let aliases = [("*", "v2 = 1"), ("a*", "v1 = 1"), ("abc", "v2 = 1")];
    let fleet = two_versions(&aliases.map(|(name, models)| alias(name, models)).concat()).await;
    for (asked, served) in [("v1", "v1"), ("abc", "v2"), ("abcd", "v1"), ("b", "v2")] {
        assert_eq!(
            served_by(turn(fleet.api, asked, 0, 0)).await,
            served,
            "{asked}"
        );
    }

    fleet.admin.delete("/instances/v1").await;
    eventually(async || fleet.state("v1").is_none()).await;
    assert_code(&turn(fleet.api, "v1", 0, 0).await, 503, "model_not_ready");
}

#[tokio::test]
async fn a_model_that_dies_gives_away_its_share_and_even_its_running_requests() {
    let fleet = two_versions(&alias("coder", "v1 = 1, v2 = 1000000, absent = 1000")).await;
    let gate = fleet.engine("v2").gate(Phase::Prefilled);
    let running = turn(fleet.api, "coder", 0, 0).spawn();
    gate.reached().await;

    fleet.engine("v2").kill().await;

    let answer = running.answer().await;
    assert_eq!(answer.json["model"], "v1", "{answer:?}");
    assert_eq!(fleet.record(&answer).await["model"], "v1");
    assert_eq!(on_canary(&versions(&fleet, 1).await), 0);
    fleet.until_state("v2", State::Unhealthy).await;
    let targets = fleet.admin.get("/aliases/coder").await.json["targets"].take();
    assert_eq!(
        targets[1],
        json!({"model": "v1", "runnable": true, "share": 1.0})
    );
    for model in ["v1", "v2"] {
        let path = format!("/stats?model={model}");
        eventually(async || fleet.admin.get(&path).await.json["active_requests"] == 0).await;
    }
}

#[tokio::test]
async fn a_canary_that_answers_with_errors_shows_them() {
    let fleet = two_versions(&alias("coder", "v1 = 1, v2 = 1000000")).await;
    fleet
        .engine("v2")
        .inject_always(Phase::Arrival, Fault::Status(400));

    assert_eq!(turn(fleet.api, "coder", 0, 0).await.status, 400);
}

#[tokio::test]
async fn a_model_of_no_weight_gets_nothing_even_in_an_outage() {
    let fleet = two_versions(&alias("coder", "absent = 1, v2 = 0")).await;

    assert_code(
        &turn(fleet.api, "coder", 0, 0).await,
        503,
        "model_not_ready",
    );
}

#[tokio::test]
async fn a_stored_response_is_followed_up_on_its_own_model_by_a_tenant_that_has_only_the_alias() {
    let toml = tenant("team", "models = ['coder']") + &alias("coder", "v1 = 1, v2 = 0");
    let fleet = two_versions(&toml).await;
    let ask = |previous: &Value| {
        let body = json!({"model": "coder", "input": "Hi", "max_output_tokens": 2, "previous_response_id": previous});
        fleet.api.post("/v1/responses", &body).by("team")
    };
    let first = ask(&Value::Null).await;

    set_canary(&fleet, 100).await;

    assert_eq!(served_by(ask(&first.json["id"])).await, "v1");
    assert_eq!(served_by(ask(&Value::Null)).await, "v2");

    let without_v1 = json!({"models": {"v2": 1}});
    fleet.admin.put("/aliases/coder", &without_v1).await;
    let refused = ask(&first.json["id"]).await;
    assert!(refused.body.contains("may no longer use"), "{refused:?}");
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_the_names_that_it_is_given() {
    let tenants = tenant("team", "models = ['coder', 'claude-4']") + &tenant("all", "");
    let aliases = alias("coder", "v1 = 1") + &alias("claude-*", "v2 = 1");
    let fleet = two_versions(&(tenants + &aliases)).await;
    let listed = async |name| {
        let cards = fleet.api.get("/v1/models").by(name).await.json["data"].take();
        Value::from_iter(
            cards
                .as_array()
                .unwrap()
                .iter()
                .map(|card| card["id"].clone()),
        )
    };

    assert_eq!(
        listed("all").await,
        json!(["claude-*", "coder", "v1", "v2"])
    );
    assert_eq!(listed("team").await, json!(["claude-4", "coder"]));
    let card = fleet.api.get("/v1/models/claude-9").by("all").await.json;
    assert!(card["id"] == "claude-9" && card["max_model_len"].is_u64());
    for (model, status) in [
        ("coder", 200),
        ("claude-4", 200),
        ("claude-9", 404),
        ("v1", 404),
    ] {
        assert_eq!(
            turn(fleet.api, model, 0, 0).by("team").await.status,
            status,
            "{model}"
        );
    }
}

#[tokio::test]
async fn each_sample_of_a_pair_gets_the_real_name() {
    let fleet = TestFleet::pair().await;
    fleet
        .admin
        .put("/aliases/coder", &json!({"models": {"sim": 1}}))
        .await;
    let messages = [json!({"role": "user", "content": "Hi"})];

    let body = json!({"model": "coder", "messages": messages, "max_tokens": 2, "n": 2});
    let answer = fleet.api.post(CHAT, &body).await;

    assert_eq!(answer.texts().len(), 2, "{answer:?}");
    assert_eq!(last_request(fleet.prefill())["model"], "sim");
}

#[tokio::test]
async fn a_sleeping_pool_is_woken_while_another_model_serves_its_share() {
    let builder = TestFleet::builder().pair().pool("night");
    let fleet = builder
        .configure(|config| config.pools[0].min = 0)
        .start()
        .await;
    let weights = json!({"models": {"sim": 1, "pooled": 1_000_000}});
    fleet.admin.put("/aliases/coder", &weights).await;

    assert_eq!(turn(fleet.api, "coder", 0, 0).await.json["model"], "sim");

    eventually(async || turn(fleet.api, "coder", 0, 0).await.json["model"] == "pooled").await;
}

#[tokio::test]
async fn a_tenants_model_that_has_left_is_no_way_into_the_catch_all() {
    let fleet = two_versions(&(tenant("team", "models = ['gone']") + &alias("*", "v1 = 1"))).await;

    assert_code(
        &turn(fleet.api, "gone", 0, 0).by("team").await,
        404,
        "model_not_found",
    );
}

#[tokio::test]
async fn an_old_response_does_not_keep_a_chat_on_a_model_that_was_rolled_back() {
    let fleet = two_versions(&alias("coder", "v2 = 1")).await;
    let body = json!({"model": "coder", "input": "Hi", "max_output_tokens": 2});
    let id = fleet.api.post("/v1/responses", &body).await.json["id"].take();
    set_canary(&fleet, 0).await;

    let body = json!({"model": "coder", "prompt": "Hi", "previous_response_id": id});
    let answer = fleet.api.post("/v1/completions", &body).await;
    assert_eq!(answer.header("x-baton-hybrid"), "v1");
}

#[tokio::test]
async fn samples_that_a_dead_hybrid_would_have_taken_whole_are_split_for_a_pair() {
    let builder = with_tenants(&tenant("team", "")).pair();
    let fleet = builder.engine("v2", serving("v2")).start().await;
    let weights = json!({"models": {"sim": 1, "v2": 1_000_000}});
    fleet.admin.put("/aliases/coder", &weights).await;
    fleet.engine("v2").kill().await;
    let mut body = sized(5, 3, false);
    (body["model"], body["n"]) = ("coder".into(), 2.into());

    let answer = fleet.api.post("/v1/completions", &body).by("team").await;

    assert_eq!(answer.texts().len(), 2, "{answer:?}");
    assert_eq!(fleet.decode().counts().handoffs_collected, 2);
    assert_eq!(billed(fleet.admin, "team").await, [5, 6]);
}
