//! Where a sequence's KV comes from and goes to. One file for each engine reads that from a leg.

mod channel;
mod sglang;
mod shelf;
mod trtllm;
mod vllm;

use std::{net::SocketAddr, sync::Arc};

pub(super) use channel::{TRANSFER_PATH, Transfer};
use serde_json::Value;
pub(super) use shelf::Shelf;
use shelf::{Claim, Kv};
use tokio::task::JoinHandle;

use super::{
    SeenRequest,
    ask::Ask,
    failure::Failure,
    process::Process,
    rank::Rank,
    text::{Finish, Sequence, chain},
};
use crate::{
    fleet::{Address, Role},
    protocol::Protocol,
};

/// One prompt of a request, as P or D received it.
pub(super) struct Leg<'a> {
    pub process: &'a Process,
    pub request: &'a SeenRequest,
    pub ask: &'a Ask,
    pub prompt: usize,
    pub model: &'a str,
    pub id: &'a str,
    pub rank: &'a Rank,
    /// This engine's bootstrap server, as the caller would reach it.
    pub channel: SocketAddr,
}

impl Leg<'_> {
    fn tokens(&self) -> &[u32] {
        &self.ask.prompts[self.prompt]
    }

    fn claim(&self, key: impl ToString, agreed: Value) -> Claim {
        let digest = self.tokens().iter().copied().fold(0, chain);
        Claim {
            key: key.to_string(),
            proof: format!("{} {digest:x} {agreed}", self.model),
        }
    }

    fn is_prefill(&self) -> bool {
        self.process.config.role == Role::Prefill
    }
}

pub(super) enum Handoff {
    None,
    Offer(Offer),
    Collect(Collect),
}

impl Handoff {
    pub fn read(leg: &Leg) -> Result<Self, Failure> {
        let config = &leg.process.config;
        if !matches!(config.role, Role::Prefill | Role::Decode) {
            return Ok(Self::None);
        }
        let handoff = match config.protocol {
            Protocol::VllmNixl => vllm::nixl(leg),
            Protocol::VllmMooncake => vllm::mooncake(leg),
            Protocol::VllmLayerwise => vllm::layerwise(leg),
            Protocol::Sglang => sglang::read(leg),
            Protocol::Trtllm => trtllm::read(leg),
        }?;
        let shared = leg.ask.samples > 1
            || (leg.ask.prompts.len() > 1 && config.protocol != Protocol::Sglang);
        match handoff {
            Self::None if config.require_handoff => Err(Failure::bad_request(
                "the request has no hand-off, and this engine does not serve alone",
            )),
            Self::Offer(_) | Self::Collect(_) if shared => Err(Failure::bad_request(
                "one hand-off cannot serve several sequences",
            )),
            handoff => Ok(handoff),
        }
    }
}

/// Writes the hand-off into P's reply, given the cached tokens.
type Describe = Box<dyn FnOnce(&mut Value, usize) + Send + Sync>;

/// P's side.
pub(super) struct Offer {
    claim: Claim,
    manner: Manner,
    describe: Option<Describe>,
}

enum Manner {
    /// The KV stays until it is collected or expires, unless the answer has already ended.
    Shelve,
    /// P answers only once D has collected the KV.
    HoldOut,
    Push {
        to: Address,
        engine_id: String,
    },
}

impl Offer {
    pub async fn make(
        &self,
        process: &Process,
        sequence: &Sequence,
        cached_tokens: usize,
    ) -> Result<(), Failure> {
        let kv = Kv {
            claim: self.claim.clone(),
            cached_tokens,
        };
        let keeps_ended = process.config.protocol == Protocol::VllmNixl;
        let made = match &self.manner {
            Manner::Shelve if sequence.finish == Some(Finish::Stop) && !keeps_ended => Ok(()),
            Manner::Shelve => process.shelf.put(kv),
            Manner::HoldOut => process.shelf.hold_out(kv).await,
            Manner::Push { to, engine_id } => {
                let engine_id = engine_id.clone();
                let push = Transfer::Push { kv, engine_id };
                push.send(process, to).await.map(drop)
            }
        };
        made.map_err(|why| process.refuse_handoff(transfer_failed(&why)))
    }

    pub fn describe(self, reply: &mut Value, cached_tokens: usize) {
        if let Some(describe) = self.describe {
            describe(reply, cached_tokens);
        }
    }
}

/// D's side.
pub(super) struct Collect {
    claim: Claim,
    source: Source,
    cached: Cached,
}

enum Source {
    Pull {
        from: Address,
        patient: bool,
    },
    /// D announces itself to the router, and P then pushes.
    Callback {
        to: Address,
        path: String,
        body: Value,
    },
}

/// What D reports as `cached_tokens`.
#[derive(Clone, Copy)]
enum Cached {
    Stated(usize),
    /// P's figure, which comes with the KV.
    Transferred,
}

impl Collect {
    /// Starts the transfer, which yields the cached tokens to report.
    pub fn start(self, process: &Arc<Process>) -> Collecting {
        // The other engines free P's KV even when D's request is aborted or rejected.
        let ends_with_request = matches!(
            process.config.protocol,
            Protocol::Sglang | Protocol::VllmLayerwise
        );
        let engine = process.clone();
        let task = process.spawn(async move { self.run(&engine).await });
        Collecting {
            task,
            ends_with_request,
        }
    }

    async fn run(self, process: &Process) -> Result<usize, String> {
        let claim = self.claim;
        let kv = match self.source {
            Source::Pull { from, patient } => {
                let pull = Transfer::Pull { claim, patient };
                pull.send(process, &from).await?
            }
            Source::Callback { to, path, body } => {
                // As the real connector does: three tries, and the status is ignored.
                for _ in 0..3 {
                    if channel::post(process, &to, &path, &body).await.is_ok() {
                        break;
                    }
                }
                process.inbox.take(&claim, true).await?
            }
        };
        Ok(match self.cached {
            Cached::Stated(tokens) => tokens,
            Cached::Transferred => kv.cached_tokens,
        })
    }
}

pub(super) struct Collecting {
    task: JoinHandle<Option<Result<usize, String>>>,
    ends_with_request: bool,
}

impl Collecting {
    pub async fn cached_tokens(&mut self) -> Result<usize, Failure> {
        let outcome = (&mut self.task).await.ok().flatten();
        let outcome = outcome.unwrap_or_else(|| Err("the engine is stopping".to_owned()));
        outcome.map_err(|why| transfer_failed(&why))
    }
}

impl Drop for Collecting {
    fn drop(&mut self) {
        if self.ends_with_request {
            self.task.abort();
        }
    }
}

fn transfer_failed(why: &str) -> Failure {
    Failure::internal(format!("KV transfer failed: {why}"))
}

fn peer(host: &Value, port: &Value) -> Option<Address> {
    let host = host.as_str()?.trim_matches(['[', ']']);
    Address::new(false, host, port.as_u64()?.try_into().ok()?).ok()
}
