//! The binary launches simulated engines on this machine.

use serde_json::json;

use super::site::{Site, kill_group};
use crate::{
    clusters::router::{Remote, Traffic, engine},
    harness::{CHAT, chat_body, eventually},
};

const QUICK: &str = "'--instant'";

fn hybrids(before: &str, limits: &str) -> Site {
    let site = Site::new();
    let pool = site.pool("hybrid", &format!("launcher = 'process'\n{limits}"), QUICK);
    site.configure(&format!("{before}\n{pool}"));
    site
}

#[tokio::test]
async fn a_request_wakes_a_pair_which_goes_back_to_zero_when_idle() {
    let site = Site::new();
    let keys = "launcher = 'process'\nmax = 2\nidle_after = '3s'";
    site.configure(&(site.pool("prefill", keys, QUICK) + &site.pool("decode", keys, QUICK)));
    let (router, _process) = site.serve().await;
    router.until_reason("decode", "no request yet").await;
    assert_eq!(
        router.api.get("/v1/models").await.json["data"][0]["id"],
        "sim"
    );
    assert_eq!(router.admin.get("/readyz").await.status, 200);
    assert_eq!(site.launches().len(), 0);

    let (first, second) = tokio::join!(router.stream("hello"), router.stream("hello again"));

    for answer in [first, second] {
        assert!(answer.is_complete(), "{answer:?}");
        assert!(answer.header("x-baton-decode").starts_with("decode-"));
    }
    assert_eq!(site.launches().len(), 2);
    eventually(async || site.running().is_empty()).await;
    router.until_reason("decode", "no request for 3s").await;
    assert!(router.stream("good morning").await.is_complete());
}

#[tokio::test]
async fn a_request_waits_for_a_sleeping_model_no_longer_than_for_a_first_token() {
    let site = Site::new();
    let pool = "[[pools]]\nname = 'slow'\nrole = 'hybrid'\nmodel = 'sim'\nmax = 1\n\
                launcher = 'process'\ncommand = ['sh', '-c', 'sleep 60', '{port}']";
    site.configure(&format!("timeouts.first_token = '1s'\n{pool}"));
    let (router, _process) = site.serve().await;

    let answer = router.stream("hello").await;

    assert_eq!(answer.json["error"]["code"], "model_not_ready");
    assert!(answer.status == 503 && !answer.header("retry-after").is_empty());
}

#[tokio::test]
async fn a_pool_follows_its_limits_and_shrinking_fails_no_request() {
    let site = hybrids("", "min = 1\nmax = 3");
    let (router, _process) = site.serve().await;
    router.until_size("hybrid", 1).await;
    router.set_limits("hybrid", 3, 3).await;
    router.until_size("hybrid", 3).await;
    let mut traffic = Traffic::through(&[router]);
    traffic.flows().await;

    router.set_limits("hybrid", 1, 1).await;

    eventually(async || site.running().len() == 1).await;
    traffic.flows().await;
    assert_eq!(site.launches().len(), 3);
    let latest = &router.pool("hybrid").await["decisions"][0];
    assert_eq!((&latest["from"], &latest["to"]), (&json!(3), &json!(1)));
    let page = router.admin.get("/metrics").await;
    assert_eq!(page.metric("baton_pool_instances", &["\"active\""]), 1.0);
    for bad in [
        json!({"min": 2}),
        json!({"command": ["id"]}),
        json!({"max": -1}),
    ] {
        let answer = router.admin.patch("/pools/hybrid", &bad).await;
        assert_eq!(answer.status, 400, "{bad}");
    }
}

#[tokio::test]
async fn an_engine_that_the_pool_did_not_launch_is_never_stopped() {
    let other = engine(baton::internals::fleet::Role::Hybrid).await;
    let site = hybrids("", "min = 1\nmax = 1");
    let (router, _process) = site.serve().await;
    let spec = json!({"role": "hybrid", "url": other.url()});
    router.admin.put("/instances/hybrid-mine", &spec).await;
    router.until_size("hybrid", 1).await;

    router.set_limits("hybrid", 0, 0).await;

    eventually(async || site.running().is_empty()).await;
    let answer = router.stream("hello").await;
    assert!(answer.is_complete(), "{answer:?}");
    assert_eq!(router.instance("hybrid-mine").await["state"], "active");
}

