//! The routes of the admin listener. Each file adds its own.

mod dashboard;
mod error;
mod guard;
mod instances;
mod json_body;
mod motor;
mod observe;
mod openapi;
mod probes;
mod query;
mod settings;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri},
};
use tokio_util::sync::CancellationToken;

pub use error::ApiError;
pub use guard::GuardedAdmin;
pub use json_body::JsonBody;

use crate::{
    discovery::{Registrations, Sources},
    schedule::Scheduler,
    telemetry::Telemetry,
};

/// Motor's controller sends the whole fleet in one body, and this is its limit.
const MAX_BODY_BYTES: usize = 10 << 20;

#[derive(Clone)]
pub struct AdminState {
    pub scheduler: Scheduler,
    pub telemetry: Telemetry,
    pub registrations: Registrations,
    pub sources: Sources,
    /// Cancelled when shutdown begins.
    pub draining: CancellationToken,
}

pub fn routes(state: AdminState) -> Router {
    Router::new()
        .merge(probes::routes())
        .merge(observe::routes())
        .merge(settings::routes())
        .merge(openapi::routes())
        .merge(instances::routes())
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
