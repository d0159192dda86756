//! Mock P and D engines that speak the NIXL and SGLang hand-offs.
//!
//! They answer at once, unless `speed` turns on a rough model of a 70B model on four H100s, in
//! which a P serves one prompt at a time.

use std::{
    borrow::Cow,
    collections::HashMap,
    net::Ipv4Addr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Channel, Either, Full, channel::Sender};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::Semaphore,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Result,
    client::TOKEN,
    prefix_cache::{BYTES_PER_TOKEN, CAPACITY_TOKENS, PrefixCache},
};

pub const DECODE_KV_TOKENS: usize = 490_000;
/// Under the timing model tokens leave in groups, or one core could not keep up.
const TOKENS_PER_TIMED_EVENT: usize = 32;
/// The engines end by themselves if whoever started them dies.
pub const LIFETIME: Duration = Duration::from_secs(600);

pub type Body = Either<Full<Bytes>, Channel<Bytes>>;

#[derive(Deserialize)]
pub struct Options {
    /// The first of consecutive ports: each P, then each D.
    port: u16,
    prefill: u16,
    decode: u16,
    gap_ms: u64,
    /// How many times faster than life the timing model runs.
    speed: Option<f64>,
}

#[derive(Deserialize)]
pub struct Chat<'a> {
    #[serde(borrow)]
    messages: Vec<Message<'a>>,
    pub stream: Option<bool>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    pub kv_transfer_params: Option<Value>,
    bootstrap_room: Option<u64>,
}

impl Chat<'_> {
    pub fn text(&self) -> Result<&str> {
        Ok(&self.messages.first().ok_or("no messages")?.content)
    }

    pub fn limit(&self) -> usize {
        self.max_completion_tokens.or(self.max_tokens).unwrap_or(16)
    }
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    content: Cow<'a, str>,
}

struct Fleet {
    options: Options,
    rooms: Mutex<HashMap<u64, Arc<Semaphore>>>,
    prompt_tokens: AtomicUsize,
    cached_tokens: AtomicUsize,
    /// Requests that reached a D without a hand-off.
    unpaired: AtomicUsize,
}

impl Fleet {
    fn room(&self, id: u64) -> Arc<Semaphore> {
        self.rooms
            .lock()
            .unwrap()
            .entry(id)
            .or_insert_with(|| Arc::new(Semaphore::new(0)))
            .clone()
    }
}

struct Engine {
    fleet: Arc<Fleet>,
    is_prefill: bool,
    port: u16,
    cache: Mutex<PrefixCache>,
    busy_until: Mutex<Instant>,
    free_kv: Semaphore,
    active: AtomicUsize,
}

/// Counts a request as active until it is dropped.
struct Active(Arc<Engine>);

impl Drop for Active {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}

pub async fn serve(options: Options) -> Result<()> {
    let Options {
        port: first,
        prefill,
        decode,
        ..
    } = options;
    let (rooms, prompt_tokens, cached_tokens, unpaired) = Default::default();
    let fleet = Arc::new(Fleet {
        options,
        rooms,
        prompt_tokens,
        cached_tokens,
        unpaired,
    });
    for port in first..first + prefill + decode {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        let engine = Engine {
            fleet: fleet.clone(),
            is_prefill: port < first + prefill,
            port,
            cache: Mutex::default(),
            busy_until: Mutex::new(Instant::now()),
            free_kv: Semaphore::new(DECODE_KV_TOKENS),
            active: AtomicUsize::new(0),
        };
        tokio::spawn(Arc::new(engine).accept(socket.listen(4096)?));
    }
    sleep(LIFETIME).await;
    Ok(())
}

pub fn respond(status: u16, kind: &str, body: Body) -> Result<Response<Body>> {
    Ok(Response::builder()
        .status(status)
        .header("content-type", kind)
        .body(body)?)
}

pub fn respond_json(status: u16, json: &Value) -> Result<Response<Body>> {
    respond(
        status,
        "application/json",
        Either::Left(Full::from(json.to_string())),
    )
}

