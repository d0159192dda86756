//! Two llama.cpp servers as hybrids.

use baton::internals::{fleet::Role, schedule::Policy};
use tokio::sync::Mutex;

use super::{
    clients::{Ask, Clients},
    fresh, published, start, url_of,
};
use crate::{harness::TestFleet, registry::check::check};

/// The servers' caches are shared, so tests take turns.
static SERVERS: Mutex<()> = Mutex::const_new(());

fn servers() -> Vec<String> {
    published("BATON_TEST_LLAMA")
        .split(' ')
        .map(str::to_owned)
        .collect()
}

async fn fleet(policy: Policy) -> TestFleet {
    let mut builder = TestFleet::builder().configure(|config| config.policy = policy);
    for (number, url) in servers().iter().enumerate() {
        builder = builder.external(&format!("hybrid-{number}"), Role::Hybrid, url);
    }
    start(builder).await
}

#[tokio::test]
#[ignore = "needs tests/real/llama.sh"]
async fn the_official_clients_get_the_engines_own_answers() {
    let _turn = SERVERS.lock().await;
    let (fleet, mut clients) = (fleet(Policy::RoundRobin).await, Clients::start());

    for api in ["chat", "completions", "responses", "messages"] {
        for stream in [false, true] {
            let ask = Ask::new(api, "The capital of France is".to_owned(), stream);

            let routed = clients.ask(&url_of(&fleet), &ask).await;

            assert_eq!(
                routed.texts,
                clients.ask(&servers()[0], &ask).await.texts,
                "{ask:?}"
            );
            assert!(!routed.texts[0].is_empty(), "{ask:?}");
        }
    }
    fleet.idle().await;
    let instances = &fleet.admin.get("/stats").await.json["instances"];
    assert_eq!(
        [
            &instances["hybrid-0"]["legs"],
            &instances["hybrid-1"]["legs"]
        ],
        [4, 4]
    );
}

#[tokio::test]
#[ignore = "needs tests/real/llama.sh"]
async fn conversations_find_more_of_their_prompt_cached_than_under_round_robin() {
    let _turn = SERVERS.lock().await;
    let mut cached = Vec::new();
    for policy in [Policy::RoundRobin, Policy::CacheAware] {
        let (fleet, mut clients) = (fleet(policy).await, Clients::start());
        // With an odd number of chats, taking turns moves each to the other server every time.
        let mut chats = ["rivers", "trains", "bread"].map(|topic| {
            let opening = fresh(&format!("Tell me all that you know about {topic}. ").repeat(12));
            Ask {
                max_tokens: 4,
                ..Ask::new("chat", opening, true)
            }
        });
        let (mut hits, mut total) = (0, 0);
        for _turn in 0..3 {
            for chat in &mut chats {
                let mut answer = clients.ask(&url_of(&fleet), chat).await;
                (hits, total) = (hits + answer.cached_tokens, total + answer.prompt_tokens);
                chat.prompts.extend([
                    answer.texts.remove(0),
                    "Go on, and leave nothing out. ".repeat(8),
                ]);
            }
        }
        println!("{policy}: {hits} of {total} prompt tokens were cached");
        cached.push(hits);
    }

    assert!(cached[1] > cached[0] * 3 / 2, "{cached:?}");
}

#[tokio::test]
#[ignore = "needs tests/real/llama.sh"]
async fn check_passes() {
    let _turn = SERVERS.lock().await;

    let report = check(&["--hybrid", &servers()[0], "--hybrid", &servers()[1]]).await;

    assert!(
        report["ok"] == true && report["requests"][1]["answered"] == true,
        "{report:#}"
    );
}
