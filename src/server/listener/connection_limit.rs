//! Counts a listener's connections, and decides whether a new connection is admitted.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::coop::unconstrained,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;

/// Connections beyond the limit that are held only to be told why they are refused.
const MAX_REFUSED: usize = 256;
/// How long a refused connection has to send its request, when there are many such.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct ConnectionLimit {
    max: u32,
    admitted: Arc<Semaphore>,
    refused: Arc<Semaphore>,
    closing: CancellationToken,
    succeeded: CancellationToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    ShuttingDown,
    TooManyConnections,
}

/// Counts one connection until it is dropped.
pub struct ConnectionPermit {
    counted: OwnedSemaphorePermit,
    /// Once cancelled, the connection closes as soon as it is idle.
    pub closing: CancellationToken,
    succeeded: CancellationToken,
    /// A refused connection gets one answer, and is then closed.
    pub refusal: Option<Refusal>,
}

impl ConnectionPermit {
    /// Whether the client's next connection will reach a successor.
    pub fn has_successor(&self) -> bool {
        // In this order, since every connection shares the second lock.
        self.closing.is_cancelled() && self.succeeded.is_cancelled()
    }

    /// For a refused connection: completes when it has no request, and room is getting short.
    pub async fn must_give_way(&self, activity: &Activity) {
        loop {
            sleep(CROWDED_PATIENCE).await;
            let room = self.counted.semaphore().available_permits();
            if room < MAX_REFUSED / 2 && !activity.has_requests() {
                return;
            }
        }
    }
}

impl ConnectionLimit {
    pub(super) fn new(max: u32) -> Self {
        Self {
            max,
            admitted: Arc::new(Semaphore::new(max as usize)),
            refused: Arc::new(Semaphore::new(MAX_REFUSED)),
            closing: CancellationToken::new(),
            succeeded: CancellationToken::new(),
        }
    }

    /// Waits only if there is no room even to refuse the connection, and then for either kind.
    pub(super) async fn acquire(&self) -> ConnectionPermit {
        let is_open = !self.closing.is_cancelled();
        // Unconstrained, or a task that has used up its turn would pass over a free seat.
        let seat = unconstrained(self.admitted.clone().acquire_owned());
        let (counted, closing, refusal) = tokio::select! {
            biased;
            // A child has its own lock, which the connection takes on every wake-up.
            counted = seat, if is_open => (counted, self.closing.child_token(), None),
            counted = self.refused.clone().acquire_owned() => {
                let refusal = match is_open {
                    true => Refusal::TooManyConnections,
                    false => Refusal::ShuttingDown,
                };
                (counted, CancellationToken::new(), Some(refusal))
            }
        };
        ConnectionPermit {
            counted: counted.expect("the semaphores are never closed"),
            closing,
            succeeded: self.succeeded.clone(),
            refusal,
        }
    }

    /// Admits no more, and closes each connection as soon as it is idle.
    pub fn close(&self) {
        self.closing.cancel();
    }

    /// Returns once the listener accepts no more. Each open connection may bring one more request.
    pub async fn leave_to_successor(&self) {
        self.succeeded.cancel();
        self.closing.cancelled().await;
    }

    pub(super) async fn until_succeeded(&self) {
        self.succeeded.cancelled().await;
    }

    pub async fn all_closed(&self) {
        let _all = self.admitted.acquire_many(self.max).await;
    }

    pub fn open_connections(&self) -> usize {
        self.max as usize - self.admitted.available_permits()
    }
}
