//! Three replicas and a real Redis. Each test starts a `redis-server` of its own.

use std::{net::TcpListener, time::Instant};

use baton::internals::{
    fleet::Role,
    sim::engine::{EngineConfig, Phase, SimEngine},
};
use futures_util::future::join_all;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    router::{Remote, Traffic, engine},
    tool::run,
};
use crate::{
    harness::{CHAT, Process, baton, chat_body, eventually},
    pools::site::{Site, kill_group},
    tenants::rig::{COMPLETIONS, OnBehalf, assert_code, sized},
};

const PASSWORD: &str = "hunter2";

struct Store {
    port: String,
    folder: TempDir,
    process: Option<Process>,
}

impl Store {
    async fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        let mut store = Self {
            port,
            folder: TempDir::new().unwrap(),
            process: None,
        };
        store.start_empty().await;
        store
    }

    async fn start_empty(&mut self) {
        let mut server = Command::new("redis-server");
        server.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &self.port,
            "--save",
            "",
            "--requirepass",
            PASSWORD,
        ]);
        let process = self
            .process
            .insert(Process::spawn(server.current_dir(&self.folder)));
        process.line_with("Ready to accept connections").await;
    }

    async fn kill(&mut self) {
        kill(self.process.as_mut().unwrap()).await;
    }

    async fn command(&self, words: &[&str]) -> String {
        let mut client = Command::new("redis-cli");
        client
            .env("REDISCLI_AUTH", PASSWORD)
            .args(["-h", "127.0.0.1", "-p", &self.port]);
        run(client.args(words), "").await
    }

    async fn replica(&self, flags: &[&str]) -> (Remote, Process) {
        let mut serve = baton(&[
            "serve",
            "--listen=127.0.0.1:0",
            "--admin-listen=127.0.0.1:0",
        ]);
        serve.env(
            "BATON_SHARE_STATE",
            format!("redis://:{PASSWORD}@127.0.0.1:{}", self.port),
        );
        Remote::spawn(serve.args(flags)).await
    }
}

async fn kill(process: &mut Process) {
    process.signal("KILL").await;
    process.exit().await;
}

/// Three replicas in front of `p0` to `p3` and `d0`, which were registered through the first.
struct Fleet {
    store: Store,
    replicas: [Remote; 3],
    processes: [Process; 3],
    prefills: Vec<SimEngine>,
    decode: SimEngine,
}

impl Fleet {
    async fn start(flags: &[&str]) -> Self {
        let store = Store::start().await;
        let (a, b, c) = tokio::join!(
            store.replica(flags),
            store.replica(flags),
            store.replica(flags)
        );
        let (replicas, processes) = ([a.0, b.0, c.0], [a.1, b.1, c.1]);
        let (mut prefills, decode) = (Vec::new(), engine(Role::Decode).await);
        register(replicas[0], "d0", &decode).await;
        for n in 0..4 {
            prefills.push(engine(Role::Prefill).await);
            register(replicas[0], &format!("p{n}"), &prefills[n]).await;
        }
        for replica in replicas {
            until_all_active(replica).await;
        }
        Self {
            store,
            replicas,
            processes,
            prefills,
            decode,
        }
    }
}

async fn until_all_active(replica: Remote) {
    for id in ["p0", "p1", "p2", "p3", "d0"] {
        replica.until_state(id, "active").await;
    }
}

async fn register(replica: Remote, id: &str, engine: &SimEngine) {
    let form = json!({"role": engine.config().role, "url": engine.url()});
    assert_eq!(
        replica
            .admin
            .put(&format!("/instances/{id}"), &form)
            .await
            .status,
        201
    );
}

