//! A replayed engine's prefix cache.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::trace::BLOCK_TOKENS;

/// Evicts the least recently used block, and a prompt's end before its start.
#[derive(Default)]
pub(super) struct PrefixCache {
    max_blocks: usize,
    last_used: FxHashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
    uses: u64,
}

impl PrefixCache {
    pub fn new(tokens: u64) -> Self {
        Self {
            max_blocks: (tokens / u64::from(BLOCK_TOKENS)) as usize,
            ..Self::default()
        }
    }

    /// Stores a prompt, and returns how many of its tokens were there already.
    pub fn take_in(&mut self, blocks: &[u64]) -> u32 {
        let hits = blocks
            .iter()
            .take_while(|block| self.last_used.contains_key(block))
            .count();
        for &block in blocks.iter().rev() {
            self.uses += 1;
            if let Some(earlier) = self.last_used.insert(block, self.uses) {
                self.by_age.remove(&earlier);
            }
            self.by_age.insert(self.uses, block);
        }
        while self.by_age.len() > self.max_blocks
            && let Some((_, block)) = self.by_age.pop_first()
        {
            self.last_used.remove(&block);
        }
        hits as u32 * BLOCK_TOKENS
    }
}