#[tokio::test]
async fn an_engine_that_dies_is_replaced() {
    let site = hybrids("", "min = 1\nmax = 1");
    let (router, _process) = site.serve().await;
    router.until_size("hybrid", 1).await;
    let first = router.engines("hybrid", "active").await;

    kill_group(&site.running()[0]);

    eventually(async || site.launches().len() == 2).await;
    router.until_size("hybrid", 1).await;
    assert_eq!(router.engines("hybrid", "failed").await, first);
    assert!(router.stream("hello").await.is_complete());
}

#[tokio::test]
async fn a_crash_loop_stops_with_the_end_of_the_log_and_a_patch_tries_again() {
    let site = hybrids("", "max = 1");
    let engine = std::fs::read_to_string(site.path("engine")).unwrap();
    site.script("engine", "echo 'CUDA out of <b>memory</b>' >&2; exit 3");
    let (router, _process) = site.serve().await;
    let waiting = router.stream("hello").spawn();

    eventually(async || router.engines("hybrid", "failed").await.len() >= 3).await;
    router.until_reason("hybrid", "crash loop").await;

    let (pool, failed) = (
        router.pool("hybrid").await,
        router.engines("hybrid", "failed").await,
    );
    let reason = pool["reason"].as_str().unwrap();
    assert!(
        reason.contains("exit status: 3") && reason.ends_with("CUDA out of <b>memory</b>"),
        "{reason}"
    );
    assert_eq!((failed.len(), &pool["blocked"]), (5, &json!(true)));
    assert_eq!(waiting.answer().await.status, 503);
    let log = router
        .admin
        .get(&format!("/instances/{}/logs", failed[0]))
        .await;
    assert_eq!(log.body, "CUDA out of <b>memory</b>\n");
    assert!(log.header("content-type").starts_with("text/plain"));

    site.script("engine", &engine);
    router.set_limits("hybrid", 1, 1).await;
    router.until_size("hybrid", 1).await;
}

#[tokio::test]
async fn each_engine_has_gpus_of_its_own_and_a_shortage_is_the_pools_reason() {
    let site = hybrids("", "min = 3\nmax = 3\ngpus = 2");
    let mut serve = site.command("serve");
    let (router, _process) = Remote::spawn(serve.env("CUDA_VISIBLE_DEVICES", "4,5,6,7,2")).await;

    router
        .until_reason("hybrid", "needs 2 of this machine's 5 GPUs, and 1 are free")
        .await;

    eventually(async || router.pool("hybrid").await["active"] == 2).await;
    let mut launches = site.launches();
    launches.sort();
    assert_eq!(launches, ["gpus=4,5", "gpus=6,7"]);
}

