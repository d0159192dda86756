//! Writes the head of a request.

use http::Method;

use crate::fleet::Address;

/// Names and values must be valid in a header already: they come from a parsed request or from
/// Baton itself.
#[derive(Clone, Debug)]
pub struct Head {
    text: Vec<u8>,
    has_authorization: bool,
    has_body: bool,
}

impl Head {
    pub fn new(method: &Method, to: &Address, path: &str) -> Self {
        let mut text = Vec::with_capacity(512);
        for part in [method.as_str(), " ", to.base_path(), path, " HTTP/1.1\r\n"] {
            text.extend_from_slice(part.as_bytes());
        }
        let mut head = Self {
            text,
            has_authorization: false,
            has_body: method != Method::GET,
        };
        head.header("host", to.authority().as_bytes());
        head
    }

    /// `name` is in lower case.
    pub fn header(&mut self, name: &str, value: &[u8]) {
        self.has_authorization |= name == "authorization";
        for part in [name.as_bytes(), b": ", value, b"\r\n"] {
            self.text.extend_from_slice(part);
        }
    }

    pub(super) fn finish(mut self, authorization: Option<&str>, body_size: usize) -> Vec<u8> {
        if let Some(authorization) = authorization.filter(|_| !self.has_authorization) {
            self.header("authorization", authorization.as_bytes());
        }
        if self.has_body || body_size > 0 {
            self.header(
                "content-length",
                itoa::Buffer::new().format(body_size).as_bytes(),
            );
        }
        self.text.extend_from_slice(b"\r\n");
        self.text
    }
}
