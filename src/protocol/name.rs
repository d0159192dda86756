//! The protocols and engines that Baton knows, and what each can do.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

/// How KV moves from P to D.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    IntoStaticStr,
)]
#[serde(try_from = "String", into = "&'static str")]
#[strum(serialize_all = "kebab-case")]
pub enum Protocol {
    VllmNixl,
    Sglang,
    VllmMooncake,
    VllmLayerwise,
    Trtllm,
}

impl Protocol {
    pub const ALL: [Self; 5] = [
        Self::VllmNixl,
        Self::Sglang,
        Self::VllmMooncake,
        Self::VllmLayerwise,
        Self::Trtllm,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn engine(self) -> Engine {
        match self {
            Self::VllmNixl | Self::VllmMooncake | Self::VllmLayerwise => Engine::Vllm,
            Self::Sglang => Engine::Sglang,
            Self::Trtllm => Engine::Trtllm,
        }
    }

    /// Whether a P or D answers a request that has no hand-off. SGLang's reject it.
    pub fn serves_alone(self) -> bool {
        self != Self::Sglang
    }

    /// Whether an engine must be told to change its role, which drops its cache. On the others,
    /// each request says which leg it is.
    pub fn switches_roles(self) -> bool {
        self == Self::Sglang
    }

    /// Whether a `/v1/messages` request can be handed off.
    pub fn carries_messages(self) -> bool {
        self != Self::Trtllm
    }

    /// Whether its D may give up an answer's KV, and expect the router to continue the answer.
    pub fn preempts(self) -> bool {
        self == Self::VllmLayerwise
    }
}

#[derive(Debug, thiserror::Error)]
#[error("unknown protocol {0:?}: expected one of {names}", names = Protocol::ALL.map(Protocol::name).join(", "))]
pub struct UnknownProtocol(String);

impl FromStr for Protocol {
    type Err = UnknownProtocol;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().replace('_', "-");
        Self::ALL
            .into_iter()
            .find(|protocol| protocol.name().eq_ignore_ascii_case(&name))
            .ok_or_else(|| UnknownProtocol(text.to_owned()))
    }
}

impl TryFrom<String> for Protocol {
    type Error = UnknownProtocol;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// The software behind an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Vllm,
    Sglang,
    Trtllm,
    LlamaCpp,
    #[default]
    Unknown,
}

impl Engine {
    /// Reads the `owned_by` field of `/v1/models`.
    pub fn from_owner(owner: &str) -> Self {
        match owner.to_ascii_lowercase().as_str() {
            "vllm" => Self::Vllm,
            "sglang" => Self::Sglang,
            "tensorrt_llm" => Self::Trtllm,
            "llamacpp" => Self::LlamaCpp,
            _ => Self::Unknown,
        }
    }

    pub fn serves_sglang_routes(self) -> bool {
        matches!(self, Self::Sglang | Self::Unknown)
    }

    pub fn serves_tokens(self) -> bool {
        matches!(self, Self::Vllm | Self::Unknown)
    }

    /// Whether it is known to continue a trailing assistant message, which resuming relies on.
    pub fn continues(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}
