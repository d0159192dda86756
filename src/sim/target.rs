//! Streams chat completions from an OpenAI-compatible server, and notes when each token comes.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::{
    client::{Client, ClientOptions},
    discovery::EngineMetrics,
    fleet::Address,
    protocol::{Route, Usage, read_event},
    wire::{SseFramer, sse_events},
};

const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const SILENCE: &str = "nothing came for five minutes";
const MAX_REPLY_BYTES: usize = 4 << 20;
/// Far beyond its limit, an answer is taken to have no end.
const MAX_SURPLUS_EVENTS: usize = 100_000;

/// A router or an engine, and the model to ask it for.
#[derive(Clone)]
pub struct LiveTarget {
    client: Client,
    address: Address,
    model: String,
    context_length: Option<u32>,
}

/// A whole answer.
pub(super) struct Streamed {
    pub sent: Instant,
    pub first_token: Instant,
    /// When each event with content came, the first included.
    pub events: Vec<Instant>,
    pub usage: Usage,
}

#[derive(Debug, thiserror::Error)]
#[error("status {status}: {excerpt}")]
pub(super) struct Refused {
    status: StatusCode,
    excerpt: String,
}

impl Refused {
    pub fn may_be_too_long(&self) -> bool {
        matches!(self.status.as_u16(), 400 | 413 | 422)
    }
}

impl LiveTarget {
    /// Checks that the server answers. Without a `model`, takes the first that it lists.
    pub async fn connect(
        address: Address,
        model: Option<String>,
        api_key: Option<String>,
    ) -> anyhow::Result<Self> {
        let client = Client::new(ClientOptions {
            api_key,
            ..ClientOptions::default()
        });
        let listing = timeout(
            LISTING_TIMEOUT,
            client.get(&address, "/v1/models", MAX_REPLY_BYTES),
        )
        .await;
        let listing = listing
            .with_context(|| format!("{address} does not answer"))?
            .with_context(|| format!("cannot reach {address}"))?;
        let listed: Value = serde_json::from_slice(listing.body()).unwrap_or_default();
        let first = || Some(listed["data"][0]["id"].as_str()?.to_owned());
        let model = model.or_else(first).with_context(|| {
            format!("{address}/v1/models answered {} and lists no model: check --api-key, or give --model", listing.status())
        })?;
        let mut cards = listed["data"].as_array().into_iter().flatten();
        let context_length = cards
            .find(|card| card["id"] == model)
            .and_then(|card| card["max_model_len"].as_u64()?.try_into().ok());
        Ok(Self {
            client,
            address,
            model,
            context_length,
        })
    }

    pub(super) fn model(&self) -> &str {
        &self.model
    }

    pub(super) fn context_length(&self) -> Option<u32> {
        self.context_length
    }

    /// The size of one rank's KV cache, if the server's metrics give it.
    pub(super) async fn kv_tokens(&self) -> Option<u32> {
        let page = self.client.get(&self.address, "/metrics", MAX_REPLY_BYTES);
        let page = timeout(LISTING_TIMEOUT, page).await.ok()?.ok()?;
        let metrics = EngineMetrics::read(&String::from_utf8_lossy(page.body()));
        metrics.kv_capacity_per_rank()?.try_into().ok()
    }

    fn call_for(&self, prompt: Vec<u8>, output: u32) -> anyhow::Result<http::Request<Bytes>> {
        let body = json!({
            "model": self.model,
            "messages": [{"role": "user", "content": String::from_utf8(prompt)?}],
            "max_tokens": output,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let head =
            http::Request::post("/v1/chat/completions").header(CONTENT_TYPE, "application/json");
        Ok(head.body(body.to_string().into())?)
    }

    /// Asks for exactly `output` tokens. A status other than success is a [`Refused`].
    pub(super) async fn chat(&self, prompt: Vec<u8>, output: u32) -> anyhow::Result<Streamed> {
        let call = self.call_for(prompt, output)?;
        let sent = Instant::now();
        let reply = timeout(SILENCE_TIMEOUT, self.client.open(&self.address, call));
        let mut reply = reply.await.context(SILENCE)??;
        if !reply.status.is_success() {
            let body = timeout(SILENCE_TIMEOUT, reply.whole(MAX_REPLY_BYTES)).await??;
            let excerpt = String::from_utf8_lossy(&body[..body.len().min(300)])
                .replace(char::is_control, " ");
            let status = reply.status;
            bail!(Refused { status, excerpt });
        }

        let mut framer = SseFramer::new(MAX_REPLY_BYTES);
        let (mut events, mut has_ended, mut usage) = (Vec::new(), false, Usage::default());
        while let Some(chunk) =
            (timeout(SILENCE_TIMEOUT, reply.chunk()).await).context(SILENCE)??
        {
            let (at, whole) = (Instant::now(), framer.push(chunk)?.unwrap_or_default());
            for data in sse_events(&whole).filter_map(|event| event.data()) {
                let event = read_event(Route::Chat, &data);
                ensure!(event.cut.is_none(), "the stream was cut short by an error");
                events.extend(event.is_content().then_some(at));
                has_ended |= event.finished || event.terminal;
                if let Some(counts) = event.usage {
                    usage = Usage::read(Route::Chat, counts).or(usage);
                }
            }
            let is_bounded = events.len() <= output as usize + MAX_SURPLUS_EVENTS;
            ensure!(is_bounded, "the answer runs on past max_tokens");
        }
        let first_token = *(events.first()).context("the reply is not a stream of tokens")?;
        ensure!(has_ended, "the stream ended before its answer did");
        Ok(Streamed {
            sent,
            first_token,
            events,
            usage,
        })
    }
}
