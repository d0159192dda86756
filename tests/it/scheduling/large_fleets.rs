//! A fleet too large to score whole for each request still finds what matters.

use std::collections::BTreeSet;

use baton::internals::schedule::Admission;
use serde_json::json;

use super::rig::{Placed, Rig, granted, text};

const PREFILLS: usize = 200;
const DECODES: usize = 100;

fn large() -> Rig {
    let prefills = (0..PREFILLS).map(|number| format!("p{number} "));
    let decodes = (0..DECODES).map(|number| format!("d{number} "));
    Rig::new(&String::from_iter(prefills.chain(decodes)))
}

#[test]
fn each_conversation_finds_its_cache_behind_a_prefix_that_every_endpoint_has() {
    let rig = large();
    let opening = |number| text(u64::MAX, 500) + &text(number, 4000);
    let homes = Vec::from_iter((0..600).map(|number| rig.serve(&opening(number))));

    for (number, home) in (0..).zip(&homes) {
        assert_eq!(rig.serve(&(opening(number) + &text(7, 100))), *home);
    }
    assert!(BTreeSet::from_iter(&homes).len() > PREFILLS * 3 / 4);
}

#[test]
fn a_session_finds_its_endpoint_whatever_it_sends() {
    let rig = large();
    let serve = |seed| {
        let mut demand = rig.demand(&text(seed, 100));
        demand.session = Some(1);
        rig.place_demand(demand).complete()
    };

    assert_eq!(BTreeSet::from_iter((0..40).map(serve)).len(), 1);
}

#[test]
fn the_only_endpoint_with_a_long_enough_context_is_found() {
    let rig = large();
    for number in 1..PREFILLS {
        rig.report_context_length(&format!("p{number}"), 1000);
    }

    for seed in 0..20 {
        assert_eq!(rig.serve(&text(seed, 5000)), "p0");
    }
}

#[test]
fn no_room_stays_unused_past_a_tick_and_freed_room_goes_at_once_to_the_first_in_line() {
    let rig = large().with(json!({"batch_cap": 1}));
    let (mut running, mut waiting) = (Vec::new(), Vec::new());
    for seed in 0..2 * DECODES as u64 {
        match rig.scheduler.submit(rig.demand(&text(seed, 100))).unwrap() {
            Admission::Placed(placement) => running.push(placement.begin()),
            Admission::Queued(ticket) => waiting.push(ticket),
        }
    }

    rig.scheduler.tick();

    waiting.retain_mut(|ticket| granted(ticket).map(|it| running.push(it.begin())).is_none());
    assert_eq!((running.len(), waiting.len()), (DECODES, DECODES));
    for ticket in &mut waiting {
        drop(running.swap_remove(0));
        running.push(granted(ticket).expect("the first in line").begin());
    }
}
