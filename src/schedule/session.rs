//! Where each recent session was last served.

use std::{collections::HashMap, mem};

use crate::fleet::EndpointKey;

const PER_GENERATION: usize = 50_000;

/// Two generations: when the newer fills, the sessions that it never saw are forgotten.
#[derive(Debug, Default)]
pub(super) struct Sessions {
    newer: HashMap<u64, EndpointKey>,
    older: HashMap<u64, EndpointKey>,
}

impl Sessions {
    pub fn get(&self, session: u64) -> Option<EndpointKey> {
        self.newer
            .get(&session)
            .or_else(|| self.older.get(&session))
            .copied()
    }

    pub fn set(&mut self, session: u64, endpoint: EndpointKey) {
        if self.newer.len() >= PER_GENERATION {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(session, endpoint);
    }
}
