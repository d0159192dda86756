//! A draining router hands its ports to a successor.

use baton::internals::{
    fleet::Role,
    protocol::Protocol,
    sim::engine::{EngineConfig, Gate, Phase, SimEngine},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    served::{Folder, Served, engine},
    toy_server::{Server, get},
};
use crate::harness::{Process, within};

/// Nothing happens because time has passed.
const PATIENT: &str = "--set shutdown.delay=1h --set health.probe_timeout=1h";

/// A running router with one engine, and another engine that only its successor knows.
struct Host {
    folder: Folder,
    old: Served,
    old_engine: SimEngine,
    new_engine: SimEngine,
}

impl Host {
    async fn with(flags: &str) -> Self {
        let (folder, old_engine) = (Folder::new(), engine(Role::Hybrid).await);
        let flags = format!("--hybrid {} {flags}", old_engine.url());
        let old = folder.start(&flags).await;
        old.until_ready().await;
        Self {
            folder,
            old,
            old_engine,
            new_engine: engine(Role::Hybrid).await,
        }
    }

    fn start_another(&self, flags: &str) -> Process {
        let (ports, engine) = (ports_of(&self.old), self.new_engine.url());
        let flags = format!("{ports} --hybrid {engine} {PATIENT} {flags}");
        Process::spawn(&mut self.folder.serve(&flags))
    }

    async fn upgrade(&mut self) -> Served {
        drain(&mut self.old).await;
        let new = Served::once_listening(self.start_another("")).await;
        self.old.logs("a successor has taken over").await;
        new
    }

    /// The successor has the sockets, and is ready once the gate opens.
    async fn begin_upgrade(&mut self, flags: &str) -> (Process, Gate) {
        let first_probe = self.new_engine.gate(Phase::Probe);
        drain(&mut self.old).await;
        let new = self.start_another(flags);
        within(first_probe.reached()).await;
        (new, first_probe)
    }

    /// How many requests the old router and the new have served.
    fn served(&self) -> [usize; 2] {
        [&self.old_engine, &self.new_engine].map(|engine| engine.requests().len())
    }
}

fn ports_of(router: &Served) -> String {
    format!(
        "--listen {} --admin-listen {}",
        router.api.0, router.admin.0
    )
}

async fn drain(router: &mut Served) {
    router.process.signal("TERM").await;
    router.logs("shutting down").await;
}

async fn ask_for_models(connection: &mut TcpStream) {
    let request = b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n";
    connection.write_all(request).await.unwrap();
}

/// The head of the next reply.
async fn read_reply(connection: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(within(connection.read_u8()).await.unwrap().into());
    }
    let length = head
        .lines()
        .find_map(|it| it.strip_prefix("content-length: "));
    let mut body = vec![0; length.unwrap().parse().unwrap()];
    within(connection.read_exact(&mut body)).await.unwrap();
    head
}

#[tokio::test]
async fn the_successor_serves_both_ports_while_the_old_router_finishes_its_stream() {
    let mut host = Host::with(PATIENT).await;
    let mid_stream = host.old_engine.gate(Phase::Tokens(2));
    let stream = host.old.stream().open().await;

    let new = host.upgrade().await;

    assert!(new.chat().await.is_complete());
    assert_eq!(host.served(), [1, 1]);
    assert_eq!(new.admin.get("/readyz").await.status, 200);
    mid_stream.open();
    assert!(stream.rest().await.is_complete());
    assert!(host.old.process.exit().await.success());
}

#[tokio::test]
async fn a_successor_can_be_succeeded_in_its_turn() {
    let mut host = Host::with(PATIENT).await;
    for _ in 0..2 {
        let new = host.upgrade().await;
        assert!(host.old.process.exit().await.success());
        host.old = new;
    }
    assert!(host.old.chat().await.is_complete());
}

#[tokio::test]
async fn a_router_that_is_not_draining_keeps_its_port() {
    let mut host = Host::with(PATIENT).await;

    let mut mistake = host.start_another("");

    assert_eq!(mistake.exit().await.code(), Some(1));
    assert!(
        mistake.output.contains("already in use"),
        "{}",
        mistake.output
    );
    assert!(host.old.chat().await.is_complete());
    host.upgrade().await;
    assert_eq!(host.old.process.output.matches("is starting").count(), 1);
}

#[tokio::test]
async fn the_old_router_serves_until_the_successor_has_probed_its_fleet() {
    let mut host = Host::with(PATIENT).await;
    let _starting = host.begin_upgrade("").await;

    for _ in 0..4 {
        assert!(host.old.chat().await.is_complete());
    }

    assert_eq!(host.served(), [4, 0]);
}

