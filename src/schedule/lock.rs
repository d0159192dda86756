//! The scheduler's one lock, and what follows every change made under it.

use std::{fmt, mem, sync::Arc, time::Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{alias::Aliases, allocation::Grant, queue::Queue, state::SchedulerState};
use crate::protocol::Usage;

pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

pub struct StateLock {
    guarded: Mutex<(SchedulerState, Queue)>,
    clock: Clock,
    pub changes: watch::Sender<u64>,
    /// Outside the lock, since every request asks whether it names an alias.
    pub aliases: ArcSwap<Aliases>,
}

impl fmt::Debug for StateLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StateLock").finish_non_exhaustive()
    }
}

impl StateLock {
    pub fn new(state: SchedulerState, queue: Queue, clock: Clock) -> Self {
        Self {
            guarded: Mutex::new((state, queue)),
            clock,
            changes: watch::Sender::new(0),
            aliases: ArcSwap::default(),
        }
    }

    pub fn read<R>(&self, read: impl FnOnce(&SchedulerState, &Queue) -> R) -> R {
        let (state, queue) = &*self.guarded.lock();
        read(state, queue)
    }

    /// Runs `change` under the lock, then the queue. Waiting tasks are woken after unlocking.
    pub fn change<R>(&self, change: impl FnOnce(&mut SchedulerState, &mut Queue) -> R) -> R {
        let now = (self.clock)();
        let mut guard = self.guarded.lock();
        let (state, queue) = &mut *guard;
        state.time.advance_to(now);
        let result = change(state, queue);
        let displaced = state.sync();
        let has_changed = displaced.is_some();
        if let Some(displaced) = displaced {
            queue.reassign(state, displaced);
        }
        queue.run(state);
        let verdicts = mem::take(&mut queue.verdicts);
        drop(guard);

        if has_changed {
            self.changes.send_modify(|count| *count += 1);
        }
        for (reply, verdict) in verdicts {
            // The request may have left since the lock was released.
            if let Err(Ok(unwanted)) = reply.send(verdict) {
                self.give_back(unwanted);
            }
        }
        result
    }

    /// Releases a grant that never became leases.
    pub fn give_back(&self, grant: Grant) {
        let decode = grant.decode.map(|(decode, _)| decode);
        for mut allocation in [grant.first].into_iter().chain(decode) {
            self.change(|state, _| allocation.release(state, false, Usage::default()));
        }
    }
}
