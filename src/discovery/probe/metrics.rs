//! What Baton takes from an engine's own metrics.

use std::collections::BTreeMap;

use super::exposition::{Sample, samples};
use crate::fleet::{EngineGauges, MAX_RANKS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Figure {
    Running,
    Waiting,
    KvUsage,
    KvCapacity,
    Preemptions,
    DraftTokens,
    AcceptedTokens,
    TransferredTokens,
    Transfers,
    ExternalHits,
    GeneratedTokens,
    Awake,
}

/// Metrics of one figure add up: SGLang keeps a queue for each step of a hand-off.
const FIGURES: &[(&str, Figure)] = &[
    ("vllm:num_requests_running", Figure::Running),
    ("vllm:num_requests_waiting", Figure::Waiting),
    ("vllm:kv_cache_usage_perc", Figure::KvUsage),
    ("vllm:gpu_cache_usage_perc", Figure::KvUsage),
    ("vllm:cache_config_info", Figure::KvCapacity),
    ("vllm:num_preemptions_total", Figure::Preemptions),
    (
        "vllm:spec_decode_num_draft_tokens_total",
        Figure::DraftTokens,
    ),
    (
        "vllm:spec_decode_num_accepted_tokens_total",
        Figure::AcceptedTokens,
    ),
    (
        "vllm:prompt_tokens_by_source_total",
        Figure::TransferredTokens,
    ),
    (
        "vllm:external_prefix_cache_hits_total",
        Figure::ExternalHits,
    ),
    ("vllm:nixl_bytes_transferred_count", Figure::Transfers),
    ("vllm:generation_tokens_total", Figure::GeneratedTokens),
    ("vllm:engine_sleep_state", Figure::Awake),
    ("sglang:generation_tokens_total", Figure::GeneratedTokens),
    ("sglang:realtime_tokens_total", Figure::GeneratedTokens),
    ("llamacpp:n_decode_total", Figure::GeneratedTokens),
    ("sglang:num_running_reqs", Figure::Running),
    ("sglang:num_queue_reqs", Figure::Waiting),
    ("sglang:num_prefill_bootstrap_queue_reqs", Figure::Waiting),
    ("sglang:num_prefill_inflight_queue_reqs", Figure::Running),
    ("sglang:num_decode_prealloc_queue_reqs", Figure::Waiting),
    ("sglang:num_decode_transfer_queue_reqs", Figure::Waiting),
    ("sglang:token_usage", Figure::KvUsage),
    ("sglang:max_total_num_tokens", Figure::KvCapacity),
    ("sglang:num_retracted_requests_total", Figure::Preemptions),
    ("llamacpp:requests_processing", Figure::Running),
    ("llamacpp:requests_deferred", Figure::Waiting),
    ("llamacpp:kv_cache_usage_ratio", Figure::KvUsage),
];

/// One reading of a server's `/metrics`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineMetrics {
    /// By the rank in the labels, which need not start at zero.
    ranks: BTreeMap<u32, BTreeMap<(Figure, &'static str), f64>>,
    pub(super) is_vllm: bool,
    pub(super) has_nixl: bool,
    pub(super) started_at: Option<f64>,
}

impl EngineMetrics {
    pub fn read(text: &str) -> Self {
        let mut metrics = Self::default();
        for sample in samples(text) {
            metrics.is_vllm |= sample.name.starts_with("vllm:");
            metrics.has_nixl |= sample.name.starts_with("vllm:nixl_");
            if sample.name == "process_start_time_seconds" {
                metrics.started_at = sample.value();
            } else if let Some(&(name, figure)) =
                FIGURES.iter().find(|(name, _)| *name == sample.name)
                && let Some(value) = value_of(&sample).filter(|&value| value >= 0.0)
                && metrics.ranks.len() <= MAX_RANKS as usize
            {
                let rank = sample.label("engine").or_else(|| sample.label("dp_rank"));
                let rank = rank.and_then(|rank| rank.parse().ok()).unwrap_or(0);
                // Series that differ in other labels repeat the rank's figure, or are parts of it.
                let largest = metrics
                    .ranks
                    .entry(rank)
                    .or_default()
                    .entry((figure, name))
                    .or_default();
                *largest = largest.max(value);
            }
        }
        metrics
    }

    pub(super) fn rank_count(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Of one of the server's ranks, or of them all.
    pub(super) fn gauges(&self, rank: Option<u32>) -> EngineGauges {
        let count = |figure| self.total(figure, rank);
        let usages = Vec::from_iter(self.values(Figure::KvUsage, rank));
        EngineGauges {
            running: count(Figure::Running),
            waiting: count(Figure::Waiting),
            kv_usage: (!usages.is_empty())
                .then(|| (usages.iter().sum::<f64>() / usages.len() as f64).min(1.0)),
            kv_capacity: count(Figure::KvCapacity).filter(|&tokens| tokens > 0),
            preemptions: count(Figure::Preemptions),
            draft_tokens: count(Figure::DraftTokens),
            accepted_tokens: count(Figure::AcceptedTokens),
        }
    }

    pub fn kv_capacity_per_rank(&self) -> Option<u64> {
        self.gauges(Some(0)).kv_capacity
    }

    pub(super) fn generated_tokens(&self, rank: Option<u32>) -> Option<u64> {
        self.total(Figure::GeneratedTokens, rank)
    }

    /// A sleeping vLLM passes `/health`, and holds requests until it is woken.
    pub(super) fn is_asleep(&self) -> bool {
        self.total(Figure::Awake, None) == Some(0)
    }

    /// A count that grows when a vLLM server takes KV from another, if it has one. Cache hits are
    /// the last choice, since they count a load that is planned and may yet fail.
    pub fn kv_received(&self) -> Option<u64> {
        [
            Figure::TransferredTokens,
            Figure::Transfers,
            Figure::ExternalHits,
        ]
        .into_iter()
        .find_map(|figure| self.total(figure, None))
    }

    /// Forgets the figures that describe a moment, once they can no longer be read. A sleeping engine
    /// stays asleep until it says otherwise.
    pub(super) fn expire(&mut self) {
        for figures in self.ranks.values_mut() {
            figures.retain(|(figure, _), _| {
                !matches!(figure, Figure::Running | Figure::Waiting | Figure::KvUsage)
            });
        }
    }

    fn total(&self, figure: Figure, rank: Option<u32>) -> Option<u64> {
        self.values(figure, rank)
            .reduce(|sum, value| sum + value)
            .map(|sum| sum as u64)
    }

    fn values(&self, wanted: Figure, rank: Option<u32>) -> impl Iterator<Item = f64> {
        let (first, count) = rank.map_or((0, usize::MAX), |rank| (rank as usize, 1));
        let figures = self.ranks.values().skip(first).take(count).flatten();
        figures
            .filter(move |((figure, _), _)| *figure == wanted)
            .map(|(_, &value)| value)
    }
}

fn value_of(sample: &Sample<'_>) -> Option<f64> {
    let label = |name| sample.label(name)?.parse::<u64>().ok();
    match sample.name {
        "vllm:cache_config_info" => label("kv_cache_size_tokens")
            .or_else(|| label("num_gpu_blocks")?.checked_mul(label("block_size")?))
            .map(|tokens| tokens as f64),
        "vllm:prompt_tokens_by_source_total"
            if sample.label("source") != Some("external_kv_transfer") =>
        {
            None
        }
        "vllm:engine_sleep_state" if sample.label("sleep_state") != Some("awake") => None,
        "sglang:realtime_tokens_total" if sample.label("mode") != Some("decode") => None,
        _ => sample.value(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_reading_does_not_wake_a_sleeping_engine() {
        let mut metrics = EngineMetrics::read(r#"vllm:engine_sleep_state{sleep_state="awake"} 0"#);
        metrics.expire();
        assert!(metrics.is_asleep());
    }

    #[test]
    fn reads_a_real_vllm() {
        let metrics = EngineMetrics::read(include_str!("../../../tests/captures/vllm-metrics.txt"));

        assert!(metrics.is_vllm && metrics.has_nixl);
        assert_eq!(
            (metrics.rank_count(), metrics.kv_received()),
            (1, Some(472))
        );
        let expected = EngineGauges {
            running: Some(0),
            waiting: Some(0),
            kv_usage: Some(0.0),
            kv_capacity: Some(29056),
            preemptions: Some(0),
            ..EngineGauges::default()
        };
        assert_eq!(metrics.gauges(None), expected);
    }

    #[test]
    fn reads_a_real_llama_cpp() {
        let metrics =
            EngineMetrics::read(include_str!("../../../tests/captures/llama-metrics.txt"));

        assert!(!metrics.is_vllm);
        let expected = EngineGauges {
            running: Some(0),
            waiting: Some(0),
            ..EngineGauges::default()
        };
        assert_eq!(metrics.gauges(None), expected);
    }

    #[test]
    fn a_rank_is_a_place_among_the_servers_own_engines() {
        let metrics = EngineMetrics::read(
            r#"vllm:num_requests_running{engine="10"} 5
               vllm:num_requests_running{engine="9"} 2
               vllm:cache_config_info{engine="9",kv_cache_size_tokens="None",num_gpu_blocks="10",block_size="16"} 1"#,
        );

        let running = [Some(0), Some(1), Some(2), None].map(|rank| metrics.gauges(rank).running);
        assert_eq!(running, [Some(2), Some(5), None, Some(7)]);
        assert_eq!(metrics.gauges(Some(0)).kv_capacity, Some(160));
    }

    #[test]
    fn sglang_queues_add_up_but_its_tensor_ranks_do_not() {
        let metrics = EngineMetrics::read(
            r#"sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 3
               sglang:num_queue_reqs{dp_rank="0",tp_rank="1"} 3
               sglang:num_decode_transfer_queue_reqs{dp_rank="0",tp_rank="0"} 4"#,
        );

        assert_eq!(metrics.gauges(None).waiting, Some(7));
    }

    #[test]
    fn capacity_outlives_a_failed_reading_and_occupancy_does_not() {
        let mut metrics =
            EngineMetrics::read("sglang:token_usage 0.5\nsglang:max_total_num_tokens 900");

        metrics.expire();

        assert_eq!(
            metrics.gauges(None),
            EngineGauges {
                kv_capacity: Some(900),
                ..EngineGauges::default()
            }
        );
    }
}
