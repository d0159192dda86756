//! What all the sequences, attempts and legs of one request share.

use std::{borrow::Cow, sync::Arc, time::Instant};

use http::Method;
use parking_lot::Mutex;

use super::{read::headers::RequestOptions, reply::headers::ServedBy, state::DispatchState};
use crate::{
    fleet::Suspects,
    protocol::{BillingHeader, Route},
    schedule::ModelOffer,
    telemetry::Record,
    tenant::Meter,
};

/// It does not hold the body, which is freed as soon as nothing could need it again.
pub struct RequestContext {
    pub state: Arc<DispatchState>,
    pub record: Record,
    pub meter: Arc<Meter>,
    pub route: Route,
    pub method: Method,
    /// With the client's query, if it sent one.
    pub path: Cow<'static, str>,
    pub options: RequestOptions,
    pub model: Arc<str>,
    pub has_encoder: bool,
    pub billing_header: BillingHeader,
    /// Baton asks the engine for a stream's usage, and the client has not.
    pub hides_usage: bool,
    /// The same for its token ids.
    pub keeps_token_ids: bool,
    pub arrived: Instant,
    /// The failures that have been held against endpoints already.
    pub blamed: Mutex<Vec<Suspects>>,
    /// For a stream: when an engine was first called, and the instances of the latest attempt.
    pub first_call: Mutex<Option<(tokio::time::Instant, ServedBy)>>,
}

impl RequestContext {
    /// The same request, before any attempt, for another model.
    pub fn for_model(&self, model: ModelOffer) -> Self {
        Self {
            state: self.state.clone(),
            record: self.record.clone(),
            meter: self.meter.clone(),
            method: self.method.clone(),
            path: self.path.clone(),
            options: self.options.clone(),
            model: model.name,
            has_encoder: model.has_encoder,
            billing_header: model.billing_header,
            blamed: Mutex::default(),
            first_call: Mutex::default(),
            ..*self
        }
    }
}
