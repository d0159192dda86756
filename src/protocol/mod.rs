//! What engines expect on the wire, as pure functions.
//!
//! A client's [`Request`] holds one or more [`Sequence`]s. Each protocol's file turns a sequence
//! into the legs of its [`Plan`]. The other files read what engines answer, and rewrite the few
//! answers that cannot be relayed as they are.

mod adapter;
mod amend;
mod conversation;
mod details;
pub mod encode;
mod event;
mod event_reader;
pub mod kv_events;
mod layerwise;
pub mod merge;
mod mooncake;
mod name;
mod nixl;
mod plan;
mod prompt;
mod request;
pub mod resume;
mod route;
mod samples;
mod sequence;
mod sglang;
pub mod synthetic;
mod trtllm;
mod usage;

#[cfg(test)]
mod tests;

pub use amend::for_client;
pub use details::PrefillDetails;
pub use event::{Cut, Event, read_answer, read_event};
pub use event_reader::EventReader;
pub use name::{Engine, Protocol};
pub use plan::{
    AfterPrefill, Call, Callback, Concurrent, DEFAULT_BOOTSTRAP_PORT, Handoff, Peer, Plan,
    Sequential, is_handoff_header,
};
pub use prompt::{BillingHeader, PromptPart};
pub use request::{Request, RequestError};
pub use route::{Route, Task};
pub use samples::Samples;
pub use sequence::Sequence;
pub use usage::Usage;

impl Protocol {
    pub fn plan(self) -> Plan {
        match self {
            Self::VllmNixl => nixl::PLAN,
            Self::Sglang => sglang::PLAN,
            Self::VllmMooncake => mooncake::PLAN,
            Self::VllmLayerwise => layerwise::PLAN,
            Self::Trtllm => trtllm::PLAN,
        }
    }
}
