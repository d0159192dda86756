//! What `telemetry.trace_file` holds, and that it replays like the traffic itself.

use std::{fs, path::Path};

use baton::internals::{
    fleet::{Role, State},
    schedule::Policy,
    sim::replay::{Layout, LiveTarget, Summary, Targets, Trace},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    harness::{
        CHAT, FleetBuilder, TestFleet, baton, chat_body, eventually, use_virtual_time, within,
    },
    operating::served::{Folder, engine},
    scheduling::replay::{play, scenario},
};

async fn recording(builder: FleetBuilder, path: &Path) -> TestFleet {
    let builder = builder.configure(|config| config.telemetry.trace_file = Some(path.into()));
    builder.start().await
}

/// Waits until the file has this many lines.
async fn lines(path: &Path, count: usize) -> Vec<Value> {
    let read = || fs::read_to_string(path).unwrap_or_default();
    eventually(async || read().matches('\n').count() >= count).await;
    let parse = |line| serde_json::from_str(line).unwrap_or_default();
    read().lines().map(parse).collect()
}

fn ids(line: &Value) -> &[Value] {
    line["hash_ids"].as_array().unwrap()
}

#[tokio::test]
async fn a_line_has_the_engines_counts_and_no_text() {
    let file = NamedTempFile::new().unwrap();
    let fleet = recording(TestFleet::builder().pair(), file.path()).await;

    let call = fleet.chat(&" quokka".repeat(1100));
    let answer = call.header("x-baton-session", "wombat").await;

    let line = &lines(file.path(), 1).await[0];
    assert_eq!(line["input_length"], answer.usage()["prompt_tokens"]);
    assert_eq!(line["output_length"], 8);
    assert_eq!(line["model"], "sim");
    assert_eq!(ids(line).len(), 2);
    assert!(line["session"].is_u64());
    let text = line.to_string();
    assert!(!text.contains("quokka") && !text.contains("wombat"));
}

#[tokio::test]
async fn a_next_turn_shares_its_leading_ids_under_any_policy() {
    let file = NamedTempFile::new().unwrap();
    let builder = TestFleet::builder().pair();
    let builder = builder.configure(|config| config.policy = Policy::RoundRobin);
    let fleet = recording(builder, file.path()).await;
    let turn = |role, content: String| json!({"role": role, "content": content});
    let messages = [
        turn("user", " lengthy".repeat(3000)),
        turn("assistant", " a".repeat(3000)),
        turn("user", "More".to_owned()),
    ];

    for (number, turns) in [(1, 1), (2, 3)] {
        let body = json!({"messages": messages[..turns], "max_tokens": 1});
        assert_eq!(fleet.api.post(CHAT, &body).await.status, 200);
        lines(file.path(), number).await;
    }

    let lines = lines(file.path(), 2).await;
    assert_eq!((ids(&lines[0]).len(), ids(&lines[1]).len()), (5, 11));
    assert!(ids(&lines[1]).starts_with(ids(&lines[0])));
}

#[tokio::test]
async fn a_refused_request_is_demand_and_a_mistaken_one_is_not() {
    let file = NamedTempFile::new().unwrap();
    let fleet = recording(TestFleet::builder().with(1, Role::Hybrid), file.path()).await;
    let mut body = chat_body(&" the".repeat(2000), false);
    body["max_tokens"] = 5000.into();

    fleet.api.post(CHAT, &json!({"model": "sim"})).await;
    fleet.api.post(CHAT, &json!({"model": "nobody"})).await;
    fleet.api.post("/tokenize", &json!({"prompt": "Hi"})).await;
    fleet.chat("Hello").await;
    lines(file.path(), 1).await;
    fleet.hybrid().kill().await;
    fleet.until_state("hybrid-0", State::Unhealthy).await;
    assert_eq!(fleet.api.post(CHAT, &body).await.status, 503);

    let lines = lines(file.path(), 2).await;
    let outcomes = Vec::from_iter(lines.iter().map(|line| &line["outcome"]));
    assert_eq!(outcomes, ["succeeded", "rejected"]);
    assert!((1900..2200).contains(&lines[1]["input_length"].as_u64().unwrap()));
    assert_eq!(lines[1]["output_length"], lines[0]["output_length"]);
}

