//! What the scheduler believes of each endpoint, for reports. They keep no model of their own.

use rustc_hash::FxHashMap;

use super::{scheduler::Scheduler, select::room::answers_use};
use crate::fleet::EndpointKey;

/// Each counts the work of all replicas.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointEstimate {
    /// Prefill tokens per second, once learned.
    pub prefill_speed: Option<f64>,
    pub has_prefill_left: bool,
    /// The share of it that its answers take, if one of its limits is known.
    pub answers_use: Option<f64>,
}

impl Scheduler {
    pub fn estimates(&self) -> FxHashMap<EndpointKey, EndpointEstimate> {
        self.0.read(|state, _| {
            let estimates = state.loads.iter().map(|load| {
                let estimate = EndpointEstimate {
                    prefill_speed: load.backlog.speed().per_second(),
                    has_prefill_left: load.workload(&state.registry).tokens > 0,
                    answers_use: answers_use(state, load),
                };
                (load.key, estimate)
            });
            estimates.collect()
        })
    }
}
