//! A leg's prompt in the index, from its placement until the leg ends.

use twox_hash::XxHash3_64;

use super::{
    affinity::Affinity,
    events::Finished,
    hashes::BlockHashes,
    index::{Insertion, PrefixIndex},
};
use crate::{
    fleet::Endpoint,
    protocol::{
        Usage,
        kv_events::{EngineSession, SessionStamp, SessionTag},
    },
};

#[derive(Debug)]
pub struct PrefixEntry {
    slot: usize,
    insertion: Insertion,
    /// What the leg's events will be known by, if the engine has any.
    session: Option<SessionTag>,
    pub stamp: Option<SessionStamp>,
    tokens: u32,
    expected_cached: u32,
    /// What the engine has said so far.
    usage: Usage,
    is_computed: bool,
}

impl PrefixEntry {
    pub fn new(
        affinity: &mut Affinity,
        endpoint: &Endpoint,
        blocks: &BlockHashes,
        session: EngineSession,
        expected_cached: u32,
        now: f64,
    ) -> Self {
        let slot = endpoint.key().slot();
        let (session, stamp) = match session {
            _ if !affinity.index.is_followed(slot) => (None, None),
            EngineSession::Unnamed => (None, None),
            EngineSession::Clients(tag) => (Some(tag), None),
            EngineSession::Free => {
                affinity.last_stamp = XxHash3_64::oneshot_with_seed(affinity.last_stamp, b"stamp");
                let stamp = SessionStamp(affinity.last_stamp);
                (Some(stamp.tag()), Some(stamp))
            }
        };
        Self {
            slot,
            insertion: affinity.record_own(endpoint, blocks, session, now),
            session,
            stamp,
            tokens: blocks.tokens(),
            expected_cached,
            usage: Usage::default(),
            is_computed: false,
        }
    }

    pub fn computed(&mut self, usage: Usage) {
        self.is_computed = true;
        self.usage.prompt = usage.prompt.or(self.usage.prompt);
        self.usage.cached = usage.cached.or(self.usage.cached);
    }

    /// The tokens that the engine found cached, on the scale of the estimate.
    fn found_cached(&self) -> Option<u32> {
        let (cached, prompt) = self.usage.cached.zip(self.usage.prompt)?;
        let scaled = u64::from(cached.min(prompt)) * u64::from(self.tokens);
        Some(scaled.checked_div(prompt.into())? as u32)
    }

    /// A D's count of cached tokens may be its P's.
    pub fn ignore_cached(&mut self) {
        self.usage.cached = None;
    }

    pub fn add_answer(&self, index: &mut PrefixIndex, tokens: u32) {
        index.add_answer(self.slot, self.insertion, tokens);
    }

    /// A prompt that was never computed is withdrawn.
    pub fn end(self, index: &mut PrefixIndex, answer_tokens: u32, now: f64) {
        let (slot, insertion, found) = (self.slot, self.insertion, self.found_cached());
        if !self.is_computed {
            index.withdraw(slot, insertion);
        } else if let Some(found) = found {
            index.learn_capacity(slot, insertion, self.expected_cached, found);
        }
        if let Some(session) = self.session {
            let cached = found.unwrap_or(self.expected_cached);
            let finished = Finished {
                estimated_tokens: self.tokens,
                counted_tokens: self.usage.prompt.filter(|&tokens| tokens > 0),
                unexplained_tokens: self.tokens.saturating_sub(cached.min(self.expected_cached)),
                uncached_tokens: self.tokens.saturating_sub(cached),
                answer_tokens,
                is_stamped: self.stamp.is_some() && self.is_computed,
            };
            index.close_leg(slot, insertion, session, finished, now);
        }
    }
}
