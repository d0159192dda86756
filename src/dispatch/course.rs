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
            attempts_made: 0,
        }
    }

    pub async fn run(&mut self, sequence: &Sequence) -> Result<Answer, Failure> {
        let job = self.job.clone();
        let shared = &job.shared;
        shared.retry_budget.deposit();
        let prompt = shared
            .scheduler
            .prompt(&job.model, sequence.cache_salt(), &sequence.prompt());
        let mut attempts_left = shared.config.retry.attempts.max(1);
        let mut reuse = Reuse::Allowed;
        let mut previous: Option<Failure> = None;
        loop {
            self.attempts_made += 1;
            let mut attempt = Attempt {
                job: job.clone(),
                sequence: sequence.clone(),
                number: self.attempts_made,
                reuse,
                started: Instant::now(),
                nonce: new_nonce(),
            };
            let is_last = attempts_left == 1;
            let failure = match self.prepare(&mut attempt, &prompt, is_last).await {
                Ok((legs, _))
                    if previous
                        .as_ref()
                        .is_some_and(|failure| returns_to_busy(failure, &legs)) =>
                {
                    break;
                }
                Ok((legs, encoded)) => {
                    self.note(&legs);
                    match plans::follow(&attempt, legs, encoded).await {
                        Ok(answer) => return Ok(answer),
                        Err(failure) => failure,
                    }
                }
                // What an engine said explains more than the refusal that its failure led to.
                Err(refusal)
                    if previous.is_some()
                        && refusal.retry == Retry::Never
                        && refusal.reply.is_none() =>
                {
                    break;
                }
                Err(failure) => failure,
            };
            self.learn_from(&failure);
            if failure.retry == Retry::OnNewConnections && reuse == Reuse::Allowed {
                reuse = Reuse::Never;
            } else if !is_last && self.may_retry(failure.retry) {
                attempts_left -= 1;
            } else {
                return Err(failure);
            }
            job.record.retried(failure.code);
            previous = Some(failure);
        }
        Err(previous.unwrap_or_else(|| Refusal::NoInstances.into()))
    }

    /// Tells the registry, and steers later attempts away. One request counts once against an
    /// endpoint, so that a request that no engine can serve does not eject them.
    pub fn learn_from(&mut self, failure: &Failure) {
        let verdicts = match failure.fault {
            Fault::Engine(key) => vec![(key, Some(Verdict::Failed))],
            Fault::Handoff { failed, partner } => {
                vec![
                    (failed, Some(Verdict::FailedWith(partner))),
                    (partner, Some(Verdict::FailedWith(failed))),
                ]
            }
            Fault::Busy(key) => vec![(key, None)],
            Fault::Client | Fault::Baton | Fault::Capacity | Fault::Preempted | Fault::Operator => {
                return;
            }
        };
        for (key, verdict) in verdicts {
            if !self.avoid.contains(&key) {
                self.avoid.push(key);
                if let Some(verdict) = verdict {
                    self.job
                        .shared
                        .scheduler
                        .update(|registry, now| registry.report(key, verdict, now));
                }
            }
        }
    }

    pub fn avoided(&self) -> &[EndpointKey] {
        &self.avoid
    }

    fn may_retry(&mut self, retry: Retry) -> bool {
        match retry {
            Retry::Never => false,
            Retry::Free | Retry::OnNewConnections => true,
            Retry::Budgeted | Retry::Elsewhere => self.job.shared.retry_budget.withdraw(),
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
