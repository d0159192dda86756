//! A bound port that serves HTTP/1 and HTTP/2, with or without TLS, within limits of count and time.
//!
//! A connection costs one task and one timer. Requests and events only note the time.

mod activity;
mod config;
mod connection;
mod connection_limit;
mod handover;
mod socket;
mod stream_stall;
mod tracked;

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket},
    task::{JoinError, JoinSet},
    time::{Instant, sleep},
};

use self::connection::Connections;
pub use self::{
    config::ConnectionConfig,
    connection::HttpService,
    connection_limit::{ConnectionLimit, Refusal},
    handover::{Briefing, Inheritance, Offer, Predecessor, Successor, Taken},
    socket::ServerTls,
};

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;
/// What the kernel may hold for a connection that it cannot send yet. Left alone, Linux takes
/// megabytes and asks for more only when a third has gone, so a slow reader looks like none.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 32 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const WARNING_GAP: Duration = Duration::from_secs(10);

pub struct Listener {
    socket: TcpListener,
    config: ConnectionConfig,
    tls: Option<ServerTls>,
    limit: ConnectionLimit,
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
        // Connections inherit it. Some sandboxes lack the option, and serving matters more.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        socket.bind(address)?;
        Self::adopt(socket.listen(BACKLOG)?.into_std()?, config, tls)
    }

    /// Takes a socket that listens already, and does not block.
    pub fn adopt(
        socket: std::net::TcpListener,
        config: ConnectionConfig,
        tls: Option<ServerTls>,
    ) -> io::Result<Self> {
        Ok(Self {
            socket: TcpListener::from_std(socket)?,
            limit: ConnectionLimit::new(config.max),
            config,
            tls,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub fn limit(&self) -> ConnectionLimit {
        self.limit.clone()
    }

    /// Serves until a successor has the port and the last connection has closed. Dropping the future
    /// closes the port and every connection.
    ///
    /// A request on a connection that was not admitted carries a `Refusal` as an extension.
    pub async fn serve(self, service: impl HttpService) {
        let connections = Arc::new(Connections {
            service,
            config: self.config.clone(),
            tls: self.tls,
        });
        let mut tasks = JoinSet::new();
        // An overloaded accept loop must not flood the log.
        let mut next_warning = Instant::now();
        let mut warn = |message: fmt::Arguments<'_>| {
            if Instant::now() >= next_warning {
                next_warning = Instant::now() + WARNING_GAP;
                tracing::warn!("{message}");
            }
        };
        loop {
            let stream = tokio::select! {
                Some(ended) = tasks.join_next() => {
                    report_panic(ended);
                    continue;
                }
                () = self.limit.until_succeeded() => break,
                accepted = self.socket.accept() => accepted,
            };
            match stream {
                Ok((stream, _)) => {
                    let permit = self.limit.acquire().await;
                    if permit.refusal == Some(Refusal::TooManyConnections) {
                        let max = self.config.max;
                        warn(format_args!("refusing connections: {max} are open"));
                    }
                    // This fails only if the client has gone, which the first read reports.
                    let _ = stream.set_nodelay(true);
                    tasks.spawn(connections.clone().serve(stream, permit));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Descriptors or memory have run out. Clients wait in the backlog until some return.
                Err(error) => {
                    warn(format_args!("cannot accept a connection for now: {error}"));
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(self.socket);
        // Only now, so that no connection that was accepted is refused.
        self.limit.close();
        while let Some(ended) = tasks.join_next().await {
            report_panic(ended);
        }
    }
}

fn report_panic(ended: Result<(), JoinError>) {
    if ended.is_err() {
        tracing::error!("a panic closed a client's connection");
    }
}
