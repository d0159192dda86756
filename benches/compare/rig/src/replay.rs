//! An open loop: requests arrive when a Mooncake trace says, whatever the router does.

use std::{path::PathBuf, time::Duration};

use serde::Deserialize;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    Result,
    client::{Chat, http, summary, words},
    prefix_cache::{BLOCK_BYTES, BYTES_PER_TOKEN},
};

#[derive(Deserialize)]
pub struct Options {
    port: u16,
    trace: PathBuf,
    /// The lines of the trace that are left out, and then those that are played.
    skip: usize,
    count: usize,
    tenant: Option<String>,
    /// Arrivals, as a multiple of the recorded rate.
    rate: f64,
    /// How many times faster than life the engines run. Times are reported in their seconds.
    speed: f64,
    /// The longest time to first token and mean gap between tokens that are in target, in seconds.
    targets: (f64, f64),
}

#[derive(Deserialize)]
struct Row {
    timestamp: f64,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u64>,
}

pub async fn run(options: Options) -> Result<()> {
    let Options {
        port, rate, speed, ..
    } = options;
    let mut arrivals = Vec::new();
    for line in std::fs::read_to_string(&options.trace)?
        .lines()
        .skip(options.skip)
        .take(options.count)
    {
        let row: Row = serde_json::from_str(line)?;
        let mut text: String = row
            .hash_ids
            .iter()
            .map(|&id| words(id + 1, BLOCK_BYTES))
            .collect();
        text.truncate(row.input_length * BYTES_PER_TOKEN);
        let mut chat = Chat::new(&text, row.output_length.max(1));
        chat.tenant.clone_from(&options.tenant);
        arrivals.push((
            row.timestamp / 1000.0,
            chat,
            row.input_length,
            row.output_length.max(1),
        ));
    }
    let origin = arrivals.first().ok_or("the trace is empty")?.0;
    let (http, start) = (http(), Instant::now());
    let mut requests = JoinSet::new();
    for (at, chat, prompt, output) in arrivals {
        sleep_until(start + Duration::try_from_secs_f64((at - origin) / rate / speed)?).await;
        let http = http.clone();
        requests.spawn(async move {
            let sent = Instant::now();
            let first_token = chat.ask(&http, port).await.map(|seconds| seconds * speed);
            let gap = first_token
                .map(|first| (sent.elapsed().as_secs_f64() * speed - first) / output as f64);
            (first_token, gap, prompt as f64)
        });
    }
    let seen = requests.join_all().await;
    let (first_target, gap_target) = options.targets;
    let served = || seen.iter().filter(|(first, ..)| first.is_some());
    let in_target =
        served().filter(|(first, gap, _)| *first <= Some(first_target) && *gap <= Some(gap_target));
    let all_tokens: f64 = seen.iter().map(|(.., prompt)| prompt).sum();
    let mut figures = summary(&Vec::from_iter(seen.iter().map(|(first, ..)| *first)));
    figures["in_target"] = (in_target.count() as f64 / seen.len() as f64).into();
    figures["tokens_served"] =
        (served().map(|(.., prompt)| prompt).sum::<f64>() / all_tokens).into();
    println!("{figures}");
    Ok(())
}
