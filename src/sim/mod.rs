//! Simulated engines, trace replay, and the calibration that makes them like a real engine.

mod cache;
pub mod calibrate;
pub mod demo;
pub mod engine;
mod filler;
mod profile;
pub mod replay;
mod target;
