//! Gives an alias's request to another of its models, when the first has lost its engines under it.
//!
//! A model that answers with errors keeps its requests: showing those is what a canary is for.

use std::sync::Arc;

use super::{
    context::RequestContext,
    failure::{Failure, Fault, Symptom},
    read::{ParsedRequest, alias::AliasUse, constraints_for},
};
use crate::{
    protocol::{Samples, Sequence},
    schedule::Shape,
};

pub struct Fallback {
    alias: AliasUse,
    context: Arc<RequestContext>,
    shape: Shape,
    sequence: Sequence,
    samples: Option<Samples>,
}

impl Fallback {
    /// `None` unless the request names an alias, and may go to any engine.
    pub fn of(request: &ParsedRequest) -> Option<Box<Self>> {
        let (alias, shape) = (request.alias.clone()?, request.constraints.shape);
        let is_free = request.context.options.pins.is_empty() && !matches!(shape, Shape::At(_));
        is_free.then(|| {
            Box::new(Self {
                alias,
                context: request.context.clone(),
                shape,
                sequence: request.sequence.clone(),
                samples: request.samples.clone(),
            })
        })
    }

    pub fn after(mut self, failure: &Failure) -> Option<ParsedRequest> {
        let (
            first,
            AliasUse {
                alias,
                conversation,
            },
        ) = (&*self.context, &self.alias);
        let scheduler = &first.state.scheduler;
        let has_lost_its_engines = match failure.fault {
            Fault::Engine(_, Symptom::Unreachable) => true,
            Fault::Engine(..) | Fault::Capacity => scheduler.model(Some(&first.model)).is_err(),
            _ => false,
        };
        let next = scheduler.alias_target(alias, *conversation, Some(&first.model));
        let next = next.ok().filter(|_| has_lost_its_engines)?;
        let model = scheduler.model(Some(&next)).ok()?;

        first.record.fell_back(failure.code, &next);
        for sample in self.samples.iter_mut().flat_map(|all| &mut all.sequences) {
            *sample = sample.for_model(&next);
        }
        Some(ParsedRequest {
            constraints: constraints_for(scheduler, first.route, self.shape, &next),
            sequence: self.sequence.for_model(&next),
            samples: self.samples,
            body_share: None,
            alias: None,
            context: Arc::new(first.for_model(model)),
        })
    }
}