#[tokio::test]
async fn a_restarted_router_appends_after_a_torn_line_and_under_a_new_salt() {
    let file = NamedTempFile::new().unwrap();
    let record_one = async || {
        let builder = TestFleet::builder().pair();
        let builder = builder.configure(|config| config.shutdown.delay = Default::default());
        let fleet = recording(builder, file.path()).await;
        let call = fleet.chat(&" the".repeat(600));
        call.header("x-baton-session", "same").await;
        within(fleet.router.shutdown()).await;
    };

    record_one().await;
    let first = fs::read_to_string(&file).unwrap();
    fs::write(&file, format!("{first}{}", &first[..40])).unwrap();
    record_one().await;

    let lines = lines(file.path(), 3).await;
    assert_ne!(ids(&lines[0]), ids(&lines[2]));
    assert_ne!(lines[0]["session"], lines[2]["session"]);
    assert_eq!(
        Trace::read(file.reopen().unwrap()).unwrap().request_count(),
        2
    );
}

#[tokio::test]
async fn a_reload_starts_recording_and_a_path_that_cannot_be_written_stops_no_request() {
    let (hybrid, folder) = (engine(Role::Hybrid).await, Folder::new());
    folder.write("baton.toml", "# Nothing yet.");
    let flags = format!("--config baton.toml --hybrid {}", hybrid.url());
    let mut baton = folder.start(&flags).await;
    baton.until_ready().await;

    let config = "tenant_header = 'x-team'\ntelemetry.trace_file = 'later/trace.jsonl'";
    folder.write(
        "baton.toml",
        format!("{config}\n[[tenants]]\nname = 'search'"),
    );
    let warning = baton.logs("cannot write telemetry.trace_file").await;
    assert!(warning.to_string().contains("later/trace.jsonl"));
    baton.logs("reloaded").await;
    assert_eq!(baton.chat().header("x-team", "search").await.status, 200);
    eventually(async || {
        let metrics = baton.admin.get("/metrics").await;
        metrics.metric("baton_telemetry_dropped_total", &["sink=\"trace_file\""]) == 1.0
    })
    .await;

    fs::create_dir(folder.path("later")).unwrap();
    baton.chat().header("x-team", "search").await;
    let lines = lines(&folder.path("later/trace.jsonl"), 1).await;
    assert_eq!(lines[0]["tenant"], "search");
}

#[tokio::test]
async fn the_offline_check_tries_the_path_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let complaint = async |path: &str| {
        let setting = format!("--set=telemetry.trace_file={path}");
        let mut command = baton(&["check", "--offline", &setting]);
        let output = within(command.current_dir(&folder).output()).await.unwrap();
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };

    assert_eq!(complaint("trace.jsonl").await, None);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    for bad in ["missing/trace.jsonl", ".", "-"] {
        assert!(
            complaint(bad)
                .await
                .unwrap()
                .contains("telemetry.trace_file")
        );
    }
}

/// Twelve conversations of four turns after one system prompt, each turn later than the last one's answer.
fn conversations() -> Trace {
    let lines = (0..48).map(|number| {
        let (turn, topic) = (number / 12, number % 12);
        let input: u64 = 1500 + 137 * topic + 900 * turn;
        let ids = (0..input / 512).map(|block| if block < 2 { 0 } else { topic + 1 });
        let line = json!({"timestamp": 40 * number, "input_length": input, "output_length": 4, "hash_ids": Vec::from_iter(ids)});
        format!("{line}\n")
    });
    Trace::read(String::from_iter(lines).as_bytes()).unwrap()
}

#[tokio::test]
async fn a_recording_replays_to_the_cache_hits_and_the_best_split_of_its_traffic() {
    use_virtual_time();
    let (file, original) = (NamedTempFile::new().unwrap(), conversations());
    let fleet = recording(TestFleet::builder().pair(), file.path()).await;
    let address = fleet.api.0.to_string().parse().unwrap();
    let target = LiveTarget::connect(address, None, None).await.unwrap();
    let targets = Targets {
        ttft_seconds: 5.0,
        itl_seconds: 0.1,
    };

    let (_, error) = within(target.run(&original, 1.0, targets, || ())).await;
    assert!(error.is_none(), "{error:?}");
    lines(file.path(), original.request_count()).await;
    let recorded = Trace::read(file.reopen().unwrap()).unwrap();

    let [(split, hits), (recorded_split, recorded_hits)] = [original, recorded].map(|trace| {
        let runs = Layout::splits(4).map(|layout| {
            let mut scenario = scenario(Policy::CacheAware, 1.0);
            scenario.layout = layout;
            (layout.to_string(), play(&scenario, &trace))
        });
        let wait = |run: &(_, Summary)| run.1.mean_ttft_seconds.unwrap();
        let (split, best) = runs
            .min_by(|one, other| wait(one).total_cmp(&wait(other)))
            .unwrap();
        (split, best.cache_hits.unwrap())
    });
    assert_eq!(recorded_split, split);
    assert!(
        hits > 0.5 && (recorded_hits - hits).abs() < 0.03,
        "{recorded_hits} for {hits}"
    );
}
