//! The requests, fleets and checks that these tests share.

use std::{net::SocketAddr, time::Duration};

use baton::internals::{
    fleet::{Role, State},
    sim::engine::{Counts, MODEL, SeenRequest, SimEngine, expected_texts},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::{
    Answer, CHAT, Exchange, FleetBuilder, ProbeReply, Reply, ScriptedEngine, TestFleet, chat_body,
    connect_without_delay, eventually, within,
};

pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const GENERATE: &str = "/generate";

/// For a deadline that a test means to pass, in virtual time.
pub const BRIEF: Duration = Duration::from_millis(500);
pub const NEVER: Duration = Duration::from_secs(3600);

/// A request for eight tokens on any route.
pub fn request(path: &str, prompt: &str, stream: bool) -> Value {
    let body = match path {
        COMPLETIONS => json!({"prompt": prompt, "max_tokens": 8}),
        RESPONSES => json!({"input": prompt, "max_output_tokens": 8}),
        GENERATE => json!({"text": prompt, "sampling_params": {"max_new_tokens": 8}}),
        _ => return chat_body(prompt, stream),
    };
    with(body, json!({"model": MODEL, "stream": stream}))
}

pub fn with(mut body: Value, more: Value) -> Value {
    let members = more.as_object().unwrap().clone();
    body.as_object_mut().unwrap().extend(members);
    body
}

pub fn with_usage(body: Value) -> Value {
    with(body, json!({"stream_options": {"include_usage": true}}))
}

#[track_caller]
pub fn assert_right(answer: &Answer, path: &str, body: &Value) {
    assert!(answer.is_complete(), "{answer:?}");
    assert_eq!(answer.texts(), expected_texts(path, body), "{answer:?}");
}

/// For [`TestFleet::chat`] and [`TestFleet::stream`].
#[track_caller]
pub fn assert_answers(answer: &Answer, prompt: &str) {
    assert_right(answer, CHAT, &chat_body(prompt, false));
}

/// Sends a request, and checks that its answer is whole and right.
pub async fn send_and_check(fleet: &TestFleet, path: &str, body: &Value) -> Answer {
    let answer = fleet.api.post(path, body).await;
    assert_right(&answer, path, body);
    answer
}

#[track_caller]
pub fn assert_refused(answer: &Answer, status: u16, cause: &str) {
    assert!(!cause.is_empty(), "name the cause to expect");
    assert_eq!(answer.status, status, "{answer:?}");
    assert!(answer.error_message().contains(cause), "{answer:?}");
    assert!(!answer.body.contains("127.0.0.1"), "{answer:?}");
}

/// The stream has only whole events, and its last is an error.
#[track_caller]
pub fn assert_ends_in_error(answer: &Answer) {
    let data = answer
        .body
        .lines()
        .filter(|line| line.starts_with("data: {"));
    assert_eq!(data.count(), answer.events.len(), "{answer:?}");
    assert!(answer.body.ends_with("\n\n"), "{answer:?}");
    assert!(!answer.error_message().is_empty(), "{answer:?}");
}

pub fn last_request(engine: &SimEngine) -> SeenRequest {
    engine
        .requests()
        .pop()
        .expect("the engine was never called")
}

pub fn total(fleet: &TestFleet, count: impl Fn(Counts) -> usize) -> usize {
    fleet.engines().map(|engine| count(engine.counts())).sum()
}

pub async fn more_probes(engine: &SimEngine, rounds: usize) {
    let enough = engine.counts().probes + rounds;
    within(engine.until(|counts| counts.probes >= enough)).await;
}

/// Waits until exactly this many requests have been counted with this outcome.
pub async fn counted(fleet: &TestFleet, outcome: &str, requests: u32) {
    let label = format!("outcome=\"{outcome}\"");
    let count = async || {
        fleet
            .metrics()
            .await
            .metric("baton_requests_total", &[&label])
    };
    eventually(async || count().await == f64::from(requests)).await;
}

/// Starts a fleet with one more engine, `scripted`.
pub async fn with_scripted(fleet: FleetBuilder, role: Role) -> (TestFleet, ScriptedEngine) {
    with_probed(fleet, role, crate::harness::healthy).await
}

/// The same, with the test's own answers to its probes.
pub async fn with_probed(
    fleet: FleetBuilder,
    role: Role,
    probes: impl Fn(&str) -> ProbeReply + Send + Sync + 'static,
) -> (TestFleet, ScriptedEngine) {
    let engine = ScriptedEngine::answering(probes).await;
    let fleet = fleet
        .external("scripted", role, &engine.url())
        .start()
        .await;
    fleet.until_state("scripted", State::Active).await;
    (fleet, engine)
}

pub async fn scripted_hybrid() -> (TestFleet, ScriptedEngine) {
    with_scripted(TestFleet::builder(), Role::Hybrid).await
}

/// A chat event with this text.
pub fn delta(text: &str) -> String {
    let choice = json!({"index": 0, "delta": {"content": text}, "finish_reason": null});
    format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}))
}

/// A chat event that finishes this choice.
pub fn finish(index: usize) -> String {
    let choice = json!({"index": index, "delta": {}, "finish_reason": "stop"});
    format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}))
}

pub const DONE: &str = "data: [DONE]\n\n";

/// Opens a stream that a scripted engine has begun with one word.
pub async fn begun_stream(
    fleet: &TestFleet,
    engine: &mut ScriptedEngine,
    body: &Value,
) -> (Reply, Exchange) {
    tokio::join!(fleet.api.post(CHAT, body).open(), async {
        let mut exchange = engine.next().await;
        exchange.begin_stream().await;
        exchange.chunk(delta("one")).await;
        exchange
    })
}

#[track_caller]
pub fn assert_all_active(fleet: &TestFleet) {
    let out = fleet.router.scheduler.read(|registry| {
        let out = registry
            .endpoints()
            .filter(|one| one.state() != State::Active);
        Vec::from_iter(out.map(|one| one.target().instance.to_string()))
    });
    assert_eq!(out, [""; 0]);
}

/// Connects and writes, for what a well-behaved client cannot send.
pub async fn send_raw(to: SocketAddr, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut socket = connect_without_delay(to).await;
    socket.write_all(bytes.as_ref()).await.unwrap();
    socket
}

/// The head of a chat request whose body has this length.
pub fn raw_head(length: usize) -> String {
    format!(
        "POST {CHAT} HTTP/1.1\r\nhost: baton\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
    )
}

/// Everything up to the end of the connection, or up to its reset.
pub async fn read_raw(mut socket: TcpStream) -> String {
    let mut received = Vec::new();
    within(socket.read_to_end(&mut received)).await.ok();
    String::from_utf8_lossy(&received).into_owned()
}

/// Sends these bytes, and reads no more of the reply than its status.
pub async fn raw_status(to: SocketAddr, bytes: impl AsRef<[u8]>) -> u16 {
    status_on(&mut send_raw(to, "").await, bytes).await
}

pub async fn status_on(socket: &mut TcpStream, bytes: impl AsRef<[u8]>) -> u16 {
    let mut start = *b"HTTP/1.1 200";
    socket.write_all(bytes.as_ref()).await.unwrap();
    within(socket.read_exact(&mut start)).await.unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}
