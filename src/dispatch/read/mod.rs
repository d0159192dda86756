//! Step 1: reads a request. A mistaken request ends here, before any engine is called.

pub mod alias;
pub mod headers;
pub mod kept;
mod model;
mod recording;
mod reserve;
pub mod stored;
pub mod upload;

use std::{borrow::Cow, sync::Arc};

use http::header;
use hyper::body::Incoming;

use self::{
    alias::AliasUse,
    headers::RequestOptions,
    model::{find_model, is_sglang_adapter},
    reserve::reserve_tokens,
    upload::Charge,
};
use super::{
    cancel::CancelGuard, context::RequestContext, failure::Failure, place::Constraints,
    reply::counts::needs_unasked_usage, state::DispatchState,
};
use crate::{
    protocol::{
        BillingHeader, Request, Route, Samples, Sequence, Task,
        resume::{Method, best_method},
    },
    schedule::{ModelOffer, Shape},
    tenant::Tenant,
    wire::Json,
};

/// What a client asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    Infer(Route),
    /// Reads, cancels or deletes the stored Responses answer with this id.
    Stored(String),
}

impl Operation {
    pub(super) fn route(&self) -> Route {
        match self {
            Self::Infer(route) => *route,
            Self::Stored(_) => Route::STORED_RESPONSE,
        }
    }
}

pub struct ParsedRequest {
    pub context: Arc<RequestContext>,
    pub constraints: Constraints,
    pub sequence: Sequence,
    /// Set if the request has several sequences, each of which needs a hand-off of its own.
    pub samples: Option<Samples>,
    /// Counts the body against its tenant's share of the room for bodies.
    pub body_share: Option<Charge>,
    /// With the request's shape before it was split for this model.
    pub alias: Option<(AliasUse, Shape)>,
}

pub async fn request(
    state: &Arc<DispatchState>,
    operation: Operation,
    request: http::Request<Incoming>,
    guard: &CancelGuard,
) -> Result<ParsedRequest, Failure> {
    let (route, record, limits) = (guard.route, guard.record(), &state.config.limits);
    let ((head, body), tenant) = (request.into_parts(), &*guard.meter.tenant);
    let mut options = RequestOptions::read(&head.headers, tenant, &state.config, &state.scheduler)?;
    let path = match head.uri.path_and_query() {
        Some(written) if written != route.path() => Cow::Owned(written.to_string()),
        _ => Cow::Borrowed(route.path()),
    };
    let method = head.method.clone();
    let content_type = head
        .headers
        .get(header::CONTENT_TYPE)
        .filter(|_| route.takes_form());
    let content_type = content_type.map(|value| value.as_bytes().to_vec());
    // Frees the buffer that the head was read into.
    drop(head);
    guard.meter.admit().await?;
    let mut body_share = Charge::against(tenant);

    let mut alias = None;
    let (sequence, model, shape) = match operation {
        Operation::Infer(_) => {
            let body = state.uploads.read(body, body_share.as_mut()).await?;
            let mut sequence = match route {
                Route::OneLeg(_, Task::DescribeModel) => asking_about(route, &path)?,
                Route::OneLeg(_, Task::Transcribe) => {
                    Request::parse_form(route, &content_type.unwrap_or_default(), body)?.into()
                }
                _ => Request::parse(route, body, limits.nesting)?.into(),
            };
            if let Some(key) = sequence.get("prompt_cache_key").and_then(Json::escaped) {
                options.suggest_session(key, tenant);
            }
            recording::note_demand(record, &sequence, options.session);
            alias = AliasUse::of(&state.scheduler, tenant, &sequence, options.session);
            let mut granted = None;
            if let Some(alias) = &alias {
                let target = Box::pin(alias.target(state, tenant, &sequence)).await?;
                sequence = sequence.for_model(granted.insert(target));
            }
            let granted = granted.as_deref();
            let model = find_model(state, &tenant.terms, granted, &sequence, record).await?;
            let shape = shape_of(state, tenant, &sequence).await?;
            (sequence, model, shape)
        }
        Operation::Stored(id) => {
            let holder = Box::pin(state.stored.holder(&id, tenant, &state.scheduler)).await;
            let (endpoint, holder) =
                holder.map_err(|why| Failure::not_found("response_not_found", why))?;
            record.identify(&holder.model, false);
            let model = ModelOffer {
                name: holder.model,
                hands_off: false,
                has_encoder: false,
                billing_header: BillingHeader::Dropped,
            };
            (Request::empty(route)?.into(), model, Shape::At(endpoint))
        }
    };
    let (constraints, samples) = split(state, &sequence, shape, &options, &model)?;
    let context = Arc::new(RequestContext {
        state: state.clone(),
        record: record.clone(),
        meter: guard.meter.clone(),
        route,
        method,
        path,
        options,
        model: model.name,
        has_encoder: model.has_encoder,
        billing_header: model.billing_header,
        hides_usage: needs_unasked_usage(tenant, &sequence),
        keeps_token_ids: samples.is_none() && needs_token_ids(state, &sequence),
        arrived: guard.arrived,
        blamed: Default::default(),
        first_call: Default::default(),
    });
    reserve_tokens(&context, &sequence, samples.as_ref()).await?;
    Ok(ParsedRequest {
        context,
        constraints,
        sequence,
        samples,
        body_share,
        alias: alias.zip(Some(shape)),
    })
}

