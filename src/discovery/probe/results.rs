//! What a server's answers add up to. Protocols are never found by trial: a hand-off in the wrong
//! dialect can crash an engine.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::{event_sources, metrics::EngineMetrics, targets::Hints};
use crate::{
    fleet::{EngineFacts, EventPorts, ModelCard, Role},
    protocol::{DEFAULT_BOOTSTRAP_PORT, Engine, Protocol},
};

const MAX_MODELS: usize = 4096;
/// In a warning.
const MODELS_NAMED: usize = 8;

/// The latest good answer of each route. A failed request leaves its part as it was.
#[derive(Debug, Default)]
pub struct ProbeResults {
    owner: Engine,
    pub models: Vec<ModelCard>,
    pub metrics: EngineMetrics,
    pub server_info: Option<ServerInfo>,
    /// From SGLang's `/model_info`, which follows a role switch. `/server_info` does not.
    pub current_mode: Option<String>,
    /// From vLLM's `/kv_event_sources`.
    pub event_ports: BTreeMap<u32, EventPorts>,
    engine_ids: BTreeMap<u32, Arc<str>>,
}

/// SGLang's `/server_info`.
#[derive(Debug, Deserialize)]
pub struct ServerInfo {
    disaggregation_mode: Option<String>,
    disaggregation_bootstrap_port: Option<u16>,
    enable_pd_role_switch: Option<bool>,
    dp_size: Option<u32>,
    attn_dp_size: Option<u32>,
    #[serde(default)]
    kv_events: serde_json::Value,
    enable_session_radix_cache: Option<bool>,
}

