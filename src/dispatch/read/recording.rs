//! Tells a request's record what it asks for, while traffic is being recorded.

use crate::{
    protocol::{BillingHeader, Route, Sequence, Task},
    schedule::Outline,
    telemetry::{Asked, Record},
};

/// It comes before the model is looked up, so that the requests of an outage are recorded too.
pub fn note_demand(record: &Record, sequence: &Sequence, session: Option<u64>) {
    // The other tasks have no prompt for a replay to prefill.
    if matches!(sequence.route(), Route::OneLeg(_, task) if !matches!(task, Task::Embed | Task::Score))
    {
        return;
    }
    record.asks_for(|| Asked {
        outline: Outline::of(
            sequence.cache_salt(),
            &sequence.prompt(BillingHeader::Dropped),
        ),
        max_output: sequence.max_output(),
        choices: sequence.choices(),
        session,
    });
}
