//! A closed loop: each connection asks again as soon as it has its answer.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    Result,
    client::{Chat, as_code, http, summary, words},
};

const DISTINCT_PROMPTS: u64 = 256;

#[derive(Clone, Copy, Deserialize)]
pub struct Options {
    port: u16,
    connections: u32,
    prompt_bytes: usize,
    is_code: bool,
    tokens: usize,
    /// Whether the engines are the rig's own, whose tokens can be counted.
    counts_tokens: bool,
    tenants: u64,
    /// No request starts after this.
    seconds: f64,
    /// The connections start evenly over this time.
    ramp_seconds: f64,
}

pub async fn run(options: Options) -> Result<()> {
    let chat = |seed: u64| {
        let text = words(seed, options.prompt_bytes);
        let text = if options.is_code {
            as_code(&text)
        } else {
            text
        };
        let mut chat = Chat::new(&text, options.tokens);
        chat.tokens = chat.tokens.filter(|_| options.counts_tokens);
        chat.tenant = (seed.checked_rem(options.tenants)).map(|number| format!("t{number}"));
        chat
    };
    let chats: Arc<[Chat]> = (1..=DISTINCT_PROMPTS.max(options.tenants))
        .map(chat)
        .collect();
    let (http, end) = (
        http(),
        Instant::now() + Duration::from_secs_f64(options.seconds),
    );
    let mut connections = JoinSet::new();
    for index in 0..options.connections {
        let (http, chats) = (http.clone(), chats.clone());
        connections.spawn(async move {
            sleep(Duration::from_secs_f64(options.ramp_seconds) * index / options.connections)
                .await;
            let mut times = Vec::new();
            while Instant::now() < end {
                let chat = &chats[(index as usize * 7 + times.len()) % chats.len()];
                times.push(chat.ask(&http, options.port).await);
            }
            times
        });
    }
    println!("{}", summary(&connections.join_all().await.concat()));
    Ok(())
}
