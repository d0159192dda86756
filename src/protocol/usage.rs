//! Token counts as engines report them.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    /// The share of `prompt` that was found in the prefix cache.
    pub cached: Option<u32>,
    pub completion: Option<u32>,
}
