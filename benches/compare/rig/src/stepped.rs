//! Mock engines that work in steps, as real ones do. Any of them prefills, decodes or does both, so a
//! prefill stalls the answers beside it, and answers slow down as they fill the KV cache.

use std::{
    collections::VecDeque,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Channel, Either};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    net::TcpListener,
    sync::{Notify, mpsc},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Result,
    engine::{
        Body, Chat, DECODE_KV_TOKENS as KV_TOKENS, LIFETIME, event, metrics, models, rendered,
        respond, respond_json, whole_answer,
    },
    prefix_cache::{BYTES_PER_TOKEN, PrefixCache},
};

const BATCH_TOKENS: usize = 8192;
/// Steps that only decode are taken several at a time, because timers are too coarse for one.
const STEPS_AT_ONCE: usize = 8;

#[derive(Deserialize)]
pub struct Options {
    /// The first of `count` consecutive ports.
    port: u16,
    count: u16,
    /// How many times faster than life the engines run.
    speed: f64,
}

struct Job {
    text: String,
    prompt: usize,
    /// The prompt tokens whose KV is there. Unset until a job without a hand-off is admitted.
    computed: Option<usize>,
    cached: usize,
    tokens_left: usize,
    kv: usize,
    /// Gets each step's count of new tokens, with `cached`.
    output: mpsc::UnboundedSender<(usize, usize)>,
}

impl Job {
    fn uncomputed(&self) -> usize {
        self.prompt - self.computed.unwrap_or(0)
    }
}

#[derive(Default)]
struct Batch {
    waiting: VecDeque<Job>,
    running: Vec<Job>,
    cache: PrefixCache,
}

impl Batch {
    fn kv(&self) -> usize {
        self.running.iter().map(|job| job.kv).sum()
    }

    fn uncomputed(&self) -> usize {
        self.running.iter().map(Job::uncomputed).sum()
    }

    fn admit(&mut self) {
        self.running
            .retain(|job| job.tokens_left > 0 && !job.output.is_closed());
        self.waiting.retain(|job| !job.output.is_closed());
        while let Some(next) = self.waiting.front()
            && (next.computed.is_some() || self.uncomputed() < BATCH_TOKENS)
            && (self.running.is_empty() || self.kv() + next.kv <= KV_TOKENS)
            && let Some(mut job) = self.waiting.pop_front()
        {
            let found = self
                .cache
                .match_and_store(&std::mem::take(&mut job.text), KV_TOKENS);
            if job.computed.is_none() {
                job.cached = found.min(job.prompt - 1);
                job.computed = Some(job.cached);
            }
            self.running.push(job);
        }
    }

    /// Starts a step. Returns its length in seconds, and the tokens that each running job gets.
    fn step(&mut self) -> (f64, Vec<usize>) {
        self.admit();
        let answering = self.running.iter().filter(|job| job.uncomputed() == 0);
        let answering: usize = answering.map(|job| job.kv).sum();
        let (steps, fixed) = if self.uncomputed() > 0 {
            (1, 0.02)
        } else {
            (STEPS_AT_ONCE, 0.012)
        };
        let mut seconds = steps as f64 * (fixed + 32.8e-9 * answering as f64);
        let (mut budget, mut earned) = (BATCH_TOKENS, Vec::new());
        for job in &mut self.running {
            let from = job.prompt - job.uncomputed();
            let to = job.prompt.min(from + budget);
            seconds += 70e-6 * (to - from) as f64 + 6.5e-10 * (to * to - from * from) as f64;
            (budget, job.computed) = (budget - (to - from), Some(to));
            earned.push(if to == job.prompt {
                steps.min(job.tokens_left)
            } else {
                0
            });
        }
        (seconds, earned)
    }
}

struct Engine {
    port: u16,
    batch: Mutex<Batch>,
    has_work: Notify,
}

pub async fn serve(options: Options) -> Result<()> {
    for port in options.port..options.port + options.count {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let (batch, has_work) = Default::default();
        let engine = Arc::new(Engine {
            port,
            batch,
            has_work,
        });
        tokio::spawn(engine.clone().run(options.speed));
        tokio::spawn(engine.accept(listener));
    }
    sleep(LIFETIME).await;
    Ok(())
}

impl Engine {
    async fn run(self: Arc<Self>, speed: f64) {
        let mut clock = Instant::now();
        loop {
            let (seconds, earned) = self.batch.lock().unwrap().step();
            if earned.is_empty() {
                self.has_work.notified().await;
                clock = Instant::now();
                continue;
            }
            clock += Duration::from_secs_f64(seconds / speed);
            sleep_until(clock).await;
            let mut batch = self.batch.lock().unwrap();
            for (job, count) in batch
                .running
                .iter_mut()
                .zip(earned)
                .filter(|(_, count)| *count > 0)
            {
                job.tokens_left -= count;
                _ = job.output.send((count, job.cached));
            }
        }
    }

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
        match head.uri.path() {
            "/v1/chat/completions" => self.chat(serde_json::from_slice(&body)?).await,
            "/v1/chat/completions/render" => {
                respond_json(200, &rendered(&serde_json::from_slice(&body)?))
            }
            "/v1/models" => respond_json(200, &models()),
            "/health" => respond_json(200, &json!({})),
            "/metrics" => {
                let batch = self.batch.lock().unwrap();
                let usage = batch.kv() as f64 / KV_TOKENS as f64;
                let page = metrics(batch.running.len(), batch.waiting.len(), usage, KV_TOKENS);
                respond(200, "text/plain", Either::Left(page.into()))
            }
            _ => respond_json(404, &json!({"detail": "Not Found"})),
        }
    }

    async fn chat(&self, chat: Chat<'_>) -> Result<Response<Body>> {
        let asks = |key: &str| {
            chat.kv_transfer_params
                .as_ref()
                .is_some_and(|params| params[key] == true)
        };
        let text = chat.text()?.to_owned();
        let (prompt, total) = ((text.len() / BYTES_PER_TOKEN).max(1), chat.limit());
        let (output, mut steps) = mpsc::unbounded_channel();
        self.batch.lock().unwrap().waiting.push_back(Job {
            text,
            prompt,
            computed: asks("do_remote_prefill").then_some(prompt),
            cached: 0,
            tokens_left: total,
            kv: prompt + total,
            output,
        });
        self.has_work.notify_one();

        let (mut made, mut cached) = (0, 0);
        if chat.stream != Some(true) {
            while made < total
                && let Some((count, found)) = steps.recv().await
            {
                (made, cached) = (made + count, found);
            }
            let handoff_port = asks("do_remote_decode").then_some(self.port);
            return respond_json(200, &whole_answer(prompt, cached, made, handoff_port));
        }
        let (mut sender, body) = Channel::new(4);
        tokio::spawn(async move {
            while made < total
                && let Some((count, _)) = steps.recv().await
            {
                let events =
                    Vec::from_iter((made + 1..=made + count).map(|token| event(1, token == total)));
                made += count;
                sender.send_data(events.concat().into()).await?;
            }
            sender
                .send_data(Bytes::from_static(b"data: [DONE]\n\n"))
                .await
        });
        respond(200, "text/event-stream", Either::Right(body))
    }
}
