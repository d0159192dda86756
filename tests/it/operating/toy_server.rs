//! A listener with toy routes.

use std::{convert::Infallible, future::pending, net::SocketAddr, time::Duration};

use axum::body::Body;
use baton::internals::{
    server::{ConnectionConfig, ConnectionLimit, Listener, RequestLimits, ServerTls},
    wire::{ErrorBody, ErrorShape},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::Empty;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;
use tower::ServiceBuilder;
use tower_http::validate_request::ValidateRequestHeaderLayer;

use crate::harness::{connect_without_delay, within};

/// The size of the reply to `/large`, which comes in two pieces.
pub const LARGE: usize = 3 << 20;
const NEVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub struct Toy {
    pub began: CancellationToken,
    pub dropped: CancellationToken,
}

impl Toy {
    async fn answer(self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        self.began.cancel();
        let work = self.dropped.drop_guard();
        Ok(Response::new(match request.uri().path() {
            "/hang" | "/callback/hang" => pending().await,
            "/panic" => panic!("a route with a bug"),
            "/endless" => Body::from_stream(stream::repeat(()).map(move |()| {
                let _held = &work;
                Ok::<_, Infallible>(Bytes::from_static(&[b'x'; 4096]))
            })),
            "/large" => {
                let half = Ok::<_, Infallible>(Bytes::from(vec![b'x'; LARGE / 2]));
                Body::from_stream(stream::repeat(half).take(2))
            }
            _ => Body::from("done"),
        }))
    }
}

fn error_response(error: ErrorBody<'static>, _: ErrorShape) -> Response<Body> {
    let response = Response::builder().status(error.status);
    response.body(error.code.into()).unwrap()
}

pub struct Server {
    pub address: SocketAddr,
    pub limit: ConnectionLimit,
    pub toy: Toy,
}

impl Server {
    /// Every time-out is long but for those that `adjust` shortens.
    pub fn start(adjust: impl FnOnce(&mut ConnectionConfig)) -> Self {
        Self::with_tls(None, adjust)
    }

    pub fn with_tls(tls: Option<ServerTls>, adjust: impl FnOnce(&mut ConnectionConfig)) -> Self {
        let mut config = ConnectionConfig {
            header_timeout: NEVER,
            write_timeout: NEVER,
            idle_timeout: NEVER,
            ..ConnectionConfig::default()
        };
        adjust(&mut config);
        let limits = ValidateRequestHeaderLayer::custom(RequestLimits {
            header_size: config.header_size,
            completes_admitted_work: |request| request.uri().path().starts_with("/callback"),
            error_response,
        });
        let listener = Listener::bind(([127, 0, 0, 1], 0).into(), config, tls).unwrap();
        let server = Self {
            address: listener.address().unwrap(),
            limit: listener.limit(),
            toy: Toy::default(),
        };
        let toy = server.toy.clone();
        let layers = ServiceBuilder::new().layer(limits);
        tokio::spawn(listener.serve(layers.service_fn(move |request| toy.clone().answer(request))));
        server
    }

    pub async fn send(&self, bytes: &str) -> TcpStream {
        let mut socket = connect_without_delay(self.address).await;
        within(socket.write_all(bytes.as_bytes())).await.unwrap();
        socket
    }

    /// Everything that the server says before it closes the connection.
    pub async fn answer(&self, bytes: &str) -> String {
        let (mut socket, mut answer) = (self.send(bytes).await, String::new());
        within(socket.read_to_string(&mut answer)).await.unwrap();
        answer
    }

    pub async fn get(&self, path: &str) -> String {
        let request = format!("GET {path} HTTP/1.1\r\nconnection: close\r\n\r\n");
        self.answer(&request).await
    }

    pub async fn http2(&self) -> http2::SendRequest<Empty<Bytes>> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(16 << 10);
        let socket = TokioIo::new(self.send("").await);
        let (sender, connection) = builder.handshake(socket).await.unwrap();
        tokio::spawn(connection);
        sender
    }
}

pub fn get(path: &str) -> Request<Empty<Bytes>> {
    let request = Request::get(format!("http://localhost{path}"));
    request.body(Empty::new()).unwrap()
}
