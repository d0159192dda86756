//! The parts of a request that an engine would tokenize, in the order it would read them.

/// A piece of a prompt, as raw JSON text. Joined in order, the parts of a conversation's next turn
/// extend those of the last one: closing brackets and quotes are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PromptPart<'a> {
    Text(&'a [u8]),
    /// A list of token ids, whose count is exact.
    TokenIds {
        text: &'a [u8],
        count: u32,
    },
    /// An image, a sound or a video, with an estimate for its kind.
    Media {
        text: &'a [u8],
        tokens: u32,
    },
}
