//! Sends traces to an OpenTelemetry receiver, as batches of protobuf over HTTP.

mod settings;
#[cfg(feature = "otel")]
mod spans;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, Request, StatusCode};

pub use settings::OtlpSettings;

use super::{
    TelemetryError,
    outbox::{BATCH, Outbox},
    timeline::Entry,
};
use crate::fleet::Address;

/// Makes one HTTP call. Telemetry sits below the module that owns the client, so it is given one.
pub type Post = Box<
    dyn Fn(Address, Request<Bytes>) -> BoxFuture<'static, Result<StatusCode, String>> + Send + Sync,
>;

type Encode = fn(&[Arc<Entry>], &[(String, String)]) -> Vec<u8>;

#[cfg(feature = "otel")]
const ENCODE: Option<Encode> = Some(spans::encode);
#[cfg(not(feature = "otel"))]
const ENCODE: Option<Encode> = None;

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Exporter {
    pub settings: OtlpSettings,
    pub outbox: Outbox,
    pub post: OnceLock<Post>,
    encode: Encode,
    /// Whether the last batch was lost. The lock lets a flush wait for a batch in flight.
    is_failing: tokio::sync::Mutex<bool>,
}

impl Exporter {
    pub fn new(settings: OtlpSettings) -> Result<Self, TelemetryError> {
        Ok(Self {
            settings,
            outbox: Outbox::default(),
            post: OnceLock::new(),
            encode: ENCODE.ok_or(TelemetryError::BuiltWithoutOtel)?,
            is_failing: tokio::sync::Mutex::default(),
        })
    }

    pub async fn flush(&self) {
        let mut is_failing = self.is_failing.lock().await;
        let Some(post) = self.post.get() else {
            return;
        };
        let entries = self.outbox.take();
        for (sent, batch) in entries.chunks(BATCH).enumerate() {
            if let Err(error) = self.send(post, batch).await {
                self.outbox.count_dropped(entries.len() - sent * BATCH);
                if !*is_failing {
                    tracing::warn!(%error, receiver = %self.settings.address, "cannot export traces");
                }
                *is_failing = true;
                return;
            }
            *is_failing = false;
        }
    }

    /// Tries twice, unless the receiver's answer says that trying again is of no use.
    async fn send(&self, post: &Post, batch: &[Arc<Entry>]) -> Result<(), String> {
        let (encode, batch, resource) =
            (self.encode, batch.to_vec(), self.settings.resource.clone());
        let body = tokio::task::spawn_blocking(move || encode(&batch, &resource)).await;
        let body = Bytes::from(body.map_err(|error| error.to_string())?);
        let mut answer = self.call(post, body.clone()).await;
        if matches!(
            answer.as_ref().map(StatusCode::as_u16),
            Err(_) | Ok(429 | 502..=504)
        ) {
            tokio::time::sleep(RETRY_AFTER).await;
            answer = self.call(post, body).await;
        }
        match answer? {
            status if status.is_success() => Ok(()),
            status => Err(format!("the receiver answered {status}")),
        }
    }

    async fn call(&self, post: &Post, body: Bytes) -> Result<StatusCode, String> {
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.settings.path.clone().into();
        *request.headers_mut() = self.settings.headers.clone();
        let call = post(self.settings.address.clone(), request);
        let answer = tokio::time::timeout(self.settings.timeout, call).await;
        answer.map_err(|_| "the receiver did not answer in time".to_owned())?
    }
}
