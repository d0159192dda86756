//! A prefix cache of whole blocks, evicting the least recently used.

use std::collections::{BTreeMap, HashMap};

use super::text::chain;

pub(super) const BLOCK_TOKENS: usize = 16;

/// One hash for each whole block, each chained from the one before.
pub(super) fn block_hashes(seed: u64, tokens: &[u32]) -> Vec<u64> {
    tokens
        .chunks_exact(BLOCK_TOKENS)
        .scan(seed, |hash, block| {
            *hash = block.iter().copied().fold(*hash, chain);
            Some(*hash)
        })
        .collect()
}

pub(super) struct PrefixCache {
    capacity: usize,
    last_use: HashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
    uses: u64,
}

impl PrefixCache {
    pub fn new(tokens: usize) -> Self {
        Self {
            capacity: tokens / BLOCK_TOKENS,
            last_use: HashMap::new(),
            by_age: BTreeMap::new(),
            uses: 0,
        }
    }

    pub fn cached_tokens(&self, blocks: &[u64]) -> usize {
        let known = |block: &&u64| self.last_use.contains_key(block);
        blocks.iter().take_while(known).count() * BLOCK_TOKENS
    }

    pub fn store(&mut self, blocks: &[u64]) {
        // Backwards, so that a prompt's tail is evicted before its head.
        for &block in blocks.iter().rev() {
            self.uses += 1;
            if let Some(earlier) = self.last_use.insert(block, self.uses) {
                self.by_age.remove(&earlier);
            }
            self.by_age.insert(self.uses, block);
        }
        while self.last_use.len() > self.capacity
            && let Some((_, block)) = self.by_age.pop_first()
        {
            self.last_use.remove(&block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_gives_up_the_tail_of_its_oldest_prompt() {
        let old = block_hashes(0, &[1; 3 * BLOCK_TOKENS]);
        let new = block_hashes(0, &[2; 2 * BLOCK_TOKENS + 5]);
        let mut cache = PrefixCache::new(4 * BLOCK_TOKENS);

        cache.store(&old);
        cache.store(&new);

        assert_eq!(cache.cached_tokens(&old), 2 * BLOCK_TOKENS);
        assert_eq!(cache.cached_tokens(&new), 2 * BLOCK_TOKENS);
    }
}
