//! A pooled HTTP/1.1 client that works inside its caller's task.
//!
//! hyper's client gives each connection a task and a read buffer of its own, and passes a reply on
//! chunk by chunk. Here a request is one vectored write, whatever one read brings leaves in one
//! piece, and a waiting stream holds no buffer. Dropping a call or its reply closes the connection.

mod connection;
mod connector;
mod decoder;
mod error;
mod framing;
mod head;
mod options;
mod pool;
mod reply;
mod resolver;
mod timeout;
#[cfg(feature = "tls")]
pub mod tls;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http::{Method, Request, Response, header};
use tokio::time::Instant;

pub use self::head::{Head, HeaderLines};
#[cfg(feature = "tls")]
pub use self::tls::crypto_provider;
use self::{connector::Connector, pool::ConnectionPools};
pub use self::{
    error::TransportError,
    options::ClientOptions,
    reply::Reply,
    timeout::{grace_if_late, timeout_while_awake},
};
use crate::{fleet::Address, wire::Rope};

/// A server that closes an idle connection does so before it could read a request. One that closes
/// later had the request, and failed it.
const STALE_WITHIN: Duration = Duration::from_millis(250);
const SWEEP_EVERY: Duration = Duration::from_millis(500);

/// Only connecting has a deadline here. Callers bound the rest.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    connector: Connector,
    pools: ConnectionPools,
    authorization: ArcSwapOption<String>,
}

/// Whether a call may use a connection that has been used before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Allowed,
    Never,
}

impl Client {
    pub fn new(options: ClientOptions) -> Self {
        let client = Self(Arc::new(Shared {
            connector: Connector::new(&options),
            pools: ConnectionPools::new(options.idle_timeout),
            authorization: ArcSwapOption::empty(),
        }));
        client.set_api_key(options.api_key.as_deref());
        client
    }

    /// Runs for ever. Without it, a connection that has rested too long stays open until the next call.
    pub async fn close_idle_connections(self) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            self.0.pools.close_expired();
        }
    }

    pub fn set_api_key(&self, key: Option<&str>) {
        self.0
            .authorization
            .store(key.map(|key| Arc::new(format!("Bearer {key}"))));
    }

    pub async fn get(
        &self,
        to: &Address,
        path: &str,
        limit: usize,
    ) -> Result<Response<Bytes>, TransportError> {
        let head = Head::new(&Method::GET, to, path);
        self.open_twice(to, head, Bytes::new())
            .await?
            .into_response(limit)
            .await
    }

    /// Sends `request`, whose URI is a path, and reads a whole response of at most `limit` bytes.
    pub async fn fetch(
        &self,
        to: &Address,
        request: Request<Bytes>,
        limit: usize,
    ) -> Result<Response<Bytes>, TransportError> {
        self.open(to, request).await?.into_response(limit).await
    }

    /// Sends `request`, whose URI is a path, and waits for the response's head.
    pub async fn open(
        &self,
        to: &Address,
        request: Request<Bytes>,
    ) -> Result<Reply, TransportError> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut head = Head::new(&parts.method, to, path);
        for (name, value) in &parts.headers {
            if name != header::HOST && name != header::CONTENT_LENGTH {
                head.lines.push(name.as_str(), value.as_bytes());
            }
        }
        self.open_twice(to, head, body).await
    }

    async fn open_twice(
        &self,
        to: &Address,
        head: Head,
        body: Bytes,
    ) -> Result<Reply, TransportError> {
        match self
            .send(to, head.clone(), body.clone().into(), Reuse::Allowed, || {})
            .await
        {
            Err(TransportError::Stale) => {
                self.send(to, head, body.into(), Reuse::Never, || {}).await
            }
            result => result,
        }
    }

    /// Sends a request once. `on_sent` runs as soon as all of it is written.
    pub async fn send(
        &self,
        to: &Address,
        head: Head,
        body: Rope,
        reuse: Reuse,
        on_sent: impl FnOnce(),
    ) -> Result<Reply, TransportError> {
        let head = head.finish(
            self.0.authorization.load().as_deref().map(String::as_str),
            body.size(),
        );
        let pool = self.0.pools.of(to);
        let pooled = (reuse == Reuse::Allowed).then(|| pool.take()).flatten();
        let reused_at = pooled.as_ref().map(|_| Instant::now());
        let mut connection = match pooled {
            Some(connection) => connection,
            None => Box::pin(self.0.connector.connect(to)).await?,
        };
        let sent_whole = connection.write(&head, &body, on_sent).await;
        drop((head, body));
        match Reply::receive(connection, sent_whole.then_some(pool)).await? {
            Some(reply) => Ok(reply),
            None if reused_at.is_some_and(|at| at.elapsed() < STALE_WITHIN) => {
                Err(TransportError::Stale)
            }
            None => Err(TransportError::Closed),
        }
    }
}
