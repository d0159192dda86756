//! `/aliases`.

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{error::ApiError, extract::Id, json_body::JsonBody, state::AdminState};
use crate::schedule::{Alias, Scheduler, Weights};

pub fn routes() -> Router<AdminState> {
    // Names such as `org/coder` have slashes.
    Router::new()
        .route("/aliases", get(list))
        .route("/aliases/{*name}", get(show).put(set).delete(remove))
}

fn view(scheduler: &Scheduler, alias: &Alias) -> Value {
    let problem =
        (scheduler.alias_error(alias)).or_else(|| scheduler.unknown_targets_error(alias, &[]));
    json!({
        "name": alias.name,
        "models": alias.models,
        "source": if alias.is_from_api { "api" } else { "config" },
        "targets": scheduler.alias_targets(alias),
        "problem": problem.map(|error| error.to_string()),
    })
}

fn view_of(scheduler: &Scheduler, name: &str) -> Result<Json<Value>, ApiError> {
    match scheduler.aliases().named(name) {
        Some(alias) => Ok(Json(view(scheduler, alias))),
        None => Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "alias_not_found",
            format!("there is no alias {name:?}"),
        )),
    }
}

async fn list(State(state): State<AdminState>) -> Json<Value> {
    let aliases = state.scheduler.aliases();
    let views = aliases.all().map(|alias| view(&state.scheduler, alias));
    Json(json!({"aliases": Value::from_iter(views)}))
}

async fn show(State(state): State<AdminState>, Id(name): Id) -> Result<Json<Value>, ApiError> {
    view_of(&state.scheduler, &name)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with models")]
struct AliasBody {
    models: Weights,
}

async fn set(
    State(state): State<AdminState>,
    Id(name): Id,
    JsonBody(AliasBody { models }): JsonBody<AliasBody>,
) -> Result<Json<Value>, ApiError> {
    let weights = json!(models);
    state.registrations.set_alias(&name, Some(models)).await?;
    tracing::info!(alias = name, %weights, "an alias was set");
    view_of(&state.scheduler, &name)
}

async fn remove(State(state): State<AdminState>, Id(name): Id) -> Result<Json<Value>, ApiError> {
    let removed = view_of(&state.scheduler, &name)?;
    state.registrations.set_alias(&name, None).await?;
    tracing::info!(alias = name, "an alias was deleted");
    Ok(removed)
}