#[tokio::test]
async fn a_successor_that_dies_leaves_the_ports_for_another() {
    let mut host = Host::with(PATIENT).await;
    let (doomed, first_probe) = host.begin_upgrade("").await;

    drop(doomed);
    host.old.logs("exited before it took over").await;

    assert!(host.old.chat().await.is_complete());
    first_probe.open();
    let _new = Served::once_listening(host.start_another("")).await;
    assert!(host.old.process.exit().await.success());
}

#[tokio::test]
async fn a_connection_that_the_old_router_never_accepted_reaches_the_successor() {
    let mut host = Host::with(PATIENT).await;
    let (_new, first_probe) = host.begin_upgrade("").await;
    host.old.process.signal("KILL").await;
    host.old.process.exit().await;

    let mut in_backlog = TcpStream::connect(host.old.api.0).await.unwrap();
    ask_for_models(&mut in_backlog).await;
    first_probe.open();

    assert!(
        read_reply(&mut in_backlog)
            .await
            .starts_with("HTTP/1.1 200")
    );
}

#[tokio::test]
async fn an_idle_connection_gets_one_more_answer_which_tells_it_to_leave() {
    let mut host = Host::with(PATIENT).await;
    let mut idle = TcpStream::connect(host.old.api.0).await.unwrap();
    ask_for_models(&mut idle).await;
    assert!(!read_reply(&mut idle).await.contains("connection: close"));

    let _new = host.upgrade().await;
    ask_for_models(&mut idle).await;

    let last = read_reply(&mut idle).await;
    assert!(last.starts_with("HTTP/1.1 200"), "{last}");
    assert!(last.contains("connection: close"), "{last}");
    assert!(host.old.process.exit().await.success());
}

#[tokio::test]
async fn an_http2_client_is_told_to_leave_and_keeps_its_open_request() {
    let server = Server::start(|_| {});
    let mut client = server.http2().await;
    let reply = within(client.send_request(get("/large"))).await.unwrap();

    within(server.limit.leave_to_successor()).await;

    let body = http_body_util::BodyExt::collect(reply.into_body());
    assert!(within(body).await.is_ok());
    within(server.limit.all_closed()).await;
}

#[tokio::test]
async fn a_late_successor_ends_the_refusals() {
    let mut host = Host::with("--set shutdown.delay=0s").await;
    let mid_stream = host.old_engine.gate(Phase::Tokens(2));
    let stream = host.old.stream().open().await;
    drain(&mut host.old).await;
    host.old.logs("no longer accepting").await;
    assert_eq!(host.old.chat().await.status, 503);

    let new = Served::once_listening(host.start_another("")).await;
    host.old.logs("a successor has taken over").await;

    assert!(new.chat().await.is_complete());
    mid_stream.open();
    assert!(stream.rest().await.is_complete());
}

#[tokio::test]
async fn the_state_file_has_one_writer_at_a_time() {
    let file = "--state-file state.json";
    let mut host = Host::with(&format!("{PATIENT} {file}")).await;
    let admin = host.old.admin;
    let set_cap = |cap: u32| admin.patch("/settings", &json!({"batch_cap": cap}));
    assert_eq!(set_cap(7).await.status, 200);

    let (_new, first_probe) = host.begin_upgrade(file).await;
    assert_eq!(set_cap(8).await.json["error"]["code"], "shutting_down");
    first_probe.open();
    host.old.logs("a successor has taken over").await;

    assert_eq!(admin.get("/settings").await.json["batch_cap"], 7);
    assert_eq!(set_cap(9).await.status, 200);
}

#[tokio::test]
async fn a_callback_for_the_old_router_is_passed_on_by_the_successor() {
    let start = |role| {
        SimEngine::start(EngineConfig {
            role,
            protocol: Protocol::VllmLayerwise,
            ..EngineConfig::default()
        })
    };
    let prefill = start(Role::Prefill).await.unwrap();
    let decode = start(Role::Decode).await.unwrap();
    let flags = format!(
        "--prefill {} --decode {} --protocol vllm-layerwise --set retry.attempts=1 {PATIENT}",
        prefill.url(),
        decode.url()
    );
    let folder = Folder::new();
    let mut old = folder.start(&flags).await;
    old.until_ready().await;
    let before_callback = decode.gate(Phase::Arrival);
    let reply = old.chat().spawn();
    within(before_callback.reached()).await;

    drain(&mut old).await;
    let mut new = folder.start(&format!("{flags} {}", ports_of(&old))).await;
    old.logs("a successor has taken over").await;
    let stray = new.api.post("/v1/metaserver/unknown", &json!({})).await;
    assert_eq!(stray.status, 404);
    before_callback.open();

    assert!(reply.answer().await.is_complete());
    assert_eq!(decode.counts().handoffs_collected, 1);
    new.logs("the old router has finished").await;
}