async fn until_batch_cap(replica: Remote, cap: Option<u32>) {
    eventually(async || replica.admin.get("/settings").await.json["batch_cap"] == json!(cap)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn pauses_settings_and_removals_through_any_replica_reach_the_others() {
    let fleet = Fleet::start(&[]).await;
    let [a, b, c] = fleet.replicas;
    b.admin.post("/instances/p0/pause", &json!({})).await;
    c.admin.patch("/settings", &json!({"batch_cap": 7})).await;
    c.admin.delete("/instances/p1").await;
    for replica in fleet.replicas {
        replica.until_state("p0", "paused").await;
        replica.until_gone("p1").await;
        until_batch_cap(replica, Some(7)).await;
    }

    a.admin.post("/instances/p0/resume", &json!({})).await;
    a.admin
        .patch("/settings", &json!({"batch_cap": null}))
        .await;
    b.until_state("p0", "active").await;
    until_batch_cap(b, None).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_alias_is_set_and_deleted_through_any_replica() {
    let fleet = Fleet::start(&[]).await;
    let [a, b, c] = fleet.replicas;
    let mut body = chat_body("hello", false);
    body["model"] = "org/coder".into();

    a.admin
        .put("/aliases/org/coder", &json!({"models": {"sim": 1}}))
        .await;
    for replica in [b, c] {
        eventually(async || replica.api.post(CHAT, &body).await.status == 200).await;
    }

    b.admin.delete("/aliases/org/coder").await;
    eventually(async || a.api.post(CHAT, &body).await.status == 404).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replicas_load_steers_the_others_until_it_crashes() {
    let mut fleet = Fleet::start(&["--policy=load-balance", "--allow-pinning"]).await;
    let [a, b, _] = fleet.replicas;
    let gate = fleet.prefills[0].gate(Phase::Arrival);
    let _held = a
        .stream(&"word ".repeat(2000))
        .header("x-baton-prefill", "p0")
        .spawn();
    gate.reached().await;
    fleet.prefills[0].heal();

    // Ties are spread, so an idle p0 takes a share of any long run of requests.
    let uses_p0 = async || {
        for _ in 0..50 {
            if b.stream("hello").await.header("x-baton-prefill") == "p0" {
                return true;
            }
        }
        false
    };
    eventually(async || !uses_p0().await).await;
    kill(&mut fleet.processes[0]).await;
    eventually(uses_p0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_next_turn_finds_its_prefix_through_any_replica_even_one_that_joins_later() {
    let fleet = Fleet::start(&["--policy=cache-aware"]).await;
    let chat = |n: usize| format!("chat {n} ").repeat(500);
    let mut homes = Vec::new();
    for n in 0..40 {
        homes.push(
            fleet.replicas[0]
                .stream(&chat(n))
                .await
                .header("x-baton-prefill")
                .to_owned(),
        );
    }
    let (joined, _process) = fleet.store.replica(&["--policy=cache-aware"]).await;
    until_all_active(joined).await;

    // Prefixes arrive in order, so a replica that knows a newer chat knows all of those.
    let mut newest = homes.len();
    for replica in [fleet.replicas[1], joined] {
        eventually(async || {
            let asked = replica.stream(&chat(newest)).await;
            newest += 1;
            fleet.replicas[0].stream(&chat(newest)).await;
            let record = format!("/requests/{}", asked.header("x-baton-request-id"));
            replica.admin.get(&record).await.json["tokens"]["predicted_cached"].as_u64() > Some(0)
        })
        .await;
    }
    for (n, home) in homes.iter().enumerate() {
        let replica = [fleet.replicas[1], joined][n % 2];
        assert_eq!(
            replica
                .stream(&(chat(n) + "and then?"))
                .await
                .header("x-baton-prefill"),
            home
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn killing_a_replica_or_the_store_fails_no_request_on_the_others() {
    let mut fleet = Fleet::start(&[]).await;
    let mut traffic = Traffic::through(&fleet.replicas[1..]);
    let gate = fleet.decode.gate(Phase::Tokens(20));
    let mut long = chat_body("hello", true);
    long["max_tokens"] = 40.into();
    let _doomed = fleet.replicas[0].api.post(CHAT, &long).spawn();
    gate.reached().await;

    kill(&mut fleet.processes[0]).await;
    traffic.flows().await;
    fleet.store.process.as_ref().unwrap().signal("STOP").await;
    fleet.replicas[1]
        .until_source_fails("share", "serving without the other replicas")
        .await;
    traffic.flows().await;
    fleet.store.kill().await;
    traffic.flows().await;
    fleet.store.start_empty().await;
    fleet.replicas[1].until_source_works("share").await;
    traffic.flows().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_store_that_comes_back_empty_loses_nothing_not_even_changes_made_without_it() {
    let mut fleet = Fleet::start(&[]).await;
    let [a, b, c] = fleet.replicas;
    fleet.store.kill().await;
    a.admin.delete("/instances/p1").await;
    b.admin.post("/instances/p2/pause", &json!({})).await;
    c.admin.patch("/settings", &json!({"batch_cap": 7})).await;

    fleet.store.start_empty().await;
    let (joined, _process) = fleet.store.replica(&[]).await;
    for replica in [a, b, c, joined] {
        replica.until_state("p2", "paused").await;
        until_batch_cap(replica, Some(7)).await;
        replica.until_state("p0", "active").await;
        replica.until_gone("p1").await;
    }

    fleet.store.command(&["FLUSHALL"]).await;
    eventually(async || {
        fleet
            .store
            .command(&["HLEN", "baton:v1:overlay"])
            .await
            .trim()
            == "7"
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_old_state_file_does_not_bring_back_a_removed_instance() {
    let (fleet, folder) = (Fleet::start(&[]).await, TempDir::new().unwrap());
    let flag = format!("--state-file={}/state.json", folder.path().display());
    let (saving, mut process) = fleet.store.replica(&[&flag]).await;
    until_all_active(saving).await;
    kill(&mut process).await;
    fleet.replicas[0].admin.delete("/instances/p1").await;

    let (restarted, _process) = fleet.store.replica(&[&flag]).await;
    restarted.until_gone("p1").await;
    assert!(fleet.replicas[0].instance("p1").await.is_null());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_entry_that_cannot_be_applied_is_reported_and_holds_up_no_other() {
    let fleet = Fleet::start(&[]).await;
    let [a, b, _] = fleet.replicas;
    let newer = r#"{"at":1,"by":"newer","change":{"set":true}}"#;
    fleet
        .store
        .command(&[
            "HSET",
            "baton:v1:overlay",
            "setting/levitate",
            newer,
            "pause/p3",
            "{",
        ])
        .await;
    fleet
        .store
        .command(&["XADD", "baton:v1:reports", "*", "stranger", "{"])
        .await;
    b.until_source_fails("share", "setting/levitate").await;

    a.admin.post("/instances/p0/pause", &json!({})).await;
    b.until_state("p0", "paused").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_refused_password_is_reported_without_being_shown() {
    let store = Store::start().await;
    store
        .command(&["CONFIG", "SET", "requirepass", "changed"])
        .await;
    let (replica, mut process) = store.replica(&["--log-level=trace"]).await;
    replica.until_source_fails("share", "WRONGPASS").await;

    let shown =
        replica.admin.get("/instances").await.body + &replica.admin.get("/metrics").await.body;
    kill(&mut process).await;
    assert!(process.output.contains(&store.port));
    assert!(!(shown + &process.output).contains(PASSWORD));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_agree_on_a_move_and_one_that_joins_learns_of_it() {
    let fleet = Fleet::start(&[]).await;
    let [a, b, _] = fleet.replicas;
    let mut spares = Vec::new();
    for id in ["m0", "m1"] {
        let config = EngineConfig {
            role: Role::Prefill,
            movable: true,
            ..EngineConfig::default()
        };
        let spare = SimEngine::start(config).await.unwrap();
        let form = json!({"role": "prefill", "url": spare.url(), "movable": true});
        a.admin.put(&format!("/instances/{id}"), &form).await;
        spares.push(spare);
    }
    let entry = ["HGET", "baton:v1:overlay", "instance/m1"];
    b.until_state("m1", "active").await;
    // An earlier release refuses an instance with a key that it does not know.
    assert!(!fleet.store.command(&entry).await.contains("movable"));

    b.admin.post("/instances/d0/pause", &json!({})).await;

    let moved = async |replica: Remote| {
        let moves = async || replica.admin.get("/instances").await.json["moves"].take();
        eventually(async || moves().await != json!([])).await;
        eventually(async || replica.stream("hello").await.is_complete()).await;
        let answer = replica.stream("hello").await;
        assert_eq!(moves().await.as_array().unwrap().len(), 1);
        answer.header("x-baton-decode").to_owned()
    };
    let [first, second, third] = &join_all(fleet.replicas.map(moved)).await[..] else {
        unreachable!();
    };
    let (joined, _process) = fleet.store.replica(&[]).await;
    assert!(first.starts_with('m'), "{first}");
    assert_eq!([second, third, &moved(joined).await], [first; 3]);
}

/// Three replicas whose one tenant, `a`, has these terms.
async fn with_tenant(terms: &str) -> Fleet {
    let tenants = format!("--set=tenants=[{{name='a', api_key='key-of-a', {terms}}}]");
    Fleet::start(&[&tenants]).await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_burst_on_every_replica_shares_one_limit_on_requests() {
    let fleet = with_tenant("max_requests=30").await;
    let gate = fleet.decode.gate(Phase::Tokens(2));
    let burst = fleet.replicas.repeat(30).into_iter();

    let replies = join_all(burst.map(|replica| replica.stream("hello").by("a").open())).await;

    let admitted = replies.iter().filter(|reply| reply.status == 200).count();
    assert!((27..=33).contains(&admitted), "{admitted}");
    gate.open();
    for replica in fleet.replicas {
        eventually(async || replica.stream("hello").by("a").await.is_complete()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_share_one_quota_of_tokens_and_each_keeps_it_while_the_store_is_down() {
    let mut fleet = with_tenant("tokens_per_minute=6000").await;
    let spend = |replica: Remote, prompt| {
        replica
            .api
            .post(COMPLETIONS, &sized(prompt, 8, false))
            .by("a")
            .into_future()
    };
    let (burst, began) = (fleet.replicas.repeat(40).into_iter(), Instant::now());

    let answers = join_all(burst.map(|replica| spend(replica, 142))).await;

    let spent = 150.0 * answers.iter().filter(|answer| answer.is_complete()).count() as f64;
    let earned = 6000.0 + 100.0 * began.elapsed().as_secs_f64();
    assert!(
        (5400.0..=1.1 * earned).contains(&spent),
        "{spent} of {earned}"
    );

    fleet.store.kill().await;
    for replica in fleet.replicas {
        replica.until_source_fails("share", "").await;
        assert_code(&spend(replica, 5900).await, 429, "quota_exceeded");
        eventually(async || spend(replica, 1).await.is_complete()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_stored_response_is_followed_up_on_any_replica_even_a_new_one() {
    let fleet = Fleet::start(&[]).await;
    // A follow-up is served whole by the D that stores the response.
    let config = EngineConfig {
        role: Role::Decode,
        require_handoff: false,
        ..EngineConfig::default()
    };
    let decode = SimEngine::start(config).await.unwrap();
    let form = json!({"role": "decode", "url": decode.url()});
    fleet.replicas[0].admin.put("/instances/d0", &form).await;
    for replica in fleet.replicas {
        eventually(async || replica.instance("d0").await["endpoints"][0]["url"] == decode.url())
            .await;
        until_all_active(replica).await;
    }
    let mut previous = json!(null);
    let mut follow_up = async |replica: Remote| {
        let body =
            json!({"input": "hello", "max_output_tokens": 4, "previous_response_id": previous});
        let answer = replica.api.post("/v1/responses", &body).await;
        assert!(answer.is_complete(), "{answer:?}");
        previous = answer.json["id"].clone();
    };

    for replica in fleet.replicas.repeat(3) {
        follow_up(replica).await;
    }

    let (newcomer, _process) = fleet.store.replica(&[]).await;
    until_all_active(newcomer).await;
    follow_up(newcomer).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_drain_deadline_moves_the_streams_of_every_replica() {
    let fleet = Fleet::start(&[]).await;
    let _gate = fleet.decode.gate(Phase::Tokens(2));
    let replies = join_all(fleet.replicas.map(|replica| replica.stream("hello").open())).await;
    let spare = engine(Role::Decode).await;
    register(fleet.replicas[0], "d1", &spare).await;

    fleet.replicas[0]
        .admin
        .delete("/instances/d0?within=100ms")
        .await;

    for (reply, replica) in replies.into_iter().zip(fleet.replicas) {
        assert!(reply.rest().await.is_complete());
        replica.until_gone("d0").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_replica_runs_a_pool_for_all_and_nobody_does_while_the_store_is_down() {
    let (mut store, site) = (Store::start().await, Site::new());
    let pool = site.pool("hybrid", "launcher = 'process'\nmax = 3", "'--instant'");
    let url = format!("redis://:{PASSWORD}@127.0.0.1:{}", store.port);
    site.configure(&format!("share_state = '{url}'\n{pool}"));
    let (first, mut leader) = site.serve().await;
    first.until_reason("hybrid", "no request yet").await;
    let (second, _follower) = site.serve().await;

    assert!(second.stream("hello").await.is_complete());
    second.set_limits("hybrid", 2, 2).await;
    first.until_size("hybrid", 2).await;
    kill(&mut leader).await;
    second.set_limits("hybrid", 3, 3).await;
    second.until_size("hybrid", 3).await;
    assert_eq!(site.launches().len(), 3);

    store.kill().await;
    second
        .until_reason("hybrid", "nothing is launched or stopped")
        .await;
    kill_group(&site.running()[0]);
    let mut traffic = Traffic::through(&[second]);
    eventually(async || second.pool("hybrid").await["active"] == 2).await;
    traffic.flows().await;
    assert_eq!((site.launches().len(), site.running().len()), (3, 2));

    store.start_empty().await;
    second.until_size("hybrid", 3).await;
    assert_eq!((site.launches().len(), site.running().len()), (4, 3));
    traffic.flows().await;
}
