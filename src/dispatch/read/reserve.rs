//! Estimates the tokens that a request will use, and reserves them from its tenant's quota.

use crate::{
    dispatch::{context::RequestContext, failure::Failure},
    protocol::{Route, Samples, Sequence, Task},
    tenant::Estimate,
};

/// The length assumed for an answer that has no limit.
const USUAL_OUTPUT: u32 = 256;
/// Clients often set limits far above what they get.
const LONGEST_LIKELY_OUTPUT: u32 = 4096;

pub async fn reserve_tokens(
    context: &RequestContext,
    sequence: &Sequence,
    samples: Option<&Samples>,
) -> Result<(), Failure> {
    let output = match context.route {
        // These do not run the model, or fetch an answer whose tokens have been counted already.
        Route::OneLeg(_, Task::Tokenize | Task::DescribeModel | Task::Recall) => return Ok(()),
        Route::OneLeg(..) => Some(0),
        _ => None,
    };
    let estimate = || {
        let each = output.or(sequence.max_output()).unwrap_or(USUAL_OUTPUT);
        let choices = u32::try_from(sequence.choices()).unwrap_or(u32::MAX);
        let parts = sequence.prompt(context.billing_header);
        let prompt = (context.state.scheduler).estimate_tokens(&context.model, &parts);
        Estimate {
            prompt: prompt.into(),
            output: u64::from(each.min(LONGEST_LIKELY_OUTPUT)) * u64::from(choices),
        }
    };
    let (sequences, per_prompt) =
        samples.map_or((1, 1), |all| (all.sequences.len(), all.per_prompt));
    Ok(context
        .meter
        .reserve(sequences, per_prompt, estimate)
        .await?)
}
