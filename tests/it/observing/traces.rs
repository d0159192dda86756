//! Traces, as an OTLP receiver and the engines see them.

use baton::internals::sim::engine::{Fault, Phase, SimEngine};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::any_value,
    trace::v1::{Span, status::StatusCode},
};
use prost::Message;
use serde_json::json;

use crate::harness::{CHAT, ScriptedEngine, TestFleet, chat_body};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";

async fn traced_pair() -> (TestFleet, ScriptedEngine) {
    let receiver = ScriptedEngine::start().await;
    let builder = TestFleet::builder().pair();
    let builder = builder.configure(|config| config.telemetry.otlp_endpoint = Some(receiver.url()));
    (builder.start().await, receiver)
}

async fn next_batch(receiver: &mut ScriptedEngine, status: u16) -> Vec<Span> {
    let exchange = receiver.next().await;
    assert_eq!(exchange.request.path, "/v1/traces");
    assert_eq!(
        exchange.request.header("content-type"),
        Some("application/x-protobuf")
    );
    let mut batch = ExportTraceServiceRequest::decode(exchange.request.body.clone()).unwrap();
    exchange.reply(status, &json!({})).await;
    batch.resource_spans.remove(0).scope_spans.remove(0).spans
}

fn text<'a>(span: &'a Span, key: &str) -> Option<&'a str> {
    let attribute = span
        .attributes
        .iter()
        .find(|attribute| attribute.key == key)?;
    match attribute.value.as_ref()?.value.as_ref()? {
        any_value::Value::StringValue(text) => Some(text),
        _ => None,
    }
}

fn parents_seen(engine: &SimEngine) -> Vec<String> {
    let requests = engine.requests().into_iter();
    requests
        .filter_map(|request| request.header("traceparent").map(str::to_owned))
        .collect()
}

#[tokio::test]
async fn a_retried_request_is_one_connected_trace() {
    let (fleet, mut receiver) = traced_pair().await;
    fleet.prefill().inject(Phase::Arrival, Fault::Status(500));

    let call = fleet.api.post(CHAT, &chat_body("hello", true));
    assert!(
        call.header("traceparent", &format!("00-{TRACE}-{CALLER}-01"))
            .await
            .is_complete()
    );

    let spans = next_batch(&mut receiver, 200).await;
    let names = Vec::from_iter(spans.iter().map(|span| span.name.as_str()));
    assert_eq!(names, ["chat sim", "prefill", "prefill", "decode"]);
    let (request, legs) = spans.split_first().unwrap();
    assert_eq!(hex::encode(&request.parent_span_id), CALLER);
    assert_eq!(text(request, "gen_ai.request.model"), Some("sim"));
    assert!(request.status.is_none() && request.events.iter().any(|event| event.name == "retry"));
    assert_eq!(legs[0].status.as_ref().unwrap().code(), StatusCode::Error);
    for leg in legs {
        assert_eq!(
            (&leg.trace_id, &leg.parent_span_id),
            (&request.trace_id, &request.span_id)
        );
        assert!(leg.start_time_unix_nano >= request.start_time_unix_nano);
    }
    let headers = legs
        .iter()
        .map(|leg| format!("00-{TRACE}-{}-01", hex::encode(&leg.span_id)));
    assert_eq!(
        [parents_seen(fleet.prefill()), parents_seen(fleet.decode())].concat(),
        Vec::from_iter(headers)
    );
}

#[tokio::test]
async fn an_unsampled_request_makes_no_spans_and_keeps_its_header() {
    let (fleet, mut receiver) = traced_pair().await;
    let unsampled = format!("00-{TRACE}-{CALLER}-00");

    fleet.chat("quiet").header("traceparent", &unsampled).await;
    fleet.chat("traced").await;

    let spans = next_batch(&mut receiver, 200).await;
    assert!(
        spans
            .iter()
            .all(|span| hex::encode(&span.trace_id) != TRACE)
    );
    assert_eq!(parents_seen(fleet.decode())[0], unsampled);
}

#[tokio::test]
async fn a_batch_is_sent_again_to_a_receiver_that_was_busy() {
    let (fleet, mut receiver) = traced_pair().await;
    fleet.chat("hello").await;

    let refused = next_batch(&mut receiver, 503).await;

    assert_eq!(next_batch(&mut receiver, 200).await, refused);
}

#[tokio::test]
async fn with_tracing_off_the_clients_header_passes_through_and_none_is_added() {
    let fleet = TestFleet::pair().await;
    let header = format!("00-{TRACE}-{CALLER}-01");

    fleet.chat("one").header("traceparent", &header).await;
    fleet.chat("two").await;

    assert_eq!(parents_seen(fleet.decode()), [header]);
}
