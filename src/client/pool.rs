//! Idle connections, retired before the engines' own keep-alive would close them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use dashmap::DashMap;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::time::Instant;

use super::connection::Connection;
use crate::fleet::Address;

pub struct ConnectionPools {
    by_address: DashMap<Address, Arc<ConnectionPool>, FxBuildHasher>,
    max_idle: Duration,
}

impl ConnectionPools {
    pub fn new(max_idle: Duration) -> Self {
        Self {
            by_address: DashMap::default(),
            max_idle,
        }
    }

    pub fn of(&self, address: &Address) -> Arc<ConnectionPool> {
        if let Some(pool) = self.by_address.get(address) {
            return pool.clone();
        }
        let empty = || {
            Arc::new(ConnectionPool {
                idle: Mutex::default(),
                max_idle: self.max_idle,
            })
        };
        self.by_address
            .entry(address.clone())
            .or_insert_with(empty)
            .clone()
    }

    pub fn close_expired(&self) {
        self.by_address.retain(|_, pool| {
            let mut idle = pool.idle.lock();
            let expired = idle.partition_point(|(_, since)| since.elapsed() >= pool.max_idle);
            idle.drain(..expired);
            !idle.is_empty() || Arc::strong_count(pool) > 1
        });
    }
}

/// The idle connections to one server, oldest first.
pub struct ConnectionPool {
    idle: Mutex<VecDeque<(Connection, Instant)>>,
    max_idle: Duration,
}

impl ConnectionPool {
    /// The newest is the least likely to have been closed, and leaves spare ones to expire.
    pub fn take(&self) -> Option<Connection> {
        loop {
            let (mut connection, since) = self.idle.lock().pop_back()?;
            if since.elapsed() < self.max_idle && !connection.is_spoiled() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, connection: Connection) {
        self.idle.lock().push_back((connection, Instant::now()));
    }
}
