//! The inference listener's service: the layers that a request passes, and then its route.

mod authenticate;
mod cors;
mod models;
mod request_id;
mod routes;

use std::sync::Arc;

use bytesize::ByteSize;
use futures_util::FutureExt;
use http::Request;
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;
use tower::ServiceBuilder;
use tower_http::validate_request::ValidateRequestHeaderLayer;

pub use self::cors::CorsOrigin;
use self::{
    authenticate::{Authenticate, Caller},
    request_id::EchoRequestId,
    routes::{Routes, is_callback, is_public},
};
use super::{listener::HttpService, request_limits::RequestLimits};
use crate::{
    dispatch::{Dispatcher, error_response},
    tenant::Tenants,
};

/// `/health` fails once `draining` is cancelled.
pub fn service(
    dispatcher: Dispatcher,
    draining: CancellationToken,
    tenants: Tenants,
    cors_origins: &[CorsOrigin],
    header_size: ByteSize,
) -> impl HttpService + use<> {
    let routes = Routes {
        dispatcher,
        draining: Arc::new(draining),
    };
    ServiceBuilder::new()
        // First, so that a preflight needs no key and a page can read every refusal.
        .option_layer(cors::layer(cors_origins))
        .layer(ValidateRequestHeaderLayer::custom(RequestLimits {
            header_size,
            completes_admitted_work: is_callback,
            error_response,
        }))
        .layer_fn(EchoRequestId)
        .layer_fn(move |inner| Authenticate {
            inner,
            tenants: tenants.clone(),
            is_public,
        })
        .service_fn(move |(caller, request): (Caller, Request<Incoming>)| {
            routes.answer(caller, request).map(Ok)
        })
}
