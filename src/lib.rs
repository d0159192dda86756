//! Baton routes LLM requests through fleets that run prefill and decode on separate GPUs.
//!
//! The product is the `baton` binary. The modules are listed from the outside in, and each imports
//! only those below it. They are exposed for the project's own tests and are not a stable API.

#[doc(hidden)]
pub mod cli;

#[doc(hidden)]
pub mod server;

#[doc(hidden)]
pub mod sim;

#[doc(hidden)]
pub mod discovery;

#[doc(hidden)]
pub mod dispatch;

#[doc(hidden)]
pub mod telemetry;

#[doc(hidden)]
pub mod schedule;

#[doc(hidden)]
pub mod fleet;

#[doc(hidden)]
pub mod protocol;

#[doc(hidden)]
pub mod wire;
