//! Setting aliases in the file and through the admin API.

use baton::internals::{
    cli::Config, discovery::Registrations, schedule::AliasChange, sim::engine::SimEngine,
};
use serde_json::{Value, json};

use super::{alias, served_by, serving, turn, two_versions};
use crate::{
    harness::Http,
    operating::served::Folder,
    registry::check::{assert_problem, check},
};

async fn weights(admin: Http) -> Value {
    let aliases = admin.get("/aliases").await.json["aliases"].take();
    let entry = |it: &Value| {
        (
            it["name"].as_str().unwrap().to_owned(),
            it["models"].clone(),
        )
    };
    aliases.as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn each_mistake_in_the_file_is_named_with_its_line() {
    let instance = "[[instances]]\nid = 'h'\nrole = 'hybrid'\nurl = 'h:1'\nmodel = 'real'\n";
    let chain = String::from_iter(
        (0..100).map(|n| alias(&format!("a{n:03}"), &format!("a{:03} = 1", n + 1))),
    );
    let mistakes = [
        (
            alias("a", "b = 1") + &alias("b", "a = 1, m = 1"),
            "loop: a -> b -> a",
        ),
        (alias("a", "a = 1"), "loop: a -> a"),
        (alias("a", "m = 0"), "has no weight"),
        (alias("a", ""), "has no weight"),
        ("[[aliases]]\nname = 'a'".into(), "has no weight"),
        (alias("a", "m = -1"), "expected a weight from 0"),
        (alias("a", "m = nan"), "expected a weight from 0"),
        (alias("a", "Qwen2.5 = 1"), "needs quotes"),
        (alias("*-mini", "m = 1"), "a * only at its end"),
        (alias("a", "m = 1") + &alias("a", "n = 1"), "duplicate name"),
        (
            alias("real", "m = 1") + instance,
            "would hide the real model",
        ),
        (chain, "leads to more than 64"),
    ];
    for (toml, cause) in mistakes {
        let error = format!("{:#}", Config::from_toml(&toml).unwrap_err());
        assert!(error.contains(cause) && error.contains("line "), "{error}");
    }
}

#[tokio::test]
async fn a_mistake_through_the_api_is_named_and_changes_nothing() {
    let fleet = two_versions(&(alias("a", "b = 1") + &alias("b", "v1 = 0.5"))).await;
    let mistakes = [
        ("b", json!({"models": {"a": 1}}), "loop: a -> b -> a"),
        ("b", json!({"models": {"v1": 0}}), "has no weight"),
        ("b", json!({"models": {"v1": "5"}}), "expected a weight"),
        ("b", json!({"v1": 5}), "unknown field"),
        (
            "v2",
            json!({"models": {"v1": 1}}),
            "would hide the real model",
        ),
    ];
    for (name, body, cause) in mistakes {
        let refusal = fleet.admin.put(&format!("/aliases/{name}"), &body).await;
        assert_eq!(refusal.status, 400, "{refusal:?}");
        assert!(refusal.error_message().contains(cause), "{refusal:?}");
    }
    assert_eq!(fleet.admin.delete("/aliases/c").await.status, 404);
    assert_eq!(
        weights(fleet.admin).await,
        json!({"a": {"b": 1}, "b": {"v1": 0.5}})
    );
}

#[tokio::test]
async fn changes_outlive_a_restart_until_the_file_changes_that_alias() {
    let (folder, flags) = (Folder::new(), "--config baton.toml --state-file state.json");
    let others = alias("kept", "v1 = 1") + &alias("deleted", "v1 = 1");
    folder.write("baton.toml", alias("coder", "v1 = 1") + &others);
    let mut baton = folder.start(flags).await;
    let moved = json!({"models": {"v2": 1}});
    for name in ["coder", "kept", "org/new"] {
        baton.admin.put(&format!("/aliases/{name}"), &moved).await;
    }
    baton.admin.delete("/aliases/deleted").await;
    baton.process.signal("KILL").await;
    baton.process.exit().await;

    let mut baton = folder.start(flags).await;
    let mut expected = json!({"coder": {"v2": 1}, "kept": {"v2": 1}, "org/new": {"v2": 1}});
    assert_eq!(weights(baton.admin).await, expected);

    for written in ["v3", "v1"] {
        folder.write(
            "baton.toml",
            alias("coder", &format!("{written} = 1")) + &others,
        );
        baton.logs("reloaded").await;
        expected["coder"] = json!({written: 1});
        assert_eq!(weights(baton.admin).await, expected);
    }
}

#[tokio::test]
async fn a_change_from_a_replica_that_had_the_new_file_sooner_outlives_the_reload() {
    let fleet = two_versions(&alias("coder", "v1 = 1")).await;
    let weights = |model: &str| serde_json::from_value(json!({model: 1})).unwrap();
    let registrations = Registrations::open(fleet.router.scheduler.clone(), None).unwrap();
    let change = AliasChange {
        models: Some(weights("v2")),
        replaces: Some(weights("v3")),
    };
    let heard = registrations.amend(|it| drop(it.aliases.insert("coder".into(), change)));
    heard.await.unwrap();
    assert_eq!(served_by(turn(fleet.api, "coder", 0, 0)).await, "v1");

    let new_file = [("coder".to_owned(), weights("v3"))].into();
    registrations.reconfigure_aliases(&new_file).await.unwrap();

    assert_eq!(served_by(turn(fleet.api, "coder", 0, 0)).await, "v2");
}

#[tokio::test]
async fn a_model_that_turns_up_under_an_aliases_name_keeps_it_and_is_reported() {
    let engine = SimEngine::start(serving("real")).await.unwrap();
    let folder = Folder::new();
    folder.write("baton.toml", alias("real", "other = 1"));
    let mut baton = folder
        .start(&format!("--config baton.toml --hybrid {}", engine.url()))
        .await;

    baton
        .process
        .until_printed("would hide the real model")
        .await;

    baton.until_ready().await;
    assert_eq!(served_by(turn(baton.api, "real", 0, 0)).await, "hybrid-0");
    assert!(baton.admin.get("/aliases/real").await.json["problem"].is_string());
    let file = folder.path("baton.toml");
    let report = check(&[
        "--config",
        file.to_str().unwrap(),
        "--hybrid",
        &engine.url(),
    ])
    .await;
    assert_problem(&report, "would hide", "rename the alias");
}

#[tokio::test]
async fn a_target_that_nothing_serves_is_named_unless_it_has_no_weight() {
    let mistyped = alias("coder", "v1 = 90, v_2 = 5, v_3 = 5");
    let fleet = two_versions(&(alias("fine", "v1 = 1, v3 = 0") + &mistyped)).await;

    let problem = fleet.admin.get("/aliases/coder").await.json["problem"].to_string();
    assert!(
        problem.contains("v_2") && problem.contains("v_3"),
        "{problem}"
    );
    assert!(fleet.admin.get("/aliases/fine").await.json["problem"].is_null());

    let folder = Folder::new();
    folder.write("baton.toml", mistyped);
    let (file, url) = (folder.path("baton.toml"), fleet.engine("v1").url());
    let report = check(&["--config", file.to_str().unwrap(), "--hybrid", &url]).await;
    assert_problem(&report, "v_2", "correct the name");
}