#[tokio::test]
async fn engines_see_neither_the_routers_secrets_nor_a_shell() {
    let site = Site::new();
    site.script(
        "engine",
        "printf '%s\\n' \"$3\" \"$NOTE\" \"key=$BATON_API_KEY\"; exec sleep 60",
    );
    let keys = "launcher = 'process'\nmin = 1\nmax = 1\nenv.NOTE = '`id` {host}'";
    site.configure(&site.pool("hybrid", keys, r#"'$(id); "x" {"a": 1}'"#));
    let (router, _process) = Remote::spawn(site.command("serve").env("BATON_API_KEY", "k")).await;

    eventually(async || {
        let Some(id) = router.engines("hybrid", "starting").await.pop() else {
            return false;
        };
        let log = router
            .admin
            .get(&format!("/instances/{id}/logs"))
            .await
            .body;
        log == "$(id); \"x\" {\"a\": 1}\n`id` 127.0.0.1\nkey=\n"
    })
    .await;
}

#[tokio::test]
async fn without_a_store_the_engines_end_with_the_router() {
    let site = hybrids("", "min = 2\nmax = 2");
    let (router, mut process) = site.serve().await;
    router.until_size("hybrid", 2).await;
    let id = router.engines("hybrid", "active").await.remove(0);
    let url = router.instance(&id).await["endpoints"][0]["url"].take();

    process.signal("TERM").await;

    assert!(process.exit().await.success());
    let address = url.as_str().unwrap().trim_start_matches("http://");
    assert!(std::net::TcpStream::connect(address).is_err());
    assert_eq!(site.running(), [""; 0]);
}

#[tokio::test]
async fn with_a_state_file_the_next_router_adopts_the_engines_and_the_limits() {
    let site = hybrids("state_file = 'state.json'", "min = 1\nmax = 2");
    let (mut router, mut process) = site.serve().await;
    router.set_limits("hybrid", 2, 2).await;
    for signal in ["KILL", "TERM", "KILL"] {
        // The first signal may come at any point of a launch.
        process.signal(signal).await;
        process.exit().await;
        (router, process) = site.serve().await;
        router.until_size("hybrid", 2).await;
        assert!(router.stream("hello").await.is_complete());
        assert_eq!(site.launches().len(), 2);
    }

    site.configure("state_file = 'state.json'");
    process.signal("HUP").await;
    eventually(async || site.running().is_empty()).await;
}

#[tokio::test]
async fn limits_that_the_file_has_changed_replace_those_of_the_admin_api() {
    let site = hybrids("state_file = 'state.json'", "max = 1");
    let (router, mut process) = site.serve().await;
    router.set_limits("hybrid", 0, 0).await;
    process.signal("TERM").await;
    process.exit().await;

    let pool = site.pool("hybrid", "launcher = 'process'\nmin = 1\nmax = 2", QUICK);
    site.configure(&format!("state_file = 'state.json'\n{pool}"));

    let (router, _process) = site.serve().await;
    router.until_size("hybrid", 1).await;
}

#[tokio::test]
async fn a_reload_that_changes_the_model_replaces_the_engines() {
    let site = hybrids("", "min = 1\nmax = 1");
    let (router, process) = site.serve().await;
    router.until_size("hybrid", 1).await;

    let pool = site.pool(
        "hybrid",
        "launcher = 'process'\nmin = 1\nmax = 1",
        "'--model=next'",
    );
    site.configure(&pool.replace("model = 'sim'", "model = 'next'"));
    process.signal("HUP").await;

    eventually(async || site.launches().len() == 2).await;
    let mut body = chat_body("hello", true);
    body["model"] = "next".into();
    assert!(router.api.post(CHAT, &body).await.is_complete());
    assert_eq!(site.running().len(), 1);
}

#[tokio::test]
async fn an_engine_behind_a_wrapper_has_time_to_stop_but_a_second_signal_kills_it() {
    let site = hybrids("", "min = 1\nmax = 1");
    let inner = "trap 'sleep 1; touch cleaned' TERM; echo $$ >pid; while :; do sleep 1; done";
    let inner = site.script("inner", inner);
    site.script("engine", &format!("sh {inner:?} <&0; echo done"));
    let (_router, mut process) = site.serve().await;
    eventually(async || site.path("pid").exists()).await;

    process.signal("TERM").await;
    eventually(async || site.path("cleaned").exists()).await;
    let record = std::fs::read_dir(site.path("")).unwrap().flatten();
    let folder = record.map(|it| it.path()).find(|it| it.is_dir()).unwrap();
    let files = std::fs::read_dir(folder).unwrap().flatten();
    let held = Vec::from_iter(files.map(|it| std::fs::File::open(it.path()).unwrap()));
    process.signal("TERM").await;

    assert_eq!(process.exit().await.code(), Some(1));
    eventually(async || held.iter().all(|file| file.try_lock_shared().is_ok())).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_successor_takes_the_pools_while_the_old_router_still_drains() {
    let site = hybrids("state_file = 'state.json'", "min = 1\nmax = 1");
    let mut serve = site.command("serve");
    let (router, mut old) = Remote::spawn(serve.arg("--set=shutdown.delay=1h")).await;
    router.until_size("hybrid", 1).await;
    let mut traffic = Traffic::through(&[router]);
    // An upload that never ends keeps the old router from exiting.
    let mut upload = std::net::TcpStream::connect(router.api.0).unwrap();
    let head = format!("POST {CHAT} HTTP/1.1\r\ncontent-length: 9\r\n\r\n");
    std::io::Write::write_all(&mut upload, head.as_bytes()).unwrap();
    traffic.flows().await;

    old.signal("TERM").await;
    old.line_with("shutting down").await;
    let mut serve = site.command("serve");
    serve.arg(format!("--listen={}", router.api.0));
    let _new = Remote::spawn(serve.arg(format!("--admin-listen={}", router.admin.0))).await;
    old.line_with("a successor has taken over").await;

    router.set_limits("hybrid", 2, 2).await;
    router.until_size("hybrid", 2).await;
    traffic.flows().await;
    assert_eq!(site.launches().len(), 2);
    drop(upload);
    assert!(old.exit().await.success());
    assert_eq!(site.running().len(), 2);
}
