//! A toy tokenizer, and the words and the markup that the toy model writes.

use twox_hash::XxHash3_64;

pub(super) const BLOCK_TOKENS: usize = 16;
const LONGEST_TOKEN: usize = 8;
const VOCABULARY: u64 = 1 << 30;

pub(super) const WORDS: [&str; 32] = [
    " the", " a", " runner", " passes", " baton", " to", " her", " team", " on", " track", " and",
    " every", " lap", " is", " quick", " steady", " hand", " takes", " it", " round", " bend",
    " while", " crowd", " cheers", " for", " last", " leg", " of", " relay", " café", " near",
    " finish",
];

/// It is counted and has an id, but no text, except on `derender`.
pub(super) const END_OF_ANSWER: &str = "<|end|>";
pub(super) const REASONING: &str = " <think>";
pub(super) const END_OF_REASONING: &str = " </think";
pub(super) const CALL: &str = " <tool>";
pub(super) const END_OF_CALL: &str = " </tool>";
pub(super) const TOOL_NAME: &str = "lookup";
pub(super) const JSON: &str = r#"{"q":""#;
pub(super) const END_OF_JSON: &str = r#""}"#;

/// The text of a token that the model can write.
pub(super) fn detokenize(token: u32) -> Option<&'static str> {
    let markup = [
        END_OF_ANSWER,
        REASONING,
        END_OF_REASONING,
        CALL,
        END_OF_CALL,
        TOOL_NAME,
        JSON,
        END_OF_JSON,
    ];
    (markup.into_iter().chain(WORDS)).find(|piece| token_id(piece) == token)
}

/// A token starts at each white space, and after eight bytes.
pub(super) fn tokenize(text: &str) -> Vec<u32> {
    let mut tokens = Vec::new();
    let mut start = 0;
    for (at, letter) in text.char_indices().skip(1) {
        if letter.is_whitespace() || at - start >= LONGEST_TOKEN {
            tokens.push(token_id(&text[start..at]));
            start = at;
        }
    }
    if !text.is_empty() {
        tokens.push(token_id(&text[start..]));
    }
    tokens
}

pub(super) fn token_id(piece: &str) -> u32 {
    (XxHash3_64::oneshot(piece.as_bytes()) % VOCABULARY) as u32
}

pub(super) fn chain(hash: u64, token: u32) -> u64 {
    XxHash3_64::oneshot_with_seed(hash, &token.to_le_bytes())
}

/// One hash for each whole block, each chained from the one before.
pub(super) fn block_hashes(seed: u64, tokens: &[u32]) -> Vec<u64> {
    let blocks = tokens.chunks_exact(BLOCK_TOKENS);
    let hashes = blocks.scan(seed, |hash, block| {
        *hash = block.iter().copied().fold(*hash, chain);
        Some(*hash)
    });
    hashes.collect()
}
