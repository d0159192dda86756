//! What SIGTERM does to requests that are under way, and to new ones.

use std::time::Duration;

use baton::internals::{
    fleet::Role,
    sim::engine::{Phase, SimEngine},
};

use super::served::{Folder, Served, engine};
use crate::harness::{eventually, within};

async fn pair(flags: &str) -> (Served, SimEngine, SimEngine) {
    let (prefill, decode) = (engine(Role::Prefill).await, engine(Role::Decode).await);
    let engines = format!("--prefill {} --decode {}", prefill.url(), decode.url());
    let baton = Folder::new().start(&format!("{engines} {flags}")).await;
    baton.until_ready().await;
    (baton, prefill, decode)
}

async fn terminate(baton: &Served) {
    baton.process.signal("TERM").await;
    eventually(async || baton.admin.get("/readyz").await.status == 503).await;
}

async fn until_closed_to_new_work(baton: &mut Served) {
    baton.logs("no longer accepting").await;
    let refusal = baton.chat().await;
    assert_eq!(refusal.status, 503);
    assert_eq!(refusal.json["error"]["code"], "shutting_down");
}

#[tokio::test]
async fn readiness_fails_at_once_and_a_stream_still_completes() {
    let (mut baton, _prefill, decode) = pair("--set shutdown.delay=0s").await;
    let mid_stream = decode.gate(Phase::Tokens(2));
    let stream = baton.stream().open().await;

    terminate(&baton).await;
    until_closed_to_new_work(&mut baton).await;
    assert_eq!(baton.admin.get("/livez").await.status, 200);
    mid_stream.open();

    assert!(stream.rest().await.is_complete());
    assert!(baton.process.exit().await.success());
}

#[tokio::test]
async fn decode_is_still_called_after_a_long_prefill() {
    let (mut baton, prefill, decode) = pair("--set shutdown.delay=0s").await;
    let prefilling = prefill.gate(Phase::Prefilled);
    let reply = baton.chat().spawn();
    within(prefilling.reached()).await;

    terminate(&baton).await;
    until_closed_to_new_work(&mut baton).await;
    prefilling.open();

    assert!(reply.answer().await.is_complete());
    assert_eq!(decode.requests().len(), 1);
    assert!(baton.process.exit().await.success());
}

#[tokio::test]
async fn new_requests_are_served_during_the_delay_and_a_second_signal_ends_it() {
    let (mut baton, _prefill, _decode) = pair("--set shutdown.delay=1h").await;

    terminate(&baton).await;

    assert_eq!(baton.api.get("/health").await.status, 503);
    assert_eq!(baton.chat().await.status, 200);
    // A signal right behind the first is taken for its echo.
    tokio::time::sleep(Duration::from_millis(100)).await;
    baton.process.signal("INT").await;
    assert_eq!(baton.process.exit().await.code(), Some(1));
}

#[tokio::test]
async fn a_stream_that_outlasts_the_deadline_ends_with_an_error_event() {
    let flags = "--set shutdown.delay=0s --set shutdown.deadline=10ms";
    let (mut baton, _prefill, decode) = pair(flags).await;
    let _never_opened = decode.gate(Phase::Tokens(2));
    let stream = baton.stream().open().await;

    baton.process.signal("TERM").await;

    let cut = stream.rest().await;
    assert!(cut.error().is_some() && !cut.broken, "{cut:?}");
    assert!(baton.process.exit().await.success());
}

#[tokio::test]
async fn idle_connections_do_not_hold_up_the_exit() {
    let (mut baton, _prefill, _decode) = pair("--set connections.header_timeout=1h").await;
    let _silent = std::net::TcpStream::connect(baton.api.0).unwrap();
    let _kept_alive = baton.api.get("/v1/models").open().await;

    baton.process.signal("TERM").await;

    assert!(baton.process.exit().await.success());
}
