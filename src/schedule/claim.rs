//! The allocation behind a lease: what it adds to an endpoint, and how each part is released.

use std::{mem, sync::Arc};

use super::{
    Demand, Prompt, Shape, index::Receipt, ledger::Ledger, pace::prefill_work, prompt::Makeup,
    select::Choice,
};
use crate::{
    fleet::{EndpointKey, Load, Target, Verdict},
    protocol::{Protocol, Usage},
};

#[derive(Debug)]
pub(super) struct Claim {
    pub target: Arc<Target>,
    /// The part of `tokens` that goes when prefill ends.
    prompt_share: u64,
    output_share: u64,
    kv: u64,
    is_working: bool,
    /// Whether the engine's work ends with the prefill.
    hands_off: bool,
    prefix: Option<Receipt>,
    flight: Option<Flight>,
    /// The model and prompt whose token count is still to be learned.
    lesson: Option<(Arc<str>, Makeup)>,
}

#[derive(Clone, Copy, Debug)]
struct Flight {
    id: u64,
    tokens: u32,
    cached: u32,
}

impl Flight {
    /// Its work, with the engine's own word on the cached share if there is one.
    fn work(self, usage: Usage) -> f64 {
        let reported = usage.cached.zip(usage.prompt).and_then(|(cached, prompt)| {
            (u64::from(cached.min(prompt)) * u64::from(self.tokens)).checked_div(prompt.into())
        });
        prefill_work(
            self.tokens,
            reported.map_or(self.cached, |cached| cached as u32),
        )
    }
}

impl Claim {
    pub fn is_prefilling(&self) -> bool {
        self.prompt_share > 0
    }
}

/// A placement whose claims have yet to become leases, which may not exist under the lock.
pub(super) struct Grant {
    pub first: Box<Claim>,
    pub decode: Option<(Box<Claim>, Protocol)>,
    pub reason: &'static str,
    pub prompt_tokens: u32,
    pub predicted_cached: u32,
}

impl Ledger {
    /// Expects the prompt to have been looked up.
    pub(super) fn grant(&mut self, demand: &Demand, choice: Choice) -> Grant {
        let tokens = demand.prompt.tokens();
        let cached = self.matches.at(choice.first.slot()).min(tokens - 1);
        let (output, kv) = (demand.expected_output(), demand.decode_need().kv);
        let decode = choice
            .decode
            .map(|(key, protocol)| (self.claim(key, 0, output, kv), protocol));
        let own_output = if decode.is_some() { 0 } else { output };
        let mut first = self.claim(
            choice.first,
            (tokens - cached).into(),
            own_output,
            u64::from(tokens) + own_output,
        );

        if demand.shape != Shape::OneLeg {
            first.hands_off = decode.is_some();
            first.lesson = Some((demand.model.clone(), demand.prompt.makeup));
            first.prefix = self.place_prefix(choice.first, &demand.prompt);
            if first.hands_off || demand.streaming {
                let flight = Flight {
                    id: self.next_serial(),
                    tokens,
                    cached,
                };
                self.stations[choice.first].pace.start(
                    flight.id,
                    flight.work(Usage::default()),
                    self.now,
                );
                first.flight = Some(flight);
            }
            if let Some(session) = demand.session {
                self.sessions.set(session, choice.first);
            }
        }
        Grant {
            first,
            decode,
            reason: choice.reason,
            prompt_tokens: tokens,
            predicted_cached: cached,
        }
    }

    pub(super) fn claim_encoder(&mut self, key: EndpointKey, media: &Prompt) -> Box<Claim> {
        let tokens = media.tokens().into();
        let mut claim = self.claim(key, tokens, 0, tokens);
        claim.prefix = self.place_prefix(key, media);
        claim
    }

    pub(super) fn claim(
        &mut self,
        key: EndpointKey,
        prompt_share: u64,
        output_share: u64,
        kv: u64,
    ) -> Box<Claim> {
        self.stations[key].own.working += 1;
        self.change_load(key, |load| {
            load.requests += 1;
            load.tokens += prompt_share + output_share;
            load.kv += kv;
        });
        Box::new(Claim {
            target: self.stations[key].target.clone(),
            prompt_share,
            output_share,
            kv,
            is_working: true,
            hands_off: false,
            prefix: None,
            flight: None,
            lesson: None,
        })
    }

    pub(super) fn end_prefill(&mut self, claim: &mut Claim, usage: Usage) {
        let key = claim.target.key;
        let station = &mut self.stations[key];
        if let Some(flight) = claim.flight.take() {
            station
                .pace
                .complete(flight.id, flight.work(usage), self.now);
            if let Some(pool) = claim
                .lesson
                .as_ref()
                .and_then(|(model, _)| self.pools.get(model))
            {
                pool.pace.set(pool.pace.get().blended(station.pace.rate()));
            }
        }
        if claim.hands_off && mem::take(&mut claim.is_working) {
            station.own.working -= 1;
        }
        claim.prefix = None;
        self.learn_length(claim, usage);
        let tokens = mem::take(&mut claim.prompt_share);
        self.change_load(key, |load| load.tokens -= tokens);
        self.may_have_room = true;
    }

    /// Releases all that is left. It must be called once for each claim.
    pub(super) fn release(&mut self, claim: &mut Claim, verdict: Option<Verdict>, usage: Usage) {
        let key = claim.target.key;
        if verdict == Some(Verdict::Served) {
            claim.prefix = None;
            // An SGLang P's only signal is its answer.
            if claim.hands_off && claim.is_prefilling() {
                self.end_prefill(claim, usage);
            }
        }
        self.learn_length(claim, usage);
        if let Some(receipt) = claim.prefix {
            self.index.withdraw(key.slot(), receipt);
        }
        let station = &mut self.stations[key];
        if let Some(flight) = claim.flight {
            station.pace.cancel(flight.id);
        }
        station.own.working -= u64::from(claim.is_working);
        self.may_have_room |=
            claim.is_prefilling() || station.first_waiter().is_some() || self.settings.has_caps();
        if let Some(verdict) = verdict {
            self.registry.report(key, verdict, self.instant);
        }
        self.change_load(key, |load| {
            load.requests -= 1;
            load.tokens -= claim.prompt_share + claim.output_share;
            load.kv -= claim.kv;
        });
    }

    fn place_prefix(&mut self, key: EndpointKey, prompt: &Prompt) -> Option<Receipt> {
        let chain = &prompt.fingerprint.as_ref()?.chain;
        self.journal.note(&self.stations[key].target, chain);
        Some(
            self.index
                .insert(key.slot(), self.cache_capacity(key), chain),
        )
    }

    fn learn_length(&self, claim: &mut Claim, usage: Usage) {
        if let Some(actual @ 1..) = usage.prompt
            && let Some((model, makeup)) = claim.lesson.take()
            && let Some(pool) = self.pools.get(&model)
        {
            pool.rates.set(pool.rates.get().taught(makeup, actual));
        }
    }

    fn change_load(&mut self, key: EndpointKey, change: impl FnOnce(&mut Load)) {
        self.registry.change_load(key, |load| {
            change(load);
            self.stations[key].mirror(load);
        });
    }
}
