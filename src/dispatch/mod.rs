//! One request's life, laid out by phase. [`Dispatcher::serve`] shows the steps in order.
//!
//! That function owns a request until its response begins, and the response body owns it from
//! there. Dropping either cancels every leg and releases every lease.
//!
//! Whatever wraps a future here takes it pinned. Taken by value, it would be stored twice and copied
//! once at each level, and the levels multiply.

mod attempt;
mod cancel;
mod clock;
mod config;
mod context;
mod drain;
mod evidence;
mod failure;
mod failure_log;
mod fallback;
mod leg;
mod leg_error;
mod place;
mod plan;
mod read;
mod reply;
mod retry;
mod silence;
mod state;
mod wake;

use std::{net::SocketAddr, pin::pin, sync::Arc};

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tracing::Instrument;

#[cfg(feature = "redis")]
pub use self::read::stored::{REMEMBERED_RESPONSES, ResponseNews, StoredResponses};
use self::{cancel::CancelGuard, failure::Failure, reply::respond, state::DispatchState};
pub use self::{
    config::{CallbackBase, DispatchConfig, Limits, RetryConfig, Timeouts},
    plan::callback_slot::CALLBACK_PATH,
    read::{
        Operation,
        headers::{BATON_REQUEST_ID, REQUEST_ID},
    },
    reply::body::{ReplyBody, error_response},
};
use crate::{
    client::Client, fleet::Address, schedule::Scheduler, telemetry::Telemetry, tenant::Tenant,
    wire::ErrorShape,
};

#[derive(Clone)]
pub struct Dispatcher(Arc<DispatchState>);

impl Dispatcher {
    pub fn new(
        config: DispatchConfig,
        scheduler: Scheduler,
        telemetry: Telemetry,
        client: Client,
    ) -> Self {
        Self(Arc::new(DispatchState::new(
            config, scheduler, telemetry, client,
        )))
    }

    /// Takes a request from its head to the start of its response.
    pub async fn serve(
        &self,
        operation: Operation,
        tenant: Arc<Tenant>,
        request: Request<Incoming>,
    ) -> Response<ReplyBody> {
        let (state, route) = (&self.0, operation.route());
        let guard = match CancelGuard::open(&state.live, &state.telemetry, tenant, route, &request)
        {
            Ok(guard) => guard,
            Err(failure) => return error_response(failure.body(), route.error_shape()),
        };

        let steps = async {
            // 1. Read the request within its tenant's quota, and decide what kind of engine it needs.
            let request = read::request(state, operation, request, &guard).await?;

            // 2. Place it on engines, 3. call them, and 4. hold the reply until it has proved good.
            // The client has seen nothing yet, so `Retries` repeats these three after a failure.
            Ok::<_, Failure>(reply::begin_response(request).await)
        };
        let begun = guard
            .unless_stopped(pin!(steps))
            .instrument(guard.span().clone())
            .await;

        // 5. Relay the answer. The guard and the leases move into the response body.
        respond::to_client(begun.flatten(), guard, state.config.timeouts.hold)
    }

    /// Takes a `vllm-layerwise` D's callback. It answers without waiting for P, because each call
    /// occupies one of D's few threads.
    pub async fn call_back(&self, token: &str, body: Incoming) -> Response<ReplyBody> {
        match self
            .0
            .callbacks
            .deliver(token, self.0.uploads.read(body, None))
            .await
        {
            Ok(()) => ReplyBody::json(StatusCode::OK, "{}"),
            Err(failure) => error_response(failure.body(), ErrorShape::OpenAi),
        }
    }

    /// For as long as two routers share a port, a callback can reach the one that does not await it.
    pub fn pass_unknown_callbacks_to(&self, other_router: Option<SocketAddr>) {
        let address = |it: SocketAddr| Address::new(false, &it.ip().to_string(), it.port()).ok();
        (self.0.callbacks).pass_unknown_to(other_router.and_then(address));
    }

    /// Whether this call stopped a running request.
    pub fn stop(&self, key: u64) -> bool {
        self.0.live.stop(key)
    }

    pub fn stop_all(&self) {
        self.0.live.stop_all();
    }

    /// Tells running requests of each drain deadline as it passes, for ever.
    pub async fn follow_drains(self) {
        let state = &self.0;
        state.overdue.follow(&state.scheduler, &state.live).await;
    }

    #[cfg(feature = "redis")]
    pub fn stored_responses(&self) -> Arc<StoredResponses> {
        self.0.stored.clone()
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.0.scheduler
    }
}
