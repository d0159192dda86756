//! The URL that a `vllm-layerwise` D posts to. It carries no credentials, so it holds a token that
//! cannot be guessed, belongs to one live attempt, and works once.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use bytes::Bytes;
use dashmap::DashMap;
use http::{Response, StatusCode};
use hyper::body::Incoming;
use tokio::{
    net::{UdpSocket, lookup_host},
    sync::oneshot,
};

use super::{
    CallbackBase, Dispatcher, ReplyBody, Shared, error_response,
    failure::{Failure, Fault},
};
use crate::{
    fleet::Address,
    protocol::RequestError,
    wire::{ErrorShape, Object},
};

pub const CALLBACK_PATH: &str = "/v1/metaserver/";

pub type Callbacks = DashMap<String, oneshot::Sender<Bytes>>;

/// A callback that may come until this is dropped.
pub struct Expected {
    shared: Arc<Shared>,
    token: String,
}

impl Expected {
    /// Returns the URL for `decode` to post to, and where its body will arrive.
    pub async fn open(
        shared: &Arc<Shared>,
        decode: &Address,
    ) -> Result<(Self, String, oneshot::Receiver<Bytes>), Failure> {
        let cannot = |why: &dyn std::fmt::Display| {
            let message = format!("there is no address for the decode engine to call back: {why}");
            Failure::new(
                Fault::Baton,
                StatusCode::INTERNAL_SERVER_ERROR,
                "no_callback_address",
                message,
            )
        };
        let base = match &shared.config.callback {
            CallbackBase::Url(url) => url.to_string(),
            CallbackBase::Listener(listener) => {
                format!(
                    "http://{}",
                    as_seen_from(decode, *listener)
                        .await
                        .map_err(|error| cannot(&error))?
                )
            }
        };
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| cannot(&error))?;
        let token = hex::encode(secret);
        let url = format!("{base}{CALLBACK_PATH}{token}");
        let (sender, receiver) = oneshot::channel();
        shared.callbacks.insert(token.clone(), sender);
        Ok((
            Self {
                shared: shared.clone(),
                token,
            },
            url,
            receiver,
        ))
    }

    pub fn is_unanswered(&self) -> bool {
        self.shared.callbacks.contains_key(&self.token)
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.shared.callbacks.remove(&self.token);
    }
}

async fn as_seen_from(decode: &Address, listener: SocketAddr) -> io::Result<SocketAddr> {
    if !listener.ip().is_unspecified() && !listener.ip().is_loopback() {
        return Ok(listener);
    }
    let peers = Vec::from_iter(lookup_host((decode.host(), decode.port())).await?);
    let peer = peers
        .iter()
        .find(|peer| peer.is_ipv4() == listener.is_ipv4())
        .or(peers.first());
    let peer = peer.ok_or(io::ErrorKind::NotFound)?;
    match (listener.ip().is_loopback(), peer.ip().is_loopback()) {
        (true, true) => Ok(listener),
        (true, false) => Err(io::Error::other(
            "Baton listens on loopback; change listen, or set callback_url",
        )),
        (false, _) => {
            // Connecting a UDP socket sends nothing. It only asks which interface leads there.
            let any: IpAddr = if peer.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(peer).await?;
            Ok(SocketAddr::new(socket.local_addr()?.ip(), listener.port()))
        }
    }
}

impl Dispatcher {
    /// Answers at once, without waiting for P: each call occupies one of D's few threads.
    pub async fn call_back(&self, token: &str, body: Incoming) -> Response<ReplyBody> {
        match self.accept_callback(token, body).await {
            Ok(()) => ReplyBody::json(StatusCode::OK, "{}"),
            Err(failure) => error_response(failure.body(), ErrorShape::OpenAi),
        }
    }

    async fn accept_callback(&self, token: &str, body: Incoming) -> Result<(), Failure> {
        let unknown = || {
            Failure::new(
                Fault::Client,
                StatusCode::NOT_FOUND,
                "unknown_callback",
                "no request awaits this callback",
            )
        };
        if !self.0.callbacks.contains_key(token) {
            return Err(unknown());
        }
        let posted = Object::parse(self.0.uploads.read(body).await?).map_err(RequestError::from)?;
        let (_, sender) = self.0.callbacks.remove(token).ok_or_else(unknown)?;
        sender.send(posted.text().clone()).map_err(|_| unknown())
    }
}
