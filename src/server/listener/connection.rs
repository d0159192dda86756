//! One client connection, from the accept to the close.

use std::{convert::Infallible, future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{HeaderValue, Request, Response, Version, header};
use http_body::Body;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{rt::TokioIo, server::conn::auto};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, Service, ServiceExt};

use super::{
    activity::Activity,
    config::ConnectionConfig,
    connection_limit::ConnectionPermit,
    socket::{ServerTls, Socket},
    stream_stall::StreamExecutor,
    tracked::OpenRequest,
};

/// Bounds what one connection buffers in each direction, and so what a slow reader can hold.
const BUFFER_BYTES: usize = 64 << 10;
const STREAMS_PER_CONNECTION: u32 = 1024;
/// How long a connection may stay idle once a successor has the port.
const LAST_REQUEST_WITHIN: Duration = Duration::from_secs(10);

/// A tower service that a listener can serve. It is cloned for each request.
pub trait HttpService:
    Service<Request<Incoming>, Response = Response<Self::Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Body = B;
}

/// What all the connections of a listener share.
pub struct Connections<S> {
    pub service: S,
    pub config: ConnectionConfig,
    pub tls: Option<ServerTls>,
}

impl<S: HttpService> Connections<S> {
    fn http(&self, activity: Arc<Activity>) -> auto::Builder<StreamExecutor> {
        let header_bytes = u32::try_from(self.config.header_size.as_u64()).unwrap_or(u32::MAX);
        let mut http = auto::Builder::new(StreamExecutor {
            write_timeout: self.config.write_timeout,
            activity,
        });
        // hyper's own header timer is made anew for each request, so `Activity` stands in for it.
        http.http1()
            .header_read_timeout(None)
            .max_buf_size(BUFFER_BYTES.max(header_bytes as usize));
        http.http2()
            .max_header_list_size(header_bytes)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            // A client may cancel at once all that it may open. More is a flood.
            .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
            .max_send_buf_size(BUFFER_BYTES);
        http
    }

    pub async fn serve(self: Arc<Self>, stream: TcpStream, permit: ConnectionPermit) {
        let (permit, activity) = (Arc::new(permit), Arc::new(Activity::new(&self.config)));
        tokio::select! {
            biased;
            served = self.speak_http(stream, &permit, &activity) => {
                if let Err(error) = served {
                    tracing::debug!(%error, "a client connection failed");
                }
            }
            waiting_for = activity.overdue() => {
                tracing::debug!(?waiting_for, "a client connection timed out");
            }
            () = permit.must_give_way(&activity), if permit.refusal.is_some() => {
                tracing::debug!("closed a refused connection to make room for another");
            }
        }
    }

    async fn speak_http(
        &self,
        stream: TcpStream,
        permit: &Arc<ConnectionPermit>,
        activity: &Arc<Activity>,
    ) -> Result<(), BoxError> {
        let shutting_down = match permit.refusal {
            None => permit.closing.clone(),
            Some(_) => CancellationToken::new(),
        };
        let handshake =
            Socket::new(stream, activity.clone(), shutting_down).secure(self.tls.as_ref());
        let mut time_to_close = pin!(time_to_close(permit, activity));
        let socket = tokio::select! {
            biased;
            () = &mut time_to_close => return Ok(()),
            socket = handshake => socket?,
        };
        let service = service_fn(|mut request: Request<Incoming>| {
            if let Some(refusal) = permit.refusal {
                request.extensions_mut().insert(refusal);
                permit.closing.cancel();
            }
            let multiplexed = request.version() == Version::HTTP_2;
            let permit = permit.clone();
            let open = OpenRequest::new(activity.clone(), multiplexed);
            let reply = self.service.clone().oneshot(request);
            reply.map_ok(move |mut response| {
                if !multiplexed && (permit.refusal.is_some() || permit.has_successor()) {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                response.map(|body| open.until_end_of(body))
            })
        });
        let http = self.http(activity.clone());
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            biased;
            served = connection.as_mut() => return served,
            () = time_to_close => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }
}

/// Closing an idle HTTP/1 connection loses a request that is on its way. With a successor to go to,
/// the client is rather told to leave in its next reply. HTTP/2 can say so at any time.
async fn time_to_close(permit: &ConnectionPermit, activity: &Activity) {
    permit.closing.cancelled().await;
    // A new connection may yet turn out to be HTTP/2. Its first request wakes this very task.
    let is_multiplexed = poll_fn(|_| match activity.is_multiplexed() {
        true => Poll::Ready(()),
        false => Poll::Pending,
    });
    if permit.has_successor() {
        tokio::select! {
            () = is_multiplexed => {}
            () = activity.unused_for(LAST_REQUEST_WITHIN) => {}
        }
    }
}
