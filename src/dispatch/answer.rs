//! Calls the engine that answers, and waits until its reply has proved good. Until then the
//! client has seen nothing, so any failure can still be retried.

use std::pin::pin;

use bytes::Bytes;
use http::{HeaderValue, Response, header};
use tokio::time::{Instant, timeout_at};

use super::{
    Reply, TransportError, after,
    attempt::Attempt,
    config::in_bytes,
    failure::Failure,
    leg::{Cause, Leg, Phase},
    prefill::{Prefill, error_under_ok},
    upstream::{EventSource, Upstream},
};
use crate::{
    protocol::{Call, Cut, Event, EventReader, Route, Usage, read_answer, synthetic},
    wire::{JsonError, Object, sse_events},
};

const EVENT_STREAM: &str = "text/event-stream";

pub type Answer = Response<Content>;

pub enum Content {
    Whole(Whole),
    Events(Box<Upstream>),
    /// Too large to hold, or of a kind that Baton does not read. It is passed on as it comes.
    Unread(Box<(Reply, Leg)>),
}

pub struct Whole {
    pub body: Bytes,
    pub usage: Usage,
    /// D was preempted, and the answer must be continued.
    pub is_recomputed: bool,
}

enum Begun {
    Whole(Bytes),
    Events(EventSource),
    Unread,
}

pub async fn open(
    attempt: &Attempt,
    mut leg: Leg,
    call: Call,
    mut prefill: Prefill,
    on_sent: impl FnOnce(),
) -> Result<Answer, Failure> {
    let is_streamed = attempt.sequence.is_streamed();
    let outgoing = leg.outgoing(call);
    let exchange = async {
        let mut reply = attempt.send(outgoing, on_sent).await?;
        let begun = begin(attempt, &mut reply, is_streamed).await?;
        Ok((reply, begun))
    };
    let phase = if is_streamed {
        Phase::FirstToken
    } else {
        Phase::Answer
    };
    let exchanged = prefill
        .beside(pin!(attempt.within(phase, pin!(exchange))))
        .await?;
    let (mut reply, begun) = exchanged.map_err(|cause| leg.fail(cause))?;
    if prefill.is_awaited {
        prefill.finished().await?;
    }
    let head = reply.take_head(());
    let content = match begun {
        Begun::Whole(body) => Content::Whole(whole(attempt, leg, prefill, body).await?),
        Begun::Events(source) => Content::Events(Box::new(Upstream::new(
            attempt, reply, source, leg, prefill,
        ))),
        Begun::Unread => {
            prefill.collected(&attempt.job.record);
            prefill.let_finish(&attempt.job.shared);
            leg.prefilled(Usage::default());
            Content::Unread(Box::new((reply, leg)))
        }
    };
    Ok(head.map(|()| content))
}

async fn begin(attempt: &Attempt, reply: &mut Reply, is_streamed: bool) -> Result<Begun, Cause> {
    let content_type = reply
        .headers
        .get(header::CONTENT_TYPE)
        .map(HeaderValue::as_bytes);
    let names_events = |kind: &[u8]| {
        kind.get(..EVENT_STREAM.len())
            .is_some_and(|kind| kind.eq_ignore_ascii_case(EVENT_STREAM.as_bytes()))
    };
    match (
        content_type.map_or(is_streamed, names_events),
        attempt.job.route,
    ) {
        (true, Route::OneLeg(_)) => Ok(Begun::Unread),
        (true, _) => hold(attempt, reply).await.map(Begun::Events),
        (false, _) => match reply.whole(attempt.reply_limit()).await {
            Err(TransportError::TooLarge(_)) => Ok(Begun::Unread),
            body => Ok(Begun::Whole(body?)),
        },
    }
}

/// Keeps a stream's opening events back until real content comes, or the wait has been too long.
async fn hold(attempt: &Attempt, reply: &mut Reply) -> Result<EventSource, Cause> {
    let config = &attempt.job.shared.config;
    let max_event = in_bytes(config.limits.event);
    let mut source = EventSource::new(max_event);
    let until = after(Instant::now(), config.timeouts.hold);
    let mut held = Vec::new();
    while held.len() < max_event
        && let Ok(events) = timeout_at(until, source.next(reply)).await
    {
        let events = events?.ok_or(TransportError::Closed)?;
        let opening = read_opening(&mut source.reader, attempt.job.route, &events);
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
            Some(Opening::Cut(Cut::Error(status), _)) if attempt.job.route == Route::Responses => {
                return Err(Cause::Refused(
                    status,
                    Box::new(reply.take_head(held.into())),
                ));
            }
            Some(Opening::Cut(Cut::Error(status), data)) => {
                return Err(error_under_ok(status, &data));
            }
            Some(Opening::Cut(cut, _)) => return Err(Cause::Cut(cut)),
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
    mut prefill: Prefill,
    body: Bytes,
) -> Result<Whole, Failure> {
    let job = &attempt.job;
    let answer = Object::parse(body.clone());
    let read = match &answer {
        Ok(answer) => read_answer(job.route, answer.members()),
        Err(error) if is_cut(job.route, &body, *error) => {
            return Err(leg.fail(TransportError::Closed.into()));
        }
        Err(_) => Event::default(),
    };
    match read.cut {
        Some(Cut::Error(status)) => return Err(leg.fail(error_under_ok(status, &body))),
        Some(Cut::Aborted) => return Err(leg.fail(Cause::Cut(Cut::Aborted))),
        Some(Cut::Recomputed) | None => {}
    }
    job.shared
        .stored
        .remember(read.response_id, leg.target(), &job.model);
    let mut usage = read.counts(job.route);
    prefill.collected(&job.record);
    leg.served(usage);
    if usage.cached > Some(0) {
        Box::pin(prefill.catch_up()).await;
    }
    prefill.let_finish(&job.shared);

    usage.cached = prefill.known.usage.cached.or(usage.cached);
    let is_recomputed = read.cut.is_some();
    let amended = prefill
        .known
        .details
        .and_then(|mut details| details.apply(&read, &body));
    Ok(Whole {
        body: amended.map_or(body, Bytes::from),
        usage,
        is_recomputed,
    })
}

/// A body that ends with its connection has no other sign of having been cut.
fn is_cut(route: Route, body: &[u8], error: JsonError) -> bool {
    match body.trim_ascii() {
        [] => !matches!(route, Route::OneLeg(_)),
        [b'{', .., b'}'] | [b'[', .., b']'] => matches!(error, JsonError::Truncated(_)),
        [first, ..] => matches!(first, b'{' | b'['),
    }
}

/// The answer when P has finished the request alone.
pub fn from_prefill(
    attempt: &Attempt,
    mut leg: Leg,
    mut reply: Reply,
    body: Bytes,
    usage: Usage,
) -> Result<Answer, Failure> {
    let mut head = reply.take_head(());
    if !attempt.sequence.is_streamed() {
        leg.served(usage);
        return Ok(head.map(|()| {
            Content::Whole(Whole {
                body,
                usage,
                is_recomputed: false,
            })
        }));
    }
    let events = synthetic::answer_as_events(&attempt.sequence, &body);
    let events = events
        .ok_or_else(|| leg.fail(Cause::Unusable("its answer cannot be retold as a stream")))?;
    head.headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    let source = EventSource::new(usize::MAX).holding(events.into(), true);
    Ok(head.map(|()| {
        Content::Events(Box::new(Upstream::new(
            attempt,
            reply,
            source,
            leg,
            Prefill::default(),
        )))
    }))
}
