//! JSON and SSE as bytes.

mod error_body;

pub use error_body::{ErrorBody, ErrorShape};
