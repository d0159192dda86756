//! An engine copies a request's session id into the events that it causes. Baton uses the client's
//! id if there is one, and otherwise stamps the leg with an id of its own.

use twox_hash::XxHash3_64;

use crate::{
    protocol::{Call, Engine, Route, Sequence},
    wire::{Json, quoted},
};

/// The hash of a session id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionTag(u64);

impl SessionTag {
    pub fn of(id: &[u8]) -> Self {
        Self(XxHash3_64::oneshot(id))
    }
}

/// A session id that Baton makes up for one leg.
#[derive(Clone, Copy, Debug)]
pub struct SessionStamp(pub u64);

impl SessionStamp {
    pub fn id(self) -> String {
        format!("baton-{:016x}", self.0)
    }

    pub fn tag(self) -> SessionTag {
        SessionTag::of(self.id().as_bytes())
    }
}

/// How an engine's events would name a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineSession {
    /// It has no session id, and may be stamped.
    #[default]
    Free,
    Clients(SessionTag),
    /// The engine would ignore a stamp, or refuse it.
    Unnamed,
}

/// A request's [`EngineSession`] on each engine that has events.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionIds {
    vllm: EngineSession,
    sglang: EngineSession,
}

impl SessionIds {
    /// The only way in which vLLM takes a session id without a change to the body.
    pub const HEADER: &str = "x-session-id";

    pub fn of(sequence: &Sequence, header: Option<SessionTag>) -> Self {
        let tag = |id: Json<'_>| {
            let id = id.as_str().filter(|id| !id.is_empty())?;
            Some(SessionTag::of(id.as_bytes()))
        };
        let has_field = sequence.route() != Route::Messages;
        let field = sequence.get("session_id").filter(|_| has_field);
        let extra = || tag(sequence.get("vllm_xargs")?.get("session_id")?);
        let own = field.and_then(tag);
        Self {
            vllm: (own.or(header).or_else(extra))
                .map_or(EngineSession::Free, EngineSession::Clients),
            sglang: match own {
                Some(tag) => EngineSession::Clients(tag),
                None if has_field
                    && field.is_none()
                    && sequence.get("session_params").is_none() =>
                {
                    EngineSession::Free
                }
                None => EngineSession::Unnamed,
            },
        }
    }

    pub fn on(self, engine: Engine) -> EngineSession {
        match engine {
            Engine::Vllm | Engine::Unknown => self.vllm,
            Engine::Sglang => self.sglang,
            Engine::Trtllm | Engine::LlamaCpp => EngineSession::Unnamed,
        }
    }
}

impl Call {
    #[must_use]
    pub fn stamped(mut self, engine: Engine, stamp: Option<SessionStamp>) -> Self {
        match (engine, stamp) {
            (_, None) => {}
            (Engine::Sglang, Some(stamp)) => {
                self.overrides = self.overrides.set("session_id", quoted(&stamp.id()));
            }
            (_, Some(stamp)) => self.headers.push((SessionIds::HEADER, stamp.id())),
        }
        self
    }
}