impl ProbeResults {
    /// Reads `/v1/models`. Unless `replace_cards`, a known model keeps its card: vLLM stamps each answer
    /// with the time, which would look like a change to the fleet.
    pub fn read_models(&mut self, body: &[u8], replace_cards: bool) -> Result<(), &'static str> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            data: Vec<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct Card {
            id: Arc<str>,
            owned_by: Option<String>,
            parent: Option<Arc<str>>,
            #[serde(default)]
            root: serde_json::Value,
            max_model_len: Option<serde_json::Value>,
        }

        let list: List<'_> =
            serde_json::from_slice(body).map_err(|_| "its answer is not a list of models")?;
        let mut owner = Engine::Unknown;
        let mut models = BTreeMap::new();
        for json in list.data.iter().take(MAX_MODELS).map(|raw| raw.get()) {
            let Ok(Card {
                id,
                owned_by,
                parent,
                root,
                max_model_len,
            }) = serde_json::from_str(json)
            else {
                continue;
            };
            if owner == Engine::Unknown {
                owner = Engine::from_owner(&owned_by.unwrap_or_default());
            }
            let known = self
                .models
                .binary_search_by(|card| card.id.cmp(&id))
                .ok()
                .filter(|&at| !replace_cards && self.models[at].root.as_deref() == root.as_str());
            let card = known.map_or_else(
                || ModelCard {
                    id: id.clone(),
                    root: root.as_str().map(Arc::from),
                    parent: parent.filter(|parent| *parent != id),
                    context_length: max_model_len
                        .and_then(|length| length.as_u64()?.try_into().ok()),
                    json: json.into(),
                },
                |at| self.models[at].clone(),
            );
            models.insert(id, card);
        }
        if models.is_empty() {
            return Err("it lists none");
        }
        (self.owner, self.models) = (owner, models.into_values().collect());
        Ok(())
    }

    /// Reads Mooncake's `/query`.
    pub fn read_engine_ids(&mut self, body: &[u8]) {
        #[derive(Deserialize)]
        struct Rank {
            engine_id: Arc<str>,
        }

        // It is empty until the workers have registered.
        if let Ok(ranks) = serde_json::from_slice::<BTreeMap<u32, Rank>>(body)
            && !ranks.is_empty()
        {
            self.engine_ids = (0..)
                .zip(ranks.into_values().map(|rank| rank.engine_id))
                .collect();
        }
    }

    pub fn engine(&self, hints: &Hints) -> Engine {
        match self.owner {
            Engine::Unknown => hints.protocol.map(Protocol::engine).unwrap_or_default(),
            known => known,
        }
    }

    /// Reading TensorRT-LLM's `/metrics` drains a queue, so a server that might be one is spared.
    pub fn may_scrape(&self, hints: &Hints) -> bool {
        let is_identified = !self.models.is_empty() || hints.protocol.is_some();
        is_identified && self.owner != Engine::Trtllm && hints.protocol != Some(Protocol::Trtllm)
    }

    /// Where to ask for Mooncake's engine ids. The default port is tried only on good grounds,
    /// since anything at all may listen there.
    pub fn mooncake_port(&self, role: Role, hints: &Hints) -> Option<u16> {
        let may_be = hints.protocol.is_none()
            && matches!(self.owner, Engine::Vllm | Engine::Unknown)
            && !self.metrics.has_nixl;
        let is = hints.protocol == Some(Protocol::VllmMooncake);
        match hints.bootstrap_port {
            _ if !may_prefill(role, hints) || hints.shares_bootstrap_port => None,
            Some(port) => (is || may_be).then_some(port),
            None => (is || (may_be && self.metrics.is_vllm)).then_some(DEFAULT_BOOTSTRAP_PORT),
        }
    }

    pub fn facts(&self, role: Role, hints: &Hints) -> EngineFacts {
        let mooncake_port = self
            .mooncake_port(role, hints)
            .filter(|_| !self.engine_ids.is_empty());
        let engine_ids = if mooncake_port.is_some() {
            self.engine_ids.clone()
        } else {
            BTreeMap::new()
        };
        let detected = self.detect(hints, mooncake_port.is_some());
        let hands_off = matches!(role, Role::Prefill | Role::Decode);
        let protocol = hands_off.then(|| hints.protocol.or(detected).unwrap_or(Protocol::VllmNixl));

        let info = self.server_info.as_ref();
        let bootstrap_port = match protocol.filter(|_| may_prefill(role, hints)) {
            Some(Protocol::Sglang) => info
                .and_then(|info| info.disaggregation_bootstrap_port)
                .or(Some(DEFAULT_BOOTSTRAP_PORT)),
            Some(Protocol::VllmMooncake) => Some(DEFAULT_BOOTSTRAP_PORT),
            _ => None,
        };
        let ranks = match info {
            Some(info) => info
                .dp_size
                .unwrap_or(1)
                .saturating_mul(info.attn_dp_size.unwrap_or(1)),
            None if self.metrics.is_vllm => self.metrics.rank_count().max(engine_ids.len() as u32),
            None => engine_ids.len() as u32,
        };
        let first_id = engine_ids
            .values()
            .next()
            .map(|id| XxHash3_64::oneshot(id.as_bytes()));

        let mode = (self.current_mode.as_ref())
            .or(info.and_then(|info| info.disaggregation_mode.as_ref()));
        let reported_role = mode.and_then(|mode| mode.parse().ok());

        let mut facts = EngineFacts {
            engine: self.engine(hints),
            models: self.models.clone(),
            protocol,
            bootstrap_port,
            ranks: (ranks > 1).then_some(ranks),
            engine_ids,
            event_ports: info.map_or_else(|| self.event_ports.clone(), ServerInfo::event_ports),
            reported_role: reported_role.filter(|_| hints.is_movable),
            boot_mark: self.metrics.started_at.map(f64::to_bits).or(first_id),
            warning: None,
        };
        let warnings = [
            unlisted_models(&facts, hints),
            protocol.and_then(|protocol| self.protocol_warning(protocol, detected, hints)),
            info.and_then(|info| info.contradiction(role, hints)),
            (may_prefill(role, hints)
                && protocol == Some(Protocol::VllmMooncake)
                && facts.engine_ids.is_empty())
            .then(|| no_engine_ids(hints)),
        ];
        facts.warning = warnings
            .into_iter()
            .flatten()
            .reduce(|all, next| format!("{all}; {next}"));
        facts
    }

    fn detect(&self, hints: &Hints, answers_query: bool) -> Option<Protocol> {
        // A D shows no sign of Mooncake or of the layerwise connector, so it follows its Ps.
        // Those that speak NIXL do not count if its metrics rule that out.
        let mut prefill_protocols = hints.prefill_protocols.clone();
        if self.metrics.is_vllm {
            prefill_protocols.remove(&Protocol::VllmNixl);
        }
        match self.owner {
            Engine::Sglang => Some(Protocol::Sglang),
            Engine::Trtllm => Some(Protocol::Trtllm),
            Engine::LlamaCpp => None,
            _ if self.metrics.has_nixl => Some(Protocol::VllmNixl),
            _ if answers_query => Some(Protocol::VllmMooncake),
            _ => prefill_protocols
                .pop_first()
                .filter(|&only| prefill_protocols.is_empty() && only != Protocol::VllmNixl),
        }
    }

    fn protocol_warning(
        &self,
        protocol: Protocol,
        detected: Option<Protocol>,
        hints: &Hints,
    ) -> Option<String> {
        match (hints.protocol, detected) {
            _ if self.owner == Engine::LlamaCpp => {
                Some("llama.cpp cannot hand KV over: register it as a hybrid".to_owned())
            }
            (None, None) if self.metrics.is_vllm => Some(format!(
                "assuming {protocol}, though the engine has no NIXL metrics: check its --kv-transfer-config, or set its protocol"
            )),
            (None, None) => Some(format!(
                "assuming {protocol}, since the engine does not say how it hands KV over: set its protocol"
            )),
            (Some(_), Some(seen))
                if seen != protocol && (seen.engine() != Engine::Vllm || self.metrics.has_nixl) =>
            {
                Some(format!(
                    "its protocol is set to {protocol}, but the engine looks like {seen}"
                ))
            }
            _ => None,
        }
    }
}

