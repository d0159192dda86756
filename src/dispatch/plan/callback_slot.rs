//! The URL that a `vllm-layerwise` D posts to. It carries no credentials, so it holds a token that
//! cannot be guessed, belongs to one live attempt, and works once.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use dashmap::DashMap;
use http::{Request, StatusCode};
use tokio::{
    net::{UdpSocket, lookup_host},
    sync::oneshot,
    time::timeout,
};

use crate::{
    client::{Client, ClientOptions},
    dispatch::{
        config::CallbackBase,
        failure::{Failure, Fault},
    },
    fleet::Address,
    protocol::RequestError,
    wire::Object,
};

pub const CALLBACK_PATH: &str = "/v1/metaserver/";
/// Follows the token, so that two routers do not pass a callback to and fro.
const PASSED_ON: &str = "-passed-on";
const PASS_ON_WITHIN: Duration = Duration::from_secs(5);

/// The callbacks that are awaited, by token.
#[derive(Clone, Default)]
pub struct Callbacks {
    awaited: Arc<DashMap<String, oneshot::Sender<Bytes>>>,
    /// During an upgrade, the other router on this port.
    other_router: Arc<ArcSwapOption<Address>>,
}

impl Callbacks {
    /// Returns a new slot, and where the body that is posted to it will arrive.
    pub fn open(&self) -> (CallbackSlot, oneshot::Receiver<Bytes>) {
        let token = hex::encode(rand::random::<[u8; 16]>());
        let (sender, receiver) = oneshot::channel();
        self.awaited.insert(token.clone(), sender);
        let callbacks = self.clone();
        (CallbackSlot { callbacks, token }, receiver)
    }

    pub fn pass_unknown_to(&self, other_router: Option<Address>) {
        self.other_router.store(other_router.map(Arc::new));
    }

    /// The body is read only if the token is awaited, or the other router may await it.
    pub async fn deliver(
        &self,
        token: &str,
        body: impl Future<Output = Result<Bytes, Failure>>,
    ) -> Result<(), Failure> {
        let unknown = || Failure::not_found("unknown_callback", "no request awaits this callback");
        let passed_on = token.strip_suffix(PASSED_ON);
        let token = passed_on.unwrap_or(token);
        if !self.awaited.contains_key(token) {
            let other = self
                .other_router
                .load_full()
                .filter(|_| passed_on.is_none());
            return pass_on(&*other.ok_or_else(unknown)?, token, body.await?)
                .await
                .ok_or_else(unknown);
        }
        let posted = Object::parse(body.await?).map_err(RequestError::from)?;
        let (_, sender) = self.awaited.remove(token).ok_or_else(unknown)?;
        sender.send(posted.text().clone()).map_err(|_| unknown())
    }
}

/// None unless that router took it.
async fn pass_on(router: &Address, token: &str, body: Bytes) -> Option<()> {
    let request = Request::post(format!("{CALLBACK_PATH}{token}{PASSED_ON}"))
        .body(body)
        .ok()?;
    // The engines' client would send their key.
    let client = Client::new(ClientOptions::default());
    let reply = timeout(PASS_ON_WITHIN, client.open(router, request)).await;
    reply.ok()?.ok()?.status.is_success().then_some(())
}

/// A callback that may come until this is dropped.
pub struct CallbackSlot {
    callbacks: Callbacks,
    token: String,
}

impl CallbackSlot {
    pub fn url(&self, base: &str) -> String {
        format!("{base}{CALLBACK_PATH}{}", self.token)
    }

    pub fn is_unanswered(&self) -> bool {
        self.callbacks.awaited.contains_key(&self.token)
    }
}

impl Drop for CallbackSlot {
    fn drop(&mut self) {
        self.callbacks.awaited.remove(&self.token);
    }
}

/// Where `decode` can reach the inference listener.
pub async fn base_url(base: &CallbackBase, decode: &Address) -> Result<String, Failure> {
    let listener = match base {
        CallbackBase::Url(url) => return Ok(url.to_string()),
        CallbackBase::Listener(listener) => as_seen_from(decode, *listener).await,
    };
    listener
        .map(|listener| format!("http://{listener}"))
        .map_err(|why| {
            let message = format!("there is no address for the decode engine to call back: {why}");
            Failure::new(
                Fault::Baton,
                StatusCode::INTERNAL_SERVER_ERROR,
                "no_callback_address",
                message,
            )
        })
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
