//! Listeners, their tower layers, the inference and admin routes, and shutdown.

mod access;
pub mod admin;
mod client_keys;
pub mod inference;
mod listener;

pub use access::{Access, KeySet, SharedAccess};
pub use client_keys::GuardedInference;
pub use listener::{ConnectionConfig, Listener, Routes, Seats, ServerTls};
