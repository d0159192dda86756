//! Cuts a large fleet down to the endpoints that are worth scoring for one request.
//!
//! Those are the ones that hold more of its prompt than most, the one that it or its session is with,
//! those where room has just opened, and a few more in turn. The best of a few is almost as idle as the
//! best of all, and the cost no longer grows with the fleet.

use std::cell::Cell;

use smallvec::SmallVec;

use super::{
    candidates::{Candidate, Candidates, DecodeGroup, ServedModel},
    selection::Selection,
};
use crate::{
    fleet::EndpointKey,
    schedule::{demand::Shape, settings::Split},
};

/// A list of up to this many is scored whole.
pub const LONGEST_WHOLE_LIST: usize = 32;
/// Half of them are P and half are D, if the model has pairs.
const TAKEN_IN_TURN: usize = 24;
/// Of those with the longest match, and again of those with a lesser one.
const MOST_HOLDERS: usize = 6;

impl Selection<'_> {
    /// The model with short lists of candidates, if any is long and the request may go anywhere.
    pub fn shortlist(&self, waits_for: Option<EndpointKey>) -> Option<ServedModel> {
        let (Self { state, demand, .. }, model) = (self, self.model);
        let roles = [&model.prefills, &model.decodes, &model.hybrids];
        let is_large = roles
            .iter()
            .any(|role| role.list.len() > LONGEST_WHOLE_LIST);
        let is_free = demand.pins.is_empty() && demand.failed_handoffs.is_empty();
        if !is_large || !is_free || state.settings.policy.rules().takes_turns {
            return None;
        }
        let homes = self
            .session
            .iter()
            .flat_map(|home| [home.prefilled, home.answered]);
        let own = homes.chain(waits_for).map(EndpointKey::slot);
        let favoured = SmallVec::<[_; 16]>::from_iter(own.chain(state.openings.latest()));
        let cut = |all: &Candidates| self.cut(all, &favoured);

        let mut short = model.clone();
        if demand.shape == Shape::Any {
            (short.main, short.whole) = (cut(&model.main), cut(&model.whole));
            for (DecodeGroup { decodes, .. }, all) in short.groups.iter_mut().zip(&model.groups) {
                *decodes = cut(&all.decodes);
            }
            if state.settings.prefill_decode_split != Split::Always {
                short.unsplit = cut(&model.unsplit);
            }
        } else {
            [short.prefills, short.decodes, short.hybrids] = roles.map(cut);
        }
        Some(short)
    }

    fn cut(&self, all: &Candidates, favoured: &[usize]) -> Candidates {
        let count = all.list.len();
        let start = all.turn.get() % count.max(1);
        if count <= LONGEST_WHOLE_LIST {
            // The turn that is taken is the copy's.
            let copy = all.clone();
            all.turn.set(start + 1);
            return copy;
        }
        let in_turn = TAKEN_IN_TURN / if self.model.offer.hands_off { 2 } else { 1 };
        all.turn.set(start + in_turn);
        let (before, after) = all.list.split_at(start);
        let in_order = after.iter().chain(before).copied();
        let held = |one: &Candidate| self.matches.at(one.key.slot());
        let mut short = SmallVec::<[_; 48]>::from_iter(in_order.clone().take(in_turn));

        let usual = short.iter().map(held).min().unwrap_or(0);
        if self.matches.longest > usual {
            let mut places = [MOST_HOLDERS; 2];
            for one in in_order.skip(in_turn).filter(|one| held(one) > usual) {
                let left = &mut places[usize::from(held(&one) >= self.matches.longest)];
                short.extend((*left > 0).then_some(one));
                *left = left.saturating_sub(1);
            }
        }
        for one in favoured.iter().filter_map(|&slot| all.at_slot(slot)) {
            if short.iter().all(|listed| listed.key != one.key) {
                short.push(one);
            }
        }
        Candidates {
            list: short[..].into(),
            by_slot: None,
            turn: Cell::new(0),
        }
    }
}
