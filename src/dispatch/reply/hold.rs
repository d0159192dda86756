//! Step 4: waits until an engine's reply has proved good. Until then the client has seen nothing,
//! so any failure can still be retried.

use std::pin::pin;

use bytes::Bytes;
use http::{HeaderValue, header};

use super::{
    answer::{Answer, Content, Passthrough, WholeAnswer},
    body::EVENT_STREAM,
    stream::{EngineEvents, EngineStream},
};
use crate::{
    client::{Reply, TransportError},
    dispatch::{
        attempt::Attempt,
        config::in_bytes,
        failure::Failure,
        leg::Leg,
        leg_error::LegError,
        plan::{call::OpenReply, prefill::PrefillSide},
        silence::SilenceWatch,
    },
    protocol::{Cut, Event, EventReader, Route, Usage, for_client, read_answer, synthetic},
    wire::{JsonError, Object, sse_events},
};

/// As much of a reply's body as is needed to judge it.
enum Held {
    Whole(Bytes),
    Events(EngineEvents),
    Passthrough,
}

pub async fn hold(attempt: &Attempt, called: OpenReply) -> Result<Answer, Failure> {
    let OpenReply {
        mut leg,
        mut watch,
        mut reply,
        mut prefill,
        finished,
    } = called;
    if let Some((body, usage)) = finished {
        return from_prefill(attempt, leg, watch, reply, body, usage);
    }
    watch.may_be_generating = attempt.sequence.declares_tools();
    let held = {
        let reading = pin!(read_enough(attempt, &mut reply));
        prefill
            .beside(pin!(attempt.unless_silent(&mut watch, reading)))
            .await?
    };
    let held = held.map_err(|error| leg.fail(error))?;
    prefill.await_details().await?;

    let (head, context) = (reply.take_head(()), &attempt.context);
    let content = match held {
        Held::Whole(body) => Content::Whole(whole(attempt, leg, prefill, body).await?),
        Held::Events(source) => Content::Events(EngineStream::new(
            attempt, reply, source, leg, watch, prefill,
        )),
        Held::Passthrough => {
            prefill.collected(&context.record);
            prefill.let_finish(&context.state);
            leg.prefilled(Usage::default());
            watch.heard(&context.state);
            Content::Passthrough(Box::new(Passthrough {
                reply,
                leg,
                watch,
                state: context.state.clone(),
            }))
        }
    };
    Ok(head.map(|()| content))
}

async fn read_enough(attempt: &Attempt, reply: &mut Reply) -> Result<Held, LegError> {
    let content_type = reply
        .headers
        .get(header::CONTENT_TYPE)
        .map(HeaderValue::as_bytes);
    let names_events = |kind: &[u8]| {
        kind.get(..EVENT_STREAM.len())
            .is_some_and(|kind| kind.eq_ignore_ascii_case(EVENT_STREAM.as_bytes()))
    };
    let is_text = |kind: &[u8]| kind.starts_with(b"text/");
    match (
        content_type.map_or_else(|| attempt.sequence.is_streamed(), names_events),
        attempt.sequence.route(),
    ) {
        (true, Route::OneLeg(..)) => Ok(Held::Passthrough),
        (true, _) => hold_opening_events(attempt, reply).await.map(Held::Events),
        // A transcript may be plain text, and may begin like JSON: "[music] Hello".
        (false, route) if route.takes_form() && content_type.is_some_and(is_text) => {
            Ok(Held::Passthrough)
        }
        (false, _) => match reply.whole(attempt.reply_limit()).await {
            Err(TransportError::TooLarge(_)) => Ok(Held::Passthrough),
            body => Ok(Held::Whole(body?)),
        },
    }
}

