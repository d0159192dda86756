//! JSON, forms and SSE as bytes: a validating scan, borrowed views, splicing, and event framing.
//!
//! Nothing here builds a document tree or copies a large value.

pub mod duration;
mod error_body;
mod form;
mod json;
mod object;
mod rope;
mod runs;
mod scan;
mod sse;

pub use error_body::{ErrorBody, ErrorShape};
pub use form::{Form, FormError};
pub use json::{Json, quoted};
pub use object::{Edits, Object};
pub use rope::Rope;
pub use scan::JsonError;
pub use sse::{EventTooLarge, SseFramer, SseRewriter, sse_events, write_event};
