//! What all the sequences, attempts and legs of one request share.

use std::{borrow::Cow, sync::Arc, time::Instant};

use http::{Method, StatusCode};

use super::{Shared, failure::Failure, headers::Wishes, now};
use crate::{
    protocol::{Route, Usage},
    telemetry::{Outcome, Record},
};

/// It does not hold the body, which is freed as soon as nothing could need it again.
pub struct Job {
    pub shared: Arc<Shared>,
    pub record: Record,
    pub route: Route,
    pub method: Method,
    /// With the client's query, if it sent one.
    pub path: Cow<'static, str>,
    pub wishes: Wishes,
    pub model: Arc<str>,
    pub has_encoder: bool,
    pub arrived: Instant,
}

/// Records how a request ended, given the status that its client got.
pub fn conclude(record: &Record, status: StatusCode, ending: Result<Usage, &Failure>) {
    match ending {
        Ok(usage) => {
            record.usage(usage);
            record.finish(Outcome::Succeeded, status.as_u16(), None, now());
        }
        Err(failure) => record.finish(
            failure.outcome(),
            status.as_u16(),
            Some(&failure.message),
            now(),
        ),
    }
}
