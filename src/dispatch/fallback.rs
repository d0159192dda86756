//! Gives an alias's request to another of its models, when the first has lost its engines under it.
//!
//! A model that answers with errors keeps its requests: showing those is what a canary is for.

use std::sync::Arc;

use super::{
    context::RequestContext,
    failure::{Failure, Fault, Symptom},
    read::{ParsedRequest, alias::AliasUse, split},
};
use crate::{
    protocol::Sequence,
    schedule::{ModelOffer, Shape},
};

pub struct Fallback {
    alias: AliasUse,
    context: Arc<RequestContext>,
    shape: Shape,
    sequence: Sequence,
}

impl Fallback {
    /// `None` unless the request names an alias that has another model, and may go to any engine.
    pub fn prepare(request: &mut ParsedRequest) -> Option<Box<Self>> {
        let (alias, shape) = request.alias.take()?;
        let fallback = Box::new(Self {
            alias,
            context: request.context.clone(),
            shape,
            sequence: request.sequence.clone(),
        });
        let is_free = request.context.options.pins.is_empty() && !matches!(shape, Shape::At(_));
        fallback.other_model().filter(|_| is_free)?;
        request.constraints.may_wake = false;
        Some(fallback)
    }

    fn other_model(&self) -> Option<ModelOffer> {
        let (scheduler, first) = (&self.context.state.scheduler, &self.context.model);
        scheduler.other_alias_target(&self.alias.alias, self.alias.conversation, first)
    }

    pub fn after(self, failure: &Failure) -> Option<ParsedRequest> {
        let (first, state) = (&*self.context, &self.context.state);
        let has_lost_its_engines = match failure.fault {
            Fault::Engine(_, Symptom::Unreachable) => true,
            Fault::Engine(..) | Fault::Capacity => {
                state.scheduler.model(Some(&first.model)).is_err()
            }
            _ => false,
        };
        let model = self.other_model().filter(|_| has_lost_its_engines)?;
        let sequence = self.sequence.for_model(&model.name);
        let (constraints, samples) =
            split(state, &sequence, self.shape, &first.options, &model).ok()?;

        first.record.fell_back(failure.code, &model.name);
        first.meter.split_again(samples.as_ref());
        let mut context = first.for_model(model);
        context.keeps_token_ids &= samples.is_none();
        Some(ParsedRequest {
            context: Arc::new(context),
            constraints,
            sequence,
            samples,
            body_share: None,
            alias: None,
        })
    }
}
