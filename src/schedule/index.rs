//! Which endpoint probably holds which prefix.
//!
//! Each endpoint has a model of its engine's cache: the prompts sent to it, oldest first. A block
//! belongs to the latest prompt that used it, so trimming the oldest prompt from its end evicts
//! exactly the least recently used block, and an endpoint that holds a block holds all before it.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    ops::Range,
};

use rustc_hash::FxSeededState;
use smallvec::SmallVec;

use super::chain::{Chain, Fingerprint};

/// A table entry at its worst: churn can leave a hash table less than a quarter full.
const BYTES_PER_BLOCK: u64 = 192;
const BYTES_PER_RECORD: u64 = 160;

#[derive(Clone, Copy, Debug)]
struct Holder {
    slot: usize,
    stamp: u64,
}

/// Sorted by slot.
type Holders = SmallVec<[Holder; 1]>;

#[derive(Debug)]
struct Record {
    chain: Chain,
    /// The blocks that no later prompt has used.
    owned: Range<usize>,
}

#[derive(Debug, Default)]
struct Cache {
    records: BTreeMap<u64, Record>,
    capacity: u64,
    tokens: u64,
    memory: u64,
}

/// Names the blocks that a placement added, so that they can be withdrawn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    stamp: u64,
    first_new: usize,
}

/// The tokens of one prompt that each endpoint holds. It is reused from one look-up to the next.
#[derive(Debug, Default)]
pub(super) struct Matches {
    by_slot: Vec<u32>,
    pub longest: u32,
    /// The longest match again, if several endpoints hold it.
    pub popular: u32,
}

impl Matches {
    pub fn at(&self, slot: usize) -> u32 {
        self.by_slot.get(slot).copied().unwrap_or(0)
    }

    fn credit(&mut self, holders: &Holders, tokens: u32) {
        if tokens > self.longest {
            self.longest = tokens;
            self.popular = if holders.len() > 1 { tokens } else { 0 };
        }
        for holder in holders {
            self.by_slot[holder.slot] = self.by_slot[holder.slot].max(tokens);
        }
    }
}

pub(super) struct PrefixIndex {
    holders: HashMap<u64, Holders, FxSeededState>,
    caches: Vec<Cache>,
    next_stamp: u64,
    memory: u64,
    budget: u64,
    /// The last cache that gave way to the budget.
    hand: usize,
}

impl PrefixIndex {
    pub fn new(budget: u64, seed: u64) -> Self {
        Self {
            holders: HashMap::with_hasher(FxSeededState::with_seed(seed as usize)),
            caches: Vec::new(),
            next_stamp: 0,
            memory: 0,
            budget,
            hand: 0,
        }
    }

    /// An upper estimate, in bytes.
    pub fn memory(&self) -> u64 {
        self.memory
    }

    /// How full an endpoint's cache is, from 0 to 1.
    pub fn fill(&self, slot: usize) -> f64 {
        self.caches.get(slot).map_or(0.0, |cache| {
            cache.tokens as f64 / cache.capacity.max(1) as f64
        })
    }

    pub fn look_up(&self, prompt: Option<&Fingerprint>, matches: &mut Matches) {
        matches.by_slot.clear();
        (matches.longest, matches.popular) = (0, 0);
        let Some(prompt) = prompt else { return };
        matches.by_slot.resize(self.caches.len(), 0);

        let mut depth = 0;
        let mut so_far: Option<&Holders> = None;
        for holders in prompt
            .blocks()
            .iter()
            .map_while(|hash| self.holders.get(hash))
        {
            // Holders only fall away with depth, so an equal count means that none did.
            if let Some(before) = so_far.filter(|before| before.len() != holders.len()) {
                matches.credit(before, prompt.chain.tokens_in(0..depth));
            }
            (so_far, depth) = (Some(holders), depth + 1);
        }
        if let Some(deepest) = so_far {
            matches.credit(deepest, prompt.chain.tokens_in(0..depth));
        }
        for (hash, tokens) in prompt.tails_within(depth) {
            if let Some(holders) = self.holders.get(&hash) {
                matches.credit(holders, tokens);
            }
        }
    }

