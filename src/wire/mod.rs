//! JSON and SSE as bytes.
