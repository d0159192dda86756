//! The few orders in which legs are called, and what every protocol shares.

use bytes::Bytes;

use super::{Engine, Route, Sequence};
use crate::wire::{Edits, Object};

/// Where SGLang and Mooncake listen for hand-offs unless told otherwise.
pub const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;
pub(super) const RANK_HEADER: &str = "x-data-parallel-rank";
/// Each tells llm-d's sidecar, in front of an engine, an address to call.
const LLM_D_SIDECAR_HEADERS: [&str; 4] = [
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
];

#[derive(Clone, Copy)]
pub enum Plan {
    Sequential(Sequential),
    Concurrent(Concurrent),
    Callback(Callback),
}

/// P, then D with what P answered.
#[derive(Clone, Copy)]
pub struct Sequential {
    pub prefill: fn(&Handoff<'_>) -> Call,
    /// An error says what P's reply lacks.
    pub after_prefill: fn(&Handoff<'_>, &Object) -> Result<AfterPrefill, &'static str>,
}

/// P and D together.
#[derive(Clone, Copy)]
pub struct Concurrent {
    /// P's call and D's. An error says what must be known about P first.
    pub calls: fn(&Handoff<'_>) -> Result<(Call, Call), &'static str>,
    /// Whether, after this reply of P, D would wait for KV that never comes.
    pub strands_decode: fn(Route, &[u8]) -> bool,
    /// Whether P answers only once its KV has moved.
    pub answers_after_transfer: bool,
}

/// D first, then P with what D posts to a URL.
#[derive(Clone, Copy)]
pub struct Callback {
    pub decode: fn(&Handoff<'_>, &str) -> Call,
    pub prefill: fn(&Handoff<'_>, Bytes) -> Call,
}

#[derive(Debug)]
pub enum AfterPrefill {
    Decode(Call),
    /// P gave nothing to hand off, so D prefills by itself.
    NoHandoff(Call),
    /// P's reply, given here, is the whole answer.
    Finished(Bytes),
}

/// One attempt to move one sequence's KV.
#[derive(Clone, Copy)]
pub struct Handoff<'a> {
    pub sequence: &'a Sequence,
    /// Random, and new for each attempt.
    pub nonce: u64,
    pub prefill: Peer<'a>,
    pub decode: Peer<'a>,
    /// TensorRT-LLM's `internal_request_auth_key`.
    pub secret: Option<&'a str>,
}

/// What a protocol may know about an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer<'a> {
    /// Without brackets, even for IPv6.
    pub host: &'a str,
    pub rank: Option<u32>,
    pub bootstrap_port: Option<u16>,
    pub engine_id: Option<&'a str>,
}

impl Peer<'_> {
    pub(super) fn bootstrap_port(&self) -> u16 {
        self.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT)
    }
}

/// How one leg differs from the client's request.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub overrides: Edits,
    pub headers: Vec<(&'static str, String)>,
}

impl From<Edits> for Call {
    fn from(overrides: Edits) -> Self {
        Self {
            overrides,
            headers: Vec::new(),
        }
    }
}

impl Call {
    /// Addresses a data-parallel rank in the engine's own way.
    #[must_use]
    pub fn at_rank(mut self, engine: Engine, rank: Option<u32>) -> Self {
        match (engine, rank) {
            (_, None) | (Engine::Trtllm | Engine::LlamaCpp, _) => {}
            (Engine::Sglang, Some(rank)) => {
                self.overrides = self.overrides.set("routed_dp_rank", rank.to_string())
            }
            (Engine::Vllm | Engine::Unknown, Some(rank)) => {
                self.headers.push((RANK_HEADER, rank.to_string()))
            }
        }
        self
    }

    /// Adds an encoder's output, which only vLLM knows what to do with.
    #[must_use]
    pub fn with_encoded(mut self, engine: Engine, encoded: &Edits) -> Self {
        if matches!(engine, Engine::Vllm | Engine::Unknown) {
            self.overrides = self.overrides.then(encoded);
        }
        self
    }

    #[must_use]
    pub fn asking_for_usage(mut self) -> Self {
        self.overrides = self.overrides.then(&with_usage());
        self
    }

    #[must_use]
    pub fn asking_for_token_ids(mut self) -> Self {
        self.overrides = self.overrides.set("return_token_ids", "true");
        self
    }

    /// The same call for one token, not streamed: enough for a D to collect a hand-off.
    #[must_use]
    pub fn shortest(mut self, sequence: &Sequence) -> Self {
        self.overrides = self.overrides.then(&one_token(sequence));
        self
    }
}

impl Sequence {
    /// The same prompt, for one token and not streamed.
    pub fn shortest(&self) -> Self {
        self.edited(&one_token(self))
    }

    /// The same, with a usage at the end of its stream.
    pub fn asking_for_usage(&self) -> Self {
        match self.route().has_choices() && !self.wants_usage() {
            true => self.edited(&with_usage()),
            false => self.clone(),
        }
    }
}

fn with_usage() -> Edits {
    Edits::default().set("stream_options", r#"{"include_usage":true}"#)
}

/// Makes a request end after one token and answer whole. The keys removed would draw a 400.
pub(super) fn one_token(sequence: &Sequence) -> Edits {
    if sequence.route() == Route::Tokens {
        let limits = Edits::default().set("max_tokens", "1").remove("min_tokens");
        return whole_reply().then(&sequence.in_sampling_params(&limits));
    }
    let mut edits = whole_reply().remove("min_tokens");
    for &key in sequence.limit_keys() {
        if key != "max_completion_tokens" || sequence.get(key).is_some() {
            edits = edits.set(key, "1");
        }
    }
    edits
}

pub(super) fn whole_reply() -> Edits {
    Edits::default()
        .set("stream", "false")
        .remove("stream_options")
}

/// The headers that only a router may send. `name` is in lower case.
pub fn is_handoff_header(name: &str) -> bool {
    matches!(name, RANK_HEADER | "x-request-id")
        || LLM_D_SIDECAR_HEADERS.contains(&name)
        || name.starts_with("x-override-")
        || name.starts_with("x-trtllm-")
}
