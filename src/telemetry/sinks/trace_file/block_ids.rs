//! Cuts prompts into blocks of about 512 tokens without a tokenizer, and gives each a salted id.
//!
//! Bytes per token differ between two turns of a conversation, so cutting each by its own average
//! would move every cut and change every id. Instead, the first prompt to hold a block decides where
//! it ends, and later prompts spread only their remaining tokens over their remaining text.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    iter::successors,
};

use lru::LruCache;
use twox_hash::XxHash3_64;

use crate::schedule::Outline;

const BLOCK_TOKENS: u32 = 512;
/// 134 million tokens of distinct text, in about 15 MiB.
const REMEMBERED_BLOCKS: usize = 1 << 18;
const CUTS_PER_BLOCK: usize = 4;
/// Tools that hold JSON numbers as doubles keep ids of this size exact.
const ID_BITS: u32 = 48;

pub struct BlockIds {
    /// A random key that exists only in memory, so that nobody can test a guess at a prompt.
    salt: RandomState,
    /// The steps in each block, by the hash of the prompt up to the block's first step.
    lengths: LruCache<u64, usize, RandomState>,
}

impl BlockIds {
    pub fn new() -> Self {
        Self {
            salt: RandomState::new(),
            lengths: LruCache::unbounded_with_hasher(RandomState::new()),
        }
    }

    pub fn salted(&self, value: impl Hash) -> u64 {
        self.salt.hash_one(value) >> (u64::BITS - ID_BITS)
    }

    /// An id for each whole block of a prompt that is `tokens` long. It covers all text before it too.
    pub fn of(&mut self, model: &str, prompt: &Outline, tokens: u32) -> Vec<u64> {
        let chain =
            |link: u64, step: &u64| XxHash3_64::oneshot_with_seed(link, &step.to_le_bytes());
        let all_steps = prompt.bytes as f64 / Outline::STEP_BYTES as f64;
        let all_blocks = f64::from(tokens) / f64::from(BLOCK_TOKENS);
        let average = all_steps / all_blocks;

        let mut link = chain(XxHash3_64::oneshot(model.as_bytes()), &prompt.salt);
        let (mut ids, mut start) = (Vec::new(), 0);
        for block in 0..tokens / BLOCK_TOKENS {
            let rest = &prompt.steps[start..];
            let Some(first) = rest.first() else { break };
            // Text far denser than this may have been first, and its cuts would not fit here.
            let fits = |length: &usize| (average / 3.0..=average * 3.0).contains(&(*length as f64));
            let keys = successors(Some(chain(link, first)), |key| Some(chain(*key, &1)));
            let mut keys = keys.take(CUTS_PER_BLOCK);
            let key = keys.find(|key| self.lengths.peek(key).is_none_or(fits));
            let length = *self
                .lengths
                .get_or_insert(key.unwrap_or(chain(link, first)), || {
                    let even = (all_steps - start as f64) / (all_blocks - f64::from(block));
                    // An earlier turn's error is made up gradually.
                    let even = even.clamp(average / 2.0, average * 2.0);
                    (even.round() as usize).clamp(1, rest.len())
                });
            if self.lengths.len() > REMEMBERED_BLOCKS {
                self.lengths.pop_lru();
            }
            let Some(steps) = rest.get(..length) else {
                break;
            };
            link = steps.iter().fold(link, chain);
            start += length;
            ids.push(self.salted(link));
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::PromptPart;

    fn text(seed: u64, bytes: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..bytes).map(|_| random.u8(b'a'..=b'z')).collect()
    }

    fn outline(pieces: &[&[u8]]) -> Outline {
        let parts = Vec::from_iter(pieces.iter().map(|piece| PromptPart::Text(piece)));
        Outline::of(&[], &parts)
    }

    #[test]
    fn a_next_turn_keeps_the_leading_ids_though_its_text_is_denser() {
        let (prose, code, mut ids) = (text(1, 50_000), text(2, 20_000), BlockIds::new());

        let first = ids.of("m", &outline(&[&prose]), 10_000);
        let second = ids.of("m", &outline(&[&prose, &code]), 20_000);

        assert_eq!((first.len(), second.len()), (19, 39));
        assert!(second.starts_with(&first));
    }

    #[test]
    fn a_prompt_with_a_freak_count_does_not_spoil_the_cuts_of_those_that_begin_alike() {
        let (system, mut ids) = (text(1, 20 * 2048), BlockIds::new());
        ids.of("m", &outline(&[&system, &text(2, 100_000)]), 512);

        let [one, other] =
            [3, 4].map(|seed| ids.of("m", &outline(&[&system, &text(seed, 2048)]), 21 * 512));

        assert_eq!((one.len(), &one[..20]), (21, &other[..20]));
    }

    #[test]
    fn prompts_share_ids_only_as_far_as_they_share_text() {
        let (system, mut ids) = (text(1, 3 * 2048 + 1000), BlockIds::new());
        let [one, other] =
            [2, 3].map(|seed| ids.of("m", &outline(&[&system, &text(seed, 9240)]), 4096));

        let shared = Vec::from_iter(one.iter().map(|id| other.contains(id)));
        assert_eq!(shared, [[true; 3].as_slice(), &[false; 5]].concat());
    }

    #[test]
    fn another_model_cache_salt_or_process_has_other_ids() {
        let (text, mut ids) = (text(1, 2048), BlockIds::new());
        let plain = outline(&[&text]);
        let salted = Outline::of(b"secret", &[PromptPart::Text(&text)]);

        let usual = ids.of("m", &plain, 512);
        assert_eq!(ids.of("m", &plain, 512), usual);
        assert_ne!(ids.of("other", &plain, 512), usual);
        assert_ne!(ids.of("m", &salted, 512), usual);
        assert_ne!(BlockIds::new().of("m", &plain, 512), usual);
    }

    #[test]
    fn no_count_from_an_engine_gives_more_ids_than_there_is_text() {
        for (bytes, tokens) in [(0, 0), (0, 9999), (5000, 0), (5000, u32::MAX)] {
            let ids = BlockIds::new().of("m", &outline(&[&text(1, bytes)]), tokens);
            assert!(ids.len() <= bytes / Outline::STEP_BYTES);
        }
    }
}
