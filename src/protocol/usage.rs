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
        let count = |path: &[&str]| usage.at(path).and_then(Json::as_count);
        let cached = count(cached_path(route));
        let (prompt, completion) = match route {
            Route::Responses => (count(&["input_tokens"]), count(&["output_tokens"])),
            // Anthropic's `input_tokens` leaves out whatever touched the cache.
            Route::Messages => {
                let in_cache = cached
                    .unwrap_or(0)
                    .saturating_add(count(&["cache_creation_input_tokens"]).unwrap_or(0));
                (
                    count(&["input_tokens"]).map(|input| input.saturating_add(in_cache)),
                    count(&["output_tokens"]),
                )
            }
            _ => (count(&["prompt_tokens"]), count(&["completion_tokens"])),
        };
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
