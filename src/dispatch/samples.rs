//! Runs the sequences of one request side by side, and merges their answers.

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use http::{Response, StatusCode};

use super::{
    answer::{Answer, Content, Whole},
    course::Course,
    failure::{Failure, Fault},
    relay::{Batch, Events, Relay},
    serve::answer,
};
use crate::protocol::{Route, Samples, Sequence, merge::Merger, synthetic::error_event};

fn unmergeable() -> Failure {
    let message = "an engine's answer cannot be merged with the others: it is too large, or not of the kind asked for";
    Failure::new(
        Fault::Baton,
        StatusCode::BAD_GATEWAY,
        "unmergeable_answer",
        message,
    )
}

fn merger(course: &Course, samples: &Samples) -> Merger {
    Merger::new(
        course.job.route,
        samples.sequences.len(),
        samples.per_prompt,
    )
}

/// The first failure fails the request, and cancels the other sequences.
pub async fn whole(course: &mut Course, samples: Samples) -> Result<Answer, Failure> {
    let mut merger = merger(course, &samples);
    let mut bodies = vec![Bytes::new(); samples.sequences.len()];
    let mut running: FuturesUnordered<_> = samples
        .sequences
        .into_iter()
        .enumerate()
        .map(|(index, sequence)| open(index, course.clone(), sequence))
        .collect();
    let mut head = Response::new(());
    while let Some(Opened {
        index,
        course: own,
        answer,
        ..
    }) = running.next().await
    {
        course.served_by.add_all(&own.served_by);
        let (parts, Content::Whole(whole)) = answer?.into_parts() else {
            return Err(unmergeable());
        };
        (head, bodies[index]) = (Response::from_parts(parts, ()), whole.body);
    }
    let body = merger.whole(bodies).ok_or_else(unmergeable)?;
    Ok(head.map(|()| {
        Content::Whole(Whole {
            body,
            usage: merger.usage(),
            is_recomputed: false,
        })
    }))
}

/// The response begins with the first sequence that has content. Waiting for all could wait for
/// ever, since the others may be queued behind its lease.
pub async fn stream(course: &mut Course, samples: Samples) -> Result<Response<Merged>, Failure> {
    let mut merged = Merged {
        route: course.job.route,
        merger: merger(course, &samples),
        steps: FuturesUnordered::new(),
    };
    for (index, sequence) in samples.sequences.into_iter().enumerate() {
        let opening = open(index, course.clone(), sequence);
        merged
            .steps
            .push(Box::pin(async { Step::Opened(Box::new(opening.await)) }));
    }
    let Some(Step::Opened(first)) = merged.steps.next().await else {
        return Err(unmergeable());
    };
    course.served_by = first.course.served_by.clone();
    let head = merged.begin(*first)?;
    Ok(head.map(|()| merged))
}

struct Opened {
    index: usize,
    course: Course,
    sequence: Sequence,
    answer: Result<Answer, Failure>,
}

async fn open(index: usize, mut course: Course, sequence: Sequence) -> Opened {
    let answer = answer(&mut course, &sequence).await;
    Opened {
        index,
        course,
        sequence,
        answer,
    }
}

enum Step {
    Opened(Box<Opened>),
    Read(usize, Box<Relay>, Batch),
    Closed,
}

pub struct Merged {
    route: Route,
    merger: Merger,
    /// The next step of each sequence that has not ended.
    steps: FuturesUnordered<BoxFuture<'static, Step>>,
}

impl Merged {
    fn begin(&mut self, opened: Opened) -> Result<Response<()>, Failure> {
        let (parts, Content::Events(upstream)) = opened.answer?.into_parts() else {
            return Err(unmergeable());
        };
        self.read(
            opened.index,
            Box::new(Relay::new(opened.course, &opened.sequence, upstream, false)),
        );
        Ok(Response::from_parts(parts, ()))
    }

    fn read(&mut self, index: usize, mut relay: Box<Relay>) {
        self.steps.push(Box::pin(async move {
            let batch = relay.next().await;
            Step::Read(index, relay, batch)
        }));
    }

    fn fail(&mut self, events: Vec<u8>, failure: Failure) -> Batch {
        self.steps.clear();
        Batch {
            events: events.into(),
            ending: Some(Err(failure)),
        }
    }
}

impl Events for Merged {
    async fn next(&mut self) -> Batch {
        while let Some(step) = self.steps.next().await {
            match step {
                Step::Opened(opened) => {
                    if let Err(failure) = self.begin(*opened) {
                        return self.fail(error_event(self.route, failure.body()), failure);
                    }
                }
                Step::Read(index, mut relay, batch) => {
                    let events = self.merger.events(index, &batch.events);
                    match batch.ending {
                        None => self.read(index, relay),
                        Some(Ok(_)) => self.steps.push(Box::pin(async move {
                            relay.trailing().await;
                            Step::Closed
                        })),
                        Some(Err(failure)) => return self.fail(events, failure),
                    }
                    if !events.is_empty() {
                        return Batch {
                            events: events.into(),
                            ending: None,
                        };
                    }
                }
                Step::Closed => {}
            }
        }
        Batch {
            events: self.merger.end().into(),
            ending: Some(Ok(self.merger.usage())),
        }
    }
}
