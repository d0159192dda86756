//! Simulated engines and trace replay.

pub mod demo;
pub mod engine;
pub mod replay;
