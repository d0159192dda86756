//! Requests to replay: their times, their lengths, and which of their prompts' blocks are the same.

use std::{io, sync::Arc};

use twox_hash::XxHash3_64;

use crate::sim::filler::filler;

/// The tokens that one of a trace's `hash_ids` usually stands for.
pub(super) const BLOCK_TOKENS: u32 = 512;
const MAX_SPAN_DAYS: f64 = 366.0;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("line {line}: {problem}")]
    Line { line: usize, problem: String },
    #[error(
        "line 1: expected a JSON object, or a CSV header with Timestamp, and with ContextTokens and \
         GeneratedTokens, Request tokens and Response tokens, or input_length and output_length"
    )]
    UnknownFormat,
    #[error("it has no requests")]
    Empty,
    #[error("it has only failed requests, which have no response tokens")]
    OnlyFailed,
    #[error("it has no requests for the model {model:?}: it names {others}")]
    NoSuchModel { model: String, others: String },
    #[error(
        "it spans more than a year: remove any row with a stray timestamp, or if its timestamps are \
         numbers, give their unit with --time-unit"
    )]
    TooLong,
    #[error(
        "it has one of its hash_ids for about every {found} tokens, not {assumed}: give the size of a \
         block with --block-tokens, and check --time-unit too"
    )]
    BlockSize { assumed: u32, found: u64 },
    #[error(transparent)]
    Read(#[from] io::Error),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Request {
    /// In seconds.
    pub at: f64,
    pub input: u32,
    pub output: u32,
    /// One for each block of the prompt. Each depends on all before it.
    pub blocks: Vec<u64>,
    /// The same for every request of a trace.
    pub block_tokens: u32,
    pub tenant: Option<Arc<str>>,
}

impl Request {
    pub fn new(number: usize, at: f64, input: u32, output: u32, ids: &[u64]) -> Self {
        Self::in_blocks_of(BLOCK_TOKENS, number, at, input, output, ids)
    }

    /// Where `ids` end before the prompt does, the rest is text that only `number` has.
    pub fn in_blocks_of(
        block_tokens: u32,
        number: usize,
        at: f64,
        input: u32,
        output: u32,
        ids: &[u64],
    ) -> Self {
        let (input, output) = (input.max(1), output.max(1));
        let mut link = 0;
        let blocks = (0..input.div_ceil(block_tokens) as usize).map(|block| {
            let id = ids.get(block).copied().unwrap_or(!(number as u64));
            link = XxHash3_64::oneshot_with_seed(link, &id.to_le_bytes());
            link
        });
        Self {
            at,
            input,
            output,
            blocks: blocks.collect(),
            block_tokens,
            tenant: None,
        }
    }

    pub fn whole_blocks(&self) -> &[u64] {
        &self.blocks[..(self.input / self.block_tokens) as usize]
    }

    /// Equal blocks give equal words.
    pub fn text(&self) -> Vec<u8> {
        filler(self.input, self.block_tokens, &self.blocks)
    }
}

/// At least one request, in order of arrival, starting at time zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace(Vec<Request>);

impl Trace {
    pub(super) fn new(mut requests: Vec<Request>) -> Result<Self, TraceError> {
        requests.sort_by(|one, other| one.at.total_cmp(&other.at));
        let start = requests.first().ok_or(TraceError::Empty)?.at;
        requests.iter_mut().for_each(|request| request.at -= start);
        if requests
            .iter()
            .any(|request| request.at > MAX_SPAN_DAYS * 86_400.0)
        {
            return Err(TraceError::TooLong);
        }
        Ok(Self(requests))
    }

    /// At most `count` requests, after the first `skip`.
    pub fn excerpt(self, skip: usize, count: usize) -> Result<Self, TraceError> {
        Self::new(self.0.into_iter().skip(skip).take(count).collect())
    }

    /// For this `share` of the requests, a prompt of the same length that shares nothing.
    pub(super) fn unrelated(&self, share: f64) -> Vec<Request> {
        let mut random = fastrand::Rng::with_seed(1);
        let copied = self.0.iter().enumerate().filter(|_| random.f64() < share);
        copied
            .map(|(number, it)| {
                Request::in_blocks_of(it.block_tokens, !number / 2, it.at, it.input, 1, &[])
            })
            .collect()
    }

    pub fn request_count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn requests(&self) -> &[Request] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_input(length: &str) -> Result<Trace, String> {
        let line = format!(r#"{{"timestamp": 0, "input_length": {length}, "output_length": 1}}"#);
        Trace::read(line.as_bytes()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_trace_that_powershell_saved_as_utf16_reads_like_a_clean_one() {
        let text = "\u{feff}{\"timestamp\": 0, \"input_length\": 9, \"output_length\": 1}\r\n";
        let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(Trace::read(&wide[..]).unwrap(), with_input("9").unwrap());
    }

    #[test]
    fn a_length_may_have_a_point_and_a_bad_one_is_named() {
        assert_eq!(with_input("1000.0").unwrap(), with_input("1000").unwrap());
        for bad in ["0.5", "-1", "1e12", "null", "\"7\""] {
            let error = with_input(bad).unwrap_err();
            assert!(error.starts_with("line 1: input_length: "), "{error}");
        }
    }
}
