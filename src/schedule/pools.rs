//! The scheduler's side of pools: the models that can be woken, and the size of each role.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    demand::Refusal,
    order::BaseModelId,
    scheduler::Scheduler,
    sizing::{Size, traffic::Traffic},
};
use crate::fleet::Role;

/// What one replica has been offered since its last report, by base model.
pub type TrafficReport = Vec<(BaseModelId, Traffic)>;

/// A request's place among those that wait for a model to wake. It keeps the model's pools in use.
#[must_use = "dropping it stops waiting"]
pub struct Sleeper {
    scheduler: Scheduler,
    model: Arc<str>,
}

impl Sleeper {
    /// Whether a pool has yet to start an engine that the model lacks.
    pub fn must_wait(&self) -> bool {
        (self.scheduler.0).read(|state, _| state.models.is_waking(&self.model))
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.scheduler.note_use(&self.model);
        (self.scheduler.0).change(|state, _| state.sleepers.leave(&self.model));
    }
}

impl Scheduler {
    /// Each pool's model, with the roles in which a pool is able to launch an engine.
    pub fn declare_pools(&self, models: BTreeMap<Arc<str>, BTreeSet<Role>>) {
        self.0.change(|state, _| {
            // Another replica's traffic counts only for models that sizing knows.
            for model in models.keys() {
                state.sizing.model(state.base_model(model), state.time.now);
            }
            state.declare_pools(models);
        });
    }

    pub fn set_startup(&self, model: &str, role: Role, startup: Duration) {
        self.0.change(|state, _| {
            let sizing = state.sizing.model(state.base_model(model), state.time.now);
            sizing.startup[role as usize] = startup.as_secs_f64();
        });
    }

    /// Keeps the model's pools from falling idle, or wakes them.
    pub(super) fn note_use(&self, model: &str) {
        self.0.change(|state, _| {
            let (id, now) = (state.base_model(model), state.time.now);
            state.sizing.model(id, now).last_used = Some(now);
        });
    }

    pub fn wake(&self, model: &Arc<str>) -> Result<Sleeper, Refusal> {
        self.0.change(|state, queue| {
            let retry_after = queue.config.max_wait;
            match state.sleepers.admit(model, queue.config.max_requests) {
                true => Ok(()),
                false => Err(Refusal::QueueFull { retry_after }),
            }
        })?;
        Ok(Sleeper {
            scheduler: self.clone(),
            model: model.clone(),
        })
    }

    /// For each of [`Role::ALL`]. An adapter has the sizes of its base model.
    pub fn sizes(&self, model: &str) -> [Size; Role::ALL.len()] {
        self.0.read(|state, _| {
            let sizing = state.sizing.models.get(&state.base_model(model));
            Role::ALL.map(|role| sizing.map_or(Size::UNKNOWN, |sizing| sizing.size(role)))
        })
    }

    pub fn take_traffic_report(&self) -> TrafficReport {
        self.0.change(|state, _| {
            let mut report = state.sizing.take_unreported();
            let waiting = state.sleepers.by_model();
            report.extend(waiting.map(|(model, _)| (state.base_model(model), Traffic::default())));
            report
        })
    }

    pub fn add_peer_traffic(&self, report: TrafficReport) {
        self.0.change(|state, _| {
            for (id, traffic) in report {
                if traffic.is_sound() && state.sizing.models.contains_key(&id) {
                    state.sizing.offer_from_peer(id, traffic, state.time.now);
                }
            }
        });
    }
}
