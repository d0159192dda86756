//! The work of one generation request: admit it, get its KV, and decode.

use std::{net::SocketAddr, sync::Arc};

use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use super::{
    Phase, SeenRequest, adapter,
    failure::{Failure, Halt},
    faults::PendingFaults,
    handoff::{self, Collecting, Handoff, Leg, Offer},
    process::{Process, unix_time},
    rank::RankGuard,
    reply::Answer,
    request::{Api, ParsedRequest},
    sequence::{Delta, Finish},
    text::block_hashes,
};
use crate::{fleet::Role, protocol::Engine};

pub(super) struct Generation {
    pub process: Arc<Process>,
    pub answer: Answer,
    faults: PendingFaults,
    guard: RankGuard,
    /// On P, one for each prompt.
    offers: Vec<Offer>,
    /// On D, one for each prompt.
    transfers: Vec<Collecting>,
    /// The tokens generated so far for the longest sequence.
    steps: u32,
    /// This engine's bootstrap server, as the caller would reach it.
    bootstrap: SocketAddr,
    session: Option<String>,
}

impl Generation {
    pub async fn admit(
        process: Arc<Process>,
        api: Api,
        raw: &SeenRequest,
        bootstrap: SocketAddr,
    ) -> Result<Self, Halt> {
        let mut faults = process.controls.injected.lock().draw(Some(raw));
        let drops_handoff = faults.drops_handoff();
        faults.reach(Phase::Arrival).await?;
        process
            .controls
            .asleep
            .subscribe()
            .wait_for(|asleep| !asleep)
            .await
            .ok();

        let body = raw.json();
        let history = process.stored.history(&body)?;
        let mut request = ParsedRequest::read(api, process.engine(), body, history)?;
        let model = process.model(&request.body)?;
        request.adapters = adapter::applied(&process, &request)?;
        let rank = process.rank(api, raw, &request.body)?;
        let id = response_id(process.engine(), raw, &request);
        let session = session_id(process.engine(), raw, &request)?;

        let (mut offers, mut transfers) = (Vec::new(), Vec::new());
        for prompt in (0..request.prompts.len()).filter(|_| !drops_handoff) {
            let leg = Leg {
                process: &process,
                raw,
                request: &request,
                prompt,
                model: &model,
                id: &id,
                rank,
                bootstrap,
            };
            match handoff::read(&leg).map_err(|failure| process.refuse_handoff(failure))? {
                Handoff::None => {}
                Handoff::Offer(offer) => offers.push(offer),
                Handoff::Collect(collect) => transfers.push(collect.start(&process)),
            }
        }
        // After the transfers have started: a D that rejects a request still frees P's KV.
        request.check_length(process.config.max_model_len)?;

        // `render` makes such a limit of none, and the model ends by itself only without one.
        let room = process.config.max_model_len - request.prompts[0].len();
        let is_rendered = request.body["prompt"][0].is_number();
        (request.sampling.limit).take_if(|limit| is_rendered && *limit as usize == room);

        let role = process.config.role;
        if role == Role::Encode || !offers.is_empty() {
            request.sampling.limit = Some(1);
        } else if role != Role::Hybrid && transfers.is_empty() {
            process.observer().count(|counts| counts.served_alone += 1);
        }
        let own_handoff = || {
            let (host, port) = (bootstrap.ip(), bootstrap.port());
            json!({"do_remote_decode": true, "remote_host": host, "remote_port": port})
        };
        Ok(Self {
            guard: rank.admit(request.prompt_tokens()),
            answer: Answer {
                id,
                model,
                created: unix_time().as_secs(),
                engine: process.engine(),
                sequences: request.sequences(),
                cached: Vec::new(),
                computed_prompt: transfers.is_empty(),
                reports_cached: process.config.reports_cached_tokens,
                own_handoff: process.config.offers_kv_back.then(own_handoff),
                events: 0,
                request,
            },
            process,
            faults,
            offers,
            transfers,
            steps: 0,
            session,
            bootstrap,
        })
    }

    /// The number of events after which its stream is to break, if it is.
    pub fn events_before_cut(&self) -> Option<usize> {
        self.faults.events_before_cut()
    }

    /// Computes or collects the KV of every prompt. A P also hands it on.
    pub async fn prefill(&mut self) -> Result<(), Halt> {
        for prompt in 0..self.answer.request.prompts.len() {
            let cached = match self.answer.computed_prompt {
                true => self.compute(prompt).await,
                false => self.collect(prompt).await?,
            };
            self.answer.cached.push(cached);
        }
        self.faults.reach(Phase::Prefilled).await?;
        for (prompt, offer) in self.offers.iter().enumerate() {
            let first = self.answer.sequences[prompt].clone().completed();
            let cached = self.answer.cached[prompt];
            offer.make(&self.process, &first, cached).await?;
        }
        Ok(())
    }

    async fn compute(&self, prompt: usize) -> usize {
        let request = &self.answer.request;
        let encoded = |hash: &&String| request.body["ec_transfer_params"][hash].is_object();
        let received = request.transcript.media.iter().filter(encoded).count();
        let observer = self.process.observer();
        observer.count(|counts| counts.media_received += received);

        let tokens = &request.prompts[prompt];
        // The last token is always computed, since the first output comes from it.
        let blocks = self.blocks(prompt, &tokens[..tokens.len() - 1]);
        self.guard
            .rank
            .prefill(blocks, tokens.len(), self.session.clone())
            .await
    }

