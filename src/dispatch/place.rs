//! Step 2: asks the scheduler for endpoints, and waits in its queue if none has room.

use std::time::Duration;

use tokio::time::timeout;

use super::{clock::now, context::RequestContext, failure::Failure, wake};
use crate::{
    fleet::{EndpointKey, Role, State, Suspects, Target},
    protocol::{Protocol, Route, Sequence, Task, kv_events::SessionIds},
    schedule::{Admission, Demand, Origin, Placement, Prompt, Refusal, Shape},
};

/// Where a sequence may go. Failures narrow it.
#[derive(Clone)]
pub struct Constraints {
    pub shape: Shape,
    /// A hard filter on every leg.
    pub only: Option<fn(&Target) -> bool>,
    /// Endpoints that are used only if there is no other.
    pub avoid: Vec<EndpointKey>,
    pub failed_handoffs: Vec<Suspects>,
    /// Set once the sequence continues an answer.
    pub origin: Option<Origin>,
    /// Replaces `queue.max_wait`, if it is shorter.
    pub longest_wait: Option<Duration>,
    /// Whether it waits for a pool to start engines. It does not if another model could serve it.
    pub may_wake: bool,
    min_context: u32,
}

impl Constraints {
    pub fn new(route: Route, shape: Shape) -> Self {
        let only: Option<fn(&Target) -> bool> = match route {
            Route::Generate | Route::OneLeg(_, Task::DescribeModel) => {
                Some(|target| target.dialect().serves_sglang_routes())
            }
            Route::Tokens => Some(|target| target.dialect().serves_tokens()),
            Route::Messages => Some(|target| {
                target.role == Role::Hybrid
                    || target.protocol.is_none_or(Protocol::carries_messages)
            }),
            _ => None,
        };
        Self {
            shape,
            only,
            avoid: Vec::new(),
            failed_handoffs: Vec::new(),
            origin: None,
            longest_wait: None,
            may_wake: true,
            min_context: 0,
        }
    }

    /// After an engine of this `role` and context `length` has refused the request: whether it
    /// could have been too long, and an engine with a longer context could take that one's place.
    pub fn require_longer_context(
        &mut self,
        context: &RequestContext,
        sequence: &Sequence,
        prompt: &Prompt,
        role: Role,
        length: u32,
    ) -> bool {
        // No text has more tokens than bytes, but media may.
        let prompt_at_most = sequence.size().max(prompt.tokens() as usize * 4);
        let at_most = prompt_at_most.saturating_add(sequence.max_output().unwrap_or(1) as usize);
        if at_most <= length as usize || self.min_context > length {
            return false;
        }
        self.min_context = length.saturating_add(1);
        context.state.scheduler.read(|registry| {
            let active = registry
                .endpoints()
                .filter(|endpoint| endpoint.state() == State::Active);
            active.map(|endpoint| endpoint.target()).any(|other| {
                other.context_length > Some(length)
                    && (other.role == role || [other.role, role].contains(&Role::Hybrid))
                    && other.serves(&context.model)
            })
        })
    }

    pub fn demand(&self, context: &RequestContext, prompt: Prompt) -> Demand {
        Demand {
            tenant: context.meter.tenant.share.clone(),
            priority: context.options.priority,
            shape: self.shape,
            only: self.only,
            avoid: self.avoid.clone(),
            failed_handoffs: self.failed_handoffs.clone(),
            origin: self.origin.clone(),
            min_context: self.min_context,
            ..Demand::new(context.model.clone(), prompt, context.arrived)
        }
    }
}

/// Returns a lease for each leg. If the model has lost its engines, it waits once for a pool's new ones.
pub async fn place(
    context: &RequestContext,
    constraints: &Constraints,
    sequence: &Sequence,
    prompt: &Prompt,
) -> Result<Placement, Failure> {
    let mut may_wake = constraints.may_wake || constraints.origin.is_some();
    loop {
        match submit(context, constraints, sequence, prompt).await? {
            Err(Refusal::Asleep) if std::mem::take(&mut may_wake) => {
                let (state, longest) = (&context.state, constraints.longest_wait);
                let limit = longest.unwrap_or(state.config.timeouts.first_token);
                Box::pin(wake::wait(&state.scheduler, &context.model, limit)).await?;
            }
            placed => {
                return placed
                    .map_err(|refusal| explain(refusal, constraints.shape, sequence.route()));
            }
        }
    }
}

async fn submit(
    context: &RequestContext,
    constraints: &Constraints,
    sequence: &Sequence,
    prompt: &Prompt,
) -> Result<Result<Placement, Refusal>, Failure> {
    let scheduler = &context.state.scheduler;
    let demand = Demand {
        max_output: sequence.max_output(),
        session: context.options.session,
        session_ids: SessionIds::of(sequence, context.options.engine_session),
        pins: context.options.pins.clone(),
        streaming: sequence.is_streamed(),
        ..constraints.demand(context, prompt.clone())
    };
    Ok(match scheduler.submit(demand) {
        Ok(Admission::Placed(placement)) => Ok(placement),
        Ok(Admission::Queued(mut ticket)) => {
            context.record.queued(now());
            let limit = constraints.longest_wait.unwrap_or(Duration::MAX);
            let limit = limit.min(scheduler.queue_max_wait());
            timeout(limit, &mut ticket).await.map_err(|_| {
                let limit = humantime::format_duration(limit);
                let message = format!("no engine had room within {limit}");
                Failure::too_busy("queue_timeout", message).retry_after(ticket.retry_after())
            })?
        }
        Err(refusal) => Err(refusal),
    })
}

fn explain(refusal: Refusal, shape: Shape, route: Route) -> Failure {
    let message = match (refusal, shape) {
        (Refusal::Unsuitable, Shape::Alone) => "this request cannot be split between prefill and decode, and no engine here serves whole requests: add a hybrid instance".to_owned(),
        (Refusal::Unsuitable, Shape::Any | Shape::OneLeg) => format!("no engine of this model serves {}", route.path()),
        _ => return refusal.into(),
    };
    Failure {
        message,
        ..refusal.into()
    }
}
