//! How long a simulated engine's work takes, both in a replay and behind a real socket.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The share of a decode step that drafting and checking one more token adds.
const DRAFT_COST: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    #[default]
    Fp16,
    Int8,
    Int4,
}

/// Factors relative to `fp16`.
struct Scaling {
    compute: f64,
    weight_reads: f64,
    /// Smaller weights leave more memory for KV.
    capacity: f64,
}

impl Quantization {
    fn scaling(self) -> Scaling {
        let (compute, weight_reads, capacity) = match self {
            Self::Fp16 => (1.0, 1.0, 1.0),
            Self::Int8 => (0.7, 0.6, 1.45),
            // Only the weights are small: the arithmetic stays 16-bit.
            Self::Int4 => (1.0, 0.4, 1.65),
        };
        Scaling {
            compute,
            weight_reads,
            capacity,
        }
    }
}

/// The defaults are a rough model of a dense 70B model on four H100s. Times are in seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub prefill_step_seconds: f64,
    pub prefill_tokens_per_second: f64,
    /// Times the square of a prompt's length.
    pub attention_seconds: f64,
    /// The prompt tokens in one step. With 0, a step is one whole prompt.
    pub batch_tokens: u32,
    pub cache_tokens: u32,
    /// The size of the cache that engines tell the router. With 0, they tell the true one.
    pub reported_cache_tokens: u32,
    /// The size of a second tier of cache, in host memory.
    pub host_cache_tokens: u32,
    /// To load one token of KV from that tier.
    pub host_load_seconds: f64,
    pub decode_step_seconds: f64,
    /// Added to a step for each token of KV in use.
    pub kv_read_seconds: f64,
    /// Added to a step for each running request.
    pub request_seconds: f64,
    pub kv_tokens: u32,
    /// For each leg to reach its engine.
    pub network_seconds: f64,
    /// To move one token of KV from P to D.
    pub kv_transfer_seconds: f64,
    pub quantization: Quantization,
    pub speculation_depth: u8,
    pub acceptance_rate: f64,
    /// Speed factors for the first instances that prefill. The rest have 1.
    pub prefill_speeds: Vec<f64>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            prefill_step_seconds: 0.02,
            prefill_tokens_per_second: 14_286.0,
            attention_seconds: 6.5e-10,
            decode_step_seconds: 0.012,
            kv_read_seconds: 3.28e-8,
            network_seconds: 0.005,
            kv_transfer_seconds: 3.3e-6,
            host_load_seconds: 6.6e-6,
            ..Self::INSTANT
        }
    }
}

impl Profile {
    pub const INSTANT: Self = Self {
        prefill_step_seconds: 0.0,
        prefill_tokens_per_second: f64::INFINITY,
        attention_seconds: 0.0,
        batch_tokens: 8192,
        cache_tokens: 2_000_000,
        reported_cache_tokens: 0,
        host_cache_tokens: 0,
        host_load_seconds: 0.0,
        decode_step_seconds: 0.0,
        kv_read_seconds: 0.0,
        request_seconds: 0.0,
        kv_tokens: 490_000,
        network_seconds: 0.0,
        kv_transfer_seconds: 0.0,
        quantization: Quantization::Fp16,
        speculation_depth: 0,
        acceptance_rate: 0.7,
        prefill_speeds: Vec::new(),
    };

    /// These speeds, with overheads in the range of a mid-sized model on one GPU (not measured).
    pub fn gpu(prefill_tokens_per_second: u32, token_gap: Duration) -> Self {
        Self {
            prefill_step_seconds: 0.01,
            prefill_tokens_per_second: prefill_tokens_per_second.into(),
            decode_step_seconds: token_gap.as_secs_f64(),
            request_seconds: 1e-4,
            host_load_seconds: 0.1 / f64::from(prefill_tokens_per_second),
            ..Self::INSTANT
        }
    }

    /// The error names the key and its range.
    pub fn validate(&self) -> Result<(), String> {
        let check = |key: &str, value: f64, least: f64, most: f64| {
            let problem = || format!("bad {key} {value}: expected a number from {least} to {most}");
            (least..=most)
                .contains(&value)
                .then_some(())
                .ok_or_else(problem)
        };
        let prefill_rate = self.prefill_tokens_per_second;
        check("prefill_step_seconds", self.prefill_step_seconds, 0.0, 10.0)?;
        check("prefill_tokens_per_second", prefill_rate, 10.0, 1e9)?;
        check("attention_seconds", self.attention_seconds, 0.0, 1e-4)?;
        check("decode_step_seconds", self.decode_step_seconds, 1e-6, 10.0)?;
        check("kv_read_seconds", self.kv_read_seconds, 0.0, 1e-3)?;
        check("request_seconds", self.request_seconds, 0.0, 10.0)?;
        check("kv_tokens", self.kv_tokens.into(), 1.0, u32::MAX.into())?;
        check("network_seconds", self.network_seconds, 0.0, 10.0)?;
        check("kv_transfer_seconds", self.kv_transfer_seconds, 0.0, 1e-2)?;
        check("host_load_seconds", self.host_load_seconds, 0.0, 1e-2)?;
        check("speculation_depth", self.speculation_depth.into(), 0.0, 8.0)?;
        check("acceptance_rate", self.acceptance_rate, 0.0, 1.0)?;
        let mut speeds = self.prefill_speeds.iter();
        speeds.try_for_each(|&speed| check("prefill_speeds", speed, 0.01, 100.0))
    }

    /// The time to compute a prompt from token `from` up to token `to`.
    pub(super) fn prefill_seconds(&self, from: u32, to: u32) -> f64 {
        let (from, to) = (f64::from(from), f64::from(to));
        (to - from) / self.prefill_tokens_per_second * self.quantization.scaling().compute
            + (to * to - from * from) * self.attention_seconds
    }

    /// The fixed cost of a step, which is mostly reading the weights.
    pub(super) fn step_seconds(&self, prefills: bool) -> f64 {
        let seconds = if prefills {
            self.prefill_step_seconds
        } else {
            self.decode_step_seconds
        };
        seconds * self.quantization.scaling().weight_reads
    }

    /// What decoding adds to a step while these requests use `kv` tokens.
    pub(super) fn decode_seconds(&self, kv: u64, requests: usize) -> f64 {
        let reads = kv as f64 * self.kv_read_seconds + requests as f64 * self.request_seconds;
        reads + (self.step_seconds(false) + reads) * DRAFT_COST * f64::from(self.speculation_depth)
    }

    /// A drafted token counts only if all before it were accepted.
    pub(super) fn tokens_per_step(&self) -> f64 {
        (0..=self.speculation_depth)
            .map(|depth| self.acceptance_rate.powi(depth.into()))
            .sum()
    }

    /// The KV that fits where this much would at `fp16`.
    pub fn capacity(&self, tokens_at_fp16: u32) -> u64 {
        (f64::from(tokens_at_fp16) * self.quantization.scaling().capacity) as u64
    }
}
