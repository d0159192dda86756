//! What a recording keeps of a prompt while its request runs: hashes at even steps, and no text.

use twox_hash::XxHash3_64;

use super::{
    prefix::hashes::Reader,
    prompt::{Composition, hashed_pieces},
    scheduler::Scheduler,
};
use crate::protocol::PromptPart;

/// How many bytes make a block of tokens is known only once an engine has counted the prompt, so
/// the steps are much finer than a block.
#[derive(Debug)]
pub struct Outline {
    /// The hash of the cache salt.
    pub salt: u64,
    /// The hash of each whole step alone.
    pub steps: Box<[u64]>,
    /// The length of the text that the steps are cut from.
    pub bytes: usize,
    composition: Composition,
}

impl Outline {
    /// About 64 tokens.
    pub const STEP_BYTES: usize = 256;
    /// Some millions of tokens. Text beyond counts as shared with no other prompt.
    const MAX_BYTES: usize = 16 << 20;

    pub fn of(salt: &[u8], parts: &[PromptPart]) -> Self {
        let pieces = hashed_pieces(parts, Self::MAX_BYTES);
        let bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut reader = Reader::new(&pieces);
        let steps = 0..bytes.min(Self::MAX_BYTES) / Self::STEP_BYTES;
        Self {
            salt: XxHash3_64::oneshot(salt),
            steps: (steps.map(|_| XxHash3_64::oneshot(reader.take(Self::STEP_BYTES)))).collect(),
            bytes,
            composition: Composition::of(parts),
        }
    }

    /// By what the scheduler has learned of this model's tokenizer so far. None for a prompt that
    /// is surely too long for the model, which no fleet would have served.
    pub fn estimated_tokens(&self, scheduler: &Scheduler, model: &str) -> Option<u32> {
        scheduler.0.read(|state, _| {
            let rates = state.models.get(model).map(|model| model.token_rates);
            let tokens = rates.unwrap_or_default().tokens(self.composition).round() as u32;
            let targets = state.registry.endpoints().map(|it| it.target());
            let mut contexts = targets
                .filter(|target| target.serves(model))
                .map(|target| target.context_length)
                .peekable();
            let may_fit = contexts.peek().is_none()
                || contexts.any(|length| {
                    length.is_none_or(|length| u64::from(tokens / 2) <= length.into())
                });
            may_fit.then_some(tokens)
        })
    }
}
