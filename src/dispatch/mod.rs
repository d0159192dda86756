//! One request's life: legs, deadlines, retries and the relay.

mod client;
mod config;

pub use client::{Client, ClientOptions, Reply, TransportError};
pub use config::{CallbackBase, DispatchConfig, Limits, RetryConfig, Timeouts};
