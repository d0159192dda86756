//! Tells a request's record what it asks for, while traffic is being recorded.

use super::reserve::runs_the_model;
use crate::{
    protocol::{BillingHeader, Route, Sequence},
    schedule::Outline,
    telemetry::{Asked, Record},
};

/// It comes before the model is looked up, so that the requests of an outage are recorded too.
pub fn note_demand(record: &Record, sequence: &Sequence, session: Option<u64>) {
    if matches!(sequence.route(), Route::OneLeg(path) if !runs_the_model(path)) {
        return;
    }
    record.asks_for(|| Asked {
        outline: Outline::of(
            sequence.cache_salt(),
            &sequence.prompt(BillingHeader::Dropped),
        ),
        max_output: sequence.max_output(),
        session,
    });
}
