//! A prompt as the scheduler sees it: a length in tokens, estimated with no tokenizer, and hashes.

use std::{borrow::Cow, sync::Arc};

use smallvec::SmallVec;
use twox_hash::XxHash3_64;

use super::prefix::{
    hashes::{Fingerprint, MAX_BYTES},
    index::PrefixIndex,
    matches::Matches,
};
use crate::protocol::PromptPart;

const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 36;

#[derive(Clone, Debug, Default)]
pub struct Prompt {
    tokens: u32,
    pub(super) composition: Composition,
    /// Only a policy that reads prefixes pays for one.
    pub(super) fingerprint: Option<Arc<Fingerprint>>,
}

impl Prompt {
    pub(super) fn measured(parts: &[PromptPart], rates: TokenRates) -> Self {
        let composition = Composition::of(parts);
        Self {
            tokens: rates.tokens(composition).round() as u32,
            composition,
            fingerprint: None,
        }
    }

    /// Adds hashes, which match only those of the same model and cache salt.
    pub(super) fn hashed(
        mut self,
        model: &str,
        salt: &[u8],
        parts: &[PromptPart],
        follows_answers: bool,
    ) -> Self {
        let seed = XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(model.as_bytes()), salt);
        let pieces = hashed_pieces(parts, MAX_BYTES);
        let fingerprint = Fingerprint::new(seed, &pieces, self.tokens(), follows_answers);
        self.fingerprint = Some(Arc::new(fingerprint));
        self
    }

    pub(super) fn matches_in(&self, index: &PrefixIndex) -> Matches {
        let fingerprint = self.fingerprint.as_deref();
        fingerprint.map_or_else(Matches::default, |prompt| index.look_up(prompt))
    }

    /// Its estimated length.
    pub fn tokens(&self) -> u32 {
        self.tokens.max(1)
    }
}

/// The bytes that stand for a prompt in a hash, as far as the piece that passes `max_bytes`.
pub(super) fn hashed_pieces<'a>(
    parts: &[PromptPart<'a>],
    max_bytes: usize,
) -> SmallVec<[Cow<'a, [u8]>; 8]> {
    let pieces = parts.iter().map(|part| match *part {
        PromptPart::Text(text) | PromptPart::TokenIds { text, .. } => Cow::Borrowed(text),
        PromptPart::Media { text, tokens } => {
            // Stands in at about the length of as many tokens of text.
            let copies = (tokens as usize / 2).clamp(8, 4096);
            Cow::Owned(XxHash3_64::oneshot(text).to_le_bytes().repeat(copies))
        }
    });
    let mut bytes = 0;
    let starts_within = |piece: &Cow<[u8]>| {
        let start = bytes;
        bytes += piece.len();
        start < max_bytes
    };
    pieces.take_while(starts_within).collect()
}

/// What a prompt consists of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Composition {
    ascii_bytes: f32,
    /// Characters beyond ASCII, whether written as UTF-8 or as `\uXXXX`.
    wide_characters: f32,
    /// Token ids and media.
    counted_tokens: f32,
}

impl Composition {
    pub(super) fn of(parts: &[PromptPart]) -> Self {
        let mut composition = Self::default();
        for part in parts {
            match *part {
                PromptPart::Text(text) => composition.add_text(text),
                PromptPart::TokenIds { count: tokens, .. } | PromptPart::Media { tokens, .. } => {
                    composition.counted_tokens += tokens as f32;
                }
            }
        }
        composition
    }

    /// Reads evenly spaced samples, so the cost does not grow with the text.
    fn add_text(&mut self, text: &[u8]) {
        let (mut seen, mut escapes, mut leading, mut high) = (0, 0, 0, 0);
        for stretch in text.chunks((text.len() / SAMPLES).max(SAMPLE_BYTES)) {
            let sample = &stretch[..stretch.len().min(SAMPLE_BYTES)];
            seen += sample.len();
            if !sample.is_ascii() {
                high += sample.iter().filter(|&&byte| byte >= 0x80).count();
                leading += sample.iter().filter(|&&byte| byte >= 0xc0).count();
            }
            let starts_escape = |at: &usize| stretch.get(at + 1) == Some(&b'u');
            escapes += memchr::memchr_iter(b'\\', sample)
                .filter(starts_escape)
                .count();
        }
        let scale = text.len() as f32 / seen.max(1) as f32;
        self.ascii_bytes += seen.saturating_sub(high + 6 * escapes) as f32 * scale;
        self.wide_characters += (leading + escapes) as f32 * scale;
    }
}

/// One model's tokens per unit of text, learned from the usage in replies.
#[derive(Clone, Copy, Debug)]
pub struct TokenRates {
    per_ascii_byte: f32,
    per_wide_character: f32,
}

impl Default for TokenRates {
    fn default() -> Self {
        Self {
            per_ascii_byte: 0.25,
            per_wide_character: 0.7,
        }
    }
}

impl TokenRates {
    pub(super) fn tokens(self, composition: Composition) -> f32 {
        composition.ascii_bytes * self.per_ascii_byte
            + composition.wide_characters * self.per_wide_character
            + composition.counted_tokens
    }

    /// Moves each rate towards `actual`, by its share of the estimate.
    pub fn corrected(self, composition: Composition, actual: u32) -> Self {
        let estimate = self.tokens(composition).max(1.0);
        let error = (actual as f32 / estimate).clamp(0.25, 4.0) - 1.0;
        // A short prompt is mostly chat template, so it teaches little.
        let step = 0.25 * error / (estimate + 500.0);
        let moved = |rate: f32, units: f32| rate * (1.0 + step * units * rate);
        Self {
            per_ascii_byte: moved(self.per_ascii_byte, composition.ascii_bytes).clamp(0.1, 1.0),
            per_wide_character: moved(self.per_wide_character, composition.wide_characters)
                .clamp(0.1, 4.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(text: &str, rates: TokenRates) -> Prompt {
        Prompt::measured(&[PromptPart::Text(text.as_bytes())], rates)
    }

    #[test]
    fn escaped_and_plain_text_weigh_the_same() {
        let [plain, escaped] = ["\u{4e2d}", r"\u4e2d"]
            .map(|one| measure(&one.repeat(5000), TokenRates::default()).tokens());
        assert!(
            plain.abs_diff(escaped) < plain / 50,
            "{plain} and {escaped}"
        );
    }

    #[test]
    fn each_script_learns_its_own_rate() {
        let texts = [
            ("words ".repeat(2000), 2000_u32),
            ("\u{4e2d}".repeat(2000), 3000),
        ];
        let mut rates = TokenRates::default();
        for (text, actual) in texts.iter().cycle().take(60) {
            rates = rates.corrected(measure(text, rates).composition, *actual);
        }
        for (text, actual) in &texts {
            assert!(measure(text, rates).tokens().abs_diff(*actual) < 30);
        }
    }
}
