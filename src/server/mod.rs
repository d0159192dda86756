//! Listeners, their tower layers, the inference and admin routes, and shutdown.

pub mod admin;
