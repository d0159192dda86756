//! Turns finished requests into spans, with the attributes of the GenAI conventions.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use opentelemetry::{
    InstrumentationScope, KeyValue, Value,
    trace::{Event, SpanContext, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::trace::SpanData;

use crate::{
    protocol::{Engine, Route},
    telemetry::{
        clock::unix_time,
        requests::{
            timeline::{Ending, Leg, LegResult, Outcome, RequestState, StepKind, Timeline},
            trace::Trace,
        },
    },
};

pub fn of_requests(requests: &[Arc<RequestState>]) -> Vec<SpanData> {
    let scope = InstrumentationScope::builder("baton")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build();
    let spans = requests.iter().filter_map(|request| {
        let timeline = &request.timeline.lock().clone();
        let traced = TracedRequest {
            request,
            timeline,
            ending: timeline.ending.as_ref()?,
            trace: request.trace?,
            arrived: SystemTime::UNIX_EPOCH + unix_time(request.arrived),
            scope: &scope,
        };
        Some(traced.spans())
    });
    spans.flatten().collect()
}

struct TracedRequest<'a> {
    request: &'a RequestState,
    timeline: &'a Timeline,
    ending: &'a Ending,
    trace: Trace,
    arrived: SystemTime,
    scope: &'a InstrumentationScope,
}

impl TracedRequest<'_> {
    /// The request's own span, and then one for each wait and each leg.
    fn spans(&self) -> Vec<SpanData> {
        let mut spans = vec![self.request_span()];
        let mut events = Vec::new();
        if let Some(output) = self.timeline.output {
            events.push(Event::new(
                "first_token",
                self.time(output.first),
                Vec::new(),
                0,
            ));
        }
        for (at, step) in self.timeline.steps.iter().enumerate() {
            let end = step.end.unwrap_or(self.ending.at);
            let span = |name: &str| self.span(name, Some(at), step.start, end);
            let event = |name, attributes| Event::new(name, self.time(step.start), attributes, 0);
            match &step.kind {
                StepKind::Queue => spans.push(span("queue")),
                StepKind::Leg(leg) => spans.push(self.leg_span(leg, span(leg.target.role.name()))),
                StepKind::Retry(cause) => events.push(event(
                    "retry",
                    vec![KeyValue::new("baton.retry.cause", *cause)],
                )),
                StepKind::Resume(method) => events.push(event(
                    "resume",
                    vec![KeyValue::new("baton.resume.method", *method)],
                )),
                StepKind::Placed(_) => {}
            }
        }
        spans[0].events.events = events;
        spans
    }

    fn request_span(&self) -> SpanData {
        let (request, timeline, ending) = (self.request, self.timeline, self.ending);
        let is_error = matches!(ending.outcome, Outcome::Failed | Outcome::Rejected);
        let (usage, choice) = (timeline.usage, timeline.choice);
        let attributes = [
            number("gen_ai.usage.input_tokens", usage.prompt),
            number("gen_ai.usage.cache_read.input_tokens", usage.cached),
            number("gen_ai.usage.output_tokens", timeline.output_tokens()),
            text("http.request.method", Some(request.method.to_string())),
            text("http.route", Some(request.route.path())),
            number("http.response.status_code", ending.http_status),
            text("error.type", is_error.then_some(ending.outcome.name())),
            text("baton.request.id", Some(request.id.clone())),
            text("baton.tenant", Some(timeline.tenant().to_owned())),
            text("baton.outcome", Some(ending.outcome.name())),
            text("baton.placement.reason", choice.map(|choice| choice.reason)),
            number(
                "baton.predicted_cached_tokens",
                choice.map(|choice| choice.predicted_cached),
            ),
        ];
        let name = match &timeline.model {
            Some(model) => format!("{} {model}", self.operation()),
            None => self.operation().to_owned(),
        };
        let last_leg = timeline.legs().last().map(|(_, leg)| leg);
        SpanData {
            span_kind: SpanKind::Server,
            attributes: self.gen_ai(last_leg).chain(attributes).flatten().collect(),
            status: status(is_error, ending.error.as_deref()),
            ..self.span(&name, None, request.arrived, ending.at)
        }
    }

    fn leg_span(&self, leg: &Leg, span: SpanData) -> SpanData {
        let (target, has_failed) = (&leg.target, leg.result == LegResult::Failed);
        let attributes = [
            text("server.address", Some(target.address.host().to_owned())),
            number("server.port", Some(target.address.port())),
            text("error.type", has_failed.then_some("failed")),
            text("baton.instance.id", Some(target.instance.to_string())),
            text("baton.role", Some(target.role.name())),
            number("baton.rank", target.rank),
            number("baton.attempt", Some(leg.attempt)),
            text("baton.leg.result", Some(<&str>::from(leg.result))),
        ];
        SpanData {
            span_kind: SpanKind::Client,
            attributes: self.gen_ai(Some(leg)).chain(attributes).flatten().collect(),
            status: status(has_failed, leg.error.as_deref()),
            ..span
        }
    }

    fn span(&self, name: &str, step: Option<usize>, start: Instant, end: Instant) -> SpanData {
        let (trace_id, span_id) = (self.trace.id.into(), self.trace.span(step).into());
        let parent = step.map_or(self.trace.parent, |_| Some(self.trace.request_span));
        SpanData {
            span_context: SpanContext::new(
                trace_id,
                span_id,
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: parent.unwrap_or(0).into(),
            parent_span_is_remote: step.is_none() && parent.is_some(),
            span_kind: SpanKind::Internal,
            name: name.to_owned().into(),
            start_time: self.time(start),
            end_time: self.time(end),
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: self.scope.clone(),
        }
    }

    fn time(&self, moment: Instant) -> SystemTime {
        self.arrived + (moment - self.request.arrived)
    }

    fn operation(&self) -> &'static str {
        match self.request.route {
            Route::Chat | Route::Responses | Route::Messages => "chat",
            Route::Completions | Route::Generate | Route::Tokens => "text_completion",
            Route::OneLeg(path, _) => path.rsplit('/').next().unwrap_or(path),
        }
    }

    /// The conventions require a provider. It is the software that served `leg`, where that is known.
    fn gen_ai(&self, leg: Option<&Leg>) -> impl Iterator<Item = Option<KeyValue>> {
        let provider = match leg.map(|leg| leg.target.engine) {
            Some(Engine::Vllm) => "vllm",
            Some(Engine::Sglang) => "sglang",
            Some(Engine::Trtllm) => "trtllm",
            Some(Engine::LlamaCpp) => "llamacpp",
            Some(Engine::Unknown) | None => "baton",
        };
        let attributes = [
            text("gen_ai.operation.name", Some(self.operation())),
            text("gen_ai.provider.name", Some(provider)),
            text("gen_ai.request.model", self.timeline.model.clone()),
        ];
        attributes.into_iter()
    }
}

fn status(is_error: bool, message: Option<&str>) -> Status {
    match is_error {
        true => Status::error(message.unwrap_or_default().to_owned()),
        false => Status::Unset,
    }
}

fn text(key: &'static str, text: Option<impl Into<Value>>) -> Option<KeyValue> {
    Some(KeyValue::new(key, text?))
}

fn number(key: &'static str, number: Option<impl Into<i64>>) -> Option<KeyValue> {
    Some(KeyValue::new(key, Value::I64(number?.into())))
}
