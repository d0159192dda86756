//! Each item is bounded, and so is each total.

use std::process::Stdio;

use baton::internals::{
    cli::Config,
    fleet::Role,
    sim::engine::{Fault, Phase},
};
use bytesize::ByteSize;
use http::Method;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream, process::Command, time::timeout};

use super::scenario::*;
use crate::harness::{
    CHAT, Exchange, Http, Process, ScriptedEngine, TestFleet, chat_body, connect_without_delay,
    eventually, use_virtual_time,
};

/// Far more than the socket buffers between an engine and a client hold.
const FLOOD_LIMIT: usize = 256 << 20;

async fn hybrid_with(change: impl FnOnce(&mut Config)) -> TestFleet {
    TestFleet::builder()
        .with(1, Role::Hybrid)
        .configure(change)
        .start()
        .await
}

fn image_request(bytes: usize) -> Value {
    let url = format!("data:image/png;base64,{}", "A".repeat(bytes));
    let content = [json!({"type": "image_url", "image_url": {"url": url}})];
    with(
        chat_body("", false),
        json!({"messages": [{"role": "user", "content": content}]}),
    )
}

/// sgl-project/sglang#38735.
#[tokio::test]
async fn a_large_image_is_served_and_a_body_over_the_limit_is_refused_unread() {
    use_virtual_time();
    let (fleet, mut engine) = scripted_hybrid().await;
    let body = image_request(0)
        .to_string()
        .replace("base64,", &"A".repeat(9 << 20));

    let refusal = raw_status(fleet.router.inference, raw_head(1 << 30)).await;
    let call = fleet
        .api
        .call(Method::POST, CHAT)
        .body(body.clone())
        .spawn();

    assert_eq!(refusal, 413);
    let exchange = engine.next().await;
    assert!(exchange.request.body == body);
    exchange.reply(200, &json!({"choices": []})).await;
    assert!(call.answer().await.is_complete());
}

#[tokio::test]
async fn a_chunked_body_is_refused_once_it_passes_the_limit() {
    let fleet = hybrid_with(|config| config.limits.body = ByteSize::kib(1)).await;
    let head = format!("POST {CHAT} HTTP/1.1\r\nhost: baton\r\ntransfer-encoding: chunked\r\n\r\n");

    let unfinished = format!("{head}800\r\n{}", " ".repeat(0x800));

    assert_eq!(raw_status(fleet.router.inference, unfinished).await, 413);
}

/// smg-project/smg#2286.
#[tokio::test]
async fn slow_uploads_share_one_budget_and_give_it_back() {
    let fleet = hybrid_with(|config| config.limits.buffered_bodies = ByteSize::kib(256)).await;
    let upload = raw_head(17 << 10) + &" ".repeat(16 << 10);
    let mut uploads = Vec::new();
    for _ in 0..200 {
        let mut socket = connect_without_delay(fleet.router.inference).await;
        socket.write_all(upload.as_bytes()).await.ok();
        uploads.push(socket);
    }
    let large = || fleet.api.post(CHAT, &image_request(32 << 10));

    eventually(async || large().await.status == 429).await;
    assert_ne!(large().await.header("retry-after"), "");

    drop(uploads);
    eventually(async || large().await.is_complete()).await;
}

