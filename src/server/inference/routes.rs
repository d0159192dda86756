//! The routes of the inference listener. Anything that is not named here is 404, because engines
//! keep their admin routes on the same port as inference.

use std::{future::ready, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{authenticate::Caller, models};
use crate::{
    dispatch::{CALLBACK_PATH, Dispatcher, Operation, ReplyBody, error_response},
    protocol::{Route, Task},
    wire::{ErrorBody, ErrorShape},
};

#[derive(Clone)]
pub struct Routes {
    pub dispatcher: Dispatcher,
    /// `/health` fails once this is cancelled. The `Arc` spares each clone the token's lock.
    pub draining: Arc<CancellationToken>,
}

enum Resource<'a> {
    Dispatched(Operation),
    Callback(&'a str),
    Health,
    Models,
    Model(&'a str),
}

/// What a path names, and the methods that it takes.
fn resource(path: &str) -> Option<(Resource<'_>, &'static str)> {
    if let Some(route) = Route::from_path(path) {
        let method = match route {
            Route::OneLeg(_, Task::DescribeModel) => "GET",
            _ => "POST",
        };
        return Some((Resource::Dispatched(Operation::Infer(route)), method));
    }
    if let Some(token) = path.strip_prefix(CALLBACK_PATH) {
        return Some((Resource::Callback(token), "POST"));
    }
    if let Some(rest) = path.strip_prefix("/v1/responses/") {
        let (id, methods) = match rest.split_once('/') {
            None => (rest, "GET, DELETE"),
            Some((id, "cancel")) => (id, "POST"),
            Some((id, "input_items")) => (id, "GET"),
            Some(_) => return None,
        };
        let is_id = !id.is_empty()
            && id
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        let stored = Resource::Dispatched(Operation::Stored(id.to_owned()));
        return is_id.then_some((stored, methods));
    }
    let resource = match path {
        "/health" => Resource::Health,
        "/v1/models" => Resource::Models,
        _ => Resource::Model(path.strip_prefix("/v1/models/")?),
    };
    Some((resource, "GET, HEAD"))
}

/// Whether a layerwise D is calling back.
pub fn is_callback<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST && request.uri().path().starts_with(CALLBACK_PATH)
}

/// The unguessable token in a callback's path is its key, and `/health` needs none.
pub fn is_public<B>(request: &Request<B>) -> bool {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    is_callback(request) || (is_read && request.uri().path() == "/health")
}

impl Routes {
    /// The status is the whole fleet's. Only the models that `shows` accepts are named.
    fn health(&self, shows: impl Fn(&str) -> bool) -> Response<ReplyBody> {
        let mut readiness = json!(*self.dispatcher.scheduler().readiness());
        if let Some(models) = readiness["models"].as_object_mut() {
            models.retain(|model, _| shows(model));
        }
        let is_draining = self.draining.is_cancelled();
        if is_draining {
            readiness["draining"] = true.into();
        }
        let is_serving = readiness["runnable"] == true && !is_draining;
        let status = match is_serving {
            true => StatusCode::OK,
            false => StatusCode::SERVICE_UNAVAILABLE,
        };
        ReplyBody::json(status, readiness.to_string())
    }

    pub fn answer(
        &self,
        caller: Caller,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Response<ReplyBody>> {
        let dispatcher = self.dispatcher.clone();
        let path = request.uri().path();
        let not_found = |code, message| refuse(path, StatusCode::NOT_FOUND, code, message);
        let found = match resource(path) {
            None => Err(not_found("not_found", "there is no such route")),
            Some((_, methods)) if !methods.split(", ").any(|method| method == request.method()) => {
                Err(wrong_method(path, request.method(), methods))
            }
            Some((resource, _)) => Ok(resource),
        };
        let scheduler = dispatcher.scheduler();
        let response = match (found, caller) {
            (Ok(Resource::Callback(token)), _) => {
                let (token, body) = (token.to_owned(), request.into_body());
                return async move { dispatcher.call_back(&token, body).await }.boxed();
            }
            (Ok(Resource::Health), Caller::Tenant(tenant)) => {
                self.health(|model| tenant.terms.may_use(model))
            }
            (Ok(Resource::Health), Caller::Anonymous { sees_models }) => {
                self.health(|_| sees_models)
            }
            (Err(refusal), _) => refusal,
            (Ok(_), Caller::Anonymous { .. }) => not_found("not_found", "there is no such route"),
            (Ok(Resource::Dispatched(operation)), Caller::Tenant(tenant)) => {
                return async move { dispatcher.serve(operation, tenant, request).await }.boxed();
            }
            (Ok(Resource::Models), Caller::Tenant(tenant)) => {
                ReplyBody::json(StatusCode::OK, models::list(scheduler, &tenant.terms))
            }
            (Ok(Resource::Model(id)), Caller::Tenant(tenant)) => {
                match models::one(scheduler, &tenant.terms, id) {
                    Some(card) => ReplyBody::json(StatusCode::OK, card),
                    None => not_found("model_not_found", "no engine serves this model"),
                }
            }
        };
        ready(response).boxed()
    }
}

fn refuse(path: &str, status: StatusCode, code: &str, message: &str) -> Response<ReplyBody> {
    let error = ErrorBody {
        status,
        code,
        param: None,
        message,
    };
    error_response(error, ErrorShape::for_path(path))
}

fn wrong_method(path: &str, method: &Method, allowed: &'static str) -> Response<ReplyBody> {
    let message = format!("this route takes {allowed}, not {method}");
    let status = StatusCode::METHOD_NOT_ALLOWED;
    let mut response = refuse(path, status, "method_not_allowed", &message);
    let allowed = HeaderValue::from_static(allowed);
    response.headers_mut().insert(header::ALLOW, allowed);
    response
}
