//! Listeners, their tower layers, the inference and admin routes, and shutdown.

mod access;
pub mod admin;
mod listener;

pub use access::{Access, KeySet, SharedAccess};
pub use listener::{ConnectionConfig, Listener, Routes, Seats, ServerTls};
