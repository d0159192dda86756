//! The known models. A change of the fleet costs only as much as the models that it touches.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::candidates::ServedModel;
use crate::{
    fleet::{FleetReadiness, Registry, Role, State, Target},
    schedule::{demand::Refusal, settings::Split},
};

/// A model whose last instance has left is an outage for this long, and only then unknown.
const KNOWN_FOR_SECONDS: f64 = 3600.0;
const MAX_GONE_MODELS: usize = 65_536;

/// An endpoint as the models last saw it.
#[derive(Clone, Debug, PartialEq)]
struct Listing {
    target: Arc<Target>,
    is_active: bool,
}

#[derive(Debug, Default)]
struct KnownModel {
    /// Absent only during an update.
    served: Option<ServedModel>,
    /// The endpoints that list it, and those of them for which it is no adapter.
    listings: usize,
    base_listings: usize,
    /// A mix of hashes that is equal for models with the same active endpoints.
    active_set: u64,
    was_runnable: bool,
    gone_since: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Models {
    by_name: BTreeMap<Arc<str>, KnownModel>,
    /// By endpoint slot.
    listings: Vec<Option<Listing>>,
    base_models: BTreeSet<Arc<str>>,
    /// Oldest first.
    gone: VecDeque<(f64, Arc<str>)>,
    /// The models of pools, each with the roles in which an engine can be launched.
    pooled: BTreeMap<Arc<str>, BTreeSet<Role>>,
    split: Option<Split>,
    any_active: bool,
    first_turn: usize,
    hasher: RandomState,
    readiness: OnceCell<Arc<FleetReadiness>>,
}

impl Models {
    pub fn new(seed: u64) -> Self {
        Self {
            first_turn: seed as usize,
            ..Self::default()
        }
    }

    /// Returns whether that is a change, which the next update brings into effect.
    pub fn declare(&mut self, pooled: BTreeMap<Arc<str>, BTreeSet<Role>>) -> bool {
        if pooled == self.pooled {
            return false;
        }
        for (name, known) in &mut self.by_name {
            // A pool that was taken out of the configuration is no outage.
            known.was_runnable &= known.listings > 0 || !self.pooled.contains_key(name);
        }
        for name in pooled.keys() {
            self.by_name.entry(name.clone()).or_default();
        }
        (self.pooled, self.split) = (pooled, None);
        true
    }

    /// Whether the model is not ready, and a pool can launch an engine in a role that it lacks.
    pub fn is_waking(&self, name: &str) -> bool {
        let Some((roles, model)) = self.pooled.get(name).zip(self.get(name)) else {
            return false;
        };
        let active = model.readiness.roles;
        let is_lacking = |role: &Role| match role {
            Role::Prefill => active.prefill == 0,
            Role::Decode => active.decode == 0,
            Role::Hybrid => active.hybrid == 0,
            Role::Encode => false,
        };
        !model.readiness.ready && roles.iter().any(is_lacking)
    }

    pub fn update(&mut self, registry: &Registry, split: Split, now: f64) {
        let mut touched = self.follow_endpoints(registry);
        if self.split.replace(split) != Some(split) {
            for name in self.by_name.keys() {
                touched.entry(name.clone()).or_insert(true);
            }
        }
        let endpoints = registry
            .instances()
            .flat_map(|instance| registry.endpoints_of(instance));
        let active = Vec::from_iter(
            endpoints
                .filter(|one| one.state() == State::Active)
                .map(|one| &**one.target()),
        );
        self.any_active = !active.is_empty();

        let mut by_active_set: HashMap<u64, ServedModel> = HashMap::new();
        for (name, lost_an_endpoint) in touched {
            let Some(known) = self.by_name.get_mut(&name) else {
                continue;
            };
            let is_pooled = self.pooled.contains_key(&name);
            match known.base_listings > 0 || is_pooled {
                false => self.base_models.remove(&name),
                true => self.base_models.insert(name.clone()),
            };
            if known.listings > 0 || is_pooled {
                known.gone_since = None;
            } else if !(known.was_runnable && lost_an_endpoint) {
                // An engine that is still there has dropped it, as when an adapter is unloaded.
                self.by_name.remove(&name);
                continue;
            } else if known.gone_since.is_none() {
                known.gone_since = Some(now);
                self.gone.push_back((now, name.clone()));
            }
            let alike = by_active_set.entry(known.active_set).or_insert_with(|| {
                let serving = active.iter().copied().filter(|target| target.serves(&name));
                ServedModel::new(&name, &Vec::from_iter(serving), split)
            });
            let mut served = alike.clone();
            served.offer.name = name;
            match &known.served {
                Some(old) => served.carry_on_from(old),
                // Replicas that start together should not all begin with the same endpoint.
                None => served.turns().for_each(|turn| turn.set(self.first_turn)),
            }
            known.was_runnable |= served.readiness.runnable;
            known.served = Some(served);
        }
        self.forget_gone_models(now);
        self.readiness.take();
    }

