//! One client connection, from the accept to the close.

use std::{pin::pin, sync::Arc};

use http::{Request, StatusCode};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{rt::TokioIo, server::conn::auto};
use tokio::{net::TcpStream, sync::OwnedSemaphorePermit};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::{
    ConnectionConfig, Routes,
    activity::Activity,
    socket::{ServerTls, Socket},
    stream_stall::StreamExecutor,
    tracked::TrackedReply,
};
use crate::wire::{ErrorBody, ErrorShape};

/// Bounds what one connection buffers in each direction, and so what a slow reader can hold.
const BUFFER_BYTES: usize = 64 << 10;
const STREAMS_PER_CONNECTION: u32 = 1024;

pub const SHUTTING_DOWN: ErrorBody<'static> = ErrorBody {
    status: StatusCode::SERVICE_UNAVAILABLE,
    code: "shutting_down",
    param: None,
    message: "the router is shutting down",
};

pub const TOO_MANY_CONNECTIONS: ErrorBody<'static> = ErrorBody {
    status: StatusCode::SERVICE_UNAVAILABLE,
    code: "too_many_connections",
    param: None,
    message: "the router has as many open connections as connections.max allows",
};

const HEADERS_TOO_LARGE: ErrorBody<'static> = ErrorBody {
    status: StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
    code: "headers_too_large",
    param: None,
    message: "the request's headers are larger than connections.header_size allows",
};

/// A connection's place in the listener's count.
pub struct Seat {
    _permit: OwnedSemaphorePermit,
    /// Once cancelled, the connection closes as soon as it is idle.
    closing: CancellationToken,
    refusal: Option<ErrorBody<'static>>,
}

impl Seat {
    pub fn admitted(permit: OwnedSemaphorePermit, closing: &CancellationToken) -> Self {
        Self {
            _permit: permit,
            // A child has its own lock, which the connection takes on every wake-up.
            closing: closing.child_token(),
            refusal: None,
        }
    }

    /// The connection gets one answer, and is then closed.
    pub fn refused(permit: OwnedSemaphorePermit, refusal: ErrorBody<'static>) -> Self {
        Self {
            _permit: permit,
            closing: CancellationToken::new(),
            refusal: Some(refusal),
        }
    }
}

/// What all the connections of a listener share.
pub struct Connections<R> {
    routes: R,
    config: ConnectionConfig,
    tls: Option<ServerTls>,
    http: auto::Builder<StreamExecutor>,
}

impl<R: Routes> Connections<R> {
    pub fn new(routes: R, config: &ConnectionConfig, tls: Option<ServerTls>) -> Self {
        let header_bytes = u32::try_from(config.header_size.as_u64()).unwrap_or(u32::MAX);
        let mut http = auto::Builder::new(StreamExecutor {
            write_timeout: config.write_timeout,
        });
        // hyper's own header timer is made anew for each request, so `Activity` stands in for it.
        http.http1()
            .header_read_timeout(None)
            .max_buf_size(BUFFER_BYTES.max(header_bytes as usize));
        http.http2()
            .max_header_list_size(header_bytes)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .max_send_buf_size(BUFFER_BYTES);
        Self {
            routes,
            config: config.clone(),
            tls,
            http,
        }
    }

    pub async fn serve(self: Arc<Self>, stream: TcpStream, seat: Seat) {
        let activity = Arc::new(Activity::new(&self.config));
        tokio::select! {
            biased;
            served = self.speak_http(stream, &seat, &activity) => {
                if let Err(error) = served {
                    tracing::debug!(%error, "a client connection failed");
                }
            }
            waiting_for = activity.overdue() => {
                tracing::debug!(?waiting_for, "a client connection timed out");
            }
        }
    }

    async fn speak_http(
        &self,
        stream: TcpStream,
        seat: &Seat,
        activity: &Arc<Activity>,
    ) -> Result<(), BoxError> {
        let hurry = match seat.refusal {
            None => seat.closing.clone(),
            Some(_) => CancellationToken::new(),
        };
        let handshake = Socket::new(stream, activity.clone(), hurry).secure(self.tls.as_ref());
        let Some(socket) = seat.closing.run_until_cancelled(handshake).await else {
            return Ok(());
        };
        let service = service_fn(|request: Request<Incoming>| {
            let version = request.version();
            let reply = self.reply(request, seat);
            TrackedReply::new(reply, activity.clone(), version, seat.refusal.is_some())
        });
        let mut connection = pin!(self.http.serve_connection(TokioIo::new(socket?), service));
        tokio::select! {
            biased;
            served = connection.as_mut() => return served,
            () = seat.closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }

    fn reply(&self, request: Request<Incoming>, seat: &Seat) -> R::Future {
        let shape = || ErrorShape::for_path(request.uri().path());
        if let Some(refusal) = seat.refusal {
            seat.closing.cancel();
            if !self.routes.completes_admitted_work(&request) {
                return self.routes.refuse(refusal, shape());
            }
        }
        if head_bytes(&request) as u64 > self.config.header_size.as_u64() {
            return self.routes.refuse(HEADERS_TOO_LARGE, shape());
        }
        self.routes.call(request)
    }
}

/// hyper refuses only what outgrows its buffer, which may be larger than the limit.
fn head_bytes(request: &Request<Incoming>) -> usize {
    let target = request.uri().path_and_query();
    let fields = request.headers().iter();
    let fields = fields.map(|(name, value)| name.as_str().len() + value.len());
    target.map_or(0, |target| target.as_str().len()) + fields.sum::<usize>()
}
