//! The body of every response on the inference listener.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream::BoxStream};
use http::{HeaderValue, Response, StatusCode, header};
use http_body::{Body, Frame, SizeHint};
use tracing::Span;

use crate::{
    client::TransportError,
    wire::{ErrorBody, ErrorShape},
};

pub const EVENT_STREAM: &str = "text/event-stream";

pub struct ReplyBody(Kind);

enum Kind {
    Whole(Bytes),
    /// It owns the request from here on. An error aborts the client's connection.
    Stream(BoxStream<'static, Result<Bytes, TransportError>>, Span),
}

impl ReplyBody {
    pub(super) fn stream(
        chunks: impl Stream<Item = Result<Bytes, TransportError>> + Send + 'static,
        span: Span,
    ) -> Self {
        Self(Kind::Stream(chunks.boxed(), span))
    }

    pub fn json(status: StatusCode, json: impl Into<Bytes>) -> Response<Self> {
        json_response(status, json.into()).map(Self::from)
    }
}

pub fn json_response(status: StatusCode, json: Bytes) -> Response<Bytes> {
    let mut response = Response::new(json);
    *response.status_mut() = status;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    );
    response
}

impl Default for ReplyBody {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl From<Bytes> for ReplyBody {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Whole(bytes))
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match &mut self.0 {
            Kind::Whole(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Kind::Stream(chunks, span) => {
                span.in_scope(|| chunks.poll_next_unpin(cx).map_ok(Frame::data))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.0, Kind::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Stream(..) => SizeHint::default(),
        }
    }
}

pub fn error_response(error: ErrorBody<'_>, shape: ErrorShape) -> Response<ReplyBody> {
    let mut response = ReplyBody::json(error.status, error.to_json(shape));
    if matches!(
        error.status,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    ) {
        response
            .headers_mut()
            .insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
