//! The engine's two listeners and their routes.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, to_bytes},
    response::{IntoResponse, Response},
};
use http::{Method, Request, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{
    SeenRequest,
    deliver::deliver,
    failure::{Failure, Halt},
    generation::Generation,
    handoff::{TRANSFER_PATH, Transfer},
    metrics, one_leg, probes,
    process::Process,
    request::Api,
    role_switch, scale_out,
};
use crate::{
    fleet::Role,
    protocol::{Engine, Protocol},
};

const BODY_LIMIT: usize = 256 << 20;
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

/// Serves until the process stops. When it returns, every socket is closed.
pub(super) async fn serve(process: Arc<Process>, api: TcpListener, bootstrap: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            () = process.stopped.cancelled() => break,
            Some(_) = connections.join_next() => continue,
            accepted = api.accept() => accepted,
            accepted = bootstrap.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => drop(connections.spawn(serve_connection(process.clone(), stream))),
            Err(_) => tokio::time::sleep(ACCEPT_BACK_OFF).await,
        }
    }
    connections.shutdown().await;
}

async fn serve_connection(process: Arc<Process>, stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?;
    process.observer().count(|counts| counts.connections += 1);
    let service = service_fn(|request| respond(&process, local, request));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(process.config.keep_alive)
        .serve_connection(TokioIo::new(stream), service);
    let served = process.controls.freezer.run(connection).await;
    served.map_err(io::Error::other)
}

/// An error closes the connection without an answer.
async fn respond(
    process: &Arc<Process>,
    local: SocketAddr,
    request: Request<Incoming>,
) -> io::Result<Response> {
    let (head, body) = request.into_parts();
    let body = to_bytes(Body::new(body), BODY_LIMIT).await;
    let request = SeenRequest {
        path: head.uri.path().to_owned(),
        headers: head.headers,
        body: body.map_err(io::Error::other)?,
    };
    let bootstrap = SocketAddr::new(local.ip().to_canonical(), process.config.bootstrap_port);
    let outcome = if local.port() == bootstrap.port() {
        bootstrap_route(process, &request).await
    } else if !is_authorized(process, &request) {
        Err(Failure::new(StatusCode::UNAUTHORIZED, "Unauthorized").into())
    } else if head.method == Method::POST {
        post(process, &request, bootstrap).await
    } else {
        get(process, &request.path).await
    };
    match outcome {
        Ok(response) => Ok(response),
        Err(Halt::Failed(failure)) => Ok(failure.response(process.engine(), &request.path)),
        Err(_) => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

fn is_authorized(process: &Process, request: &SeenRequest) -> bool {
    let Some(key) = &process.config.api_key else {
        return true;
    };
    let open = ["/health", "/ready", "/metrics", "/prometheus"];
    let bearer = request.header("authorization");
    open.iter().any(|path| request.path.starts_with(path))
        || bearer.and_then(|bearer| bearer.strip_prefix("Bearer ")) == Some(key)
}

fn reply(body: Value) -> Result<Response, Halt> {
    Ok(Json(body).into_response())
}

fn not_found<T>() -> Result<T, Halt> {
    Err(Failure::not_found("Not Found").into())
}

async fn bootstrap_route(process: &Process, request: &SeenRequest) -> Result<Response, Halt> {
    let config = &process.config;
    let role = if config.movable {
        Role::Prefill
    } else {
        config.role
    };
    match (request.path.as_str(), role, config.protocol) {
        (TRANSFER_PATH, ..) => reply(Transfer::serve(process, &request.body).await?),
        ("/query", Role::Prefill, Protocol::VllmMooncake) => reply(probes::engine_ids(process)),
        ("/health", Role::Prefill, Protocol::Sglang) => Ok("OK".into_response()),
        _ => not_found(),
    }
}

async fn get(process: &Process, path: &str) -> Result<Response, Halt> {
    match (path, process.engine()) {
        ("/health", _)
        | ("/ready", Engine::Sglang)
        | ("/health_generate", Engine::Sglang | Engine::Trtllm) => {
            Ok(probes::health(process, path).await?.into_response())
        }
        ("/v1/models", _) => reply(probes::models(process)),
        ("/server_info" | "/get_server_info", Engine::Sglang) => {
            reply(probes::server_info(process))
        }
        ("/kv_event_sources", Engine::Vllm) => reply(probes::event_sources(process)),
        ("/model_info" | "/get_model_info", Engine::Sglang) => reply(probes::model_info(process)),
        ("/metrics", Engine::Trtllm) => reply(json!([])),
        ("/metrics", _) | ("/prometheus/metrics", Engine::Trtllm) => {
            Ok(metrics::render(process).into_response())
        }
        _ => match path.strip_prefix("/v1/responses/") {
            Some(id) => reply(process.stored.get(id)?),
            None => not_found(),
        },
    }
}

async fn post(
    process: &Arc<Process>,
    request: &SeenRequest,
    bootstrap: SocketAddr,
) -> Result<Response, Halt> {
    let path = request.path.as_str();
    if (path, process.engine()) == ("/pd_role_switch", Engine::Sglang) {
        return Ok(role_switch::switch(process, &request.json()));
    }
    let remembered = process.config.remembered_requests;
    let open = process.observer().arrive(request, remembered);
    if let Some(api) = Api::at(path, process.engine()) {
        if api == Api::Tokens
            && let Err(refusal) = scale_out::check_enabled(process)
        {
            open.end();
            return Err(refusal.into());
        }
        let admitted = Generation::admit(process.clone(), api, request, bootstrap).await;
        return deliver(admitted, open).await;
    }
    let stored = path.strip_prefix("/v1/responses/");
    let outcome = match stored.and_then(|rest| rest.strip_suffix("/cancel")) {
        Some(id) => process.stored.cancel(id).map_err(Halt::from),
        None if path.starts_with("/v1/audio/") => one_leg::transcribe(process, request).await,
        None if one_leg::PATHS.contains(&path) => one_leg::answer(process, request).await,
        None if scale_out::PATHS.contains(&path) && process.engine() == Engine::Vllm => {
            scale_out::answer(process, request).map_err(Halt::from)
        }
        None => not_found(),
    };
    open.end();
    reply(outcome?)
}
