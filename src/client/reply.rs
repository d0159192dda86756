//! Reads a response from its connection: the head, then the body as it comes.

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

use super::{
    connection::Connection,
    decoder::{BodyDecoder, HeadDecoder},
    error::TransportError,
    pool::ConnectionPool,
};

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: BodyDecoder,
    /// Gone once the body has ended.
    connection: Option<Connection>,
    /// Where the connection goes after the body, unless it cannot be used again.
    pool: Option<Arc<ConnectionPool>>,
}

impl Reply {
    /// Waits for the head. `None` if the connection ends before a single byte comes.
    pub(super) async fn receive(
        mut connection: Connection,
        pool: Option<Arc<ConnectionPool>>,
    ) -> Result<Option<Self>, TransportError> {
        let mut decoder = HeadDecoder::default();
        let (head, body) = loop {
            let read = poll_fn(|cx| {
                connection.poll_read(cx, |bytes| (!bytes.is_empty()).then(|| decoder.push(bytes)))
            });
            match read.await.ok().flatten().transpose()? {
                Some(Some(decoded)) => break decoded,
                Some(None) => {}
                None if decoder.has_begun() => return Err(TransportError::Closed),
                None => return Ok(None),
            }
        };
        let mut reply = Self {
            status: head.status,
            headers: head.headers,
            body,
            connection: Some(connection),
            pool,
        };
        reply.release_if_done();
        Ok(Some(reply))
    }

    /// Whatever has arrived since the last call, or `None` at the end of the body.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, TransportError> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    pub fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, TransportError>> {
        while self.body.unread.is_empty() {
            if self.body.is_done() {
                return Poll::Ready(Ok(None));
            }
            ready!(self.poll_read(cx))?;
        }
        Poll::Ready(Ok(Some(mem::take(&mut self.body.unread).into())))
    }

    /// The rest of the body. If this is cancelled, or the body is too large, nothing is lost and
    /// reading can go on.
    pub async fn whole(&mut self, limit: usize) -> Result<Bytes, TransportError> {
        while self.body.unread.len() <= limit {
            if self.body.is_done() {
                return Ok(mem::take(&mut self.body.unread).into());
            }
            poll_fn(|cx| self.poll_read(cx)).await?;
        }
        Err(TransportError::TooLarge(limit))
    }

    pub async fn into_response(mut self, limit: usize) -> Result<Response<Bytes>, TransportError> {
        let body = self.whole(limit).await?;
        Ok(self.take_head(body))
    }

    /// Moves the status and headers into a response around `body`.
    pub fn take_head<B>(&mut self, body: B) -> Response<B> {
        let mut response = Response::new(body);
        *response.status_mut() = self.status;
        *response.headers_mut() = mem::take(&mut self.headers);
        response
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        let connection = self.connection.as_mut().ok_or(TransportError::Closed)?;
        let body = &mut self.body;
        let read = ready!(connection.poll_read(cx, |bytes| match bytes {
            [] => body.close(),
            bytes => body.push(bytes),
        }));
        read.map_err(|_| TransportError::Closed)??;
        self.release_if_done();
        Poll::Ready(Ok(()))
    }

    fn release_if_done(&mut self) {
        if self.body.is_done()
            && let (Some(connection), Some(pool)) = (self.connection.take(), self.pool.take())
            && self.body.keep_alive
        {
            pool.put(connection);
        }
    }
}