/// Keeps a stream's opening events back until real content comes.
async fn hold_opening_events(
    attempt: &Attempt,
    reply: &mut Reply,
) -> Result<EngineEvents, LegError> {
    let max_event = in_bytes(attempt.context.state.config.limits.event);
    let mut source = EngineEvents::new(max_event);
    let mut held = Vec::new();
    while held.len() < max_event {
        let events = source.next(reply).await?.ok_or(TransportError::Closed)?;
        let opening = read_opening(&mut source.reader, attempt.sequence.route(), &events);
        if opening == Some(Opening::Content) && held.is_empty() {
            return Ok(source.holding(events, true));
        }
        held.extend_from_slice(&events);
        match opening {
            None => {}
            Some(Opening::Content) => return Ok(source.holding(held.into(), true)),
            // The engine's 4xx reaches the client as the engine sent it.
            Some(Opening::Cut(Cut::Error(status), _))
                if status.is_client_error() && status != 429 =>
            {
                break;
            }
            // A failed response is an object of its own, which only makes sense inside its stream.
            Some(Opening::Cut(Cut::Error(status), _))
                if attempt.sequence.route() == Route::Responses =>
            {
                return Err(LegError::Status(
                    status,
                    Box::new(reply.take_head(held.into())),
                ));
            }
            Some(Opening::Cut(Cut::Error(status), data)) => {
                return Err(LegError::inside_200(status, &data));
            }
            Some(Opening::Cut(cut, _)) => return Err(LegError::Cut(cut)),
        }
    }
    Ok(source.holding(held.into(), false))
}

#[derive(PartialEq, Eq)]
enum Opening {
    Content,
    Cut(Cut, Vec<u8>),
}

fn read_opening(reader: &mut EventReader, route: Route, events: &[u8]) -> Option<Opening> {
    sse_events(events).find_map(|event| {
        let data = event.data()?;
        let read = reader.read(route, &data);
        let cut = read.cut.map(|cut| Opening::Cut(cut, data.to_vec()));
        cut.or(read.is_content().then_some(Opening::Content))
    })
}

async fn whole(
    attempt: &Attempt,
    mut leg: Leg,
    mut prefill: PrefillSide,
    body: Bytes,
) -> Result<WholeAnswer, Failure> {
    let (context, route) = (&attempt.context, attempt.sequence.route());
    let answer = Object::parse(body.clone());
    let read = match &answer {
        Ok(answer) => read_answer(route, answer.members()),
        Err(error) if is_cut(route, &body, *error) => {
            return Err(leg.fail(TransportError::Closed.into()));
        }
        Err(_) => Event::default(),
    };
    match read.cut {
        Some(Cut::Error(status)) => return Err(leg.fail(LegError::inside_200(status, &body))),
        Some(Cut::Aborted) => return Err(leg.fail(LegError::Cut(Cut::Aborted))),
        Some(Cut::Recomputed) | None => {}
    }
    context.state.stored.remember(
        read.response_id,
        leg.target(),
        &context.model,
        &context.meter.tenant,
    );
    let mut usage = read.counts(route);
    prefill.collected(&context.record);
    leg.served(usage);
    if usage.cached > Some(0) {
        Box::pin(prefill.catch_up()).await;
    }
    prefill.let_finish(&context.state);

    usage.cached = prefill.result.cached(usage.cached);
    let is_recomputed = read.cut.is_some();
    let amended = for_client(prefill.result.details.as_mut(), &read, &body);
    Ok(WholeAnswer {
        body: amended.map_or(body, Bytes::from),
        usage,
        is_recomputed,
    })
}

/// A body that ends with its connection has no other sign of having been cut.
fn is_cut(route: Route, body: &[u8], error: JsonError) -> bool {
    match body.trim_ascii() {
        [] => !matches!(route, Route::OneLeg(..)),
        [b'{', .., b'}'] | [b'[', .., b']'] => matches!(error, JsonError::Truncated(_)),
        [first, ..] => matches!(first, b'{' | b'['),
    }
}

/// The answer when P has finished the request alone.
fn from_prefill(
    attempt: &Attempt,
    mut leg: Leg,
    watch: SilenceWatch,
    mut reply: Reply,
    body: Bytes,
    usage: Usage,
) -> Result<Answer, Failure> {
    let mut head = reply.take_head(());
    if !attempt.sequence.is_streamed() {
        leg.served(usage);
        return Ok(head.map(|()| {
            Content::Whole(WholeAnswer {
                body,
                usage,
                is_recomputed: false,
            })
        }));
    }
    let events = synthetic::answer_as_events(&attempt.sequence, &body);
    let events = events.ok_or_else(|| {
        leg.fail(LegError::Unusable(
            "its answer cannot be retold as a stream",
        ))
    })?;
    head.headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    let source = EngineEvents::new(usize::MAX).holding(events.into(), true);
    Ok(head.map(|()| {
        Content::Events(EngineStream::new(
            attempt,
            reply,
            source,
            leg,
            watch,
            PrefillSide::default(),
        ))
    }))
}