fn may_prefill(role: Role, hints: &Hints) -> bool {
    role == Role::Prefill || hints.is_movable
}

/// Most often a name is mistyped, and vLLM then answers 404. Other engines answer under any name.
fn unlisted_models(facts: &EngineFacts, hints: &Hints) -> Option<String> {
    let unlisted = Vec::from_iter(
        hints
            .models
            .iter()
            .filter(|model| facts.lacks(model))
            .take(MODELS_NAMED),
    );
    let listed = facts.models.iter().map(|card| &card.id).take(MODELS_NAMED);
    let more = if facts.models.len() > MODELS_NAMED {
        " and more"
    } else {
        ""
    };
    (!unlisted.is_empty()).then(|| {
        format!(
            "it is configured with {unlisted:?}, but the engine lists only {:?}{more}: correct the instance's model, or the engine's --served-model-name",
            Vec::from_iter(listed)
        )
})
}

fn no_engine_ids(hints: &Hints) -> String {
    if hints.shares_bootstrap_port {
        return format!(
            "several prefill servers on its host cannot all own port {DEFAULT_BOOTSTRAP_PORT}: give each its bootstrap_port"
        );
    }
    let port = hints.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT);
    format!(
        "no Mooncake bootstrap server answers on port {port}: set bootstrap_port to the engine's VLLM_MOONCAKE_BOOTSTRAP_PORT"
    )
}

impl ServerInfo {
    fn event_ports(&self) -> BTreeMap<u32, EventPorts> {
        match self.enable_session_radix_cache {
            // Each stamp would open a session that nobody closes.
            Some(true) => BTreeMap::new(),
            _ => event_sources::of_sglang(&self.kv_events),
        }
    }

    fn contradiction(&self, role: Role, hints: &Hints) -> Option<String> {
        let mode = self.disaggregation_mode.as_deref()?;
        if hints.is_movable && mode != "null" {
            return (self.enable_pd_role_switch == Some(false)).then(|| {
                "it is movable, but SGLang runs without --enable-pd-role-switch".to_owned()
            });
        }
        let expected = match role {
            Role::Prefill | Role::Decode => role.name(),
            Role::Hybrid | Role::Encode => "null",
        };
        (mode != expected).then(|| {
            format!("its role is {role}, but SGLang runs with --disaggregation-mode {mode:?}: change one of them")
        })
    }
}

#[cfg(test)]
mod tests;
