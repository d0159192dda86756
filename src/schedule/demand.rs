//! What a request asks of the scheduler, and why it may be refused.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use twox_hash::XxHash3_64;

use super::{
    load::decode::ShareLimit,
    order::{BaseModelId, QueueKey, TenantId},
    origin::Origin,
    prompt::Prompt,
};
use crate::{
    fleet::{EndpointKey, InstanceId, Readiness, Role, Suspects, Target},
    protocol::{BillingHeader, PromptPart, kv_events::SessionIds},
};

/// The length assumed for an answer that has no limit.
const USUAL_OUTPUT: u32 = 256;
/// Clients often set limits far above what they get.
const LONGEST_LIKELY_OUTPUT: u32 = 4096;

/// The tenant of callers that no key and no header assigns to another.
pub const DEFAULT_TENANT: &str = "default";

/// The tokens that an answer with this `limit` is taken to have, for quotas and for room alike.
pub fn expected_output(limit: Option<u32>) -> u64 {
    limit
        .unwrap_or(USUAL_OUTPUT)
        .clamp(1, LONGEST_LIKELY_OUTPUT)
        .into()
}

/// A model that can be served now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelOffer {
    pub name: Arc<str>,
    /// Whether a request may be placed on a pair.
    pub hands_off: bool,
    pub has_encoder: bool,
    pub billing_header: BillingHeader,
}

/// A tenant's claim on the fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct TenantShare {
    pub name: Arc<str>,
    /// Its share when tenants compete. It must be positive.
    pub weight: f64,
    /// Replaces the router's own target.
    pub ttft_target: Option<Duration>,
}

/// One sequence that needs a place.
#[derive(Clone, Debug)]
pub struct Demand {
    pub model: Arc<str>,
    pub prompt: Prompt,
    pub max_output: Option<u32>,
    pub arrived: Instant,
    /// Without one, it is the tenant `default`, of weight 1.
    pub tenant: Option<Arc<TenantShare>>,
    /// Lower goes first.
    pub priority: i64,
    pub session: Option<u64>,
    pub session_ids: SessionIds,
    pub shape: Shape,
    pub pins: Pins,
    /// Used only if there is no other.
    pub avoid: Vec<EndpointKey>,
    /// Pairs whose hand-off failed for this request. They are used only if there is no other.
    pub failed_handoffs: Vec<Suspects>,
    /// An engine with a shorter context than this has refused the request.
    pub min_context: u32,
    /// A hard filter on every leg.
    pub only: Option<fn(&Target) -> bool>,
    /// Set if it continues an answer, which is a hard filter too.
    pub origin: Option<Origin>,
    /// An engine that answers whole gives no sign of when its prefill ended.
    pub streaming: bool,
}

impl Demand {
    /// A streamed request that may go anywhere.
    pub fn new(model: Arc<str>, prompt: Prompt, arrived: Instant) -> Self {
        Self {
            model,
            prompt,
            max_output: None,
            arrived,
            tenant: None,
            priority: 0,
            session: None,
            session_ids: SessionIds::default(),
            shape: Shape::Any,
            pins: Pins::default(),
            avoid: Vec::new(),
            failed_handoffs: Vec::new(),
            min_context: 0,
            only: None,
            origin: None,
            streaming: true,
        }
    }

    pub(super) fn tenant_id(&self) -> TenantId {
        let name = self
            .tenant
            .as_ref()
            .map_or(DEFAULT_TENANT, |tenant| &tenant.name);
        XxHash3_64::oneshot(name.as_bytes())
    }

    /// Within bounds that keep virtual time from overflowing or standing still.
    pub(super) fn weight(&self) -> f64 {
        let tenant = self.tenant.as_ref();
        tenant.map_or(1.0, |tenant| tenant.weight.clamp(1e-3, 1e6))
    }