/// llm-d/llm-d-router#1625.
#[tokio::test]
async fn invented_model_names_get_404_and_no_series() {
    let fleet = hybrid_with(|_| {}).await;
    let invent = async |names: std::ops::Range<usize>| {
        let mut requests = String::new();
        for name in names.clone() {
            let body = format!(r#"{{"model":"invented-{name}"}}"#);
            let head = raw_head(body.len());
            let is_last = name + 1 == names.end;
            requests += &if is_last {
                head
            } else {
                head.replace("close", "keep-alive")
            };
            requests += &body;
        }
        let replies = read_raw(send_raw(fleet.router.inference, requests).await).await;
        assert_eq!(replies.matches("HTTP/1.1 404").count(), names.len());
    };

    for hundred in 0..100 {
        invent(hundred * 100..(hundred + 1) * 100).await;
    }

    assert!(!fleet.metrics().await.body.contains("invented"));
    counted(&fleet, "client_error", 10_000).await;
}

#[tokio::test]
async fn oversized_headers_get_431() {
    let fleet = hybrid_with(|config| config.connections.header_size = ByteSize::kib(16)).await;
    let head = format!(
        "GET /health HTTP/1.1\r\nhost: baton\r\nx-long: {}\r\n\r\n",
        "x".repeat(17 << 10)
    );

    assert_eq!(raw_status(fleet.router.inference, head).await, 431);
}

#[tokio::test]
async fn an_oversized_prefill_reply_is_a_failure() {
    let fleet = TestFleet::builder()
        .with(1, Role::Decode)
        .configure(|config| {
            config.limits.reply = ByteSize::kib(1);
            config.retry.attempts = 1;
        });
    let (fleet, mut prefill) = with_scripted(fleet, Role::Prefill).await;
    let call = fleet.chat("hello").spawn();

    prefill
        .next()
        .await
        .reply(200, &json!({"padding": "x".repeat(2048)}))
        .await;

    assert_refused(&call.answer().await, 502, "larger than");
    assert_eq!(fleet.decode().counts().requests, 0);
}

#[tokio::test]
async fn a_whole_answer_over_that_limit_is_still_relayed() {
    let fleet = hybrid_with(|config| config.limits.reply = ByteSize::kib(1)).await;

    send_and_check(
        &fleet,
        CHAT,
        &with(chat_body("hello", false), json!({"max_tokens": 2000})),
    )
    .await;

    fleet.settled().await;
}

/// Opens a stream whose client reads nothing. Its engine writes until it has been held back for
/// three brief deadlines, or is hung up on.
async fn flood(
    change: impl FnOnce(&mut Config),
) -> (TestFleet, ScriptedEngine, TcpStream, Exchange) {
    use_virtual_time();
    let (fleet, mut engine) =
        with_scripted(TestFleet::builder().configure(change), Role::Hybrid).await;
    let body = chat_body("hello", true).to_string();
    let client = send_raw(fleet.router.inference, raw_head(body.len()) + &body).await;
    let mut exchange = engine.next().await;
    exchange.begin_stream().await;
    exchange.chunk(delta("one")).await;
    let (comment, mut sent) = (format!(":{}\n\n", "x".repeat(64 << 10)) + &delta("x"), 0);
    while timeout(BRIEF * 3, exchange.chunk(&comment)).await == Ok(true) {
        sent += comment.len();
        assert!(sent < FLOOD_LIMIT, "the router buffers without end");
    }
    (fleet, engine, client, exchange)
}

#[tokio::test]
async fn a_slow_reader_holds_the_engine_back_and_is_not_taken_for_a_stall() {
    let (fleet, _engine, _client, mut exchange) =
        flood(|config| config.timeouts.stall = BRIEF).await;

    assert!(timeout(BRIEF, exchange.closed()).await.is_err());
    assert_eq!(fleet.load("scripted").requests, 1);
}

#[tokio::test]
async fn a_client_that_reads_nothing_is_dropped_at_the_write_timeout() {
    let (fleet, _engine, _client, mut exchange) =
        flood(|config| config.connections.write_timeout = BRIEF).await;

    exchange.closed().await;
    fleet.settled().await;
}

#[tokio::test]
async fn a_connection_beyond_the_cap_gets_503_until_one_closes() {
    let fleet = hybrid_with(|config| config.connections.max = 1).await;
    let _gate = fleet.hybrid().gate(Phase::Tokens(1));
    let open = fleet.stream("hello").await;

    assert_refused(&fleet.api.get("/health").await, 503, "connections.max");

    drop(open);
    eventually(async || fleet.api.get("/health").await.status == 200).await;
}

#[tokio::test]
async fn running_out_of_file_descriptors_does_not_end_the_accept_loop() {
    let script =
        r#"ulimit -n 40 && exec "$0" serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0"#;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_baton")]);
    let mut router = Process::spawn(shell.env_clear().stdin(Stdio::null()));
    let address = router.addresses_in_line_with("listening").await[0];
    let mut crowd = Vec::new();
    for _ in 0..60 {
        crowd.push(send_raw(address, "").await);
    }
    router.line_with("Too many open files").await;

    drop(crowd);

    assert_eq!(Http(address).get("/v1/models").await.status, 200);
}

#[tokio::test]
async fn bodies_that_are_kept_for_resuming_give_way_and_the_largest_go_first() {
    let fleet = hybrid_with(|config| config.limits.buffered_bodies = ByteSize::mib(2)).await;
    let gate = fleet.hybrid().gate(Phase::Tokens(2));
    fleet.hybrid().inject(Phase::Tokens(2), Fault::Reset);
    let small = fleet.stream("hello").await;

    let mut large = Vec::new();
    for bytes in [
        400_000, 400_000, 400_000, 400_000, 400_000, 400_000, 1_900_000,
    ] {
        let body = with(image_request(bytes), json!({"stream": true}));
        large.push(fleet.api.post(CHAT, &body).open().await);
    }
    gate.open();

    for reply in large {
        let answer = reply.rest().await;
        assert!(answer.is_complete(), "{answer:?}");
    }
    assert_answers(&small.rest().await, "hello");
}