    /// Returns the models of the endpoints that have changed, and whether each lost an endpoint.
    fn follow_endpoints(&mut self, registry: &Registry) -> BTreeMap<Arc<str>, bool> {
        let mut current = vec![None; self.listings.len()];
        for endpoint in registry.endpoints() {
            let slot = endpoint.key().slot();
            current.resize(current.len().max(slot + 1), None);
            current[slot] = Some(Listing {
                target: endpoint.target().clone(),
                is_active: endpoint.state() == State::Active,
            });
        }
        let mut previous = std::mem::take(&mut self.listings).into_iter();
        let mut touched = BTreeMap::new();
        for new in &current {
            let old = previous.next().flatten();
            if old == *new {
                continue;
            }
            let key = |listing: &Listing| listing.target.key;
            let has_left = old.as_ref().map(key) != new.as_ref().map(key);
            for (listing, sign) in old.iter().zip([-1]).chain(new.iter().zip([1])) {
                let hash = self.hasher.hash_one(listing.target.key) * u64::from(listing.is_active);
                for name in &listing.target.models {
                    let known = self.by_name.entry(name.clone()).or_default();
                    known.listings = known.listings.wrapping_add_signed(sign);
                    if listing.target.base_models.binary_search(name).is_ok() {
                        known.base_listings = known.base_listings.wrapping_add_signed(sign);
                    }
                    known.active_set ^= hash;
                    *touched.entry(name.clone()).or_default() |= has_left;
                }
            }
        }
        self.listings = current;
        touched
    }

    /// Whether an update would forget a model.
    pub fn has_one_to_forget(&self, now: f64) -> bool {
        self.gone.len() > MAX_GONE_MODELS
            || self
                .gone
                .front()
                .is_some_and(|(since, _)| now - since >= KNOWN_FOR_SECONDS)
    }

    fn forget_gone_models(&mut self, now: f64) {
        while self.has_one_to_forget(now)
            && let Some((since, name)) = self.gone.pop_front()
        {
            if self
                .by_name
                .get(&name)
                .is_some_and(|known| known.gone_since == Some(since))
            {
                self.by_name.remove(&name);
            }
        }
    }

    pub fn readiness(&self) -> &Arc<FleetReadiness> {
        self.readiness.get_or_init(|| {
            let served = self
                .by_name
                .values()
                .filter_map(|known| known.served.as_ref());
            let models = served.map(|model| {
                let (name, mut readiness) = (model.offer.name.clone(), model.readiness.clone());
                // Probes must keep the requests coming, since only a request wakes it.
                readiness.asleep = !readiness.runnable && self.is_waking(&name);
                readiness.runnable |= readiness.asleep;
                (name, readiness)
            });
            Arc::new(FleetReadiness::new(models.collect()))
        })
    }

    /// Whether an endpoint or a pool has the model now, as opposed to one that has left.
    pub fn is_listed(&self, name: &str) -> bool {
        (self.by_name.get(name)).is_some_and(|known| known.gone_since.is_none())
    }

