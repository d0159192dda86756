//! Turns finished requests into OTLP spans, with the attributes of the GenAI conventions.

use std::{sync::Arc, time::Instant};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    resource::v1::Resource,
    trace::v1::{
        ResourceSpans, ScopeSpans, Span, Status,
        span::{Event, SpanKind},
        status::StatusCode,
    },
};
use prost::Message;

use crate::{
    protocol::Route,
    telemetry::{
        Outcome,
        snapshot::unix_time,
        timeline::{Ending, Entry, Leg, LegResult, StepKind, Timeline},
        trace::Trace,
    },
};

pub fn encode(entries: &[Arc<Entry>], resource: &[(String, String)]) -> Vec<u8> {
    let described = resource
        .iter()
        .fold(Attributes::default(), |all, (key, value)| {
            all.text(key, Some(value))
        });
    let scope = ScopeSpans {
        scope: Some(InstrumentationScope {
            name: "baton".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        }),
        spans: entries
            .iter()
            .filter_map(|entry| spans(entry))
            .flatten()
            .collect(),
        ..Default::default()
    };
    let resource_spans = vec![ResourceSpans {
        resource: Some(Resource {
            attributes: described.0,
            ..Default::default()
        }),
        scope_spans: vec![scope],
        ..Default::default()
    }];
    ExportTraceServiceRequest { resource_spans }.encode_to_vec()
}

fn spans(entry: &Entry) -> Option<Vec<Span>> {
    let timeline = &entry.timeline.lock().clone();
    let request = Request {
        entry,
        timeline,
        ending: timeline.ending.as_ref()?,
        trace: entry.trace?,
        arrived_nanos: unix_time(entry.arrived).as_nanos() as u64,
    };
    let mut spans = vec![request.own_span()];
    for (at, step) in timeline.steps.iter().enumerate() {
        let span = || request.span(Some(at), step.start, step.end.unwrap_or(request.ending.at));
        match &step.kind {
            StepKind::Queue => spans.push(Span {
                name: "queue".to_owned(),
                ..span()
            }),
            StepKind::Leg(leg) => spans.push(request.leg_span(leg, span())),
            StepKind::Retry(cause) => {
                let attributes = Attributes::default().text("baton.retry.cause", Some(cause));
                spans[0]
                    .events
                    .push(request.event("retry", step.start, attributes));
            }
            StepKind::Resume => {
                spans[0]
                    .events
                    .push(request.event("resume", step.start, Attributes::default()))
            }
            StepKind::Placed(_) => {}
        }
    }
    Some(spans)
}

struct Request<'a> {
    entry: &'a Entry,
    timeline: &'a Timeline,
    ending: &'a Ending,
    trace: Trace,
    arrived_nanos: u64,
}

impl Request<'_> {
    fn nanos(&self, moment: Instant) -> u64 {
        self.arrived_nanos + (moment - self.entry.arrived).as_nanos() as u64
    }

    fn span(&self, step: Option<usize>, start: Instant, end: Instant) -> Span {
        let parent = step.map_or(self.trace.parent, |_| Some(self.trace.span(None)));
        Span {
            trace_id: self.trace.id.to_be_bytes().into(),
            span_id: self.trace.span(step).to_be_bytes().into(),
            parent_span_id: parent.map(|id| id.to_be_bytes().into()).unwrap_or_default(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: self.nanos(start),
            end_time_unix_nano: self.nanos(end),
            ..Span::default()
        }
    }

    fn event(&self, name: &str, at: Instant, attributes: Attributes) -> Event {
        Event {
            name: name.to_owned(),
            time_unix_nano: self.nanos(at),
            attributes: attributes.0,
            ..Event::default()
        }
    }

    fn operation(&self) -> &'static str {
        match self.entry.route {
            Route::Chat | Route::Responses | Route::Messages => "chat",
            Route::Completions | Route::Generate => "text_completion",
            Route::OneLeg(path) => path.rsplit('/').next().unwrap_or(path),
        }
    }

    fn gen_ai(&self) -> Attributes {
        Attributes::default()
            .text("gen_ai.operation.name", Some(self.operation()))
            .text("gen_ai.request.model", self.timeline.model.as_ref())
    }

    fn own_span(&self) -> Span {
        let Self {
            entry,
            timeline,
            ending,
            ..
        } = *self;
        let is_error = matches!(ending.outcome, Outcome::Failed | Outcome::Rejected);
        let attributes = self
            .gen_ai()
            .number("gen_ai.usage.input_tokens", timeline.usage.prompt)
            .number(
                "gen_ai.usage.cache_read.input_tokens",
                timeline.usage.cached,
            )
            .number("gen_ai.usage.output_tokens", timeline.output_tokens())
            .text("http.request.method", Some("POST"))
            .text("http.route", Some(entry.route.path()))
            .number("http.response.status_code", ending.http_status)
            .text("error.type", is_error.then_some(ending.outcome.name()))
            .text("baton.request.id", Some(&entry.id))
            .text("baton.outcome", Some(ending.outcome.name()))
            .text(
                "baton.placement.reason",
                timeline.choice.map(|choice| choice.reason),
            )
            .number(
                "baton.predicted_cached_tokens",
                timeline.choice.map(|choice| choice.predicted_cached),
            );
        let first_token = timeline
            .output
            .map(|output| self.event("first_token", output.first, Attributes::default()));
        Span {
            name: match &timeline.model {
                Some(model) => format!("{} {model}", self.operation()),
                None => self.operation().to_owned(),
            },
            kind: SpanKind::Server.into(),
            attributes: attributes.0,
            events: first_token.into_iter().collect(),
            status: is_error.then(|| error(ending.error.as_deref())),
            ..self.span(None, entry.arrived, ending.at)
        }
    }

    fn leg_span(&self, leg: &Leg, span: Span) -> Span {
        let (target, has_failed) = (&leg.target, leg.result == LegResult::Failed);
        let attributes = self
            .gen_ai()
            .text("server.address", Some(target.address.host()))
            .number("server.port", Some(target.address.port()))
            .text("error.type", has_failed.then_some("failed"))
            .text("baton.instance.id", Some(&*target.instance))
            .text("baton.role", Some(target.role.name()))
            .number("baton.rank", target.rank)
            .number("baton.attempt", Some(leg.attempt))
            .text("baton.leg.result", Some(<&str>::from(leg.result)));
        Span {
            name: target.role.name().to_owned(),
            kind: SpanKind::Client.into(),
            attributes: attributes.0,
            status: has_failed.then(|| error(leg.error.as_deref())),
            ..span
        }
    }
}

fn error(message: Option<&str>) -> Status {
    Status {
        message: message.unwrap_or_default().to_owned(),
        code: StatusCode::Error.into(),
    }
}

/// A list that leaves out whatever is unknown.
#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn text(self, key: &str, text: Option<impl AsRef<str>>) -> Self {
        self.with(
            key,
            text.map(|text| Value::StringValue(text.as_ref().to_owned())),
        )
    }

    fn number(self, key: &str, number: Option<impl Into<i64>>) -> Self {
        self.with(key, number.map(|number| Value::IntValue(number.into())))
    }

    fn with(mut self, key: &str, value: Option<Value>) -> Self {
        if value.is_some() {
            self.0.push(KeyValue {
                key: key.to_owned(),
                value: Some(AnyValue { value }),
                ..KeyValue::default()
            });
        }
        self
    }
}
