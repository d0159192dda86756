//! Bounded waits, so that a broken promise fails its test instead of hanging it.

use std::{panic::Location, time::Duration};

/// Far beyond anything that a passing test needs, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(5);

#[track_caller]
pub fn within<F: IntoFuture>(event: F) -> impl Future<Output = F::Output> {
    let (caller, event) = (Location::caller(), event.into_future());
    async move {
        let outcome = tokio::time::timeout(PATIENCE, event).await;
        outcome.unwrap_or_else(|_| panic!("gave up waiting at {caller}"))
    }
}

/// For a condition that has no event to wait on.
#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    within(async move {
        while !holds().await {
            tokio::time::sleep(POLL).await;
        }
    })
}

/// Stops the clock of a single-threaded test, and moves it on by a millisecond each time that no
/// task can run. Waiting then costs little, and a loaded machine cannot make a deadline pass.
pub fn use_virtual_time() {
    tokio::time::pause();
    // Without a timer that is always near, tokio would jump to the next deadline at each socket read.
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
}
