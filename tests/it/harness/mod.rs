//! What every integration test shares: a fleet, a client, a scripted engine and the real binary.

mod answer;
mod binary;
mod client;
mod fleet;
mod scripted;
mod wait;

pub use answer::Answer;
pub use binary::{Process, baton};
pub use client::{Call, Http, Pending, Reply, connect_without_delay};
pub use fleet::{CHAT, FleetBuilder, TestFleet, chat_body};
pub use scripted::{Exchange, ProbeReply, ScriptedEngine, healthy};
pub use wait::{eventually, use_virtual_time, within};
