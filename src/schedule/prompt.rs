//! A prompt as the scheduler sees it.

use crate::protocol::PromptPart;

#[derive(Clone, Debug, Default)]
pub struct Prompt {
    tokens: u32,
}

impl Prompt {
    pub(super) fn new(parts: &[PromptPart]) -> Self {
        let tokens = parts.iter().map(|part| match *part {
            PromptPart::Text(text) => text.len().div_ceil(4) as u32,
            PromptPart::TokenIds { count: tokens, .. } | PromptPart::Media { tokens, .. } => tokens,
        });
        Self {
            tokens: tokens.fold(0, u32::saturating_add).max(1),
        }
    }

    /// Its estimated length.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }
}
