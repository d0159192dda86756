//! Places a sequence and makes attempts until one gives an answer, or no more may be made.

use std::sync::Arc;

use tokio::time::{Instant, timeout};
use tower::retry::budget::Budget;

use super::{
    answer::Answer,
    attempt::{Attempt, new_nonce},
    client::Reuse,
    encode,
    failure::{Failure, Fault, Retry},
    headers::ServedBy,
    job::Job,
    now, plans,
};
use crate::{
    fleet::{EndpointKey, Target, Verdict},
    protocol::Sequence,
    schedule::{Admission, Demand, Legs, Placement, Prompt, Refusal, Shape},
    wire::Edits,
};

/// What one sequence has been through. It lasts through a resume, so that failed endpoints stay
/// avoided.
#[derive(Clone)]
pub struct Course {
    pub job: Arc<Job>,
    pub shape: Shape,
    pub only: Option<fn(&Target) -> bool>,
    /// The instances of the latest attempt.
    pub served_by: ServedBy,
    avoid: Vec<EndpointKey>,
    blamed: Vec<EndpointKey>,
    attempts_made: u32,
}

impl Course {
    pub fn new(job: Arc<Job>, shape: Shape, only: Option<fn(&Target) -> bool>) -> Self {
        Self {
            job,
            shape,
            only,
            served_by: ServedBy::default(),
            avoid: Vec::new(),
            blamed: Vec::new(),
            attempts_made: 0,
        }
    }

    pub async fn run(&mut self, sequence: &Sequence) -> Result<Answer, Failure> {
        let shared = &self.job.shared;
        shared.retry_budget.deposit();
        let prompt =
            shared
                .scheduler
                .prompt(&self.job.model, sequence.cache_salt(), &sequence.prompt());
        let mut attempts_left = shared.config.retry.attempts;
        let mut previous = None;
        loop {
            attempts_left = attempts_left.saturating_sub(1);
            self.attempts_made += 1;
            let mut attempt = Attempt {
                job: self.job.clone(),
                sequence: sequence.clone(),
                number: self.attempts_made,
                // A retry is not risked on a connection that may be stale.
                reuse: if previous.is_none() {
                    Reuse::Allowed
                } else {
                    Reuse::Never
                },
                started: Instant::now(),
                nonce: new_nonce(),
            };
            let failure = match (
                self.prepare(&mut attempt, &prompt, attempts_left == 0)
                    .await,
                previous,
            ) {
                (Ok((legs, _)), Some(busy)) if returns_to_busy(&busy, &legs) => return Err(busy),
                // What an engine did explains more than the refusal that it led to.
                (Err(refusal), Some(cause)) if refusal.fault == Fault::Capacity => {
                    return Err(cause);
                }
                (Err(failure), _) => failure,
                (Ok((legs, encoded)), _) => {
                    self.note(&legs);
                    match plans::follow(&attempt, legs, encoded).await {
                        Ok(answer) => return Ok(answer),
                        Err(failure) => failure,
                    }
                }
            };
            self.learn_from(&failure);
            // Losing the keep-alive race is survived even with retries switched off.
            let has_attempt = attempts_left > 0 || matches!(failure.fault, Fault::Stale(_));
            if !has_attempt || !self.may_retry(failure.retry) {
                return Err(failure);
            }
            self.job.record.retried(failure.code);
            previous = Some(failure);
        }
    }

    /// Tells the registry, and steers later attempts away. One request counts once against an
    /// endpoint, so that a request that no engine can serve does not eject them.
    pub fn learn_from(&mut self, failure: &Failure) {
        let verdicts = match failure.fault {
            Fault::Engine(key) => vec![(key, Some(Verdict::Failed))],
            Fault::Handoff { failed, partner } => {
                vec![
                    (failed, Some(Verdict::FailedWith(partner))),
                    (partner, Some(Verdict::PartnerFailed(failed))),
                ]
            }
            Fault::Busy(key) | Fault::Stale(key) => vec![(key, None)],
            Fault::Client | Fault::Baton | Fault::Capacity | Fault::Preempted | Fault::Operator => {
                return;
            }
        };
        for (key, verdict) in verdicts {
            self.avoid.push(key);
            if let Some(verdict) = verdict.filter(|_| !self.blamed.contains(&key)) {
                self.blamed.push(key);
                self.job
                    .shared
                    .scheduler
                    .update(|registry, now| registry.report(key, verdict, now));
            }
        }
    }

