//! The four ways to call an attempt's legs: one alone, P then D, both at once, or D then P.

use std::{future::pending, pin::pin};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{
    answer::{self, Answer},
    attempt::Attempt,
    callback::Expected,
    failure::Failure,
    leg::{Cause, Leg, Phase},
    prefill::{Prefill, Prefilled},
    unclaimed::Unclaimed,
};
use crate::{
    protocol::{
        AfterPrefill, Call, Callback, Concurrent, Engine, Plan, PrefillDetails, Protocol,
        Sequential, read_answer,
    },
    schedule::{Lease, Legs},
    wire::Edits,
};

struct Pair {
    prefill: Lease,
    decode: Lease,
    protocol: Protocol,
    /// What the encode stage has for P.
    encoded: Edits,
}

pub async fn follow(attempt: &Attempt, legs: Legs, encoded: Edits) -> Result<Answer, Failure> {
    let pair = match legs {
        Legs::Alone(lease) => return direct(attempt, lease, encoded).await,
        Legs::Pair {
            prefill,
            decode,
            protocol,
        } => Pair {
            prefill,
            decode,
            protocol,
            encoded,
        },
    };
    match pair.protocol.plan() {
        Plan::Sequential(plan) => sequential(attempt, pair, plan).await,
        Plan::Concurrent(plan) => concurrent(attempt, pair, plan).await,
        Plan::Callback(plan) => Box::pin(callback(attempt, pair, plan)).await,
    }
}

/// Only vLLM knows what to do with an encoder's output.
fn with_encoded(mut call: Call, engine: Engine, encoded: &Edits) -> Call {
    if matches!(engine, Engine::Vllm | Engine::Unknown) {
        call.overrides = call.overrides.then(encoded);
    }
    call
}

async fn direct(attempt: &Attempt, lease: Lease, encoded: Edits) -> Result<Answer, Failure> {
    let leg = Leg::start(attempt, lease);
    let target = leg.target();
    let engine = target.dialect();
    let call = with_encoded(
        Call::default().at_rank(engine, target.rank),
        engine,
        &encoded,
    );
    answer::open(attempt, leg, call, Prefill::default(), || {}).await
}

async fn sequential(attempt: &Attempt, pair: Pair, plan: Sequential) -> Result<Answer, Failure> {
    let (from, to) = (pair.prefill.target().clone(), pair.decode.target().clone());
    let handoff = attempt.handoff(&from, &to);
    let mut unclaimed = Unclaimed::new(attempt, plan, &from, &to);

    let mut prefill = Leg::start(attempt, pair.prefill);
    let outgoing = prefill.outgoing(with_encoded(
        (plan.prefill)(&handoff),
        pair.protocol.engine(),
        &pair.encoded,
    ));
    let exchange = async {
        let (reply, body) = unclaimed.read(attempt.send(outgoing, || {}).await?).await?;
        let read = read_answer(attempt.job.route, body.members());
        let known = Prefilled::from_answer(attempt, pair.protocol, &read, body.text())?;
        let next = (plan.after_prefill)(&handoff, &body).map_err(Cause::Unusable)?;
        Ok((reply, body, known, next))
    };
    let exchanged = attempt.within(Phase::FirstToken, pin!(exchange)).await;
    let (reply, body, mut known, next) = exchanged.map_err(|cause| prefill.fail(cause))?;
    prefill.prefilled(known.usage);
    prefill.answered();

    let (call, partner) = match next {
        AfterPrefill::Finished(answer) => {
            return answer::from_prefill(attempt, prefill, reply, answer, known.usage);
        }
        AfterPrefill::Decode(call) => {
            unclaimed.hold(body);
            (call, Some(from.key))
        }
        AfterPrefill::NoHandoff(call) => {
            attempt.job.record.handoff_missing(&from);
            known.details = None;
            (call, None)
        }
    };
    let mut decode = Leg::start(attempt, pair.decode);
    decode.partner = partner;
    let answer = answer::open(
        attempt,
        decode,
        call,
        Prefill::answered(prefill, known),
        || unclaimed.sent(),
    )
    .await;
    unclaimed.avoid_decode();
    answer
}

/// Starts both legs, each of which waits for the other and so shares the blame for a failure.
fn partners(attempt: &Attempt, prefill: Lease, decode: Lease) -> (Leg, Leg) {
    let (mut prefill, mut decode) = (Leg::start(attempt, prefill), Leg::start(attempt, decode));
    (prefill.partner, decode.partner) = (Some(decode.target().key), Some(prefill.target().key));
    (prefill, decode)
}

async fn concurrent(attempt: &Attempt, pair: Pair, plan: Concurrent) -> Result<Answer, Failure> {
    let protocol = pair.protocol;
    let (mut prefill, decode) = partners(attempt, pair.prefill, pair.decode);
    let calls = (plan.calls)(&attempt.handoff(prefill.target(), decode.target()));
    let (to_prefill, to_decode) = calls.map_err(|why| prefill.fail(Cause::Unusable(why)))?;

    let outgoing = prefill.outgoing(with_encoded(to_prefill, protocol.engine(), &pair.encoded));
    let owned = attempt.clone();
    // A P that can finish before D joins would hold its KV for minutes if D never did.
    let (tell_sent, decode_sent) = (!plan.answers_after_transfer)
        .then(oneshot::channel::<()>)
        .unzip();
    let mut prefill = Prefill::running(prefill, None, async move {
        if let Some(decode_sent) = decode_sent
            && decode_sent.await.is_err()
        {
            return pending().await;
        }
        let reply = owned
            .within(Phase::FirstToken, pin!(owned.fetch(outgoing)))
            .await?;
        let known = Prefilled::read(&owned, protocol, &reply)?;
        if (plan.strands_decode)(owned.job.route, &reply) {
            return Err(Cause::EndedEarly);
        }
        Ok(known)
    });
    prefill.answers_after_transfer = plan.answers_after_transfer;
    prefill.is_awaited = PrefillDetails::are_awaited(protocol, &attempt.sequence);
    let on_sent = || {
        if let Some(sender) = tell_sent {
            let _ = sender.send(());
        }
    };
    answer::open(attempt, decode, to_decode, prefill, on_sent).await
}

async fn callback(attempt: &Attempt, pair: Pair, plan: Callback) -> Result<Answer, Failure> {
    let Pair {
        protocol, encoded, ..
    } = pair;
    let (expected, url, posted) =
        Expected::open(&attempt.job.shared, &pair.decode.target().address).await?;
    let (prefill, decode) = partners(attempt, pair.prefill, pair.decode);
    let to_decode = (plan.decode)(&attempt.handoff(prefill.target(), decode.target()), &url);

    let mut outgoing = prefill.outgoing(Call::default());
    let (owned, to) = (attempt.clone(), decode.target().clone());
    let prefill = Prefill::running(prefill, Some(expected), async move {
        let exchange = async {
            let posted: Bytes = posted
                .await
                .map_err(|_| Cause::Unusable("the decode engine never called back"))?;
            let call = (plan.prefill)(&owned.handoff(&outgoing.to, &to), posted);
            outgoing.call = with_encoded(call, protocol.engine(), &encoded);
            owned.fetch(outgoing).await
        };
        Prefilled::read(
            &owned,
            protocol,
            &owned.within(Phase::FirstToken, pin!(exchange)).await?,
        )
    });
    answer::open(attempt, decode, to_decode, prefill, || {}).await
}
