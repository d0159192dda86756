//! Reads the times of prefill and decode out of streamed answers.

use super::fit::Sample;
use crate::sim::target::Streamed;

/// An answer, and the words of its prompt, which stand in for a count that the engine did not give.
pub(super) struct Timed {
    pub words: u32,
    pub stream: Streamed,
}

impl Timed {
    pub fn prompt_tokens(&self) -> u32 {
        self.stream.usage.prompt.unwrap_or(self.words)
    }

    /// Above 1 for an engine that sends several tokens in an event.
    fn tokens_per_event(&self) -> f64 {
        let events = self.stream.events.len() as f64;
        (self.stream.usage.completion).map_or(1.0, |tokens| f64::from(tokens).max(events) / events)
    }

    /// Its terms are one step, the tokens computed, and their attention.
    pub fn prefill(&self) -> Sample {
        let all = f64::from(self.prompt_tokens());
        // A chat template's own system prompt may have been cached.
        let cached = f64::from(self.stream.usage.cached.unwrap_or(0)).min(all);
        Sample {
            terms: [1.0, all - cached, all * all - cached * cached],
            seconds: (self.stream.first_token - self.stream.sent).as_secs_f64(),
        }
    }
}

/// The mean token gap of answers that ran together, once no prompt was left to prefill. Its terms are
/// one step, and the mean of the requests and of the KV that shared it.
pub(super) fn decode(answers: &[Timed]) -> Option<Sample> {
    let all_began = answers.iter().map(|it| it.stream.first_token).max()?;
    let (mut tokens, mut seconds, mut requests, mut kv) = (0.0, 0.0, 0.0, 0.0);
    for answer in answers {
        let weight = answer.tokens_per_event();
        for pair in answer.stream.events.windows(2) {
            let (from, to) = (pair[0], pair[1]);
            if from < all_began {
                continue;
            }
            tokens += weight;
            seconds += (to - from).as_secs_f64();
            for other in answers {
                let done = other.stream.events.partition_point(|&at| at <= from);
                if done < other.stream.events.len() {
                    let written = done as f64 * other.tokens_per_event();
                    requests += weight;
                    kv += weight * (f64::from(other.prompt_tokens()) + written);
                }
            }
        }
    }
    (seconds > 0.0).then(|| Sample {
        terms: [1.0, requests / tokens, kv / tokens],
        seconds: seconds / tokens,
    })
}

/// The sample of middling time, which one hiccup cannot move.
pub(super) fn median(mut samples: Vec<Sample>) -> Option<Sample> {
    samples.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
    samples.get(samples.len() / 2).copied()
}
