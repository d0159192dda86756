//! Running the router: start-up, reload, security, connection limits, shutdown, and its manual.

mod connections;
mod manual;
mod reload;
mod security;
mod served;
mod shutdown;
mod start_up;
#[cfg(feature = "tls")]
mod tls;
