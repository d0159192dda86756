//! Changing the configuration of a running router.

use std::{fs, os::unix::fs::symlink};

use baton::internals::{
    fleet::Role,
    sim::engine::{Phase, SimEngine},
};
use serde_json::{Value, json};

use super::served::{Folder, Served, engine};

fn listed(id: &str, engine: &SimEngine) -> String {
    let url = engine.url();
    format!("[[instances]]\nid = '{id}'\nrole = 'hybrid'\nurl = '{url}'\n")
}

async fn setting(baton: &Served, key: &str) -> Value {
    baton.admin.get("/settings").await.json[key].take()
}

#[tokio::test]
async fn an_unchanged_instance_keeps_its_load_while_others_come_and_go() {
    let (kept, other) = (engine(Role::Hybrid).await, engine(Role::Hybrid).await);
    let folder = Folder::new();
    folder.write("baton.toml", listed("kept", &kept));
    let mut baton = folder.start("--config baton.toml").await;
    baton.until_ready().await;
    let mid_stream = kept.gate(Phase::Tokens(2));
    let stream = baton.stream().open().await;

    for (rest, status) in [(listed("other", &other), 200), (String::new(), 404)] {
        folder.write("baton.toml", rest + &listed("kept", &kept));
        baton.logs("reloaded").await;

        assert_eq!(baton.admin.get("/instances/other").await.status, status);
        let instance = baton.admin.get("/instances/kept").await.json;
        assert_eq!(instance["endpoints"][0]["load"]["requests"], 1);
    }
    mid_stream.open();
    assert!(stream.rest().await.is_complete());
}

#[tokio::test]
async fn a_bad_file_is_refused_whole_until_it_is_mended() {
    let folder = Folder::new();
    folder.write("baton.toml", "batch_cap = 1");
    let mut baton = folder.start("--config baton.toml").await;

    folder.write("baton.toml", "");
    baton.logs("the file is now empty").await;
    for (mistake, cause) in [
        ("polcy = 'round-robin'", "baton.toml, line 2"),
        ("auth.api_key_file = 'keys'", "cannot read keys"),
    ] {
        folder.write("baton.toml", format!("batch_cap = 2\n{mistake}"));
        baton.logs(cause).await;
        assert_eq!(setting(&baton, "batch_cap").await, 1);
    }

    folder.write("keys", "sesame");
    baton.logs("reloaded").await;
    assert_eq!(setting(&baton, "batch_cap").await, 2);
}

#[tokio::test]
async fn only_settings_that_the_file_changed_are_applied() {
    let folder = Folder::new();
    folder.write("baton.toml", "batch_cap = 1\nkv_budget_fraction = 0.5");
    let mut baton = folder
        .start("--config baton.toml --policy round-robin")
        .await;
    let patch = json!({"batch_cap": 9});
    assert_eq!(baton.admin.patch("/settings", &patch).await.status, 200);

    let changed = "batch_cap = 1\npolicy = 'load-balance'\ntimeouts.connect = '9s'";
    folder.write("baton.toml", changed);

    assert_eq!(
        baton.logs("need a restart").await["keys"],
        "timeouts.connect"
    );
    assert_eq!(setting(&baton, "kv_budget_fraction").await, Value::Null);
    assert_eq!(setting(&baton, "batch_cap").await, 9);
    assert_eq!(setting(&baton, "policy").await, "round-robin");
}

#[tokio::test]
async fn a_config_maps_swapped_link_is_a_change() {
    let folder = Folder::new();
    let publish = |version: u32| {
        let name = format!("..{version}");
        fs::create_dir(folder.path(&name)).unwrap();
        folder.write(
            &format!("{name}/baton.toml"),
            format!("batch_cap = {version}"),
        );
        symlink(name, folder.path("..data_tmp")).unwrap();
        fs::rename(folder.path("..data_tmp"), folder.path("..data")).unwrap();
    };
    publish(1);
    symlink("..data/baton.toml", folder.path("baton.toml")).unwrap();
    let mut baton = folder.start("--config baton.toml").await;

    publish(2);

    baton.logs("reloaded").await;
    assert_eq!(setting(&baton, "batch_cap").await, 2);
}

#[tokio::test]
async fn sighup_reloads_and_never_ends_the_process() {
    let mut baton = Folder::new().start("").await;

    baton.process.signal("HUP").await;

    baton.logs("reloaded").await;
    assert_eq!(baton.admin.get("/livez").await.status, 200);
}

#[tokio::test]
async fn a_restart_keeps_whichever_change_came_last() {
    let hybrid = engine(Role::Hybrid).await;
    let folder = Folder::new();
    let flags = "--config baton.toml --state-file state.json";
    folder.write("baton.toml", listed("moved", &hybrid));
    let mut baton = folder.start(flags).await;
    let patch = json!({"batch_cap": 9, "policy": "round-robin"});
    baton.admin.patch("/settings", &patch).await;
    baton.admin.delete("/instances/moved").await;
    let form = json!({"role": "decode", "url": hybrid.url()});
    assert_eq!(baton.admin.put("/instances/moved", &form).await.status, 201);
    let changed = "batch_cap = 2\n".to_owned() + &listed("moved", &hybrid);
    folder.write("baton.toml", changed);
    baton.logs("reloaded").await;
    drop(baton);

    let baton = folder.start(flags).await;

    assert_eq!(setting(&baton, "batch_cap").await, 2);
    assert_eq!(setting(&baton, "policy").await, "round-robin");
    let moved = baton.admin.get("/instances/moved").await;
    assert_eq!(moved.json["role"], "decode");
}
