//! What a calibration found, as a profile and as the file that holds it.

use std::fmt;

use super::fit::Fit;
use crate::sim::profile::Profile;

/// A fit that is further than this from a measurement deserves a warning.
const TOLERABLE_ERROR: f64 = 0.25;

/// It displays as a profile file.
#[derive(Clone, Debug)]
pub struct Calibration {
    pub(super) model: String,
    pub(super) prefill: Fit,
    pub(super) decode: Fit,
    pub(super) longest_prompt: u32,
    pub(super) most_answers: usize,
    pub(super) kv_tokens: Option<u32>,
    pub(super) has_token_counts: bool,
}

impl Calibration {
    /// What was not measured keeps its default.
    pub fn profile(&self) -> Profile {
        let [fixed, per_token, attention_seconds] = self.prefill.costs;
        let [decode_step, request_seconds, kv_read_seconds] = self.decode.costs;
        // Any step reads the weights once. The rest of the fixed time is spent outside the steps, on
        // the network and in the API server, and so holds up no other request.
        let prefill_step_seconds = fixed.min(decode_step);
        let usual = Profile::default();
        Profile {
            prefill_step_seconds,
            network_seconds: fixed - prefill_step_seconds,
            prefill_tokens_per_second: per_token.recip().min(1e9),
            attention_seconds,
            decode_step_seconds: decode_step.max(1e-6),
            request_seconds,
            kv_read_seconds,
            kv_tokens: self.kv_tokens.unwrap_or(usual.kv_tokens),
            cache_tokens: self.kv_tokens.unwrap_or(usual.cache_tokens),
            ..usual
        }
    }

    /// Reasons to trust the profile less.
    pub fn warnings(&self) -> Vec<String> {
        let fits = [("first tokens", self.prefill), ("token gaps", self.decode)];
        let poor = fits.iter().filter(|it| it.1.worst_error > TOLERABLE_ERROR);
        let mut warnings = Vec::from_iter(poor.map(|(times, fit)| {
            let percent = fit.worst_error * 100.0;
            format!(
                "the profile is up to {percent:.0}% off the measured {times}: was the engine idle?"
            )
        }));
        if self.kv_tokens.is_none() {
            warnings.push(
                "the engine's /metrics give no KV size: add kv_tokens and cache_tokens yourself"
                    .to_owned(),
            );
        }
        if !self.has_token_counts {
            warnings
                .push("the engine reports no usage, so each word counted as a token".to_owned());
        }
        warnings
    }
}

impl fmt::Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let profile = self.profile();
        let [prefill_error, decode_error] =
            [self.prefill, self.decode].map(|fit| fit.worst_error * 100.0);
        writeln!(f, "# Measured by `baton calibrate` on {:?}.", self.model)?;
        writeln!(
            f,
            "# Prompts of up to {} tokens: within {prefill_error:.0}% of each measured first token.",
            self.longest_prompt
        )?;
        writeln!(
            f,
            "# Up to {} answers at once: within {decode_error:.0}% of each measured token gap.",
            self.most_answers
        )?;
        let rate = profile.prefill_tokens_per_second;
        writeln!(f, "prefill_tokens_per_second = {rate:.1}")?;
        for (key, seconds) in [
            ("prefill_step_seconds", profile.prefill_step_seconds),
            ("attention_seconds", profile.attention_seconds),
            ("network_seconds", profile.network_seconds),
            ("decode_step_seconds", profile.decode_step_seconds),
            ("request_seconds", profile.request_seconds),
            ("kv_read_seconds", profile.kv_read_seconds),
        ] {
            writeln!(f, "{key} = {seconds:.3e}")?;
        }
        if let Some(tokens) = self.kv_tokens {
            writeln!(f, "kv_tokens = {tokens}\ncache_tokens = {tokens}")?;
        }
        Ok(())
    }
}
