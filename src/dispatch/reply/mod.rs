//! Steps 4 and 5: holds an engine's reply until it has proved good, and relays it to the client.

pub mod answer;
pub mod body;
pub mod counts;
mod first_stream;
pub mod headers;
pub mod hold;
mod keep_alive;
mod relay;
pub mod respond;
mod resume;
mod samples;
mod source;
mod stream;

use std::{future::poll_fn, task::Poll};

use http::{HeaderValue, Response, header};
use tokio::time::sleep_until;

use self::{
    answer::Content,
    body::EVENT_STREAM,
    relay::Relay,
    source::{Begun, EventFeed, Source},
};
use super::{clock::after, fallback::Fallback, read::ParsedRequest, retry::Retries};
use crate::protocol::Route;

/// Runs the request until there is something for the client. A stream that is slow to start gets its
/// 200 anyway, `timeouts.hold` after an engine was first called, so that no gateway cuts it.
pub async fn begin_response(request: ParsedRequest) -> Begun {
    let context = request.context.clone();
    let is_event_stream =
        request.sequence.is_streamed() && !matches!(context.route, Route::OneLeg(..));
    let mut attempts = Box::pin(run_request(request));
    let hold_expires = async {
        // No wake-up is needed: it is `attempts` that sets this, and they are polled first.
        let called = poll_fn(|_| {
            context
                .first_call
                .lock()
                .as_ref()
                .map_or(Poll::Pending, |(at, _)| Poll::Ready(*at))
        });
        sleep_until(after(called.await, context.state.config.timeouts.hold)).await;
    };
    tokio::select! {
        biased;
        begun = &mut attempts => return begun,
        () = hold_expires, if is_event_stream => {}
    }
    let mut response = Response::new(Source::Events(EventFeed::Awaited(attempts)));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    let served_by = context
        .first_call
        .lock()
        .take()
        .map(|(_, served_by)| served_by);
    Begun {
        response: Ok(response),
        served_by: served_by.unwrap_or_default(),
    }
}

/// The body counts against its tenant until this returns. If it is kept after that, it gives way.
async fn run_request(mut request: ParsedRequest) -> Begun {
    let _body_share = request.body_share.take();
    let fallback = Fallback::prepare(&mut request);
    let begun = run_sequences(request).await;
    let failed = fallback.zip(begun.response.as_ref().err());
    match failed.and_then(|(fallback, why)| fallback.after(why)) {
        Some(request) => Box::pin(run_sequences(request)).await,
        None => begun,
    }
}

async fn run_sequences(request: ParsedRequest) -> Begun {
    let (sequence, samples) = (request.sequence, request.samples);
    let mut retries = Retries::new(request.context, request.constraints);
    let response = match samples {
        None => resume::recomputed::answer_sequence(&mut retries, &sequence)
            .await
            .map(|answer| {
                answer.map(|content| match content {
                    Content::Whole(whole) => Source::Whole(whole),
                    Content::Events(stream) => {
                        let relay = Relay::new(retries.clone(), &sequence, stream, true);
                        Source::Events(EventFeed::Relay(Box::new(relay)))
                    }
                    Content::Passthrough(reply) => Source::Passthrough(reply),
                })
            }),
        Some(samples) if sequence.is_streamed() => Box::pin(samples::stream(&mut retries, samples))
            .await
            .map(|response| {
                response.map(|merged| Source::Events(EventFeed::Merged(Box::new(merged))))
            }),
        Some(samples) => Box::pin(samples::whole(&mut retries, samples))
            .await
            .map(|response| response.map(Source::Whole)),
    };
    Begun {
        response,
        served_by: retries.served_by,
    }
}