    pub fn get(&self, name: &str) -> Option<&ServedModel> {
        self.by_name.get(name)?.served.as_ref()
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut ServedModel> {
        self.by_name.get_mut(name)?.served.as_mut()
    }

    /// The model that a request means. It need not name one if only one is served that is no adapter.
    pub fn known(&self, name: Option<&str>) -> Result<&ServedModel, Refusal> {
        let default = self.base_models.first().or(self
            .by_name
            .keys()
            .next()
            .filter(|_| self.by_name.len() == 1));
        match name {
            Some(name) => self.get(name).ok_or(Refusal::UnknownModel),
            None if self.base_models.len() > 1 => Err(Refusal::ModelRequired),
            None => default
                .and_then(|name| self.get(name))
                .ok_or(Refusal::ModelRequired),
        }
    }

    pub fn runnable(&self, name: Option<&str>) -> Result<&ServedModel, Refusal> {
        if !self.any_active && self.pooled.is_empty() {
            return Err(Refusal::NoInstances);
        }
        let model = self.known(name)?;
        match model.readiness.runnable {
            true => Ok(model),
            false if self.is_waking(&model.offer.name) => Err(Refusal::Asleep),
            false => Err(Refusal::NotRunnable(model.readiness.state)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::fleet::{Address, InstanceSpec, Probe, Readiness, Role, Source};

    #[derive(Default)]
    struct Fleet {
        registry: Registry,
        models: Models,
    }

    impl Fleet {
        fn add(&mut self, id: &str, models: &[&str]) {
            let address: Address = format!("{id}:8000").parse().unwrap();
            let spec = InstanceSpec {
                models: models.iter().map(|&model| model.into()).collect(),
                ..InstanceSpec::new(
                    id.parse().unwrap(),
                    Role::Hybrid,
                    vec![address.clone().into()],
                )
            };
            self.registry.register(spec, Source::Api).unwrap();
            self.registry
                .probed(id, &address, &Probe::Passed, Instant::now());
            self.update(0.0);
        }

        fn update(&mut self, now: f64) {
            self.models.update(&self.registry, Split::Always, now);
        }

        fn refusal(&self, model: &str) -> Option<Refusal> {
            self.models.runnable(Some(model)).err()
        }
    }

    #[test]
    fn a_change_builds_one_list_for_all_the_models_that_it_touches_alike_and_none_for_others() {
        let mut fleet = Fleet::default();
        let list = |fleet: &Fleet, model| fleet.models.get(model).unwrap().main.list.clone();
        fleet.add("h0", &["a", "b", "c"]);
        let before = list(&fleet, "c");

        fleet.add("h1", &["a", "b"]);

        assert_eq!((list(&fleet, "a").len(), before.len()), (2, 1));
        assert!(Arc::ptr_eq(&list(&fleet, "a"), &list(&fleet, "b")));
        assert!(Arc::ptr_eq(&list(&fleet, "c"), &before));
    }

    #[test]
    fn a_model_is_an_outage_for_an_hour_after_its_last_instance_left() {
        let mut fleet = Fleet::default();
        fleet.add("h0", &["gone"]);
        fleet.add("h1", &["stays"]);
        fleet.registry.remove("h0");

        for (now, refusal) in [
            (0.0, Refusal::NotRunnable(Readiness::Empty)),
            (3599.0, Refusal::NotRunnable(Readiness::Empty)),
            (3600.0, Refusal::UnknownModel),
        ] {
            fleet.update(now);
            assert_eq!(fleet.refusal("gone"), Some(refusal));
        }
    }

    #[test]
    fn a_model_that_a_running_engine_drops_is_unknown_at_once() {
        let mut fleet = Fleet::default();
        fleet.add("h0", &["base", "adapter"]);

        fleet.add("h0", &["base"]);

        assert_eq!(fleet.refusal("adapter"), Some(Refusal::UnknownModel));
    }
}
