//! Sends a job's answer: whole, as a stream of events, or in the background.

use std::io;

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use http::header::CONTENT_TYPE;
use tokio::sync::mpsc;

use super::{ask::Api, failure::Halt, job::Job, observe::Visit};
use crate::protocol::Engine;

/// `None` breaks the connection.
type Events = mpsc::Sender<Option<String>>;

pub(super) async fn deliver(admitted: Result<Job, Halt>, visit: Visit) -> Result<Response, Halt> {
    let reply = match admitted {
        Ok(job) if job.answer.ask.stream => return stream(job, visit).await,
        Ok(job)
            if job.answer.ask.api == Api::Responses
                && job.answer.ask.body["background"] == true =>
        {
            job.store();
            let queued = job.answer.whole();
            job.process.clone().spawn(job.complete());
            Ok(queued)
        }
        Ok(job) => job.complete().await,
        Err(halt) => Err(halt),
    };
    visit.end();
    Ok(Json(reply?).into_response())
}

async fn stream(mut job: Job, visit: Visit) -> Result<Response, Halt> {
    // SGLang holds these two routes' status until the first chunk. Everyone else says 200 at once.
    let prefilled = job.answer.engine == Engine::Sglang
        && matches!(job.answer.ask.api, Api::Chat | Api::Completions);
    if prefilled && let Err(halt) = job.prefill().await {
        visit.end();
        return Err(halt);
    }
    let (events, receiver) = mpsc::channel(1);
    job.process.clone().spawn(async move {
        let outcome = tokio::select! {
            biased;
            () = events.closed() => return,
            outcome = generate(&mut job, prefilled, &events) => outcome,
        };
        let (last, breaks) = match outcome {
            Ok(()) => (job.answer.closing(), false),
            Err(Halt::Failed(failure)) => match job.answer.failure(&failure) {
                Some(event) => (event, false),
                None => (String::new(), true),
            },
            Err(Halt::Reset) => (String::new(), true),
            Err(Halt::CutEvent) => (r#"data: {"id":"cut in the mid"#.to_owned(), true),
            Err(Halt::EndEarly | Halt::Recomputed) => (String::new(), false),
        };
        drop(job);
        visit.end();
        send(&events, last).await;
        if breaks {
            events.send(None).await.ok();
        }
    });
    let body = stream::unfold(receiver, |mut receiver| async {
        let event = receiver.recv().await?;
        if event.is_none() {
            // Lets the server flush what came before.
            tokio::task::yield_now().await;
        }
        let broken = || io::Error::from(io::ErrorKind::ConnectionAborted);
        Some((event.ok_or_else(broken), receiver))
    });
    let content_type = [(CONTENT_TYPE, "text/event-stream; charset=utf-8")];
    Ok((content_type, Body::from_stream(body)).into_response())
}

async fn generate(job: &mut Job, prefilled: bool, events: &Events) -> Result<(), Halt> {
    send(events, job.answer.opening()).await;
    if !prefilled {
        job.prefill().await?;
    }
    loop {
        let deltas = job.decode().await?;
        if deltas.is_empty() {
            job.store();
            return Ok(());
        }
        for (index, text) in deltas {
            send(events, job.answer.delta(index, &text)).await;
        }
    }
}

async fn send(events: &Events, text: String) {
    if !text.is_empty() {
        events.send(Some(text)).await.ok();
    }
}
