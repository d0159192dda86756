//! Changes made through the admin API. One at a time, each is checked, saved and only then applied.

use std::{collections::BTreeSet, panic, path::PathBuf, sync::Arc, time::Duration};

use serde_json::{Map, Value};
use tokio::sync::{Mutex, OwnedMutexGuard, broadcast, watch};

use super::{
    motor::{MotorError, MotorEvent},
    overrides::{InvalidOverride, Overrides, Registration},
    state_file::{StateFile, StateFileError},
};
use crate::{
    fleet::{Instance, InstanceId, InstanceSpec, OwnedElsewhere, Registered, Registry, Source},
    schedule::{Scheduler, Settings, SettingsError},
};

const MAX_INSTANCES: usize = 16_384;
const MAX_UNSENT_DEADLINES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("there is no instance {0:?}")]
    Unknown(String),
    #[error("instance {0:?} is draining")]
    Draining(String),
    #[error("{0}: change it there, or pause it here")]
    Owned(#[from] OwnedElsewhere),
    #[error(transparent)]
    Invalid(#[from] InvalidOverride),
    #[error("the API holds at most {MAX_INSTANCES} instances")]
    Full,
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Motor(#[from] MotorError),
    #[error("nothing was changed: {0}")]
    NotSaved(#[from] StateFileError),
    #[error("Baton is shutting down")]
    ShuttingDown,
}

#[derive(Clone)]
pub struct Registrations {
    pub(super) scheduler: Scheduler,
    overrides: watch::Sender<Arc<Overrides>>,
    /// The drains with a deadline that were asked of this replica.
    drain_deadlines: broadcast::Sender<(InstanceId, Duration)>,
    /// Whoever holds this lock may change the overrides.
    file: Arc<Mutex<Option<StateFile>>>,
}

/// A change in the making. Dropping it changes nothing.
pub(super) struct Draft {
    pub overrides: Overrides,
    file: OwnedMutexGuard<Option<StateFile>>,
}

impl Registrations {
    /// Applies what the state file holds.
    pub fn open(scheduler: Scheduler, state_file: Option<PathBuf>) -> Result<Self, StateFileError> {
        let file = state_file.map(StateFile::new);
        let mut overrides = Overrides::default();
        if let Some(file) = &file {
            overrides = file.load_or_create()?;
            // Otherwise undoing an edit of the file would bring back weights that it had replaced.
            let (in_file, saved) = (&scheduler.aliases().configured, overrides.aliases.len());
            (overrides.aliases).retain(|name, it| it.applies_to(in_file.get(name)));
            if overrides.aliases.len() < saved {
                file.save(&overrides)?;
            }
            scheduler.update(|registry, _| overrides.displace_configured(registry));
            overrides.apply_since(&Overrides::default(), &scheduler);
            tracing::info!(
                instances = overrides.instances.len(),
                paused = overrides.paused.len(),
                settings = ?Vec::from_iter(overrides.settings.keys()),
                "applied the state file"
            );
        }
        Ok(Self {
            scheduler,
            overrides: watch::Sender::new(Arc::new(overrides)),
            drain_deadlines: broadcast::Sender::new(MAX_UNSENT_DEADLINES),
            file: Arc::new(Mutex::new(file)),
        })
    }

    /// Waits for a save that is under way. Later changes are refused, as they would be lost.
    pub async fn give_up_state_file(&self) {
        if let Some(file) = &mut *self.file.lock().await {
            file.is_given_up = true;
        }
    }

    pub fn overrides(&self) -> Arc<Overrides> {
        self.overrides.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Overrides>> {
        self.overrides.subscribe()
    }

    #[cfg(feature = "redis")]
    pub fn drain_deadlines(&self) -> broadcast::Receiver<(InstanceId, Duration)> {
        self.drain_deadlines.subscribe()
    }

    /// Another source's instance may be restated, which changes nothing, but not altered.
    pub async fn put(&self, spec: InstanceSpec) -> Result<Registered, RegistrationError> {
        let mut draft = self.draft().await;
        let id = spec.id.clone();
        let owner = self.scheduler.read(|registry| {
            let known = registry.instance(&id).filter(|known| !known.is_draining());
            known.map(|known| (known.source(), restates(&spec, known, registry)))
        });
        match owner {
            None | Some((Source::Api, _)) => {}
            Some((_, true)) => return Ok(Registered::Unchanged),
            Some((owner, false)) => return Err(OwnedElsewhere { id, owner }.into()),
        }
        let registration = Registration {
            spec: spec.clone(),
            motor: None,
        };
        draft.overrides.instances.insert(id, registration);
        let registered = self.commit(draft, |scheduler| {
            scheduler.update(|registry, _| registry.register(spec, Source::Api))
        });
        Ok(registered.await??)
    }

    /// Drains an instance. One from the configuration returns when that is next loaded.
    /// What still runs on it after the time `within` is moved elsewhere.
    pub async fn remove(
        &self,
        id: &str,
        within: Option<Duration>,
    ) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        let (id, source, is_draining) = self.find(id)?;
        let would_return = matches!(
            source,
            Source::Dns | Source::Kubernetes | Source::Slurm | Source::Pool
        );
        if would_return && !is_draining {
            return Err(OwnedElsewhere { id, owner: source }.into());
        }
        draft.overrides.forget(&id);
        let deadlines = self.drain_deadlines.clone();
        self.commit(draft, move |scheduler| {
            scheduler.update(|registry, _| registry.remove(&id));
            if let Some(within) = within {
                scheduler.update(|registry, now| registry.remove_within(&id, within, now));
                deadlines.send((id, within)).ok();
            }
        })
        .await
    }

    pub async fn set_paused(&self, id: &str, paused: bool) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        let (id, _, is_draining) = self.find(id)?;
        if is_draining {
            return Err(RegistrationError::Draining(id.to_string()));
        }
        if paused {
            draft.overrides.paused.insert(id.clone());
        } else {
            draft.overrides.paused.remove(&id);
        }
        self.commit(draft, move |scheduler| {
            scheduler.update(|registry, now| {
                registry.set_paused(&id, paused);
                if !paused {
                    registry.forget_failed_switch(&id, now);
                }
            });
        })
        .await
    }

    pub async fn patch_settings(
        &self,
        patch: &Map<String, Value>,
    ) -> Result<Settings, RegistrationError> {
        let mut draft = self.draft().await;
        self.scheduler.settings().patched(patch)?;
        draft.overrides.settings.extend(patch.clone());
        let patch = patch.clone();
        let patched = self.commit(draft, move |scheduler| scheduler.patch_settings(&patch));
        Ok(patched.await??)
    }

    pub async fn apply_motor_event(&self, event: MotorEvent) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        event.apply(&mut draft.overrides)?;
        self.commit_difference(draft).await
    }

    /// Makes any change to the overrides, such as one that another replica has made.
    pub async fn amend(
        &self,
        change: impl FnOnce(&mut Overrides),
    ) -> Result<(), RegistrationError> {
        let mut draft = self.draft().await;
        change(&mut draft.overrides);
        self.commit_difference(draft).await
    }

    /// For ever: pauses an instance that is discovered after its pause was recorded, and forgets
    /// the pause of one that has gone, so that a successor with its id starts afresh.
    pub async fn keep_pauses(self) {
        let mut changes = self.scheduler.changes();
        let mut pauses = self.changes();
        let mut present = BTreeSet::new();
        loop {
            if !pauses.borrow_and_update().paused.is_empty() {
                present = self.review_pauses(&present).await;
            } else {
                present.clear();
            }
            tokio::select! {
                Ok(()) = changes.changed() => {}
                Ok(()) = pauses.changed() => {}
                else => return,
            }
        }
    }

    /// Takes and returns the paused ids that are registered.
    async fn review_pauses(&self, were_present: &BTreeSet<InstanceId>) -> BTreeSet<InstanceId> {
        let mut draft = self.draft().await;
        let mut present = draft.overrides.paused.clone();
        self.scheduler.update(|registry, _| {
            draft.overrides.apply_pauses(registry);
            present.retain(|id| registry.instance(id).is_some());
        });
        draft
            .overrides
            .paused
            .retain(|id| present.contains(id) || !were_present.contains(id));
        if let Err(error) = self.commit_difference(draft).await {
            tracing::warn!(%error, "cannot forget the pause of an instance that has gone");
        }
        present
    }

    fn find(&self, id: &str) -> Result<(InstanceId, Source, bool), RegistrationError> {
        let found = self.scheduler.read(|registry| {
            let known = registry.instance(id)?;
            Some((known.spec().id.clone(), known.source(), known.is_draining()))
        });
        found.ok_or_else(|| RegistrationError::Unknown(id.to_owned()))
    }

    pub(super) async fn draft(&self) -> Draft {
        let file = self.file.clone().lock_owned().await;
        Draft {
            overrides: Overrides::clone(&self.overrides()),
            file,
        }
    }

    pub(super) async fn commit_difference(&self, draft: Draft) -> Result<(), RegistrationError> {
        let old = self.overrides();
        if draft.overrides == *old {
            return Ok(());
        }
        draft.overrides.validate()?;
        let new = draft.overrides.clone();
        self.commit(draft, move |scheduler| new.apply_since(&old, scheduler))
            .await
    }

    /// Saves the draft, then runs `effect`. Both happen on a thread of their own, so a caller that
    /// leaves cannot part the file from the scheduler.
    async fn commit<R: Send + 'static>(
        &self,
        draft: Draft,
        effect: impl FnOnce(&Scheduler) -> R + Send + 'static,
    ) -> Result<R, RegistrationError> {
        if draft.overrides.instances.len() > MAX_INSTANCES {
            return Err(RegistrationError::Full);
        }
        let this = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let Draft { overrides, file } = draft;
            if overrides == *this.overrides() {
                return Ok(effect(&this.scheduler));
            }
            if let Some(file) = &*file {
                if file.is_given_up {
                    return Err(RegistrationError::ShuttingDown);
                }
                file.save(&overrides)?;
            }
            let outcome = effect(&this.scheduler);
            this.overrides.send_replace(Arc::new(overrides));
            Ok(outcome)
        });
        task.await
            .unwrap_or_else(|error| match error.try_into_panic() {
                Ok(payload) => panic::resume_unwind(payload),
                Err(_) => Err(RegistrationError::ShuttingDown),
            })
    }
}

/// Whether `spec` says only what holds for `known` already, be it configured or detected.
fn restates(spec: &InstanceSpec, known: &Instance, registry: &Registry) -> bool {
    let listed = known.spec();
    let models = BTreeSet::from_iter(&spec.models);
    let agrees = registry
        .endpoints_of(known)
        .map(|endpoint| endpoint.target())
        .all(|target| {
            (models.is_empty() || models.iter().copied().eq(&target.models))
                && (spec.protocol.is_none() || spec.protocol == target.protocol)
        });
    agrees
        && (spec.movable).is_none_or(|movable| movable == registry.is_movable(known))
        && (spec.role, &spec.endpoints, &spec.group, spec.hourly_price)
            == (
                listed.role,
                &listed.endpoints,
                &listed.group,
                listed.hourly_price,
            )
}
