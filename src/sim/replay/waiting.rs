//! The requests that wait in a scheduler's queue, polled without a runtime.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::task::unconstrained;

use crate::schedule::{Placement, Ticket};

#[derive(Default)]
pub(super) struct Waiting {
    tickets: BTreeMap<usize, Ticket>,
    woken: Arc<Mutex<Vec<usize>>>,
}

/// Notes that a ticket has been answered.
struct TicketWaker {
    id: usize,
    woken: Arc<Mutex<Vec<usize>>>,
}

impl Wake for TicketWaker {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.id);
    }
}

impl Waiting {
    pub fn add(&mut self, id: usize, ticket: Ticket) {
        self.tickets.insert(id, ticket);
        self.woken.lock().push(id);
    }

    pub fn give_up(&mut self, id: usize) {
        self.tickets.remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// Those that were refused are forgotten.
    pub fn take_placed(&mut self) -> Vec<(usize, Placement)> {
        let woken = std::mem::take(&mut *self.woken.lock());
        let mut placed = Vec::new();
        for id in woken {
            let Some(mut ticket) = self.tickets.remove(&id) else {
                continue;
            };
            let woken = self.woken.clone();
            let waker = Waker::from(Arc::new(TicketWaker { id, woken }));
            // Inside a runtime, tokio would make a long run yield, and nothing here ever does.
            let answer =
                Pin::new(&mut unconstrained(&mut ticket)).poll(&mut Context::from_waker(&waker));
            match answer {
                Poll::Ready(verdict) => placed.extend(verdict.ok().map(|it| (id, it))),
                Poll::Pending => drop(self.tickets.insert(id, ticket)),
            }
        }
        placed
    }
}
