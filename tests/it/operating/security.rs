//! Client keys, the engines' key and the admin token, on a running router.

use baton::internals::{fleet::Role, sim::engine::SimEngine};
use http::Method;

use super::served::{Folder, Served, engine};

const PAUSE: &str = "/instances/hybrid-0/pause";

async fn with_engine(folder: &Folder, flags: &str) -> (Served, SimEngine) {
    let hybrid = engine(Role::Hybrid).await;
    let baton = folder
        .start(&format!("--hybrid {} {flags}", hybrid.url()))
        .await;
    baton.until_ready().await;
    (baton, hybrid)
}

async fn chat(baton: &Served, header: &str, value: &str) -> u16 {
    baton.chat().header(header, value).await.status
}

fn last_header(engine: &SimEngine, name: &str) -> Option<String> {
    let request = engine.requests().pop().unwrap();
    Some(request.headers.get(name)?.to_str().unwrap().to_owned())
}

#[tokio::test]
async fn only_clients_with_a_key_get_in_and_no_engine_sees_it() {
    let folder = Folder::new();
    folder.write("keys", "\u{feff}# Team A\r\nfirst\r\n\r\n second \r\n");
    let (baton, hybrid) = with_engine(&folder, "--api-key-file keys").await;

    assert_eq!(chat(&baton, "authorization", "Bearer third").await, 401);
    assert_eq!(baton.api.get("/v1/models").await.status, 401);
    let anthropic = baton.api.call(Method::POST, "/v1/messages").await;
    assert_eq!(anthropic.status, 401);
    assert_eq!(anthropic.json["type"], "error");
    assert!(hybrid.requests().is_empty());

    assert_eq!(baton.api.get("/health").await.status, 200);
    for (header, value) in [("authorization", "Bearer first"), ("x-api-key", "second")] {
        assert_eq!(chat(&baton, header, value).await, 200);
        assert_eq!(last_header(&hybrid, header), None);
    }
}

#[tokio::test]
async fn with_no_keys_of_its_own_the_router_passes_the_clients_on() {
    let (baton, hybrid) = with_engine(&Folder::new(), "").await;

    assert_eq!(chat(&baton, "authorization", "Bearer theirs").await, 200);

    assert_eq!(
        last_header(&hybrid, "authorization").unwrap(),
        "Bearer theirs"
    );
}

#[tokio::test]
async fn keys_are_rotated_without_a_restart_and_never_logged() {
    let folder = Folder::new();
    folder.write("client", "secret-old");
    folder.write("engine", "secret-engine-old");
    let flags = "--api-key-file client --engine-key-file engine --log-level trace";
    let (mut baton, hybrid) = with_engine(&folder, flags).await;

    folder.write("engine", "secret-engine-new\n");
    baton.logs("reloaded").await;
    folder.write("client", "secret-new\n");
    baton.logs("reloaded").await;

    assert_eq!(chat(&baton, "x-api-key", "secret-old").await, 401);
    assert_eq!(chat(&baton, "x-api-key", "secret-new").await, 200);
    let sent = last_header(&hybrid, "authorization");
    assert_eq!(sent.unwrap(), "Bearer secret-engine-new");

    folder.write("client", "");
    baton.logs("holds no key").await;
    assert_eq!(chat(&baton, "accept", "*/*").await, 401);
    assert!(!baton.process.output.contains("secret-"));
}

#[tokio::test]
async fn the_admin_token_guards_changes_and_records_but_not_probes() {
    let (baton, _hybrid) = with_engine(&Folder::new(), "--admin-token sesame").await;

    for path in ["/", "/livez", "/readiness", "/metrics", "/instances"] {
        assert_eq!(baton.admin.get(path).await.status, 200, "{path}");
    }
    for (method, path) in [(Method::GET, "/requests"), (Method::POST, PAUSE)] {
        let call = || baton.admin.call(method.clone(), path);
        let with = async |name, value| call().header(name, value).await.status;
        assert_eq!(with("accept", "*/*").await, 401);
        assert_eq!(with("x-motor-management-key", "wrong").await, 403);
        assert_eq!(with("x-motor-management-key", "sesame").await, 200);
        assert_eq!(with("authorization", "Bearer sesame").await, 200);
    }
}

#[tokio::test]
async fn a_web_page_cannot_pause_an_instance() {
    let (baton, _hybrid) = with_engine(&Folder::new(), "").await;

    for (header, page) in [("origin", "https://evil.test"), ("host", "evil.test")] {
        let pause = baton.admin.call(Method::POST, PAUSE).header(header, page);
        assert_eq!(pause.await.status, 403);
    }

    assert_eq!(
        baton.admin.get("/instances/hybrid-0").await.json["state"],
        "active"
    );
}
