//! The order in which queued requests go.

use std::time::Duration;

use twox_hash::XxHash3_64;

/// A request yields to later ones for this many times its own prefill time.
const PATIENCE: f64 = 10.0;
/// Sizes are rounded down to this much work, so that similar requests keep their order.
const SIZE_STEP: f64 = 256.0;
/// Tokens per second, for ordering alone, until a speed has been learned.
const ASSUMED_SPEED: f64 = 10_000.0;

/// A hash of the base model whose endpoints serve a request. Its adapters share the same queue.
pub type BaseModelId = u64;

pub fn base_model_id(name: &str) -> BaseModelId {
    XxHash3_64::oneshot(name.as_bytes())
}

/// A hash of a tenant's name.
pub type TenantId = u64;

/// A request's place in the queue. Less goes first, and earlier fields count first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: i64,
    /// The service that its tenant has had, for its weight. It changes while the request waits.
    pub virtual_time: i64,
    /// Whether it can no longer meet its target for the first token.
    pub is_late: bool,
    /// When the request stops yielding to new arrivals.
    pub due_micros: u64,
    pub serial: u64,
    pub tenant: TenantId,
}

impl QueueKey {
    pub fn is_due(self, now: f64) -> bool {
        self.due_micros as f64 <= now * 1e6
    }

    pub fn at(self, virtual_time: i64) -> Self {
        Self {
            virtual_time,
            ..self
        }
    }
}

/// The most seconds that a request gives up, to shorter ones or for a cache.
pub fn longest_yield(max_wait: Duration) -> f64 {
    max_wait.as_secs_f64() / 2.0
}

/// Arrival plus size, so that short prompts pass long ones but only for so long.
pub fn due_micros(arrived: f64, work: f64, speed: Option<f64>, max_wait: Duration) -> u64 {
    let seconds = (work / SIZE_STEP).floor() * SIZE_STEP / speed.unwrap_or(ASSUMED_SPEED);
    let yields_for = (PATIENCE * seconds).min(longest_yield(max_wait));
    ((arrived + yields_for) * 1e6) as u64
}

/// The last moment at which a prefill can start, and still end by `deadline`.
pub fn latest_start_micros(deadline: f64, work: f64, speed: Option<f64>) -> u64 {
    ((deadline - speed.map_or(0.0, |speed| work / speed)) * 1e6) as u64
}
