//! The two modules that read untrusted bytes, built alone so that fuzzing starts in seconds.

#[path = "../../src/protocol/mod.rs"]
pub mod protocol;
#[path = "../../src/wire/mod.rs"]
pub mod wire;
