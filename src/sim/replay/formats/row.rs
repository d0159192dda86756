//! One request as a file of any format states it, and the units in which it does.

use std::sync::Arc;

const MAX_TOKENS: u32 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

impl TimeUnit {
    pub(super) fn per_second(self) -> f64 {
        match self {
            Self::S => 1.0,
            Self::Ms => 1e3,
            Self::Us => 1e6,
            Self::Ns => 1e9,
        }
    }
}

/// Whose conventions a row follows, as far as its keys or columns tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Any JSON that shows no sign of the next two.
    Mooncake,
    Baton,
    Bailian,
    BurstGpt,
    OtherCsv,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Time {
    Number(f64),
    /// In seconds since 1970.
    Date(f64),
}

pub(super) struct Row {
    pub dialect: Dialect,
    pub time: Time,
    pub input: u32,
    pub output: u32,
    pub ids: Vec<u64>,
    pub tenant: Option<Arc<str>>,
    pub model: Option<String>,
}

/// Data frames write whole numbers as `1000.0`.
pub(super) fn token_count(tokens: f64) -> Result<u32, String> {
    if tokens.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(&tokens) {
        return Ok(tokens as u32);
    }
    Err(format!(
        "{tokens} is not a whole number of at most {MAX_TOKENS}"
    ))
}
