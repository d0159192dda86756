//! The admin listener's service: the layers that a request passes, and the routes of each file.

mod aliases;
mod dashboard;
mod error;
mod extract;
mod guard;
mod instances;
mod json_body;
mod motor;
mod observe;
mod pools;
mod probes;
mod render;
mod requests;
mod settings;
mod state;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use bytesize::ByteSize;
use tower::ServiceBuilder;
use tower_http::validate_request::ValidateRequestHeaderLayer;

use self::error::ApiError;
pub use self::{guard::AdminGuard, state::AdminState};
use super::{listener::HttpService, request_limits::RequestLimits};
use crate::wire::ErrorBody;

/// Motor's controller sends the whole fleet in one body, and this is its limit.
const MAX_BODY_BYTES: usize = 10 << 20;

pub fn service(state: AdminState, guard: AdminGuard, header_size: ByteSize) -> impl HttpService {
    ServiceBuilder::new()
        .layer(ValidateRequestHeaderLayer::custom(RequestLimits {
            header_size,
            completes_admitted_work: |_| false,
            error_response: |error: ErrorBody<'static>, _| {
                ApiError::new(error.status, error.code, error.message).into_response()
            },
        }))
        .layer(ValidateRequestHeaderLayer::custom(guard))
        .service(routes(state))
}

pub fn routes(state: AdminState) -> Router {
    let description = (
        [(CONTENT_TYPE, "application/json")],
        include_str!("openapi.json"),
    );
    Router::new()
        .route("/openapi.json", get(description))
        .merge(probes::routes())
        .merge(observe::routes())
        .merge(requests::routes())
        .merge(settings::routes())
        .merge(instances::routes())
        .merge(pools::routes())
        .merge(aliases::routes())
        .merge(motor::routes())
        .merge(dashboard::routes())
        .fallback(no_such_route)
        .method_not_allowed_fallback(no_such_method)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(state)
}

async fn no_such_route(uri: Uri) -> ApiError {
    let path = uri.path();
    let hint = match path.starts_with("/v1/") {
        true => "; inference is served on the other listener",
        false => "",
    };
    let message = format!("the admin listener has no route {path}{hint}");
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn no_such_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        message,
    )
}
