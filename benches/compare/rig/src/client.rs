//! Sends one streamed chat, and checks that all of it came back.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

/// The text of every token that a mock engine generates.
pub const TOKEN: &str = " tok";
const DEADLINE: Duration = Duration::from_secs(60);

pub type Http = Client<HttpConnector, Full<Bytes>>;

pub fn http() -> Http {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    Client::builder(TokioExecutor::new()).build(tcp)
}

pub fn chat_url(port: u16) -> String {
    format!("http://127.0.0.1:{port}/v1/chat/completions")
}

/// The same seed always gives the same words.
pub fn words(seed: u64, bytes: usize) -> String {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let letter = |at| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        if at % 6 == 5 {
            ' '
        } else {
            char::from(b'a' + ((state >> 33) % 26) as u8)
        }
    };
    (0..bytes).map(letter).collect()
}

/// Source code, written in JSON, has an escape every dozen bytes or so.
pub fn as_code(words: &str) -> String {
    let gaps = [" ", "\\n", " ", "\\\""].into_iter().cycle();
    words
        .split(' ')
        .zip(gaps)
        .flat_map(<[_; 2]>::from)
        .collect()
}

#[derive(Clone)]
pub struct Chat {
    body: Bytes,
    /// Absent if the engine's text is not known, so that only the ending can be checked.
    pub tokens: Option<usize>,
    pub tenant: Option<String>,
}

impl Chat {
    pub fn new(text: &str, tokens: usize) -> Self {
        let body = format!(
            r#"{{"model":"m","messages":[{{"role":"user","content":"{text}"}}],"max_tokens":{tokens},"temperature":0.7,"stream":true}}"#
        );
        Self {
            body: body.into(),
            tokens: Some(tokens),
            tenant: None,
        }
    }

    /// Seconds to the first token, or `None` unless every token and the ending came.
    pub async fn ask(&self, http: &Http, port: u16) -> Option<f64> {
        timeout(DEADLINE, self.stream(http, port)).await.ok()?
    }

    async fn stream(&self, http: &Http, port: u16) -> Option<f64> {
        let start = Instant::now();
        let mut request = Request::post(chat_url(port)).header("content-type", "application/json");
        if let Some(tenant) = &self.tenant {
            request = request.header("x-tenant", tenant);
        }
        let response = http
            .request(request.body(Full::new(self.body.clone())).ok()?)
            .await;
        let mut response = response.ok().filter(|response| response.status() == 200)?;
        let (mut first_token, mut text) = (None, String::new());
        while let Some(frame) = response.frame().await {
            if let Ok(data) = frame.ok()?.into_data() {
                text.push_str(&String::from_utf8_lossy(&data));
                if first_token.is_none() && (self.tokens.is_none() || text.contains(TOKEN)) {
                    first_token = Some(start.elapsed().as_secs_f64());
                }
            }
        }
        let has_all = |tokens| text.matches(TOKEN).count() == tokens;
        first_token.filter(|_| self.tokens.is_none_or(has_all) && text.contains("[DONE]"))
    }
}

/// The figures of a run, from each request's time to first token.
pub fn summary(times: &[Option<f64>]) -> Value {
    let mut served = Vec::from_iter(times.iter().flatten().copied());
    served.sort_by(f64::total_cmp);
    let quantile = |share: f64| served.get((share * served.len() as f64) as usize).copied();
    json!({
        "ok": served.len(),
        "failed": times.len() - served.len(),
        "mean": served.iter().sum::<f64>() / served.len() as f64,
        "p50": quantile(0.5),
        "p99": quantile(0.99),
        "within_5s": served.iter().filter(|&&time| time <= 5.0).count() as f64 / times.len() as f64,
    })
}
