//! The state under the scheduler's lock.

use std::sync::Arc;

use super::{Settings, pool::Pools};
use crate::fleet::{EndpointKey, Registry, Target};

#[derive(Debug)]
pub(super) struct Claim {
    pub target: Arc<Target>,
    pub prompt: u64,
    pub output: u64,
    pub kv: u64,
}

pub(super) struct Ledger {
    pub registry: Registry,
    pub settings: Settings,
    pub pools: Pools,
    pub followed: Option<u64>,
}

impl Ledger {
    pub fn claim(&mut self, key: EndpointKey, prompt: u64, output: u64, kv: u64) -> Option<Claim> {
        let target = self.registry.endpoint(key)?.target().clone();
        self.registry.change_load(key, |load| {
            load.requests += 1;
            load.tokens += prompt + output;
            load.kv += kv;
        });
        Some(Claim {
            target,
            prompt,
            output,
            kv,
        })
    }
}
