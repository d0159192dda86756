//! Simulated engines and trace replay.

pub mod engine;
pub mod replay;
