//! A TCP relay in front of an engine, which can cut a stream as a crash would.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use baton::internals::fleet::Address;
use memchr::memmem;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

const EVENTS_BEFORE_CUT: usize = 6;

pub struct Relay {
    pub address: SocketAddr,
    armed: Arc<AtomicBool>,
    _server: JoinSet<()>,
}

impl Relay {
    pub async fn to(url: &str) -> Self {
        let engine: Address = url.parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, armed) = (listener.local_addr().unwrap(), Arc::<AtomicBool>::default());
        let (mut server, trigger) = (JoinSet::new(), armed.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                connections.spawn(carry(caller, engine.clone(), trigger.clone()));
            }
        });
        Self {
            address,
            armed,
            _server: server,
        }
    }

    /// The next stream breaks off after a few events, in the middle of one.
    pub fn cut_next_stream(&self) {
        self.armed.store(true, SeqCst);
    }

    pub fn has_cut(&self) -> bool {
        !self.armed.load(SeqCst)
    }
}

async fn carry(mut caller: TcpStream, engine: Address, armed: Arc<AtomicBool>) -> io::Result<()> {
    let mut engine = TcpStream::connect(engine.authority()).await?;
    let ((mut from_caller, mut to_caller), (mut from_engine, mut to_engine)) =
        (caller.split(), engine.split());
    let replies = async {
        let (mut buffer, mut events) = (vec![0; 1 << 16], 0);
        loop {
            let length = from_engine.read(&mut buffer).await?;
            if length == 0 {
                return Ok(());
            }
            for start in memmem::find_iter(&buffer[..length], b"data: {") {
                events += usize::from(armed.load(SeqCst));
                if events > EVENTS_BEFORE_CUT && armed.swap(false, SeqCst) {
                    return to_caller
                        .write_all(&buffer[..start + "data: {".len()])
                        .await;
                }
            }
            to_caller.write_all(&buffer[..length]).await?;
        }
    };
    tokio::select! {
        sent = tokio::io::copy(&mut from_caller, &mut to_engine) => sent.map(drop),
        received = replies => received,
    }
}
