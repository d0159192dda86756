//! An operator's order to stop one request. Its owner checks it at every event, so it takes no lock.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::{Context, Poll},
};

use futures_util::task::AtomicWaker;

#[derive(Default)]
pub struct StopOrder {
    is_given: AtomicBool,
    owner: AtomicWaker,
}

impl StopOrder {
    pub fn give(&self) {
        self.is_given.store(true, SeqCst);
        self.owner.wake();
    }

    pub fn is_given(&self) -> bool {
        self.is_given.load(SeqCst)
    }

    /// Only the latest caller is woken.
    pub fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.owner.register(cx.waker());
        if self.is_given() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}