impl Engine {
    async fn accept(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        loop {
            let (tcp, _) = listener.accept().await?;
            tcp.set_nodelay(true)?;
            let engine = self.clone();
            let service = service_fn(move |request| engine.clone().handle(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(tcp), service));
        }
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let fleet = &self.fleet;
        let answer = match head.uri.path() {
            "/v1/chat/completions" => return self.chat(serde_json::from_slice(&body)?).await,
            "/v1/chat/completions/render" => rendered(&serde_json::from_slice(&body)?),
            "/metrics" => return respond(200, "text/plain", Either::Left(self.metrics().into())),
            "/v1/models" => models(),
            "/version" => json!({"version": "0.33.0"}),
            "/health" | "/health_generate" => json!({}),
            "/rig" => json!({
                "hit": fleet.cached_tokens.load(Relaxed) as f64 / fleet.prompt_tokens.load(Relaxed).max(1) as f64,
                "unpaired": fleet.unpaired.load(Relaxed),
            }),
            _ => return respond_json(404, &json!({"detail": "Not Found"})),
        };
        respond_json(200, &answer)
    }

    fn metrics(&self) -> String {
        let active = self.active.load(Relaxed);
        let (running, capacity) = if self.is_prefill {
            (active.min(1), CAPACITY_TOKENS)
        } else {
            (active, DECODE_KV_TOKENS)
        };
        metrics(
            running,
            active - running,
            self.used_kv() / DECODE_KV_TOKENS as f64,
            capacity,
        )
    }

    fn used_kv(&self) -> f64 {
        (DECODE_KV_TOKENS - self.free_kv.available_permits()) as f64
    }

    async fn chat(self: Arc<Self>, chat: Chat<'_>) -> Result<Response<Body>> {
        self.active.fetch_add(1, Relaxed);
        let active = Active(self.clone());
        let text = chat.text()?;
        let prompt = (text.len() / BYTES_PER_TOKEN).max(1);
        let tokens = if self.is_prefill { 1 } else { chat.limit() };
        let cached = self.obtain_kv(&chat, text, prompt).await?;
        if chat.stream == Some(true) {
            let (sender, body) = Channel::new(4);
            tokio::spawn(async move {
                let _active = active;
                self.generate(prompt, tokens, sender).await
            });
            return respond(200, "text/event-stream", Either::Right(body));
        }
        let handoff_port =
            (self.is_prefill && chat.kv_transfer_params.is_some()).then_some(self.port);
        let answer = whole_answer(prompt, cached, tokens, handoff_port);
        respond_json(200, &answer)
    }

    /// Prefills, or takes the hand-off. Returns the tokens that were found in the cache.
    async fn obtain_kv(&self, chat: &Chat<'_>, text: &str, prompt: usize) -> Result<usize> {
        let has_blocks = chat
            .kv_transfer_params
            .as_ref()
            .is_some_and(|params| !params["remote_block_ids"].is_null());
        match (self.is_prefill, chat.bootstrap_room) {
            (true, room) => {
                let cached = self.prefill(text, prompt).await;
                if let Some(room) = room {
                    self.fleet.room(room).add_permits(1);
                }
                Ok(cached)
            }
            (false, Some(room)) => {
                self.fleet.room(room).acquire().await?.forget();
                self.fleet.rooms.lock().unwrap().remove(&room);
                Ok(0)
            }
            (false, None) if has_blocks => Ok(0),
            (false, None) => {
                self.fleet.unpaired.fetch_add(1, Relaxed);
                Ok(self.prefill(text, prompt).await)
            }
        }
    }

    async fn prefill(&self, text: &str, prompt: usize) -> usize {
        let Some(speed) = self.fleet.options.speed else {
            return 0;
        };
        let cached = self
            .cache
            .lock()
            .unwrap()
            .match_and_store(text, CAPACITY_TOKENS)
            .min(prompt - 1);
        self.fleet.prompt_tokens.fetch_add(prompt, Relaxed);
        self.fleet.cached_tokens.fetch_add(cached, Relaxed);
        let (all, known) = (prompt as f64, cached as f64);
        let seconds = 0.02 + 70e-6 * (all - known) + 6.5e-10 * (all * all - known * known);
        let done = {
            let mut busy_until = self.busy_until.lock().unwrap();
            *busy_until =
                Instant::now().max(*busy_until) + Duration::from_secs_f64(seconds / speed);
            *busy_until
        };
        sleep_until(done).await;
        cached
    }

