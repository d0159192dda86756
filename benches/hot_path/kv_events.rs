//! Taking in KV events, from their bytes to the index, on an engine whose cache is full.

use std::{sync::Arc, time::Instant};

use baton::internals::{
    fleet::{Address, HealthConfig, InstanceSpec, Registry, Role, Source},
    protocol::kv_events::BatchDecoder,
    schedule::{Scheduler, SchedulerConfig, StreamChange},
};
use criterion::{BenchmarkId, Criterion, Throughput};
use serde_json::json;
use twox_hash::XxHash3_64;

const BLOCK_TOKENS: u64 = 16;
const CACHE_BLOCKS: u64 = 32_768;
const PROMPT_BLOCKS: u64 = 512;

/// Stores `count` blocks as vLLM would, after evicting as many with an event for each.
fn message(first: u64, count: u64) -> Vec<u8> {
    let hash = |block: u64| XxHash3_64::oneshot(&(block % (2 * CACHE_BLOCKS)).to_le_bytes());
    let removals = (first..first + count).map(|block| {
        json!({"type": "BlockRemoved", "block_hashes": [hash(block + CACHE_BLOCKS)], "medium": "GPU", "group_idx": 0})
    });
    let stored = json!({
        "type": "BlockStored",
        "block_hashes": Vec::from_iter((first..first + count).map(hash)),
        "parent_block_hash": (!first.is_multiple_of(PROMPT_BLOCKS)).then(|| hash(first - 1)),
        "token_ids": vec![30_000; (count * BLOCK_TOKENS) as usize],
        "block_size": BLOCK_TOKENS,
        "medium": "GPU",
        "extra_keys": vec![(); count as usize],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "session_id": "baton-0123456789abcdef",
    });
    rmp_serde::to_vec(&(0.0, Vec::from_iter(removals.chain([stored])), 0)).unwrap()
}

pub fn benches(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kv_events");
    for count in [1, PROMPT_BLOCKS] {
        let mut registry = Registry::new(HealthConfig::default(), None);
        let server = Address::new(false, "engine", 8000).unwrap().into();
        let spec = InstanceSpec::new("h".parse().unwrap(), Role::Hybrid, vec![server]);
        registry.register(spec, Source::Config).unwrap();
        let key = registry.endpoints().next().unwrap().key();
        let scheduler = Scheduler::new(
            registry,
            SchedulerConfig::default(),
            Arc::new(Instant::now),
            0,
        );
        scheduler.note_stream(key, StreamChange::Connected);
        scheduler.note_stream(key, StreamChange::CaughtUp);

        let firsts = (0..2 * CACHE_BLOCKS).step_by(count as usize);
        let messages = Vec::from_iter(firsts.map(|first| message(first, count)));
        let (mut messages, mut decoder) = (messages.iter().cycle(), BatchDecoder::default());
        group.throughput(Throughput::Elements(count));
        group.bench_function(BenchmarkId::new("blocks_per_message", count), |bencher| {
            bencher.iter(|| {
                let events = decoder.decode(messages.next().unwrap()).unwrap();
                scheduler.apply_cache_events(key, &events);
            });
        });
    }
}
