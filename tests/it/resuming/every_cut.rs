//! A stream that is cut after any of its events equals the uncut one, on every route.

use std::collections::BTreeSet;

use baton::internals::{
    fleet::Role,
    protocol::Protocol,
    sim::engine::{Fault, Phase, SimEngine},
};
use serde_json::{Value, json};

use super::{
    kinds::{CHAT_ROUTES, Kind, methods},
    message::Message,
};
use crate::{
    harness::{CHAT, FleetBuilder, TestFleet},
    serving::scenario::{COMPLETIONS, MESSAGES, RESPONSES, request, with},
};

async fn start(fleet: FleetBuilder) -> TestFleet {
    fleet
        .configure(|config| config.health.eject_after = u32::MAX)
        .start()
        .await
}

fn with_token_routes() -> FleetBuilder {
    TestFleet::builder()
        .engines(|engine| engine.scale_out = true)
        .configure(|config| config.retry.token_ids = true)
}

/// The next streams break after these numbers of events.
fn cut_streams(engine: &SimEngine, mut events: Vec<usize>) {
    events.reverse();
    engine.inject_by(move |request| {
        let count = (request.json()["stream"] == true).then(|| events.pop())??;
        Some((Phase::Arrival, Fault::CutAfterEvents(count)))
    });
}

/// Cuts once at each event in turn, and then the continuation too after `again`, if that is given.
/// Returns the methods that were used.
async fn cut_everywhere(
    fleet: &TestFleet,
    path: &str,
    body: &Value,
    again: Option<usize>,
) -> String {
    let engine = fleet.engines().last().unwrap();
    let whole = fleet.api.post(path, body).await;
    let (uncut, mut used) = (Message::of(path, &whole), BTreeSet::new());
    for events in 1..=whole.events.len() {
        cut_streams(engine, [events].into_iter().chain(again).collect());
        let answer = fleet.api.post(path, body).await;
        assert_eq!(
            Message::of(path, &answer),
            uncut,
            "after {events} of {body}: {}",
            answer.body
        );
        used.extend(
            methods(&fleet.record(&answer).await)
                .into_iter()
                .map(str::to_owned),
        );
    }
    engine.heal();
    Vec::from_iter(used).join(" ")
}

async fn cut_every_kind(fleet: FleetBuilder, expected: impl Fn(&str, Kind) -> &'static str) {
    let fleet = start(fleet).await;
    for (path, kind) in CHAT_ROUTES
        .into_iter()
        .flat_map(|path| Kind::ALL.map(|kind| (path, kind)))
    {
        let used = cut_everywhere(&fleet, path, &kind.stream(path, "say \"café\"\n"), None).await;
        assert_eq!(used, expected(path, kind), "{path} {kind:?}");
    }
    fleet.settled().await;
}

#[tokio::test]
async fn on_vllm_with_only_its_ordinary_routes() {
    cut_every_kind(TestFleet::builder().pair(), |path, kind| {
        match (path, kind) {
            (CHAT | RESPONSES, Kind::Text) => "text",
            (CHAT | RESPONSES, Kind::Calls) => "replay text",
            _ => "replay",
        }
    })
    .await;
}

#[tokio::test]
async fn on_vllm_with_its_token_routes() {
    cut_every_kind(with_token_routes().pair(), |path, kind| {
        match (path, kind) {
            (CHAT | RESPONSES, Kind::Text) => "text",
            (MESSAGES, Kind::Text) | (CHAT, Kind::Reasoning | Kind::ReasoningAndCalls) => "tokens",
            (CHAT, Kind::Calls) => "text tokens",
            (MESSAGES, Kind::Calls) => "replay tokens",
            (RESPONSES, Kind::Calls) => "replay text",
            _ => "replay",
        }
    })
    .await;
}

#[tokio::test]
async fn on_sglang() {
    let fleet = TestFleet::builder().protocol(Protocol::Sglang).pair();
    cut_every_kind(fleet, |path, kind| match (path, kind) {
        (CHAT, Kind::Text) => "text",
        (CHAT, Kind::Calls) => "replay text",
        _ => "replay",
    })
    .await;
}

#[tokio::test]
async fn when_the_answer_reaches_its_limit_on_a_hybrid_of_any_engine() {
    for protocol in [Protocol::VllmNixl, Protocol::Sglang, Protocol::Trtllm] {
        let builder = TestFleet::builder().protocol(protocol);
        let fleet = start(builder.with(1, Role::Hybrid)).await;
        cut_everywhere(&fleet, RESPONSES, &request(RESPONSES, "hello", true), None).await;
    }
}

#[tokio::test]
async fn when_the_continuation_is_cut_too_and_events_hold_several_tokens() {
    let fleet = with_token_routes().engines(|engine| engine.tokens_per_event = 2);
    let fleet = start(fleet.with(1, Role::Hybrid)).await;
    for path in [CHAT, COMPLETIONS, MESSAGES, RESPONSES] {
        for kind in [Kind::Text, Kind::ReasoningAndCalls] {
            let kind = if path == COMPLETIONS {
                Kind::Text
            } else {
                kind
            };
            cut_everywhere(&fleet, path, &kind.stream(path, "hello"), Some(5)).await;
        }
    }
    fleet.settled().await;
}

#[tokio::test]
async fn a_stop_string_of_several_tokens_still_stops() {
    for fleet in [TestFleet::builder(), with_token_routes()] {
        let fleet = start(fleet.with(1, Role::Hybrid)).await;
        for (path, kind) in [
            (CHAT, Kind::Text),
            (CHAT, Kind::Reasoning),
            (COMPLETIONS, Kind::Text),
            (MESSAGES, Kind::Text),
        ] {
            let body = kind.stream(path, "hello");
            let text = fleet.api.post(path, &body).await.text();
            let words = Vec::from_iter(text.split(' '));
            let stop = words[words.len() - 3..].join(" ");
            let key = if path == MESSAGES {
                "stop_sequences"
            } else {
                "stop"
            };
            let body = with(body, json!({key: [stop], "temperature": 0}));

            assert!(!fleet.api.post(path, &body).await.text().contains(&stop));
            cut_everywhere(&fleet, path, &body, None).await;
        }
    }
}
