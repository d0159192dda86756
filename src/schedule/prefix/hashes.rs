//! Chained hashes over a prompt's text. They are equal in every process.
//!
//! Blocks grow with depth, so short prompts match closely and long ones cost few index entries.
//! Coarse blocks cannot tell apart chats that differ by a short turn after a long system prompt, so
//! the hashes end in a *tail*, which covers its last partial block in fine steps, and to the end of
//! its last message. The next turn finds that tail among its *marks*: every such place near its end.

use std::{borrow::Cow, iter::successors, ops::Range, sync::Arc};

use memchr::memchr_iter;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

/// About a million tokens. Text beyond is not indexed.
const MAX_BLOCKS: usize = 200;
/// From here on, which is 512 KiB, a miss of one block is small beside the match before it.
const FIRST_DEEP_BLOCK: usize = 144;
pub const MAX_BYTES: usize = block_start(MAX_BLOCKS);
/// About 16 tokens, the smallest block that engines cache.
const LEAST_CACHED_BYTES: usize = 64;
/// About 8,000 tokens of answer and question.
const ANSWER_REACH: usize = 32 << 10;

/// Eight blocks of 256 bytes, then four of each larger size, up to 4 KiB. Deep blocks have 64 KiB.
const fn block_start(block: usize) -> usize {
    match block {
        0..8 => block * 256,
        8..20 => (4 + block % 4) << (7 + block / 4),
        20..FIRST_DEEP_BLOCK => (block - 16) * 4096,
        _ => (block - FIRST_DEEP_BLOCK + 8) << 16,
    }
}

/// Where in a block's `text` a tail may end: at each step, and wherever a message could, unless the
/// block is deep.
fn tail_ends(block: usize, text: &[u8]) -> impl Iterator<Item = usize> {
    let start = block_start(block);
    let step = ((block_start(block + 1) - start) / 32).max(LEAST_CACHED_BYTES);
    let searched = if block < FIRST_DEEP_BLOCK { text } else { &[] };
    let mut after_braces = memchr_iter(b'}', searched).map(|at| at + 1).peekable();
    let mut next = move |&from: &usize| {
        let next_step = (from / step + 1) * step;
        let end = after_braces.next_if(|&end| end <= next_step);
        Some(end.unwrap_or(next_step)).filter(|&end| end <= text.len())
    };
    successors(next(&0), next).filter(move |end| start + end >= LEAST_CACHED_BYTES)
}

/// What the index remembers of a prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockHashes {
    /// One for each whole block, then the tail if there is one.
    pub hashes: Arc<[u64]>,
    bytes: u32,
    tokens: u32,
}

impl BlockHashes {
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// At least 1, so that it can divide.
    pub fn bytes(&self) -> f64 {
        self.bytes.max(1).into()
    }

    /// The estimated tokens in a run of blocks.
    pub fn tokens_in(&self, blocks: Range<usize>) -> u32 {
        let before = |block| self.tokens_before(block_start(block));
        before(blocks.end).saturating_sub(before(blocks.start))
    }

    fn tokens_before(&self, offset: usize) -> u32 {
        let bytes = u64::from(self.bytes.max(1));
        (bytes.min(offset as u64) * u64::from(self.tokens) / bytes) as u32
    }
}

#[derive(Debug)]
struct Mark {
    hash: u64,
    end: usize,
}

/// What a prompt is looked up by.
#[derive(Debug)]
pub struct Fingerprint {
    pub blocks: BlockHashes,
    whole_blocks: usize,
    marks: Vec<Mark>,
}

