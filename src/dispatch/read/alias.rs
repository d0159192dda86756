//! Finds the real model for a request that names an alias.

use std::sync::Arc;

use super::model::is_sglang_adapter;
use crate::{
    dispatch::{failure::Failure, state::DispatchState},
    protocol::Sequence,
    schedule::{Alias, Scheduler},
    tenant::Tenant,
    wire::Json,
};

/// An alias, and what decides between its models for one request.
#[derive(Clone)]
pub struct AliasUse {
    pub alias: Arc<Alias>,
    pub conversation: u64,
}

impl AliasUse {
    /// An alias that the tenant may not use is treated like a model that does not exist.
    pub fn of(
        scheduler: &Scheduler,
        tenant: &Tenant,
        sequence: &Sequence,
        session: Option<u64>,
    ) -> Option<Self> {
        let asked = sequence.named_model()?;
        let alias = scheduler.alias(&asked)?;
        // A pattern could also match SGLang's `base:adapter`.
        let meant = sequence.model(|adapter, base| is_sglang_adapter(scheduler, adapter, base))?;
        (meant == asked && tenant.terms.may_use_alias(&alias, &asked)).then(|| Self {
            alias,
            conversation: session
                .or_else(|| sequence.conversation(tenant.scope))
                .unwrap_or_else(rand::random),
        })
    }

    /// A follow-up stays with the model of its stored response, which no other engine has.
    pub async fn target(
        &self,
        state: &DispatchState,
        tenant: &Tenant,
        sequence: &Sequence,
    ) -> Result<Arc<str>, Failure> {
        let scheduler = &state.scheduler;
        if let Some(previous) = sequence.get("previous_response_id").and_then(Json::as_str)
            && sequence.route().takes_input_items()
            && let Ok((_, holder)) = state.stored.holder(&previous, tenant, scheduler).await
        {
            return Ok(holder.model);
        }
        Ok(scheduler.alias_target(&self.alias, self.conversation)?)
    }
}
