//! Time as the request path reads it: from tokio, so that tests can pause it.

use std::time::Duration;

use tokio::time::Instant;

use crate::wire::duration::LONGEST;

/// The time, in the form that the core takes.
pub fn now() -> std::time::Instant {
    Instant::now().into_std()
}

/// `wait` after `start`, without overflow however long a user has set it.
pub fn after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(LONGEST)
}
