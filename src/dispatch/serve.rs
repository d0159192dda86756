//! A request from its head to the start of its response.

use std::{pin::pin, time::Instant};

use http::{HeaderValue, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;

use super::{
    Dispatcher, ReplyBody,
    admit::{Admitted, Operation},
    answer::{Answer, Content},
    course::Course,
    error_response,
    failure::{Failure, Fault},
    headers::{BATON_REQUEST_ID, REQUEST_ID, TRACEPARENT, clean_reply, request_name},
    job::conclude,
    now,
    owner::Owner,
    relay::Relay,
    respond, resume,
    samples::{self, Merged},
};
use crate::{
    protocol::{Route, Sequence},
    telemetry::{Arrival, Record},
};

/// A response whose status can go out.
enum Settled {
    Answer(Answer),
    Merged(Box<Response<Merged>>),
}

impl Dispatcher {
    pub async fn serve(
        &self,
        operation: Operation,
        request: Request<Incoming>,
    ) -> Response<ReplyBody> {
        let (head, body) = request.into_parts();
        let (route, arrived) = (operation.route(), now());
        // Copied, so that the buffer which the head was read into can go.
        let client_id = head
            .headers
            .get(REQUEST_ID)
            .and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok());

        let mut own_id = None;
        let mut response = match self.begin(&head, route, arrived) {
            Ok(record) => {
                own_id = HeaderValue::from_str(record.id()).ok();
                let owner = Owner(record);
                let admitted = owner
                    .run(pin!(self.admit(operation, head, body, &owner.0, arrived)))
                    .await;
                match admitted.flatten() {
                    Ok(admitted) => run(admitted, owner).await,
                    Err(failure) => report(failure, &owner.0, route),
                }
            }
            Err(failure) => error_response(failure.body(), route.error_shape()),
        };
        for (name, id) in [
            (REQUEST_ID, client_id.or_else(|| own_id.clone())),
            (BATON_REQUEST_ID, own_id),
        ] {
            if let Some(id) = id {
                response.headers_mut().insert(name, id);
            }
        }
        response
    }

    fn begin(&self, head: &Parts, route: Route, at: Instant) -> Result<Record, Failure> {
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let name = request_name(&head.headers)?;
        let arrival = Arrival {
            name,
            client_id: text(REQUEST_ID),
            traceparent: text(TRACEPARENT),
            route,
            at,
        };
        self.0
            .telemetry
            .begin(arrival)
            .map_err(|taken| Failure::new(Fault::Client, StatusCode::CONFLICT, "name_taken", taken))
    }
}

async fn run(admitted: Admitted, owner: Owner) -> Response<ReplyBody> {
    let Admitted {
        mut course,
        sequence,
        samples,
    } = admitted;
    let job = course.job.clone();
    let settling = async {
        match samples {
            None => answer(&mut course, &sequence).await.map(Settled::Answer),
            Some(samples) if sequence.is_streamed() => {
                Box::pin(samples::stream(&mut course, samples))
                    .await
                    .map(|merged| Settled::Merged(Box::new(merged)))
            }
            Some(samples) => Box::pin(samples::whole(&mut course, samples))
                .await
                .map(Settled::Answer),
        }
    };
    let settled = owner.run(pin!(settling)).await;
    let mut response = match settled.flatten() {
        Ok(Settled::Answer(answer)) => deliver(answer, &course, &sequence, owner),
        Ok(Settled::Merged(merged)) => merged.map(|merged| respond::events(job, owner, merged)),
        Err(failure) => report(failure, &job.record, job.route),
    };
    clean_reply(response.headers_mut());
    course.served_by.write(response.headers_mut());
    response
}

/// One sequence's answer: complete if it is whole, and begun if it is a stream.
pub(super) async fn answer(course: &mut Course, sequence: &Sequence) -> Result<Answer, Failure> {
    match course.run(sequence).await?.into_parts() {
        (head, Content::Whole(part)) if part.is_recomputed => {
            let whole = Box::pin(resume::complete(course, sequence, part)).await?;
            Ok(Response::from_parts(head, Content::Whole(whole)))
        }
        (head, content) => Ok(Response::from_parts(head, content)),
    }
}

fn deliver(
    answer: Answer,
    course: &Course,
    sequence: &Sequence,
    owner: Owner,
) -> Response<ReplyBody> {
    let (job, status) = (course.job.clone(), answer.status());
    answer.map(|content| match content {
        Content::Whole(whole) => {
            conclude(&job.record, status, Ok(whole.usage));
            whole.body.into()
        }
        Content::Events(upstream) => respond::events(
            job,
            owner,
            Relay::new(course.clone(), sequence, upstream, true),
        ),
        Content::Unread(unread) => respond::unread(job, owner, unread.0, unread.1),
    })
}

/// An engine's own error reaches the client unchanged.
fn report(mut failure: Failure, record: &Record, route: Route) -> Response<ReplyBody> {
    let response = match failure.reply.take() {
        Some(reply) => reply.map(ReplyBody::from),
        None => error_response(failure.body(), route.error_shape()),
    };
    conclude(record, response.status(), Err(&failure));
    response
}
