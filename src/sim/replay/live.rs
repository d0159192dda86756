//! Plays a trace against an OpenAI-compatible server, in real time.

use std::time::Duration;

use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Trace,
    summary::{Served, Summary, Targets},
    trace::Request,
};
use crate::sim::target::LiveTarget;

impl LiveTarget {
    /// Sends each request at its time, whether or not earlier ones have been answered, and calls
    /// `on_arrival` for it. Also returns why the first failed request did.
    pub async fn run(
        &self,
        trace: &Trace,
        rate: f64,
        targets: Targets,
        mut on_arrival: impl FnMut(),
    ) -> (Summary, Option<anyhow::Error>) {
        let (start, mut calls) = (Instant::now(), JoinSet::new());
        for (id, request) in trace.requests().iter().enumerate() {
            sleep_until(start + Duration::from_secs_f64(request.at / rate)).await;
            let (target, request) = (self.clone(), request.clone());
            calls.spawn(async move { target.send_chat(id, &request, start).await });
            on_arrival();
        }
        let (mut served, mut first_error) = (Vec::new(), None);
        for outcome in calls.join_all().await {
            match outcome {
                Ok(one) => served.push(one),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        (Summary::of(&served, trace.requests(), targets), first_error)
    }

    async fn send_chat(
        &self,
        id: usize,
        request: &Request,
        start: Instant,
    ) -> anyhow::Result<Served> {
        let answer = self.chat(request.text(), request.output).await?;
        let since_start = |moment: Instant| (moment - start).as_secs_f64();
        let stalls = answer.events.windows(2).map(|pair| pair[1] - pair[0]);
        // A server that reports no usage may also have ignored `ignore_eos`.
        let events = answer.events.len().min(request.output as usize) as u32;
        Ok(Served {
            id,
            arrived: since_start(answer.sent),
            first_token: since_start(answer.first_token),
            finished: since_start(Instant::now()),
            input: answer.usage.prompt.unwrap_or(request.input),
            cached: answer.usage.cached,
            longest_stall: stalls.max().unwrap_or_default().as_secs_f64(),
            was_split: None,
            output: answer.usage.completion.unwrap_or(events),
        })
    }
}
