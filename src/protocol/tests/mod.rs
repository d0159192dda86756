//! Each protocol against what its engine expects, and the readers against real replies.

mod answers;
mod legs;
mod requests;

use bytes::Bytes;
use serde_json::Value;

use super::{Request, Route, Sequence};
use crate::wire::Edits;

fn sequence(route: Route, body: &Value) -> Sequence {
    Request::parse(route, body.to_string().into(), 256)
        .unwrap()
        .into()
}

fn sent(sequence: &Sequence, overrides: &Edits) -> Value {
    serde_json::from_slice(&sequence.body(overrides).to_bytes()).unwrap()
}

fn capture(name: &str) -> Bytes {
    std::fs::read(format!(
        "{}/tests/captures/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
    .into()
}
