//! A bound port that serves HTTP/1 and HTTP/2, with or without TLS, within limits of count and time.
//!
//! A connection costs one task and one timer. Requests and events only note the time.

mod activity;
mod connection;
mod socket;
mod stream_stall;
mod tracked;

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use bytesize::ByteSize;
use http::{Request, Response};
use hyper::body::Incoming;
use serde::Deserialize;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use self::connection::{Connections, Seat};
pub use self::socket::ServerTls;
use crate::wire::{ErrorBody, ErrorShape};

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;
/// Connections beyond the cap that are held only to be told why they are refused.
const OVERFLOW_SEATS: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const WARNING_GAP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConnectionConfig {
    pub max: u32,
    pub header_size: ByteSize,
    /// From the accept, or from a later request's first byte, to the end of the headers.
    #[serde(with = "humantime_serde")]
    pub header_timeout: Duration,
    /// How long a client may read nothing of a reply that is waiting for it.
    #[serde(with = "humantime_serde")]
    pub write_timeout: Duration,
    /// Longer than a load balancer's usual 60 s, so that it is the one to close first.
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
}

impl Default for ConnectionConfig {
    fn default() -> Self {
        Self {
            max: 50_000,
            header_size: ByteSize::kib(64),
            header_timeout: Duration::from_secs(30),
            write_timeout: Duration::from_secs(60),
            idle_timeout: Duration::from_secs(120),
        }
    }
}

/// What a listener serves.
pub trait Routes: Send + Sync + 'static {
    type Body: http_body::Body<Data = Bytes, Error: Into<tower::BoxError>> + Send + 'static;
    type Future: Future<Output = Result<Response<Self::Body>, Infallible>> + Send + 'static;

    fn call(&self, request: Request<Incoming>) -> Self::Future;

    fn refuse(&self, error: ErrorBody<'static>, shape: ErrorShape) -> Self::Future;

    /// Whether work that is already admitted waits for this request, which is then never refused.
    fn completes_admitted_work(&self, _request: &Request<Incoming>) -> bool {
        false
    }
}

pub struct Listener {
    socket: TcpListener,
    config: ConnectionConfig,
    tls: Option<ServerTls>,
    seats: Seats,
}

/// The connections that a listener has admitted.
#[derive(Clone)]
pub struct Seats {
    free: Arc<Semaphore>,
    count: u32,
    closing: CancellationToken,
}

impl Seats {
    /// Admits no more, and closes each connection as soon as it is idle.
    pub fn close(&self) {
        self.closing.cancel();
    }

    pub async fn emptied(&self) {
        // The semaphore is never closed.
        let _all = self.free.acquire_many(self.count).await;
    }

    pub fn taken(&self) -> usize {
        self.count as usize - self.free.available_permits()
    }
}

impl Listener {
    pub fn bind(
        address: SocketAddr,
        config: ConnectionConfig,
        tls: Option<ServerTls>,
    ) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let seats = Seats {
            free: Arc::new(Semaphore::new(config.max as usize)),
            count: config.max,
            closing: CancellationToken::new(),
        };
        Ok(Self {
            socket: socket.listen(BACKLOG)?,
            config,
            tls,
            seats,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub fn seats(&self) -> Seats {
        self.seats.clone()
    }

    /// Serves for ever. Dropping the future closes the port and every connection.
    pub async fn serve(self, routes: impl Routes) {
        let connections = Arc::new(Connections::new(routes, &self.config, self.tls.clone()));
        let overflow = Arc::new(Semaphore::new(OVERFLOW_SEATS));
        let mut tasks = JoinSet::new();
        let mut warnings = Warnings::default();
        loop {
            let stream = tokio::select! {
                Some(_) = tasks.join_next() => continue,
                accepted = self.socket.accept() => accepted,
            };
            match stream {
                Ok((stream, _)) => {
                    let Some(seat) = self.seat(&overflow, &mut warnings).await else {
                        continue;
                    };
                    tasks.spawn(connections.clone().serve(without_delay(stream), seat));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Descriptors or memory have run out. Clients wait in the backlog until some return.
                Err(error) => {
                    warnings.warn(format_args!("cannot accept a connection for now: {error}"));
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn seat(&self, overflow: &Arc<Semaphore>, warnings: &mut Warnings) -> Option<Seat> {
        let Seats { free, closing, .. } = &self.seats;
        let refusal = if closing.is_cancelled() {
            connection::SHUTTING_DOWN
        } else if let Ok(permit) = free.clone().try_acquire_owned() {
            return Some(Seat::admitted(permit, closing));
        } else {
            let max = self.config.max;
            warnings.warn(format_args!("refusing connections: {max} are open"));
            connection::TOO_MANY_CONNECTIONS
        };
        let permit = overflow.clone().acquire_owned().await.ok()?;
        Some(Seat::refused(permit, refusal))
    }
}

fn without_delay(stream: TcpStream) -> TcpStream {
    // This fails only if the client has gone, which the first read reports.
    let _ = stream.set_nodelay(true);
    stream
}

/// Keeps an overloaded accept loop from flooding the log.
#[derive(Default)]
struct Warnings {
    last: Option<Instant>,
}

impl Warnings {
    fn warn(&mut self, message: std::fmt::Arguments<'_>) {
        if self.last.is_none_or(|last| last.elapsed() >= WARNING_GAP) {
            self.last = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}