    fn blocks(&self, prompt: usize, tokens: &[u32]) -> Vec<u64> {
        let Answer { request, model, .. } = &self.answer;
        let (adapter, salt) = (
            &request.adapters[prompt],
            request.option("cache_salt", prompt),
        );
        block_hashes(
            XxHash3_64::oneshot(format!("{model} {adapter:?} {salt}").as_bytes()),
            tokens,
        )
    }

    /// The KV of an answer stays cached with that of its prompt, on a D too.
    fn cache_answers(&self) {
        let (request, sequences) = (&self.answer.request, &self.answer.sequences);
        for (index, sequence) in sequences.iter().enumerate() {
            let prompt = index / request.samples;
            let tokens = [&request.prompts[prompt][..], &sequence.tokens].concat();
            self.guard.rank.cache(
                &self.blocks(prompt, &tokens[..tokens.len() - 1]),
                self.session.clone(),
            );
        }
    }

    async fn collect(&mut self, prompt: usize) -> Result<usize, Failure> {
        let outcome = self.transfers[prompt].cached_tokens().await;
        let (rank, process) = (&self.guard.rank, &self.process);
        let cached = outcome.map_err(|failure| {
            rank.count(|figures| figures.failed_transfers += 1);
            process.refuse_handoff(failure)
        })?;
        rank.count(|figures| {
            figures.transfers += 1;
            figures.received_tokens += self.answer.request.prompts[prompt].len();
        });
        let observer = process.observer();
        observer.count(|counts| counts.handoffs_collected += 1);
        Ok(cached)
    }

    /// Generates one event's worth of tokens. Returns what is new in each sequence that was still
    /// running, by index, and so nothing once all have finished.
    pub async fn decode(&mut self) -> Result<Vec<(usize, Delta)>, Halt> {
        let sequences = &mut self.answer.sequences;
        let running: Vec<usize> = (0..sequences.len())
            .filter(|&index| sequences[index].finish.is_none())
            .collect();
        if running.is_empty() {
            self.cache_answers();
            return Ok(Vec::new());
        }
        match self.faults.reach(Phase::Tokens(self.steps)).await {
            Err(Halt::Recomputed) => running
                .iter()
                .for_each(|&index| sequences[index].finish = Some(Finish::Recomputed)),
            other => other?,
        }
        let tokens = self.process.config.tokens_per_event.max(1);
        for _ in (self.steps..self.steps + tokens).filter(|&step| step > 0) {
            self.guard.rank.decode_step().await;
        }
        self.steps += tokens;

        let mut generated = 0;
        let advance = |index: usize| {
            let mut delta = Delta::default();
            (0..tokens).for_each(|_| sequences[index].step(&mut delta));
            generated += delta.tokens.len();
            (index, delta)
        };
        let deltas = running.into_iter().map(advance).collect();
        let (rank, observer) = (&self.guard.rank, self.process.observer());
        rank.count(|figures| figures.generated_tokens += generated);
        observer.count(|counts| counts.generated_tokens += generated);
        Ok(deltas)
    }

    /// Does all the work, and returns the body of a reply that is not streamed.
    pub async fn complete(mut self) -> Result<Value, Halt> {
        self.prefill().await?;
        while !self.decode().await?.is_empty() {}
        self.store();
        let mut reply = self.answer.whole();
        for describe in self.offers.drain(..).filter_map(|offer| offer.describe) {
            describe(&mut reply, self.answer.cached_tokens());
        }
        if self.process.config.role == Role::Encode {
            reply["ec_transfer_params"] = self.encodings();
        }
        Ok(reply)
    }

    fn encodings(&self) -> Value {
        let encoding = json!({
            "metadata": {"image_grid_thw": [1, 32, 32]},
            "peer_host": self.bootstrap.ip(),
            "peer_port": self.bootstrap.port(),
            "size_bytes": 1 << 20,
        });
        let media = self.answer.request.transcript.media.iter();
        media.map(|hash| (hash, encoding.clone())).collect()
    }

    /// Keeps a Responses call as it stands now.
    pub fn store(&self) {
        let (answer, request) = (&self.answer, &self.answer.request);
        if request.api == Api::Responses && request.body["store"] != false {
            let mut transcript = request.transcript.clone();
            transcript.text.push_str(&answer.sequences[0].text());
            let stored = &self.process.stored;
            stored.keep(&answer.id, answer.whole(), transcript);
        }
    }
}

fn response_id(engine: Engine, raw: &SeenRequest, request: &ParsedRequest) -> String {
    let random = format!("{:016x}", fastrand::u64(..));
    let is_vllm = |_: &&str| engine == Engine::Vllm;
    let given = raw.header("x-request-id").filter(is_vllm);
    match request.api {
        Api::Chat | Api::Messages => format!("chatcmpl-{}", given.unwrap_or(&random)),
        Api::Completions => format!("cmpl-{}", given.unwrap_or(&random)),
        Api::Responses => {
            let given = request.body["request_id"].as_str().filter(is_vllm);
            given.map_or_else(|| format!("resp_{random}"), str::to_owned)
        }
        Api::Generate => random,
        Api::Tokens => format!("generate-tokens-{}", given.unwrap_or(&random)),
    }
}

fn session_id(
    engine: Engine,
    raw: &SeenRequest,
    request: &ParsedRequest,
) -> Result<Option<String>, Failure> {
    let in_body = request.body["session_id"]
        .as_str()
        .filter(|_| request.api != Api::Messages);
    if engine == Engine::Sglang && in_body.is_some() && !request.body["session_params"].is_null() {
        return Err(Failure::bad_request(
            "session_id and session_params cannot both be set.",
        ));
    }
    let header = raw
        .header("x-session-id")
        .filter(|_| engine == Engine::Vllm);
    Ok(in_body.or(header).map(str::to_owned))
}
