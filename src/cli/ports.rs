//! A router's two listeners: bound afresh, or inherited from a router that is draining.

use std::{
    io,
    net::{SocketAddr, TcpListener},
};

use anyhow::anyhow;
use tracing::warn;

use super::config::Config;
use crate::server::{
    ConnectionConfig, Inheritance, Listener, Offer, Predecessor, ServerTls, Taken,
};

/// The admin listener has its own count, so that probes are answered when the other is full.
const ADMIN_CONNECTIONS: u32 = 1024;

pub struct Ports {
    pub inference: Listener,
    pub admin: Listener,
    pub offer: Option<Offer>,
    pub predecessor: Option<(Predecessor, Taken)>,
}

impl Ports {
    pub async fn open(config: &Config, tls: Option<&ServerTls>) -> anyhow::Result<Self> {
        let bind = || Listener::bind(config.listen, config.connections.clone(), tls.cloned());
        let inference = match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                match Inheritance::claim(config.listen).await {
                    Ok(inheritance) => return Self::inherit(inheritance, config, tls),
                    // What held the port may have exited meanwhile.
                    Err(_) => bind(),
                }
            }
            bound => bound,
        };
        let inference = inference.map_err(|error| explain(error, config.listen, "--listen"))?;
        let admin = admin_listener(None, config, tls)?;
        let offer = Offer::new(&inference, &admin, None);
        if let (Err(error), true) = (&offer, cfg!(target_os = "linux")) {
            warn!(%error, "no successor will be able to take this router's ports");
        }
        Ok(Self {
            inference,
            admin,
            offer: offer.ok(),
            predecessor: None,
        })
    }

    fn inherit(old: Inheritance, config: &Config, tls: Option<&ServerTls>) -> anyhow::Result<Self> {
        let inference = Listener::adopt(old.inference, config.connections.clone(), tls.cloned())?;
        let (admin, taken) = match old.admin.local_addr()? == config.admin_listen {
            true => (Some(old.admin), Taken::Both),
            false => (None, Taken::InferenceOnly),
        };
        let admin = admin_listener(admin, config, tls)?;
        Ok(Self {
            offer: Some(Offer::new(&inference, &admin, Some(old.meeting_point))?),
            predecessor: Some((old.predecessor, taken)),
            inference,
            admin,
        })
    }
}

fn admin_listener(
    inherited: Option<TcpListener>,
    config: &Config,
    tls: Option<&ServerTls>,
) -> anyhow::Result<Listener> {
    let connections = ConnectionConfig {
        max: ADMIN_CONNECTIONS,
        ..config.connections.clone()
    };
    let tls = tls.filter(|_| config.tls.admin).cloned();
    let listener = match inherited {
        Some(socket) => Listener::adopt(socket, connections, tls),
        None => Listener::bind(config.admin_listen, connections, tls),
    };
    listener.map_err(|error| explain(error, config.admin_listen, "--admin-listen"))
}

fn explain(error: io::Error, address: SocketAddr, flag: &str) -> anyhow::Error {
    let cause = match error.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("the port is already in use; stop what holds it, or choose another with {flag}")
        }
        io::ErrorKind::AddrNotAvailable => {
            anyhow!("this machine has no such address; choose another with {flag}")
        }
        _ => error.into(),
    };
    cause.context(format!("cannot listen on {address}"))
}
