//! Finds a prompt's matches by its bytes, and cuts each to what events say the engine still holds.

use smallvec::SmallVec;

use super::table::{Holder, Holders, PrefixIndex};
use crate::schedule::prefix::{
    cache::Held,
    hashes::Fingerprint,
    matches::{Confirmed, Matches},
};

/// A match runs through the prompts of others, of which this many are asked.
const OWNERS_ASKED: usize = 4;
/// Beyond this many matches, the shortest stay predicted. They are a prefix that everyone uses.
const MOST_CONFIRMED: usize = 32;

/// The prompt that owns the last block of an endpoint's match.
#[derive(Clone, Copy, Default)]
struct Owner {
    serial: u64,
    tokens: u32,
    /// The owner is all here, so its answer probably follows.
    is_whole: bool,
}

struct Search {
    matches: Matches,
    /// Empty unless some endpoint has events.
    owners: SmallVec<[Owner; 32]>,
    copies: usize,
}

impl Search {
    /// Only an endpoint that has matched `so_far` can match more.
    fn credit(&mut self, holders: &Holders, so_far: u32, tokens: u32, is_whole: bool) {
        let matches = &mut self.matches;
        if tokens > matches.longest {
            matches.longest = tokens;
            matches.popular = if holders.len() > self.copies {
                tokens
            } else {
                0
            };
        }
        for &Holder { slot, serial } in holders {
            if (so_far..=tokens).contains(&matches.by_slot[slot]) {
                matches.by_slot[slot] = tokens;
                if let Some(owner) = self.owners.get_mut(slot) {
                    *owner = Owner {
                        serial,
                        tokens,
                        is_whole,
                    };
                }
            }
        }
    }
}

fn longest_unconfirmed(owners: &[Owner]) -> u32 {
    if owners.len() <= MOST_CONFIRMED {
        return 0;
    }
    let mut lengths = Vec::from_iter(owners.iter().map(|owner| owner.tokens));
    *lengths
        .select_nth_unstable(owners.len() - MOST_CONFIRMED - 1)
        .1
}

impl PrefixIndex {
    pub fn look_up(&self, prompt: &Fingerprint) -> Matches {
        let mut search = Search {
            matches: Matches::default(),
            owners: SmallVec::new(),
            copies: self.copies,
        };
        search.matches.by_slot.resize(self.caches.len(), 0);
        if self.mirrors > 0 {
            search.owners.resize(self.caches.len(), Owner::default());
        }

        let (mut depth, mut so_far) = (0, 0);
        let hashes = prompt.whole_block_hashes().iter();
        let mut blocks = hashes.map_while(|hash| self.holders.get(hash)).peekable();
        while let Some(holders) = blocks.next() {
            depth += 1;
            // Holders only fall away with depth, so an equal count means that none did.
            if blocks.peek().is_none_or(|next| next.len() != holders.len()) {
                let tokens = prompt.blocks.tokens_in(0..depth);
                search.credit(holders, so_far, tokens, false);
                so_far = tokens;
            }
        }
        for (hash, tokens) in prompt.tails_within(depth) {
            let Some(holders) = self.holders.get(&hash) else {
                continue;
            };
            search.credit(holders, so_far, tokens, true);
            for &Holder { slot, serial } in holders {
                let earlier = self.caches[slot].get(serial);
                let answer = earlier.map_or(0, |earlier| earlier.answer_tokens);
                let held = tokens.saturating_add(answer).min(prompt.blocks.tokens());
                search.matches.by_slot[slot] = search.matches.by_slot[slot].max(held);
            }
        }

        let mut matches = search.matches;
        let unconfirmed = longest_unconfirmed(&search.owners);
        for (slot, &owner) in search.owners.iter().enumerate() {
            if owner.tokens > unconfirmed
                && let Some(Held {
                    tokens: [gpu, host, all],
                    counted,
                }) = self.confirm(slot, owner, prompt)
            {
                let tokens = [host - gpu, all - host];
                let cost = self.caches[slot].tier_costs.of_loading(tokens);
                matches.by_slot[slot] = all - cost;
                matches.confirmed.push((
                    slot,
                    Confirmed {
                        offloaded: tokens,
                        cost,
                        counted,
                    },
                ));
            }
        }
        if self.mirrors > 0 {
            let longest = matches.by_slot.iter().copied().max().unwrap_or(0);
            matches.longest = matches.longest.min(longest);
            matches.popular = matches.popular.min(longest);
        }
        matches
    }

    /// How much of a match the engine holds. Absent if the prediction stands.
    fn confirm(&self, slot: usize, mut owner: Owner, prompt: &Fingerprint) -> Option<Held> {
        let cache = &self.caches[slot];
        let mut held = cache.held(owner.serial, &prompt.blocks, owner.tokens, owner.is_whole)?;
        for _ in 0..OWNERS_ASKED {
            // The start belongs to a later prompt, which may have outlived this one.
            let first_owned = cache.get(owner.serial)?.owned.start;
            let start = prompt.blocks.tokens_in(0..first_owned);
            if held.tokens[2] >= start {
                break;
            }
            let holders = self.holders.get(prompt.blocks.hashes.get(first_owned - 1)?);
            let Some(holder) = holders.and_then(|all| all.iter().find(|it| it.slot == slot)) else {
                break;
            };
            owner.serial = holder.serial;
            let of_start = cache.held(owner.serial, &prompt.blocks, start, false);
            let of_start = of_start.unwrap_or(Held::predicted(start));
            if of_start.tokens[2] > held.tokens[2] {
                held = of_start;
            }
        }
        Some(held)
    }
}
