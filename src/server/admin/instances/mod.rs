//! `/instances`: list, register, pause, resume and remove.

mod view;

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};

use self::view::Listing;
use super::{
    error::ApiError,
    extract::{Id, Params, parse},
    json_body::JsonBody,
    render::render,
    state::AdminState,
};
use crate::{
    discovery::{InstanceConfig, RegistrationError},
    fleet::{self, InstanceId, Registered, Role},
};

pub fn routes() -> Router<AdminState> {
    Router::new()
        .route("/instances", get(list))
        .route("/instances/{id}", get(show).put(register).delete(remove))
        .route(
            "/instances/{id}/pause",
            post(|state, id| set_paused(state, id, true)),
        )
        .route(
            "/instances/{id}/resume",
            post(|state, id| set_paused(state, id, false)),
        )
}

#[derive(Deserialize)]
struct Filter {
    role: Option<String>,
    state: Option<String>,
}

async fn list(
    State(state): State<AdminState>,
    Params(filter): Params<Filter>,
) -> Result<Response, ApiError> {
    let role: Option<Role> = parse("role", filter.role)?;
    let wanted: Option<fleet::State> = parse("state", filter.state)?;
    render(move || {
        let mut listing = Listing::of(&state, None);
        listing.instances.retain(|view| {
            role.is_none_or(|role| view.role == role)
                && wanted.is_none_or(|wanted| view.state == wanted)
        });
        listing
            .unscheduled
            .retain(|view| wanted.is_none() && (role.is_none() || view.engine.role == role));
        Json(listing)
    })
    .await
}

async fn show(State(state): State<AdminState>, Id(id): Id) -> Result<Response, ApiError> {
    describe(&state, &id)
}

fn describe(state: &AdminState, id: &str) -> Result<Response, ApiError> {
    let listing = Listing::of(state, Some(id));
    match (listing.instances.first(), listing.unscheduled.first()) {
        (Some(instance), _) => Ok(Json(instance).into_response()),
        (None, Some(unscheduled)) => Ok(Json(unscheduled).into_response()),
        (None, None) => Err(RegistrationError::Unknown(id.to_owned()).into()),
    }
}

async fn register(
    State(state): State<AdminState>,
    Id(id): Id,
    JsonBody(config): JsonBody<InstanceConfig>,
) -> Result<(StatusCode, Response), ApiError> {
    let id: InstanceId = id.parse().map_err(ApiError::bad_request)?;
    let spec = config
        .into_spec(id.clone())
        .map_err(ApiError::bad_request)?;
    let status = match state.registrations.put(spec).await? {
        Registered::Created => StatusCode::CREATED,
        Registered::Changed | Registered::Unchanged => StatusCode::OK,
    };
    Ok((status, describe(&state, &id)?))
}

#[derive(Deserialize)]
struct Drain {
    within: Option<String>,
}

async fn remove(
    State(state): State<AdminState>,
    Id(id): Id,
    Params(drain): Params<Drain>,
) -> Result<Json<Value>, ApiError> {
    let within = drain.within.map(|text| text.trim().to_owned());
    let within: Option<humantime::Duration> = parse("within", within)?;
    state
        .registrations
        .remove(&id, within.map(Into::into))
        .await?;
    let remains = state
        .scheduler
        .read(|registry| registry.instance(&id).is_some());
    Ok(Json(
        json!({"id": id, "state": if remains { "draining" } else { "removed" }}),
    ))
}

async fn set_paused(
    State(state): State<AdminState>,
    Id(id): Id,
    paused: bool,
) -> Result<Response, ApiError> {
    state.registrations.set_paused(&id, paused).await?;
    describe(&state, &id)
}

impl From<RegistrationError> for ApiError {
    fn from(error: RegistrationError) -> Self {
        use RegistrationError::*;
        let (status, code) = match &error {
            Unknown(_) => (StatusCode::NOT_FOUND, "instance_not_found"),
            Draining(_) => (StatusCode::CONFLICT, "instance_draining"),
            Owned(_) => (StatusCode::CONFLICT, "instance_owned_elsewhere"),
            Full => (StatusCode::CONFLICT, "too_many_instances"),
            Motor(refusal) if refusal.is_conflict() => (StatusCode::CONFLICT, "instance_differs"),
            Invalid(_) | Motor(_) => return Self::bad_request(error),
            Settings(refusal) => return Self::bad_request(refusal).param(refusal.key()),
            NotSaved(_) => (StatusCode::INTERNAL_SERVER_ERROR, "state_not_saved"),
            ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
        };
        Self::new(status, code, error)
    }
}
