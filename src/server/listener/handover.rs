//! Passes listening sockets from a draining router to its successor on the same host.
//!
//! Both then hold the same sockets, so a port is never closed and its backlog is never lost. They
//! meet at an abstract Unix socket, which Linux scopes like the port that it is named after. The two
//! may be different releases, so the exchange must stay as it is:
//!
//! 1. The successor connects. A router answers only once it drains.
//! 2. The router sends one byte with three descriptors, and then its [`Briefing`] as a line of JSON.
//! 3. Once the successor is ready to accept, it says so with one byte.
//! 4. The router hangs up when it has finished its work.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{SocketAddr, TcpListener},
    os::{
        fd::{AsFd, OwnedFd},
        unix,
    },
    time::Duration,
};

use rustix::{
    cmsg_space,
    io::{FdFlags, fcntl_setfd},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
    },
    process::geteuid,
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use super::{ACCEPT_PAUSE, Listener};

/// A successor may start before the router has acted on its signal.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const MAX_BRIEFING_BYTES: u64 = 16 << 20;
/// The inference socket, the admin socket and the meeting point, in this order.
const DESCRIPTORS: usize = 3;
const TOOK_BOTH: u8 = b'b';
const TOOK_INFERENCE: u8 = b'i';

/// What a successor has to know of the router that it replaces.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Briefing {
    pub runnable_models: Vec<String>,
    /// Where it still takes the callbacks that its requests await.
    pub callbacks: Option<SocketAddr>,
}

fn meeting_point_name(inference: SocketAddr) -> String {
    format!("\0baton-handover-{inference}")
}

/// An abstract socket has no permissions, so each side checks the other.
fn is_same_user(peer: &UnixStream) -> bool {
    peer.peer_cred()
        .is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

/// A router's sockets, kept for whoever follows it.
pub struct Offer {
    meeting_point: UnixListener,
    inference: OwnedFd,
    admin: OwnedFd,
}

impl Offer {
    /// A router that has inherited its port has inherited the `meeting_point` with it.
    pub fn new(
        inference: &Listener,
        admin: &Listener,
        meeting_point: Option<UnixListener>,
    ) -> io::Result<Self> {
        Ok(Self {
            meeting_point: match meeting_point {
                Some(inherited) => inherited,
                None => UnixListener::bind(meeting_point_name(inference.address()?))?,
            },
            inference: inference.socket.as_fd().try_clone_to_owned()?,
            admin: admin.socket.as_fd().try_clone_to_owned()?,
        })
    }

    /// Passes over those that came while this router was not draining, and have given up.
    pub async fn next_successor(&self) -> Successor {
        loop {
            let Ok((stream, _)) = self.meeting_point.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let has_left = matches!(recv(&stream, &mut [0], RecvFlags::PEEK), Ok((0, _)));
            if !has_left && is_same_user(&stream) {
                return Successor { stream };
            }
        }
    }
}

/// Dropping it tells the successor that this router has finished.
pub struct Successor {
    stream: UnixStream,
}

/// The ports on which a successor accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    Both,
    /// Its admin listener has another address.
    InferenceOnly,
}

impl Successor {
    /// Returns once the successor is ready to accept connections.
    pub async fn hand_over(&mut self, offer: &Offer, briefing: &Briefing) -> io::Result<Taken> {
        let send = || self.send_descriptors(offer);
        self.stream.async_io(Interest::WRITABLE, send).await?;
        let mut line = serde_json::to_vec(briefing)?;
        line.push(b'\n');
        self.stream.write_all(&line).await?;
        Ok(match self.stream.read_u8().await? {
            TOOK_BOTH => Taken::Both,
            _ => Taken::InferenceOnly,
        })
    }

    fn send_descriptors(&self, offer: &Offer) -> io::Result<usize> {
        let descriptors = [
            offer.inference.as_fd(),
            offer.admin.as_fd(),
            offer.meeting_point.as_fd(),
        ];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let (byte, flags) = ([IoSlice::new(&[0])], SendFlags::empty());
        Ok(sendmsg(&self.stream, &byte, &mut control, flags)?)
    }
}

/// What a successor gets.
pub struct Inheritance {
    pub inference: TcpListener,
    pub admin: TcpListener,
    pub meeting_point: UnixListener,
    pub predecessor: Predecessor,
}

impl Inheritance {
    /// Fails unless a draining router of this user listens on `inference`.
    pub async fn claim(inference: SocketAddr) -> io::Result<Self> {
        let stream = UnixStream::connect(meeting_point_name(inference)).await?;
        if !is_same_user(&stream) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        timeout(ANSWER_WITHIN, Self::receive(stream)).await?
    }

    async fn receive(mut stream: UnixStream) -> io::Result<Self> {
        let receive = || receive_descriptors(&stream);
        let [inference, admin, meeting_point] =
            stream.async_io(Interest::READABLE, receive).await?;
        let mut line = String::new();
        let mut reader = BufReader::new(&mut stream).take(MAX_BRIEFING_BYTES);
        reader.read_line(&mut line).await?;
        let briefing = serde_json::from_str(&line)?;
        Ok(Self {
            inference: inference.into(),
            admin: admin.into(),
            meeting_point: UnixListener::from_std(unix::net::UnixListener::from(meeting_point))?,
            predecessor: Predecessor { stream, briefing },
        })
    }
}

fn receive_descriptors(stream: &UnixStream) -> io::Result<[OwnedFd; DESCRIPTORS]> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::empty();
    recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )?;
    let descriptors = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => Vec::from_iter(descriptors),
        _ => Vec::new(),
    };
    for descriptor in &descriptors {
        // Or an engine that a pool launches would keep the ports open.
        fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
    }
    descriptors
        .try_into()
        .map_err(|_| io::ErrorKind::UnexpectedEof.into())
}

/// The draining router, which goes on accepting until it is relieved.
pub struct Predecessor {
    stream: UnixStream,
    pub briefing: Briefing,
}

impl Predecessor {
    pub async fn relieve(&mut self, taken: Taken) {
        let byte = match taken {
            Taken::Both => TOOK_BOTH,
            Taken::InferenceOnly => TOOK_INFERENCE,
        };
        // This fails only if it has exited meanwhile.
        let _ = self.stream.write_u8(byte).await;
    }

    pub async fn until_finished(mut self) {
        while self.stream.read_u8().await.is_ok() {}
    }
}
