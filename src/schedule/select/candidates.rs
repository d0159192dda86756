//! One model's active endpoints, sorted into lists of candidates once per change of the fleet.

use std::{cell::Cell, sync::Arc};

use crate::{
    fleet::{EndpointKey, ModelReadiness, Pairing, Role, Target},
    protocol::{BillingHeader, Protocol},
    schedule::{
        demand::ModelOffer,
        load::{endpoint::base_model_of, speed::PrefillSpeed},
        order::BaseModelId,
        prompt::TokenRates,
        settings::Split,
    },
};

/// An endpoint that could take a leg.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub key: EndpointKey,
    /// The group whose D it hands off to. Without one, it serves alone.
    pub group: Option<usize>,
}

/// Endpoints that compete for the same requests.
#[derive(Clone, Debug, Default)]
pub struct Candidates {
    /// Shared between the models that have the same endpoints, as adapters do.
    pub list: Arc<[Candidate]>,
    /// The same, sorted. A shortlist has no need of it.
    pub by_slot: Option<Arc<[Candidate]>>,
    /// Where the next search starts, which gives round-robin its turn and spreads ties.
    pub turn: Cell<usize>,
}

impl Candidates {
    fn of<'a>(targets: impl Iterator<Item = &'a Target>) -> Self {
        let alone = |&Target { key, .. }: &Target| Candidate { key, group: None };
        Self::new(targets.map(alone).collect())
    }

    fn new(mut list: Vec<Candidate>) -> Self {
        let in_order = list[..].into();
        list.sort_by_key(|one| one.key.slot());
        Self {
            list: in_order,
            by_slot: Some(list.into()),
            turn: Cell::new(0),
        }
    }

    pub fn at_slot(&self, slot: usize) -> Option<Candidate> {
        let sorted = self.by_slot.as_ref()?;
        let at = sorted.binary_search_by_key(&slot, |one| one.key.slot());
        Some(sorted[at.ok()?])
    }
}

/// The D side of the pairs that share a [`Pairing`].
#[derive(Clone, Debug)]
pub struct DecodeGroup {
    pub protocol: Protocol,
    pub decodes: Candidates,
}

#[derive(Clone, Debug)]
pub struct ServedModel {
    pub offer: ModelOffer,
    pub base_model: BaseModelId,
    pub token_rates: TokenRates,
    /// The typical speed of its endpoints.
    pub prefill_speed: PrefillSpeed,
    pub readiness: ModelReadiness,
    pub groups: Vec<DecodeGroup>,
    /// Where an ordinary request starts: hybrids and each P that has a D.
    pub main: Candidates,
    /// Hybrids and each D that can serve alone.
    pub unsplit: Candidates,
    /// Under `elastic`, each P and D of a pair that can also serve alone.
    pub whole: Candidates,
    pub encoders: Candidates,
    pub prefills: Candidates,
    pub decodes: Candidates,
    pub hybrids: Candidates,
}

impl ServedModel {
    pub fn new(name: &Arc<str>, active: &[&Target], split: Split) -> Self {
        let readiness = ModelReadiness::of(active, split != Split::Always);
        let in_role = |role| active.iter().copied().filter(move |t| t.role == role);
        let partners =
            |pairing| in_role(Role::Decode).filter(move |d| d.pairing() == Some(pairing));

        let mut pairings: Vec<Pairing> = Vec::new();
        for pairing in in_role(Role::Prefill).filter_map(Target::pairing) {
            if !pairings.contains(&pairing) && partners(pairing).next().is_some() {
                pairings.push(pairing);
            }
        }
        let group_of = |target: &Target| {
            let mut known = pairings.iter();
            known.position(|&pairing| target.pairing() == Some(pairing))
        };
        let groups = pairings.iter().map(|&pairing| DecodeGroup {
            protocol: pairing.protocol,
            decodes: Candidates::of(partners(pairing)),
        });

        let mut main = Vec::new();
        for prefill in in_role(Role::Prefill) {
            let (key, group) = (prefill.key, group_of(prefill));
            main.extend(group.map(|_| Candidate { key, group }));
        }
        let serving_alone = |role| in_role(role).filter(|target| target.serves_alone());
        let unpaired = serving_alone(Role::Decode)
            .filter(|decode| split != Split::Always && group_of(decode).is_none());
        let alone = Candidates::of(in_role(Role::Hybrid).chain(unpaired));
        main.extend(alone.list.iter());
        let main = match main.is_empty() {
            true => Candidates::of(serving_alone(Role::Prefill)),
            false => Candidates::new(main),
        };

        let is_spare = |target: &&Target| split == Split::Elastic && group_of(target).is_some();
        let whole = serving_alone(Role::Decode).chain(serving_alone(Role::Prefill));
        let whole = Candidates::of(whole.filter(is_spare));

        Self {
            offer: ModelOffer {
                name: name.clone(),
                hands_off: !pairings.is_empty(),
                has_encoder: readiness.roles.encode > 0,
                billing_header: BillingHeader::on(active.iter().map(|target| target.dialect())),
            },
            base_model: active.first().map_or(0, |target| base_model_of(target)),
            token_rates: TokenRates::default(),
            prefill_speed: PrefillSpeed::default(),
            readiness,
            groups: groups.collect(),
            main,
            unsplit: Candidates::of(in_role(Role::Hybrid).chain(serving_alone(Role::Decode))),
            whole,
            encoders: Candidates::of(in_role(Role::Encode)),
            prefills: Candidates::of(in_role(Role::Prefill)),
            decodes: Candidates::of(in_role(Role::Decode)),
            hybrids: Candidates::of(in_role(Role::Hybrid)),
        }
    }

    pub fn carry_on_from(&mut self, old: &Self) {
        (self.token_rates, self.prefill_speed) = (old.token_rates, old.prefill_speed);
        for (turn, old) in self.turns().zip(old.turns()) {
            turn.set(old.get());
        }
    }

    pub fn turns(&self) -> impl Iterator<Item = &Cell<usize>> {
        let by_role = [&self.encoders, &self.prefills, &self.decodes, &self.hybrids];
        [&self.main, &self.unsplit, &self.whole]
            .into_iter()
            .chain(by_role)
            .chain(self.groups.iter().map(|group| &group.decodes))
            .map(|candidates| &candidates.turn)
    }
}