    pub(super) fn ttft_target(&self, usual: Duration) -> Duration {
        let tenant = self.tenant.as_ref();
        tenant
            .and_then(|tenant| tenant.ttft_target)
            .unwrap_or(usual)
    }

    pub(super) fn expected_output(&self) -> u64 {
        match self.shape {
            Shape::OneLeg => 0,
            _ => expected_output(self.max_output),
        }
    }

    pub(super) fn expected_kv(&self) -> u64 {
        u64::from(self.prompt.tokens()) + self.expected_output()
    }

    /// The tokens by which the request is probably too long for `target`. A P makes only one token.
    pub(super) fn overflow(&self, target: &Target, hands_off: bool) -> u32 {
        let output = self.max_output.filter(|_| !hands_off).unwrap_or(1);
        let needed = self.prompt.tokens().saturating_add(output);
        let length = target.context_length.unwrap_or(u32::MAX);
        needed.max(self.min_context).saturating_sub(length)
    }

    /// Whether `target` may take a leg, with a `partner` of that role or alone.
    pub(super) fn allows(&self, target: &Target, partner: Option<Role>) -> bool {
        let honours = |(role, id)| Some(role) == partner || id == &target.instance;
        (partner.is_some() || self.shape == Shape::OneLeg || target.serves_alone())
            && (self.pins.is_empty() || self.pins.iter().all(honours))
            && self.only.is_none_or(|only| only(target))
            && (self.origin.as_ref()).is_none_or(|origin| origin.allows(target, &self.model))
    }
}

/// How a request stands against the others that want the same endpoints.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub key: QueueKey,
    pub base_model: BaseModelId,
    /// Absent while its tenant has no competitor.
    pub limit: Option<ShareLimit>,
}

impl Claim {
    pub fn is_contested(self) -> bool {
        self.limit.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Any,
    /// Must not be handed off: a hybrid, else a D, else a P that serves alone.
    Alone,
    /// Has no hand-off: a hybrid, else a P, else a D. It is never queued or indexed.
    OneLeg,
    /// Alone on that endpoint, even if it is paused or draining.
    At(EndpointKey),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pins {
    pub prefill: Option<InstanceId>,
    pub decode: Option<InstanceId>,
    pub hybrid: Option<InstanceId>,
}

impl Pins {
    pub(super) fn iter(&self) -> impl Iterator<Item = (Role, &InstanceId)> {
        let pins = [
            (Role::Prefill, &self.prefill),
            (Role::Decode, &self.decode),
            (Role::Hybrid, &self.hybrid),
        ];
        pins.into_iter()
            .filter_map(|(role, id)| Some((role, id.as_ref()?)))
    }

    pub fn is_empty(&self) -> bool {
        self.prefill.is_none() && self.decode.is_none() && self.hybrid.is_none()
    }
}

/// One image, sound or video that needs an E.
#[derive(Clone, Copy, Debug)]
pub struct EncodeDemand<'a> {
    pub model: &'a str,
    pub media: PromptPart<'a>,
    pub pin: Option<&'a InstanceId>,
    pub avoid: &'a [EndpointKey],
}

/// Why a request gets no place. The messages are for clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("no engine is available")]
    NoInstances,
    #[error("no engine serves this model")]
    UnknownModel,
    #[error("several models are served, so the request must name one in \"model\"")]
    ModelRequired,
    #[error("the model cannot be served now: its readiness is {}", .0.name())]
    NotRunnable(Readiness),
    /// The request can [wake](super::Scheduler::wake) it.
    #[error("the model has no engine running")]
    Asleep,
    #[error("the queue is full")]
    QueueFull { retry_after: Duration },
    #[error("no engine would have room before the wait in the queue ran out")]
    WouldTimeOut { retry_after: Duration },
    #[error("the pinned {role} instance {why}")]
    BadPin {
        role: Role,
        why: &'static str,
        /// Whether the same request may work later.
        transient: bool,
    },
    #[error("no available engine can serve this kind of request")]
    Unsuitable,
}