    /// Notes that a prompt went to an endpoint whose cache holds `capacity` tokens.
    pub fn insert(&mut self, slot: usize, capacity: u64, chain: &Chain) -> Receipt {
        if self.caches.len() <= slot {
            self.caches.resize_with(slot + 1, Cache::default);
        }
        self.next_stamp += 1;
        let stamp = self.next_stamp;
        let mut first_new = 0;
        let mut last_owner = None;
        for (block, &hash) in chain.hashes.iter().enumerate() {
            let holders = self.holders.entry(hash).or_default();
            match holders.binary_search_by_key(&slot, |holder| holder.slot) {
                Err(at) => holders.insert(at, Holder { slot, stamp }),
                Ok(at) => {
                    let owner = std::mem::replace(&mut holders[at].stamp, stamp);
                    if let Some(passed) = last_owner.replace(owner).filter(|&last| last != owner) {
                        self.narrow(slot, passed, |owned| first_new..owned.end);
                    }
                    first_new = block + 1;
                }
            }
        }
        if let Some(owner) = last_owner {
            self.narrow(slot, owner, |owned| first_new..owned.end);
        }

        let record = Record {
            chain: chain.clone(),
            owned: 0..chain.hashes.len(),
        };
        let cache = &mut self.caches[slot];
        cache.capacity = capacity;
        if !record.owned.is_empty() {
            cache.tokens += record.tokens();
            cache.memory += record.memory();
            self.memory += record.memory();
            cache.records.insert(stamp, record);
        }
        while self.caches[slot].tokens > capacity {
            self.evict(slot, self.caches[slot].tokens - capacity);
        }
        self.keep_to_budget();
        Receipt { stamp, first_new }
    }

    /// Takes back the blocks of a prompt that was never computed.
    pub fn withdraw(&mut self, slot: usize, receipt: Receipt) {
        self.truncate(slot, receipt.stamp, receipt.first_new);
    }

    pub fn forget(&mut self, slot: usize) {
        while self
            .caches
            .get(slot)
            .is_some_and(|cache| !cache.records.is_empty())
        {
            self.evict(slot, u64::MAX);
        }
    }

    /// Caches that use at least their even share give way, in turn.
    fn keep_to_budget(&mut self) {
        while self.memory > self.budget {
            self.hand = (self.hand + 1) % self.caches.len();
            if self.caches[self.hand].memory >= self.memory / self.caches.len() as u64 {
                self.evict(self.hand, u64::MAX);
            }
        }
    }

    /// Cuts `tokens` from the end of an endpoint's oldest prompt, or all that it owns.
    fn evict(&mut self, slot: usize, tokens: u64) {
        let Some((&stamp, Record { chain, owned })) = self.caches[slot].records.first_key_value()
        else {
            return;
        };
        let frees_enough = |end: &usize| u64::from(chain.tokens_in(*end..owned.end)) >= tokens;
        let end = owned.clone().rev().find(frees_enough).unwrap_or(0);
        self.truncate(slot, stamp, end);
    }

    fn truncate(&mut self, slot: usize, stamp: u64, end: usize) {
        let Some(record) = self
            .caches
            .get(slot)
            .and_then(|cache| cache.records.get(&stamp))
        else {
            return;
        };
        let end = end.clamp(record.owned.start, record.owned.end);
        for &hash in &record.chain.hashes[end..record.owned.end] {
            if let Entry::Occupied(mut entry) = self.holders.entry(hash) {
                let holders = entry.get_mut();
                if let Ok(at) = holders.binary_search_by_key(&slot, |holder| holder.slot) {
                    holders.remove(at);
                }
                if holders.is_empty() {
                    entry.remove();
                } else if holders.len() * 4 <= holders.capacity() {
                    holders.shrink_to_fit();
                }
            }
        }
        self.narrow(slot, stamp, |owned| owned.start..end);
    }

