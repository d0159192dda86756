//! One data-parallel rank: its prefill queue, its prefix cache and its figures.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::{EngineConfig, Profile, text::BLOCK_TOKENS};
use crate::{protocol::kv_events::CacheEvent, sim::cache::PrefixCache};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RankFigures {
    pub requests: usize,
    pub waiting: usize,
    pub kv_tokens: usize,
    pub computed_tokens: usize,
    pub cached_tokens: usize,
    pub received_tokens: usize,
    pub transfers: usize,
    pub failed_transfers: usize,
    pub generated_tokens: usize,
}

/// The events that one request caused.
#[cfg_attr(not(feature = "kv-events"), expect(dead_code))]
pub(super) struct EventBatch {
    pub events: Vec<CacheEvent>,
    pub session: Option<String>,
}

struct QueuedPrompt {
    blocks: Vec<u64>,
    session: Option<String>,
    tokens: usize,
    cached: oneshot::Sender<usize>,
}

pub(super) struct Rank {
    pub number: u32,
    /// Random, so it changes with every restart.
    pub engine_id: String,
    timing: Profile,
    figures: Mutex<RankFigures>,
    cache: Mutex<PrefixCache>,
    queue: Mutex<VecDeque<QueuedPrompt>>,
    arrival: Notify,
    publisher: Mutex<Option<mpsc::UnboundedSender<EventBatch>>>,
}

impl Rank {
    pub fn new(number: u32, config: &EngineConfig) -> Self {
        Self {
            number,
            engine_id: format!("{:016x}_dp{number}", fastrand::u64(..)),
            timing: config.timing.clone(),
            figures: Mutex::default(),
            cache: Mutex::new(PrefixCache::new(
                BLOCK_TOKENS as u32,
                config.cache_tokens as u64,
                config.host_cache_tokens as u64,
                config.kv_events,
            )),
            queue: Mutex::default(),
            arrival: Notify::new(),
            publisher: Mutex::default(),
        }
    }

    pub fn figures(&self) -> RankFigures {
        let queue = self.queue.lock();
        RankFigures {
            waiting: queue
                .iter()
                .filter(|prompt| !prompt.cached.is_closed())
                .count(),
            ..*self.figures.lock()
        }
    }

    pub fn count(&self, change: impl FnOnce(&mut RankFigures)) {
        change(&mut self.figures.lock());
    }

    pub fn admit(self: &Arc<Self>, kv_tokens: usize) -> RankGuard {
        self.count(|figures| {
            figures.requests += 1;
            figures.kv_tokens += kv_tokens;
        });
        RankGuard {
            rank: self.clone(),
            kv_tokens,
        }
    }

    /// Waits for a prompt's batch to be computed, and returns how many of its tokens were cached.
    pub async fn prefill(&self, blocks: Vec<u64>, tokens: usize, session: Option<String>) -> usize {
        if self.timing.network_seconds > 0.0 {
            pause(self.timing.network_seconds).await;
        }
        let (cached, computed) = oneshot::channel();
        self.queue.lock().push_back(QueuedPrompt {
            blocks,
            session,
            tokens,
            cached,
        });
        self.arrival.notify_one();
        computed.await.unwrap_or(0)
    }

    pub fn cache(&self, blocks: &[u64], session: Option<String>) {
        self.change_cache(session, |cache| cache.store(blocks));
    }

    pub fn clear_cache(&self) {
        self.change_cache(None, PrefixCache::clear);
    }

    fn change_cache(&self, session: Option<String>, change: impl FnOnce(&mut PrefixCache)) {
        let mut cache = self.cache.lock();
        change(&mut cache);
        let events = cache.take_events();
        if let Some(publisher) = self
            .publisher
            .lock()
            .as_ref()
            .filter(|_| !events.is_empty())
        {
            publisher.send(EventBatch { events, session }).ok();
        }
    }

    #[cfg(feature = "kv-events")]
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<EventBatch> {
        let (sender, batches) = mpsc::unbounded_channel();
        *self.publisher.lock() = Some(sender);
        batches
    }

    pub async fn decode_step(&self) {
        let load = *self.figures.lock();
        let decoding = self
            .timing
            .decode_seconds(load.kv_tokens as u64, load.requests);
        let step = self.timing.step_seconds(false) + decoding;
        pause(step / self.timing.tokens_per_step()).await;
    }

    pub async fn run_prefills(self: Arc<Self>) {
        loop {
            let (batch, seconds) = self.next_batch();
            if batch.is_empty() {
                self.arrival.notified().await;
                continue;
            }
            pause(self.timing.step_seconds(true) + seconds).await;
            for (prompt, cached) in batch {
                self.cache(&prompt.blocks, prompt.session);
                self.count(|figures| {
                    figures.cached_tokens += cached;
                    figures.computed_tokens += prompt.tokens - cached;
                });
                prompt.cached.send(cached).ok();
            }
        }
    }

    /// The prompts that fit the token budget, each with its cached tokens, and the seconds they take.
    fn next_batch(&self) -> (Vec<(QueuedPrompt, usize)>, f64) {
        let mut queue = self.queue.lock();
        queue.retain(|prompt| !prompt.cached.is_closed());
        let (mut batch, mut uncached, mut seconds) = (Vec::new(), 0, 0.0);
        let budget = self.timing.batch_tokens as usize;
        while let Some(prompt) = queue.pop_front() {
            let hits = self.cache.lock().hits(&prompt.blocks);
            let cached = hits.all as usize;
            if !batch.is_empty() && uncached + prompt.tokens - cached > budget {
                queue.push_front(prompt);
                break;
            }
            uncached += prompt.tokens - cached;
            seconds += self.timing.prefill_seconds(hits.all, prompt.tokens as u32)
                + f64::from(hits.offloaded) * self.timing.host_load_seconds;
            batch.push((prompt, cached));
        }
        (batch, seconds)
    }
}

/// Even a sleep of zero waits for the timer's next tick.
async fn pause(seconds: f64) {
    if seconds == 0.0 {
        tokio::task::coop::consume_budget().await;
    } else {
        tokio::time::sleep(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)).await;
    }
}

/// Counts a request and its KV against a rank, until it is dropped.
pub(super) struct RankGuard {
    pub rank: Arc<Rank>,
    kv_tokens: usize,
}

impl Drop for RankGuard {
    fn drop(&mut self) {
        self.rank.count(|figures| {
            figures.requests -= 1;
            figures.kv_tokens -= self.kv_tokens;
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::sim::engine::text::block_hashes;

    #[tokio::test(start_paused = true)]
    async fn prompts_share_a_batch_up_to_the_budget_and_cached_tokens_cost_nothing() {
        let config = EngineConfig {
            timing: Profile::gpu(10_000, Duration::ZERO),
            ..EngineConfig::default()
        };
        let rank = Arc::new(Rank::new(0, &config));
        tokio::spawn(rank.clone().run_prefills());
        let start = Instant::now();
        let prefill = async |token| {
            let cached = rank
                .prefill(block_hashes(0, &[token; 4000]), 4000, None)
                .await;
            (cached, start.elapsed().as_millis())
        };

        let done = tokio::join!(prefill(1), prefill(2), prefill(3), prefill(1));

        assert_eq!(done, ((0, 810), (0, 810), (0, 1220), (4000, 1220)));
    }
}