/// Stands in for the body of a `GET`, with the `model` of its query.
fn asking_about(route: Route, path: &str) -> Result<Sequence, Failure> {
    let sequence = Sequence::from(Request::empty(route)?);
    let query = path.split_once('?').unwrap_or_default().1;
    let named = url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "model");
    Ok(named.map_or_else(|| sequence.clone(), |(_, model)| sequence.for_model(&model)))
}

/// A hybrid takes several sequences as they are. Only a hand-off cannot.
pub fn split(
    state: &DispatchState,
    sequence: &Sequence,
    shape: Shape,
    options: &RequestOptions,
    model: &ModelOffer,
) -> Result<(Constraints, Option<Samples>), Failure> {
    let may_hand_off = shape == Shape::Any && options.pins.hybrid.is_none();
    let (shape, samples) = match Samples::of(sequence, state.config.limits.sequences) {
        Ok(None) => (shape, None),
        samples if may_hand_off && model.hands_off => (shape, samples?),
        _ if may_hand_off => (Shape::Alone, None),
        _ => (shape, None),
    };
    let route = sequence.route();
    let mut constraints = Constraints::new(route, shape);
    if route.ignores_sglang_adapters() && is_sglang_adapter(&state.scheduler, &model.name, None) {
        constraints.only = Some(|target| target.adapted_model.is_none());
    }
    Ok((constraints, samples))
}

fn needs_token_ids(state: &DispatchState, sequence: &Sequence) -> bool {
    let retry = &state.config.retry;
    retry.token_ids
        && retry.resume
        && sequence.route() == Route::Chat
        && sequence.is_streamed()
        && best_method(sequence).is_some_and(|best| best <= Method::Tokens)
}

async fn shape_of(
    state: &DispatchState,
    tenant: &Tenant,
    sequence: &Sequence,
) -> Result<Shape, Failure> {
    const PREVIOUS: &str = "previous_response_id";
    let unusable = |why| Failure::bad_request("previous_response_not_found", why).about(PREVIOUS);
    match (
        sequence.route(),
        sequence.get(PREVIOUS).and_then(Json::as_str),
    ) {
        // An engine would count the tokens of anybody's response.
        (Route::OneLeg(..), Some(previous)) if !tenant.is_alone => {
            let holder = Box::pin(state.stored.holder(&previous, tenant, &state.scheduler)).await;
            holder.map(|_| Shape::OneLeg).map_err(unusable)
        }
        (Route::OneLeg(..), _) => Ok(Shape::OneLeg),
        (Route::Responses, Some(previous)) => {
            let holder = Box::pin(state.stored.holder(&previous, tenant, &state.scheduler)).await;
            let (endpoint, holder) = holder.map_err(unusable)?;
            if !holder.serves_alone {
                return Err(unusable(
                    "that response is stored on a decode engine which cannot prefill, and a prefill engine cannot see it: send the whole conversation as input",
                ));
            }
            Ok(Shape::At(endpoint))
        }
        _ if sequence.must_run_alone() => Ok(Shape::Alone),
        _ => Ok(Shape::Any),
    }
}
