//! Listeners, and the tower service that each serves: `inference` or `admin`.

mod access;
pub mod admin;
pub mod inference;
mod listener;
mod request_limits;

pub use access::{Access, KeySet, SharedAccess};
pub use listener::{
    Briefing, ConnectionConfig, ConnectionLimit, Inheritance, Listener, Offer, Predecessor,
    ServerTls, Successor, Taken,
};
pub use request_limits::RequestLimits;
