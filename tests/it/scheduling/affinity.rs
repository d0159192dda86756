//! `cache-aware` follows prefixes, sessions and media, and lets load override them.

use std::collections::BTreeSet;

use baton::internals::{
    fleet::{EngineGauges, Probe},
    protocol::{PromptPart, Usage},
    schedule::{Demand, EncodeDemand, Legs, Policy},
};
use serde_json::json;

use super::rig::*;

const FOUR_PREFILLS: &str = "p0 p1 p2 p3 d0";

#[test]
fn chats_that_share_a_first_message_spread_and_return_to_their_own_prefill() {
    for (shared, turn) in [(20, 40), (4000, 100), (500, 2000)] {
        let rig = Rig::new(FOUR_PREFILLS);
        let mut chats = Vec::from_iter((1..=20).map(|chat| text(0, shared) + &text(chat, turn)));
        let burst = Vec::from_iter(chats.iter().map(|chat| rig.place(chat)));
        let homes = Vec::from_iter(burst.into_iter().map(Placed::complete));
        assert_eq!(
            BTreeSet::from_iter(&homes).len(),
            4,
            "{shared} and {turn}: {homes:?}"
        );

        for round in 1..4 {
            for (chat, home) in chats.iter_mut().zip(&homes).rev() {
                *chat += &text(100 * round, turn);
                assert_eq!(rig.serve(chat), *home, "{shared} and {turn}");
            }
        }
    }
}

#[test]
fn chats_that_differ_by_a_few_words_return_to_their_own_prefill() {
    let rig = Rig::new(FOUR_PREFILLS);
    let message = |words: &str| format!(r#"{{"content":"{words}"}}"#);
    let opening = |chat| message(&text(0, 100)) + &message(&format!("question {chat}"));
    let burst = Vec::from_iter((0..20).map(|chat| rig.place(&opening(chat))));
    let homes = Vec::from_iter(burst.into_iter().map(Placed::complete));
    assert_eq!(BTreeSet::from_iter(&homes).len(), 4);

    for (chat, home) in homes.iter().enumerate().rev() {
        assert_eq!(rig.serve(&(opening(chat) + &message("and then?"))), *home);
    }
}

#[test]
fn two_hundred_requests_with_one_long_system_prompt_give_every_prefill_a_share() {
    let rig = Rig::new(FOUR_PREFILLS);
    // Engines that have shown themselves to be this fast get every request at once.
    let first = [1, 2, 3, 4].map(|seed| rig.place(&text(1000 + seed, 12_000)));
    rig.pass(0.0001);
    drop(first.map(Placed::complete));
    rig.serve(&text(0, 30_000));
    let _held =
        Vec::from_iter((1..=200).map(|seed| rig.place(&(text(0, 30_000) + &text(seed, 20)))));
    for id in ["p0", "p1", "p2", "p3"] {
        assert!(rig.load(id).requests >= 30, "{id}: {:?}", rig.load(id));
    }
}

#[test]
fn questions_about_one_document_stay_with_it_on_an_idle_fleet() {
    for ids in [FOUR_PREFILLS, "h0 h1 h2"] {
        let rig = Rig::new(ids);
        let homes =
            BTreeSet::from_iter((1..30).map(|seed| rig.serve(&(text(0, 1000) + &text(seed, 200)))));
        assert_eq!(homes.len(), 1);
    }
}

#[test]
fn a_prefix_counts_from_its_placement_and_is_withdrawn_if_the_leg_fails() {
    let rig = Rig::new("p0 d0");
    let first = rig.place(&text(1, 1024));
    assert_eq!(rig.place(&text(1, 2048)).predicted_cached, 1024);
    drop(first);

    drop(rig.place(&text(2, 1024)));
    assert_eq!(rig.place(&text(2, 1024)).predicted_cached, 0);
}

#[test]
fn a_whole_answer_from_a_hybrid_keeps_its_prefix() {
    let rig = Rig::new("h0");
    let whole = Demand {
        streaming: false,
        ..rig.demand(&text(1, 1024))
    };
    let Legs::Alone(lease) = rig.place_demand(whole).legs else {
        panic!("expected one leg")
    };
    rig.pass(5.0);
    lease.served(Usage::default());

    assert_eq!(rig.place(&text(1, 2048)).predicted_cached, 1024);
    assert!(
        rig.scheduler
            .estimates()
            .values()
            .all(|it| it.prefill_speed.is_none())
    );
}

#[test]
fn another_cache_salt_matches_nothing() {
    let rig = Rig::new("h0");
    let text = text(1, 1000);
    rig.serve(&text);
    let prompt = rig
        .scheduler
        .prompt(MODEL, b"tenant", &[PromptPart::Text(text.as_bytes())]);
    assert_eq!(
        rig.place_demand(Demand {
            prompt,
            ..rig.demand("")
        })
        .predicted_cached,
        0
    );
}

#[test]
fn the_index_forgets_with_the_engines_cache_and_on_a_restart() {
    let rig = Rig::new("h0");
    rig.scrape(
        "h0",
        EngineGauges {
            kv_capacity: Some(2048),
            ..Default::default()
        },
    );
    for seed in 1..=3 {
        rig.serve(&text(seed, 1024));
    }
    assert!(rig.place(&text(3, 1024)).predicted_cached > 0);
    assert_eq!(rig.place(&text(1, 1024)).predicted_cached, 0);

    (0..3).for_each(|_| rig.probe("h0", &Probe::Failed("refused".into())));
    (0..2).for_each(|_| rig.probe("h0", &Probe::Passed));
    assert_eq!(rig.scheduler.index_memory(), 0);
}

#[test]
fn replies_teach_how_many_tokens_a_text_has() {
    let rig = Rig::new("h0");
    for seed in 0..30 {
        rig.place(&text(seed, 4000)).first().prefilled(Usage {
            prompt: Some(6000),
            ..Usage::default()
        });
    }
    assert!(rig.place(&text(99, 4000)).prompt_tokens.abs_diff(6000) < 60);
}

#[test]
fn a_session_is_sticky_while_load_allows() {
    for policy in Policy::ALL {
        let rig = Rig::new("h0 h1 h2").with(json!({"policy": policy}));
        let in_session = |seed| {
            rig.place_demand(Demand {
                session: Some(7),
                ..rig.demand(&text(seed, 200))
            })
        };
        assert_eq!(
            BTreeSet::from_iter((0..10).map(|seed| in_session(seed).complete())).len(),
            1
        );
        assert_eq!(in_session(10).reason, "session");

        let _flood = Vec::from_iter((20..80).map(in_session));
        assert!(
            ["h0", "h1", "h2"]
                .iter()
                .all(|id| rig.load(id).requests >= 10),
            "{policy}"
        );
    }
}

#[test]
fn repeated_media_returns_to_the_encoder_that_has_seen_it() {
    let rig = Rig::new("e0 e1 e2 h0");
    let encode = |image: &str| {
        let media = PromptPart::Media {
            text: image.as_bytes(),
            tokens: 800,
        };
        let demand = EncodeDemand {
            model: MODEL,
            media,
            pin: None,
            avoid: &[],
        };
        let lease = rig.scheduler.lease_encoder(demand).unwrap().unwrap();
        let id = lease.target().instance.to_string();
        lease.served(Usage::default());
        id
    };
    assert_eq!(
        ["cat", "dog", "cat", "cat", "dog"].map(encode),
        ["e0", "e1", "e0", "e0", "e1"]
    );
}