    async fn generate(
        &self,
        prompt: usize,
        tokens: usize,
        mut sender: Sender<Bytes>,
    ) -> Result<()> {
        let options = &self.fleet.options;
        let speed = options.speed.filter(|_| !self.is_prefill);
        let needed = speed.map_or(0, |_| (prompt + tokens).min(DECODE_KV_TOKENS));
        let _kv = self.free_kv.acquire_many(needed as u32).await?;
        let mut sent = 0;
        while sent < tokens {
            let count = if speed.is_some() && sent > 0 {
                (tokens - sent).min(TOKENS_PER_TIMED_EVENT)
            } else {
                1
            };
            if let Some(speed) = speed {
                sleep(Duration::from_secs_f64(
                    count as f64 * (0.012 + 32.8e-9 * self.used_kv()) / speed,
                ))
                .await;
            } else if sent > 0 && options.gap_ms > 0 {
                sleep(Duration::from_millis(options.gap_ms)).await;
            }
            sent += count;
            sender.send_data(event(count, sent == tokens)).await?;
        }
        Ok(sender
            .send_data(Bytes::from_static(b"data: [DONE]\n\n"))
            .await?)
    }
}

pub fn models() -> Value {
    json!({"object": "list", "data": [
        {"id": "m", "object": "model", "created": 0, "owned_by": "vllm", "root": "m", "max_model_len": 131_072},
    ]})
}

pub fn metrics(running: usize, waiting: usize, kv_usage: f64, capacity: usize) -> String {
    format!(
        "vllm:num_requests_running{{model_name=\"m\"}} {running}\n\
             vllm:num_requests_waiting{{model_name=\"m\"}} {waiting}\n\
             vllm:kv_cache_usage_perc{{model_name=\"m\"}} {kv_usage}\n\
             vllm:cache_config_info{{block_size=\"16\",num_gpu_blocks=\"{}\"}} 1\n",
        capacity / 16,
    )
}

/// With a hand-off, if `handoff_port` names the engine that made it.
pub fn whole_answer(
    prompt: usize,
    cached: usize,
    tokens: usize,
    handoff_port: Option<u16>,
) -> Value {
    let mut answer = json!({
        "id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": TOKEN.repeat(tokens)}, "finish_reason": "length"}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens,
                  "prompt_tokens_details": {"cached_tokens": cached}},
    });
    if let Some(port) = handoff_port {
        answer["kv_transfer_params"] = json!({
            "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": Vec::from_iter(0..=prompt / 16),
            "remote_engine_id": format!("e{port}"), "remote_request_id": "chatcmpl-1",
            "remote_host": "127.0.0.1", "remote_port": 5600, "tp_size": 1,
        });
    }
    answer
}

pub fn event(tokens: usize, is_last: bool) -> Bytes {
    let (text, finish) = (
        TOKEN.repeat(tokens),
        if is_last { "\"length\"" } else { "null" },
    );
    let head = r#""id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk","created":1,"model":"m""#;
    let choice = format!(
        r#""index":0,"delta":{{"content":"{text}"}},"logprobs":null,"finish_reason":{finish}"#
    );
    format!("data: {{{head},\"choices\":[{{{choice}}}]}}\n\n").into()
}

/// vllm-router asks for token ids. One id for 64 bytes keeps prefixes, and favours its cost.
pub fn rendered(chat: &Chat<'_>) -> Value {
    let id = |bytes: &[u8]| {
        bytes.iter().fold(0u32, |id, &byte| {
            id.wrapping_mul(31).wrapping_add(byte.into())
        }) % 128_000
    };
    let texts = chat
        .messages
        .iter()
        .map(|message| message.content.as_bytes());
    json!({"token_ids": Vec::from_iter(texts.flat_map(|text| text.chunks(64)).map(id))})
}
