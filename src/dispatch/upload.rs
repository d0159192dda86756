//! Reads request bodies, within a limit on each and on all of them together.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use bytesize::ByteSize;
use http::StatusCode;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{
    DispatchConfig,
    config::in_bytes,
    failure::{Failure, Fault},
};

/// A body of unknown length that passes this size is given room for the largest allowed, so that
/// it is never copied to grow. Pages that stay untouched cost nothing.
const LARGE: usize = 1 << 20;

pub struct Uploads {
    buffered: Arc<AtomicUsize>,
    max_body: ByteSize,
    max_total: ByteSize,
    deadline: Duration,
}

/// A body whose bytes count against the total until the last slice of it is dropped.
struct Counted {
    bytes: Vec<u8>,
    buffered: Arc<AtomicUsize>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.buffered.fetch_sub(self.bytes.len(), Relaxed);
    }
}

impl Uploads {
    pub fn new(config: &DispatchConfig) -> Self {
        Self {
            buffered: Arc::default(),
            max_body: config.limits.body.min(config.limits.buffered_bodies),
            max_total: config.limits.buffered_bodies,
            deadline: config.timeouts.client_body,
        }
    }

    pub async fn read(&self, body: Incoming) -> Result<Bytes, Failure> {
        timeout(self.deadline, self.collect(body))
            .await
            .unwrap_or_else(|_| {
                let message = format!(
                    "the request body did not arrive within {}",
                    humantime::format_duration(self.deadline)
                );
                Err(Failure::new(
                    Fault::Client,
                    StatusCode::REQUEST_TIMEOUT,
                    "body_timeout",
                    message,
                ))
            })
    }

    /// Bytes count as they arrive, so a client cannot hold room just by announcing a length.
    async fn collect(&self, mut body: Incoming) -> Result<Bytes, Failure> {
        let mut upload = Counted {
            bytes: Vec::new(),
            buffered: self.buffered.clone(),
        };
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_size(announced)?;
        self.fits(self.buffered.load(Relaxed), announced)
            .ok_or_else(|| self.no_room())?;
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| {
                Failure::bad_request(
                    "incomplete_body",
                    "the request body ended early or is badly framed",
                )
            })?;
            let Some(data) = frame.data_ref() else {
                continue;
            };
            let size = upload.bytes.len() + data.len();
            self.check_size(size)?;
            if size > upload.bytes.capacity() {
                let room = match size {
                    _ if size <= announced => announced,
                    ..LARGE => size * 2,
                    LARGE.. => size.max(in_bytes(self.max_body)),
                };
                upload
                    .bytes
                    .try_reserve_exact(room - upload.bytes.len())
                    .map_err(|_| self.no_room())?;
            }
            self.buffered
                .fetch_update(Relaxed, Relaxed, |held| self.fits(held, data.len()))
                .map_err(|_| self.no_room())?;
            upload.bytes.extend_from_slice(data);
        }
        Ok(Bytes::from_owner(upload))
    }

    fn fits(&self, held: usize, more: usize) -> Option<usize> {
        held.checked_add(more)
            .filter(|&total| total <= in_bytes(self.max_total))
    }

    fn check_size(&self, size: usize) -> Result<(), Failure> {
        if size <= in_bytes(self.max_body) {
            return Ok(());
        }
        let message = format!(
            "the request body is larger than the limit of {}",
            self.max_body
        );
        Err(Failure::new(
            Fault::Client,
            StatusCode::PAYLOAD_TOO_LARGE,
            "body_too_large",
            message,
        ))
    }

    fn no_room(&self) -> Failure {
        Failure::too_busy(
            "too_many_bodies",
            format!(
                "the router already holds close to its limit of {} in request bodies",
                self.max_total
            ),
        )
    }
}