    pub fn avoided(&self) -> &[EndpointKey] {
        &self.avoid
    }

    fn may_retry(&mut self, retry: Retry) -> bool {
        match retry {
            Retry::Never => false,
            Retry::Free => true,
            Retry::Budgeted => self.job.shared.retry_budget.withdraw(),
            Retry::Alone => {
                self.shape = Shape::Alone;
                true
            }
        }
    }

    /// Runs the encode stage, then leases the legs. The attempt's deadlines start after any queueing.
    async fn prepare(
        &mut self,
        attempt: &mut Attempt,
        prompt: &Prompt,
        is_last: bool,
    ) -> Result<(Legs, Edits), Failure> {
        let mut encoded = Edits::default();
        if encode::is_wanted(attempt) {
            self.served_by = ServedBy::default();
            encoded = Box::pin(encode::run(
                attempt,
                &self.avoid,
                is_last,
                &mut self.served_by,
            ))
            .await?;
        }
        let placement = self.place(&attempt.sequence, prompt).await?;
        attempt.started = Instant::now();
        self.job
            .record
            .placed(&placement, attempt.number, attempt.started.into_std());
        Ok((placement.legs, encoded))
    }

    async fn place(&self, sequence: &Sequence, prompt: &Prompt) -> Result<Placement, Failure> {
        let job = &self.job;
        let scheduler = &job.shared.scheduler;
        let demand = Demand {
            max_output: sequence.max_output(),
            priority: job.wishes.priority,
            session: job.wishes.session,
            shape: self.shape,
            pins: job.wishes.pins.clone(),
            avoid: self.avoid.clone(),
            only: self.only,
            streaming: sequence.is_streamed(),
            ..Demand::new(job.model.clone(), prompt.clone(), job.arrived)
        };
        let placed = match scheduler.submit(demand) {
            Ok(Admission::Placed(placement)) => Ok(placement),
            Ok(Admission::Queued(ticket)) => {
                job.record.queued(now());
                let limit = scheduler.queue_max_wait();
                timeout(limit, ticket).await.map_err(|_| {
                    Failure::too_busy(
                        "queue_timeout",
                        format!(
                            "no engine had room within {}",
                            humantime::format_duration(limit)
                        ),
                    )
                })?
            }
            Err(refusal) => Err(refusal),
        };
        placed.map_err(|refusal| self.explain(refusal))
    }

    fn explain(&self, refusal: Refusal) -> Failure {
        let mut failure = Failure::from(refusal);
        match (refusal, self.shape) {
            (Refusal::Unsuitable, Shape::Alone) => {
                failure.message = "this request cannot be split between prefill and decode, and no engine here serves whole requests: add a hybrid instance".to_owned();
            }
            (Refusal::Unsuitable, Shape::Any) => {
                failure.message =
                    format!("no engine of this model serves {}", self.job.route.path());
            }
            _ => {}
        }
        failure
    }

    fn note(&mut self, legs: &Legs) {
        self.served_by.keep_only_encoders();
        targets(legs).for_each(|target| self.served_by.add(target));
    }
}

fn targets(legs: &Legs) -> impl Iterator<Item = &Arc<Target>> {
    let leases = match legs {
        Legs::Alone(lease) => [Some(lease), None],
        Legs::Pair {
            prefill, decode, ..
        } => [Some(prefill), Some(decode)],
    };
    leases.into_iter().flatten().map(|lease| lease.target())
}

/// Asking again would only add to the load of an engine that has just said it is full.
fn returns_to_busy(previous: &Failure, legs: &Legs) -> bool {
    targets(legs).any(|target| previous.fault == Fault::Busy(target.key))
}