    /// Shrinks what a record owns, and drops it when that is nothing.
    fn narrow(&mut self, slot: usize, stamp: u64, to: impl FnOnce(&Range<usize>) -> Range<usize>) {
        let cache = &mut self.caches[slot];
        let Some(record) = cache.records.get_mut(&stamp) else {
            return;
        };
        let (tokens, memory) = (record.tokens(), record.memory());
        let wanted = to(&record.owned);
        record.owned = wanted.start.max(record.owned.start)..wanted.end;
        cache.tokens -= tokens - record.tokens();
        cache.memory -= memory - record.memory();
        self.memory -= memory - record.memory();
        if record.owned.is_empty() {
            cache.records.remove(&stamp);
        }
    }
}

impl Record {
    fn tokens(&self) -> u64 {
        self.chain.tokens_in(self.owned.clone()).into()
    }

    fn memory(&self) -> u64 {
        match self.owned.len() as u64 {
            0 => 0,
            blocks => {
                blocks * BYTES_PER_BLOCK
                    + size_of_val(&*self.chain.hashes) as u64
                    + BYTES_PER_RECORD
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: u64 = 1 << 30;

    /// Each topic is its own 1,024 bytes, which count as 256 tokens.
    fn prompt(topics: &[u64]) -> Fingerprint {
        let pieces = Vec::from_iter(
            topics
                .iter()
                .map(|topic| topic.to_le_bytes().repeat(128).into()),
        );
        Fingerprint::new(0, &pieces, topics.len() as u32 * 256)
    }

    fn held<const N: usize>(index: &PrefixIndex, topics: &[u64]) -> [u32; N] {
        let mut matches = Matches::default();
        index.look_up(Some(&prompt(topics)), &mut matches);
        std::array::from_fn(|slot| matches.at(slot))
    }

    #[test]
    fn each_endpoint_matches_as_far_as_its_own_prompts_go() {
        let mut index = PrefixIndex::new(ROOMY, 0);
        index.insert(0, ROOMY, &prompt(&[1, 2, 3]).chain);
        index.insert(1, ROOMY, &prompt(&[1, 9]).chain);
        index.insert(2, ROOMY, &prompt(&[9, 2, 3]).chain);
        assert_eq!(held(&index, &[1, 2, 3, 4]), [768, 256, 0]);
    }

    #[test]
    fn a_short_turn_after_a_long_prefix_is_told_apart() {
        let chat = |turns: &[u64]| [&[7; 32], turns].concat();
        let mut index = PrefixIndex::new(ROOMY, 0);
        index.insert(0, ROOMY, &prompt(&chat(&[1])).chain);
        index.insert(1, ROOMY, &prompt(&chat(&[2])).chain);
        assert_eq!(held(&index, &chat(&[2, 3])), [32 * 256, 33 * 256]);
    }

    #[test]
    fn a_full_cache_forgets_what_was_used_longest_ago() {
        let mut index = PrefixIndex::new(ROOMY, 0);
        for topics in [&[1, 2][..], &[3, 4], &[1, 2], &[5]] {
            index.insert(0, 1024, &prompt(topics).chain);
        }
        assert_eq!(held(&index, &[1, 2]), [512]);
        assert_eq!(held(&index, &[3, 4]), [256]);
    }

    #[test]
    fn withdrawing_a_prompt_keeps_what_was_there_before() {
        let mut index = PrefixIndex::new(ROOMY, 0);
        index.insert(0, ROOMY, &prompt(&[1]).chain);
        let receipt = index.insert(0, ROOMY, &prompt(&[1, 2]).chain);
        index.withdraw(0, receipt);
        assert_eq!(held(&index, &[1, 2]), [256]);
    }

    #[test]
    fn endless_prompts_on_a_hundred_endpoints_keep_to_one_budget() {
        let budget = 1 << 20;
        let mut index = PrefixIndex::new(budget, 0);
        for topic in 0..10_000 {
            index.insert(
                topic as usize % 100,
                ROOMY,
                &prompt(&[topic % 7, topic, topic]).chain,
            );
            let table = index.holders.capacity() * 8 / 7 * (size_of::<(u64, Holders)>() + 1);
            assert!(index.memory() <= budget && table as u64 <= budget);
        }
        assert_eq!(held::<100>(&index, &[9_999 % 7, 9_999, 9_999])[99], 768);

        (0..100).for_each(|slot| index.forget(slot));
        assert_eq!((index.memory(), index.holders.len()), (0, 0));
    }
}
