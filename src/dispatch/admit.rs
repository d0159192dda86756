//! Reads a request and decides what kind of place it needs. A mistaken one ends here, before any
//! engine is called.

use std::{borrow::Cow, sync::Arc, time::Instant};

use http::{StatusCode, request::Parts};
use hyper::body::Incoming;

use super::{
    Dispatcher,
    course::Course,
    failure::{Failure, Fault},
    headers::Wishes,
    job::Job,
    stored::Holder,
};
use crate::{
    fleet::{Role, Target},
    protocol::{Engine, Protocol, Request, Route, Samples, Sequence},
    schedule::{ModelOffer, Refusal, Shape},
    telemetry::Record,
    wire::Json,
};

/// What a client asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    Infer(Route),
    /// Reads, cancels or deletes the stored Responses answer with this id.
    Stored(String),
}

impl Operation {
    pub(super) fn route(&self) -> Route {
        match self {
            Self::Infer(route) => *route,
            Self::Stored(_) => Route::OneLeg("/v1/responses/{id}"),
        }
    }
}

pub struct Admitted {
    pub course: Course,
    pub sequence: Sequence,
    /// Set if the request must be fanned out.
    pub samples: Option<Samples>,
}

impl Dispatcher {
    pub(super) async fn admit(
        &self,
        operation: Operation,
        head: Parts,
        body: Incoming,
        record: &Record,
        arrived: Instant,
    ) -> Result<Admitted, Failure> {
        let (shared, route) = (&self.0, operation.route());
        let wishes = Wishes::read(&head.headers, shared)?;
        let path = match head
            .uri
            .path_and_query()
            .filter(|written| *written != route.path())
        {
            Some(written) => Cow::Owned(written.to_string()),
            None => Cow::Borrowed(route.path()),
        };
        let method = head.method.clone();
        drop(head);

        let (sequence, offer, shape) = match operation {
            Operation::Infer(_) => {
                let body = shared.uploads.read(body).await?;
                let sequence =
                    Sequence::from(Request::parse(route, body, shared.config.limits.nesting)?);
                let offer = self.offer(&sequence, record)?;
                let shape = self.shape(&sequence)?;
                (sequence, offer, shape)
            }
            Operation::Stored(id) => {
                let unknown = |why| {
                    Failure::new(
                        Fault::Client,
                        StatusCode::NOT_FOUND,
                        "response_not_found",
                        why,
                    )
                };
                let holder = self.holder(&id).map_err(unknown)?;
                record.identify(&holder.model, false);
                let offer = ModelOffer {
                    name: holder.model,
                    hands_off: false,
                    has_encoder: false,
                };
                (
                    Request::empty(route)?.into(),
                    offer,
                    Shape::At(holder.endpoint),
                )
            }
        };
        // A hybrid takes several sequences as they are. Only a hand-off cannot.
        let may_hand_off = shape == Shape::Any && wishes.pins.hybrid.is_none();
        let (shape, samples) = match Samples::of(&sequence, shared.config.limits.sequences) {
            Ok(None) => (shape, None),
            samples if may_hand_off && offer.hands_off => (shape, samples?),
            _ if may_hand_off => (Shape::Alone, None),
            _ => (shape, None),
        };
        let (shared, record) = (shared.clone(), record.clone());
        let ModelOffer {
            name: model,
            has_encoder,
            ..
        } = offer;
        let job = Arc::new(Job {
            shared,
            record,
            route,
            method,
            path,
            wishes,
            model,
            has_encoder,
            arrived,
        });
        Ok(Admitted {
            course: Course::new(job, shape, engines_with(route)),
            sequence,
            samples,
        })
    }

    fn offer(&self, sequence: &Sequence, record: &Record) -> Result<ModelOffer, Refusal> {
        let named = sequence
            .get("model")
            .and_then(Json::as_str)
            .filter(|model| !model.is_empty());
        let offer = self.0.scheduler.model(named.as_deref());
        match (&offer, &named) {
            (Ok(offer), _) => record.identify(&offer.name, sequence.is_streamed()),
            // The model is a known one, and its outage belongs in its own figures.
            (Err(Refusal::NotRunnable(_)), Some(model)) => {
                record.identify(&Arc::from(&**model), sequence.is_streamed())
            }
            (Err(_), _) => {}
        }
        offer
    }

    fn shape(&self, sequence: &Sequence) -> Result<Shape, Failure> {
        const PREVIOUS: &str = "previous_response_id";
        match (
            sequence.route(),
            sequence.get(PREVIOUS).and_then(Json::as_str),
        ) {
            (Route::OneLeg(_), _) => Ok(Shape::OneLeg),
            (Route::Responses, Some(previous)) => {
                let unusable =
                    |why| Failure::bad_request("previous_response_not_found", why).about(PREVIOUS);
                let holder = self.holder(&previous).map_err(unusable)?;
                if !holder.serves_alone {
                    return Err(unusable(
                        "that response is stored on a decode engine which cannot prefill, and a prefill engine cannot see it: send the whole conversation as input",
                    ));
                }
                Ok(Shape::At(holder.endpoint))
            }
            _ if sequence.must_run_alone() => Ok(Shape::Alone),
            _ => Ok(Shape::Any),
        }
    }

    fn holder(&self, response_id: &str) -> Result<Holder, &'static str> {
        let holder = self.0.stored.holder(response_id);
        let holder = holder.ok_or("no instance is known to hold that response: it did not pass through this router, or has been forgotten")?;
        let is_registered = self
            .0
            .scheduler
            .read(|registry| registry.endpoint(holder.endpoint).is_some());
        is_registered
            .then_some(holder)
            .ok_or("the instance that held that response has left the fleet")
    }
}

/// Which endpoints can serve a route that not every engine has.
fn engines_with(route: Route) -> Option<fn(&Target) -> bool> {
    match route {
        Route::Generate => {
            Some(|target| matches!(target.dialect(), Engine::Sglang | Engine::Unknown))
        }
        Route::Messages => {
            Some(|target| target.role == Role::Hybrid || target.protocol != Some(Protocol::Trtllm))
        }
        _ => None,
    }
}
