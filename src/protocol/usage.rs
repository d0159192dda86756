//! Token counts as engines report them.

use super::Route;
use crate::wire::Json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    /// The share of `prompt` that was found in the prefix cache.
    pub cached: Option<u32>,
    pub completion: Option<u32>,
}

impl Usage {
    /// Reads a `usage` object, or the `meta_info` of `/generate`.
    pub fn read(route: Route, usage: Json<'_>) -> Self {
        let count = |value: Option<Json<'_>>| value.and_then(Json::as_count);
        let (input, output) = match route {
            Route::Responses | Route::Messages => ("input_tokens", "output_tokens"),
            _ => ("prompt_tokens", "completion_tokens"),
        };
        let [mut prompt, completion, stored] = usage
            .pick([input, output, "cache_creation_input_tokens"])
            .map(count);
        let cached = count(usage.at(cached_path(route)));
        // Anthropic's `input_tokens` leaves out whatever touched the cache.
        if route == Route::Messages {
            let in_cache = cached.unwrap_or(0).saturating_add(stored.unwrap_or(0));
            prompt = prompt.map(|input| input.saturating_add(in_cache));
        }
        Self {
            prompt,
            cached,
            completion,
        }
    }

    /// These counts, with any gap filled from `earlier`.
    #[must_use]
    pub fn or(self, earlier: Self) -> Self {
        Self {
            prompt: self.prompt.or(earlier.prompt),
            cached: self.cached.or(earlier.cached),
            completion: self.completion.or(earlier.completion),
        }
    }
}

/// Where a usage object states its cached tokens.
pub(super) fn cached_path(route: Route) -> &'static [&'static str] {
    match route {
        Route::Chat | Route::Completions | Route::Tokens | Route::OneLeg(..) => {
            &["prompt_tokens_details", "cached_tokens"]
        }
        Route::Responses => &["input_tokens_details", "cached_tokens"],
        Route::Messages => &["cache_read_input_tokens"],
        Route::Generate => &["cached_tokens"],
    }
}
