//! Lets only clients with an API key through to the inference routes.

use std::{
    convert::Infallible,
    future::{Ready, ready},
};

use futures_util::future::Either;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tower::Service;

use super::{
    Routes,
    access::{Presented, SharedAccess},
    inference::Inference,
};
use crate::{
    dispatch::{ReplyBody, error_response},
    wire::{ErrorBody, ErrorShape},
};

/// Where Anthropic's clients put their key.
const API_KEY_HEADER: &str = "x-api-key";

pub struct GuardedInference {
    pub routes: Inference,
    pub access: SharedAccess,
}

impl GuardedInference {
    fn admit(&self, request: &mut Request<Incoming>) -> Result<(), ErrorBody<'static>> {
        let keys = &self.access.load().api_keys;
        if keys.is_empty() || is_callback(request) || request.uri().path() == "/health" {
            return Ok(());
        }
        let (code, message) = match keys.check(request.headers(), API_KEY_HEADER) {
            Presented::Valid => {
                // The key is the router's business, and no engine should see it.
                request.headers_mut().remove(header::AUTHORIZATION);
                request.headers_mut().remove(API_KEY_HEADER);
                return Ok(());
            }
            Presented::Wrong => ("invalid_api_key", "the API key is wrong"),
            Presented::Nothing => (
                "missing_api_key",
                "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            ),
        };
        Err(ErrorBody {
            status: StatusCode::UNAUTHORIZED,
            code,
            param: None,
            message,
        })
    }
}

impl Routes for GuardedInference {
    type Body = ReplyBody;
    type Future = Either<
        <Inference as Service<Request<Incoming>>>::Future,
        Ready<Result<Response<ReplyBody>, Infallible>>,
    >;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        match self.admit(&mut request) {
            // The routes are always ready: load is shed per request, with a reason.
            Ok(()) => Either::Left(self.routes.clone().call(request)),
            Err(error) => self.refuse(error, ErrorShape::for_path(request.uri().path())),
        }
    }

    fn refuse(&self, error: ErrorBody<'static>, shape: ErrorShape) -> Self::Future {
        let mut response = error_response(error, shape);
        let (name, advice) = match error.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => (header::RETRY_AFTER, "1"),
        };
        let advice = HeaderValue::from_static(advice);
        response.headers_mut().insert(name, advice);
        Either::Right(ready(Ok(response)))
    }

    fn completes_admitted_work(&self, request: &Request<Incoming>) -> bool {
        is_callback(request)
    }
}

/// A layerwise D calling back. The unguessable token in the path is its key.
fn is_callback(request: &Request<Incoming>) -> bool {
    request.method() == Method::POST && request.uri().path().starts_with("/v1/metaserver/")
}