impl Fingerprint {
    /// The result depends on the joined text, and not on how it is cut into `pieces`.
    /// With `follows_answers`, a turn is found even behind a long answer to it.
    pub fn new(seed: u64, pieces: &[Cow<[u8]>], tokens: u32, follows_answers: bool) -> Self {
        let bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
        let fits = |block: &usize| block_start(block + 1) <= bytes;
        let whole_blocks = (0..MAX_BLOCKS).take_while(fits).count();
        // Further back, the new text dwarfs what a tail could save.
        let reach = 2 * (block_start(whole_blocks + 1) - block_start(whole_blocks));
        let least_reach = if follows_answers { ANSWER_REACH } else { 2048 };
        let marks_from = bytes.saturating_sub(reach.max(least_reach));

        let mut reader = Reader::new(pieces);
        let mut hashes = Vec::with_capacity(whole_blocks + 1);
        let mut marks = Vec::with_capacity((bytes - marks_from) / 64 + 32);
        let mut link = seed;
        for block in 0..MAX_BLOCKS.min(whole_blocks + 1) {
            let (start, end) = (block_start(block), block_start(block + 1));
            let text = reader.take(end.min(bytes) - start);
            let (mut hash, mut hashed) = (link, 0);
            if end > marks_from {
                for tail_end in tail_ends(block, text) {
                    hash = XxHash3_64::oneshot_with_seed(hash, &text[hashed..tail_end]);
                    hashed = tail_end;
                    marks.push(Mark {
                        hash,
                        end: start + tail_end,
                    });
                }
            }
            if block < whole_blocks {
                // Seeding a long input is slow, so the block is hashed first and linked after.
                link =
                    XxHash3_64::oneshot_with_seed(link, &XxHash3_64::oneshot(text).to_le_bytes());
                hashes.push(link);
            } else if hashed > 0 {
                hashes.push(hash);
            }
        }
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        Self {
            blocks: BlockHashes {
                hashes: hashes.into(),
                bytes,
                tokens,
            },
            whole_blocks,
            marks,
        }
    }

    pub fn whole_block_hashes(&self) -> &[u64] {
        &self.blocks.hashes[..self.whole_blocks]
    }

    /// The tails that an earlier prompt could have left inside `block`, longest first, each with
    /// the tokens that it would match.
    pub fn tails_within(&self, block: usize) -> impl Iterator<Item = (u64, u32)> {
        let after = |offset| self.marks.partition_point(|mark| mark.end <= offset);
        let marks = &self.marks[after(block_start(block))..after(block_start(block + 1))];
        marks
            .iter()
            .rev()
            .map(|mark| (mark.hash, self.blocks.tokens_before(mark.end)))
    }
}

/// Reads pieces as one text, copying only a block that straddles two of them.
pub struct Reader<'a> {
    pieces: &'a [Cow<'a, [u8]>],
    offset: usize,
    joined: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub fn new(pieces: &'a [Cow<'a, [u8]>]) -> Self {
        Self {
            pieces,
            offset: 0,
            joined: Vec::new(),
        }
    }

    pub fn take(&mut self, length: usize) -> &[u8] {
        self.joined.clear();
        while let Some((piece, later)) = self.pieces.split_first() {
            let rest = &piece[self.offset..];
            let wanted = length - self.joined.len();
            if let Some(text) = rest.get(..wanted) {
                self.offset += wanted;
                if self.joined.is_empty() {
                    return text;
                }
                self.joined.extend_from_slice(text);
                break;
            }
            self.joined.extend_from_slice(rest);
            (self.pieces, self.offset) = (later, 0);
        }
        &self.joined
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_shrink_and_are_large_only_after_half_a_mebibyte() {
        let sizes = Vec::from_iter(
            (0..MAX_BLOCKS).map(|block| block_start(block + 1) - block_start(block)),
        );
        assert!(sizes.is_sorted());
        assert_eq!((sizes[0], sizes[FIRST_DEEP_BLOCK - 1]), (256, 4096));
        assert_eq!(
            (block_start(FIRST_DEEP_BLOCK), MAX_BYTES),
            (512 << 10, 4 << 20)
        );
    }

    #[test]
    fn a_tail_may_end_at_each_step_and_after_each_brace() {
        let mut text = [b'a'; 200];
        for at in [10, 69, 70, 127, 199] {
            text[at] = b'}';
        }
        let ends = Vec::from_iter(tail_ends(0, &text));
        assert_eq!(ends, [64, 70, 71, 128, 192, 200]);
        assert_eq!(tail_ends(FIRST_DEEP_BLOCK, &text).count(), 0);
    }

    #[test]
    fn hashes_do_not_depend_on_how_the_text_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let text = Vec::from_iter((0..30_000).map(|_| random.u8(..)));
        let whole = Fingerprint::new(0, &[Cow::from(&text)], 1, false);
        for size in [1, 100, 256, 5000] {
            let pieces = Vec::from_iter(text.chunks(size).map(Cow::from));
            assert_eq!(Fingerprint::new(0, &pieces, 1, true).blocks, whole.blocks);
        }
    }
}
