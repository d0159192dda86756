//! Measures an idle engine: first tokens against a prompt's length, then token gaps against load.
//!
//! Every prompt is new random text, so no prefix cache can answer it.

mod findings;
mod fit;
mod samples;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;

pub use self::findings::Calibration;
use self::{
    fit::{Fit, Sample},
    samples::{Timed, median},
};
use super::{
    filler::filler,
    target::{LiveTarget, Refused},
};

const REPEATS: usize = 3;
const SHORTEST_PROMPT: u32 = 32;
const LONGEST_PROMPT: u32 = 32_768;
/// Lengths between the shortest prompt and the longest, as shares of the longest.
const PROMPT_SHARES: [f64; 6] = [0.0, 0.125, 0.25, 0.5, 0.75, 1.0];
/// Once a first token takes this long, no longer prompt is tried.
const PATIENCE_SECONDS: f64 = 4.0;
/// More than one, since a token may have no text.
const BRIEF_ANSWER: u32 = 3;
const LONG_ANSWER: u32 = 48;
/// Fewer events than this say little about the gaps between them.
const LEAST_EVENTS: usize = 4;
/// How many answers run together, and their prompts as a share of the longest.
const LOADS: [(usize, f64); 8] = [
    (1, 0.0),
    (1, 1.0),
    (2, 0.5),
    (4, 0.0),
    (4, 0.5),
    (8, 0.25),
    (16, 0.0),
    (32, 0.0),
];

/// The calls to `on_step` that a calibration makes.
pub const STEPS: usize = 1 + REPEATS * (PROMPT_SHARES.len() + LOADS.len());

/// Calls `on_step` with what it is about to measure.
pub async fn calibrate(
    engine: &LiveTarget,
    mut on_step: impl FnMut(&'static str),
) -> anyhow::Result<Calibration> {
    on_step("warming up");
    let first = ask(engine, SHORTEST_PROMPT, LONG_ANSWER).await?;
    let events = first.stream.events.len();
    ensure!(
        events >= LEAST_EVENTS,
        "asked for {LONG_ANSWER} tokens, it streamed only {events} events: it must honour \
         ignore_eos, and send tokens as they come"
    );
    let longest = longest_prompt(engine, &first).await?;
    let words = |share: f64| SHORTEST_PROMPT.max((f64::from(longest.words) * share) as u32);

    // Repeats are spread over the run, so that a passing disturbance touches one of each.
    let mut prefills = PROMPT_SHARES.map(|_| Vec::new());
    let mut decodes = LOADS.map(|_| Vec::new());
    for _ in 0..REPEATS {
        for (share, found) in PROMPT_SHARES.into_iter().zip(&mut prefills) {
            on_step("timing first tokens");
            found.push(ask(engine, words(share), BRIEF_ANSWER).await?.prefill());
        }
        for ((count, share), found) in LOADS.into_iter().zip(&mut decodes) {
            on_step("timing token gaps");
            let calls = (0..count).map(|_| ask(engine, words(share), LONG_ANSWER));
            found.extend(samples::decode(&try_join_all(calls).await?));
        }
    }
    let prefills = Vec::from_iter(prefills.into_iter().filter_map(median));
    let decodes = Vec::from_iter(decodes.into_iter().filter_map(median));
    ensure!(
        !decodes.is_empty(),
        "its tokens all arrive at once: is something between here and the engine buffering streams?"
    );
    let together = |sample: &Sample| sample.terms[1].round() as usize;
    let calibration = Calibration {
        model: engine.model().to_owned(),
        prefill: Fit::of(&prefills),
        decode: Fit::of(&decodes),
        longest_prompt: longest.prompt_tokens(),
        most_answers: decodes.iter().map(together).max().unwrap_or(1),
        kv_tokens: engine.kv_tokens().await,
        has_token_counts: first.stream.usage.prompt.is_some(),
    };
    let valid = calibration.profile().validate().map_err(anyhow::Error::msg);
    valid.context("its speeds are beyond what a profile can hold")?;
    Ok(calibration)
}

async fn ask(engine: &LiveTarget, words: u32, output: u32) -> anyhow::Result<Timed> {
    let text = filler(words, words, &[rand::random()]);
    let stream = engine.chat(text, output).await?;
    Ok(Timed { words, stream })
}

/// Doubles a prompt until the engine's context is full, or it takes too long. That also warms the
/// engine up for each size.
async fn longest_prompt(engine: &LiveTarget, short: &Timed) -> anyhow::Result<Timed> {
    let (mut longest, mut words) = (None, 2 * SHORTEST_PROMPT);
    loop {
        // With room for the long answer, though a brief one would be quicker.
        let answer = match ask(engine, words, LONG_ANSWER).await {
            Ok(answer) => answer,
            // Not every engine says how long its context is.
            Err(error) => {
                let is_too_long = error.downcast_ref().is_some_and(Refused::may_be_too_long);
                return longest
                    .filter(|_| is_too_long)
                    .ok_or(error)
                    .with_context(|| format!("a prompt of {words} words failed"));
            }
        };
        let mut next = (2 * words).min(LONGEST_PROMPT);
        if let Some(context) = engine.context_length() {
            let added_tokens = answer.prompt_tokens().saturating_sub(short.prompt_tokens());
            let per_word = f64::from(added_tokens.max(1)) / f64::from(words - short.words);
            let room = context.saturating_sub(answer.prompt_tokens().saturating_add(LONG_ANSWER));
            // Other random words may have a few more tokens.
            next = next.min((0.95 * (f64::from(words) + f64::from(room) / per_word)) as u32);
        }
        if next < words + words / 8 || answer.prefill().seconds > PATIENCE_SECONDS {
            return Ok(answer);
        }
        (longest, words) = (Some(answer), next);
    }
}
