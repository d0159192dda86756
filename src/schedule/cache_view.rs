//! How KV events enter the scheduler, and what it says of each endpoint's cache.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use strum::IntoStaticStr;

use super::{
    load::endpoint::{EndpointLoad, StreamStatus},
    prefix::index::PrefixIndex,
    scheduler::Scheduler,
};
use crate::{
    fleet::EndpointKey,
    protocol::kv_events::{CacheEvent, Tier},
};

/// The blocks that are taken in under one hold of the lock, in some tens of microseconds.
const BLOCKS_PER_HOLD: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(into = "&'static str")]
#[strum(serialize_all = "lowercase")]
pub enum CacheView {
    Events,
    #[default]
    Predicted,
}

/// What happens to a stream of events, apart from the events.
#[derive(Clone, Debug)]
pub enum StreamChange {
    Connected,
    /// The replay has reached what the last connection missed.
    ReachedBreak,
    /// The events from before the connection have been read, as far as the engine has kept them.
    CaughtUp,
    LostEvents,
    DroppedMessage,
    Broke(Arc<str>),
    /// The endpoint no longer has a stream.
    Ended,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct CacheReport {
    pub cache_view: CacheView,
    /// The size that Baton takes the cache to have. Absent until a prompt has gone there.
    pub cache_tokens: Option<u64>,
    /// Absent unless the engine publishes events.
    pub kv_events: Option<StreamStatus>,
}

impl Scheduler {
    pub fn note_stream(&self, key: EndpointKey, change: StreamChange) {
        self.0.change(|state, _| {
            let Some(load) = state.loads.get_mut(key) else {
                return;
            };
            let (status, index) = (&mut load.events, &mut state.affinity.index);
            let slot = key.slot();
            match change {
                StreamChange::Connected => {
                    status.problem = None;
                    index.follow(slot);
                }
                StreamChange::ReachedBreak => index.reach_break(slot),
                StreamChange::CaughtUp => index.catch_up(slot),
                StreamChange::LostEvents => index.lose_track(slot),
                StreamChange::DroppedMessage => status.dropped += 1,
                StreamChange::Broke(problem) => {
                    status.problem = Some(problem);
                    index.unfollow(slot);
                }
                StreamChange::Ended => {
                    status.problem = None;
                    index.unfollow(slot);
                }
            }
        });
    }

    /// Takes in one message, a little at a time, so that requests never wait long for the lock.
    pub fn apply_cache_events(&self, key: EndpointKey, events: &[CacheEvent]) {
        // An engine may report that a block has left the GPU before it says where the block went.
        let is_offload = |event: &&CacheEvent| matches!(event, CacheEvent::Stored { tier, .. } if *tier != Tier::Gpu);
        let all = events.iter().filter(is_offload).chain(events);
        let mut pieces = all.flat_map(Piece::cut).peekable();
        let mut is_first = true;
        while is_first || pieces.peek().is_some() {
            self.0.change(|state, _| {
                let Some(load) = state.loads.get_mut(key) else {
                    return pieces.by_ref().for_each(drop);
                };
                load.events.messages += u64::from(is_first);
                let (mut taken, mut removed) = (0, 0);
                while let Some(piece) = pieces.next_if(|_| taken < BLOCKS_PER_HOLD) {
                    taken += piece.blocks.len().max(1);
                    if matches!(piece.event, CacheEvent::Removed { .. }) {
                        removed += piece.blocks.len();
                    }
                    piece.apply(&mut state.affinity.index, key.slot());
                }
                if removed > 0 {
                    state.affinity.index.sweep(key.slot(), removed);
                }
            });
            is_first = false;
        }
    }

    pub fn cache_reports(&self) -> FxHashMap<EndpointKey, CacheReport> {
        self.cache_reports_of(None)
    }

    /// Of one instance's endpoints, or without one of all.
    pub fn cache_reports_of(&self, id: Option<&str>) -> FxHashMap<EndpointKey, CacheReport> {
        self.0.read(|state, _| {
            let index = &state.affinity.index;
            let is_meant = |load: &&EndpointLoad| id.is_none_or(|id| *load.target.instance == *id);
            let reports = state.loads.iter().filter(is_meant).map(|load| {
                let (slot, events) = (load.key.slot(), &load.events);
                let doubt = index.doubt(slot);
                let report = CacheReport {
                    cache_view: match doubt {
                        Some(None) => CacheView::Events,
                        _ => CacheView::Predicted,
                    },
                    cache_tokens: Some(index.capacity(slot)).filter(|&tokens| tokens > 0),
                    kv_events: load.target.event_ports.map(|_| StreamStatus {
                        problem: (events.problem.clone()).or(doubt.flatten().map(Arc::from)),
                        ..*events
                    }),
                };
                (load.key, report)
            });
            reports.collect()
        })
    }
}

/// Some of an event's blocks.
struct Piece<'a> {
    event: &'a CacheEvent,
    blocks: &'a [u64],
    previous: Option<u64>,
}

impl<'a> Piece<'a> {
    fn cut(event: &'a CacheEvent) -> impl Iterator<Item = Self> {
        let blocks = match event {
            CacheEvent::Stored { blocks, .. } | CacheEvent::Removed { blocks, .. } => &blocks[..],
            CacheEvent::Cleared => &[],
        };
        let starts = (0..blocks.len().max(1)).step_by(BLOCKS_PER_HOLD);
        starts.map(move |start| Self {
            event,
            blocks: &blocks[start..blocks.len().min(start + BLOCKS_PER_HOLD)],
            previous: blocks[..start].last().copied(),
        })
    }

    fn apply(self, index: &mut PrefixIndex, slot: usize) {
        let budget = index.budget_per_mirror();
        match *self.event {
            CacheEvent::Stored {
                tier: Tier::Gpu,
                parent,
                block_tokens,
                session,
                ..
            } => index.change_mirror(slot, |mirror| {
                let parent = self.previous.or(parent);
                mirror.store(self.blocks, parent, block_tokens, session, budget);
            }),
            CacheEvent::Stored { tier, .. } => {
                index.change_mirror(slot, |mirror| mirror.offload(self.blocks, tier));
            }
            CacheEvent::Removed { tier, .. } => {
                index.change_mirror(slot, |mirror| mirror.remove(self.blocks, tier));
            }
            CacheEvent::Cleared => index.clear(slot),
        }
    }
}
