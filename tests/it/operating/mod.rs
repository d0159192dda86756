//! Running the router: start-up, reload, security, connection limits, shutdown, and its manual.

mod connections;
mod http2_resets;
mod manual;
mod reload;
mod security;
pub mod served;
mod shutdown;
mod slow_readers;
mod start_up;
#[cfg(feature = "tls")]
mod tls;
mod toy_server;
mod unread_output;
#[cfg(target_os = "linux")]
mod upgrade;
