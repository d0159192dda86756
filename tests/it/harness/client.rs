//! A small HTTP client. Each call has its own connection, and dropping the call hangs up.

use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{net::TcpStream, task::JoinSet};

use super::{Answer, within};

#[derive(Clone, Copy, Debug)]
pub struct Http(pub SocketAddr);

impl Http {
    pub fn call(self, method: Method, path: &str) -> Call {
        Call {
            to: self.0,
            head: Request::builder().method(method).uri(path),
            body: Bytes::new(),
        }
    }

    pub fn get(self, path: &str) -> Call {
        self.call(Method::GET, path)
    }

    pub fn post(self, path: &str, body: &Value) -> Call {
        self.call(Method::POST, path).json(body)
    }

    pub fn put(self, path: &str, body: &Value) -> Call {
        self.call(Method::PUT, path).json(body)
    }

    pub fn patch(self, path: &str, body: &Value) -> Call {
        self.call(Method::PATCH, path).json(body)
    }

    pub fn delete(self, path: &str) -> Call {
        self.call(Method::DELETE, path)
    }
}

/// A request that has not been sent. Awaiting it reads the whole [`Answer`].
pub struct Call {
    to: SocketAddr,
    head: Builder,
    body: Bytes,
}

impl Call {
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.head = self.head.header(name, value);
        self
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    fn json(self, body: &Value) -> Self {
        self.header("content-type", "application/json")
            .body(body.to_string())
    }

    /// Waits for the status and headers only.
    pub async fn open(self) -> Reply {
        let mut request = self.head.body(Full::new(self.body)).unwrap();
        let host = self.to.to_string().parse().unwrap();
        request.headers_mut().entry("host").or_insert(host);
        let socket = connect_without_delay(self.to).await;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket));
        let (mut sender, driver) = handshake.await.unwrap();
        let mut connection = JoinSet::new();
        connection.spawn(driver);
        let response = within(sender.send_request(request)).await;
        let (head, body) = response.expect("no response").into_parts();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
            received: Vec::new(),
            broken: false,
            _connection: connection,
        }
    }

    /// Sends the request in the background.
    pub fn spawn(self) -> Pending {
        let mut task = JoinSet::new();
        task.spawn(self.into_future());
        Pending(task)
    }
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.open().await.rest().await })
    }
}

/// A call in the background. Dropping it hangs up.
pub struct Pending(JoinSet<Answer>);

impl Pending {
    pub async fn answer(mut self) -> Answer {
        self.0.join_next().await.unwrap().unwrap()
    }
}

/// A response whose body is still arriving.
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
    received: Vec<u8>,
    broken: bool,
    _connection: JoinSet<hyper::Result<()>>,
}

impl Reply {
    /// Returns false once the body has ended.
    async fn receive(&mut self) -> bool {
        match within(self.body.frame()).await {
            Some(Ok(frame)) => {
                self.received.extend(frame.into_data().unwrap_or_default());
                true
            }
            end => {
                self.broken |= end.is_some();
                false
            }
        }
    }

    fn so_far(&self) -> Answer {
        Answer::new(
            self.status,
            self.headers.clone(),
            &self.received,
            self.broken,
        )
    }

    /// Reads until what has arrived satisfies `enough`.
    pub async fn until(&mut self, enough: impl Fn(&Answer) -> bool) {
        while !enough(&self.so_far()) {
            assert!(self.receive().await, "ended early: {:?}", self.so_far());
        }
    }

    /// Reads until this many words have arrived. The simulator's tokens are words.
    pub async fn tokens(&mut self, count: usize) {
        self.until(|answer| answer.text().split_whitespace().count() >= count)
            .await;
    }

    pub async fn first_token(&mut self) {
        self.tokens(1).await;
    }

    /// Reads to the end, and returns everything from the start.
    pub async fn rest(mut self) -> Answer {
        while self.receive().await {}
        self.so_far()
    }
}

/// The kernel would hold small writes back in real time, while virtual time runs on.
pub async fn connect_without_delay(to: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(to).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}
