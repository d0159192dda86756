//! Counts a streamed answer's tokens, by what its engine says and otherwise by its events.

use bytes::Bytes;

use crate::{
    dispatch::plan::prefill::PrefillResult,
    protocol::{Event, Route, Sequence, Usage, read_event},
    tenant::Tenant,
    wire::sse_events,
};

pub struct Counts {
    /// What the engine has said.
    pub usage: Usage,
    /// The engine's last count of the output, and one more for each event of output since.
    output: u32,
}

impl Counts {
    pub fn new(of_prefill: Usage) -> Self {
        Self {
            usage: Usage {
                completion: None,
                ..of_prefill
            },
            output: 0,
        }
    }

    pub fn note(&mut self, route: Route, event: &Event<'_>, prefill: &PrefillResult) {
        self.output = self.output.saturating_add(event.output.into());
        if event.usage.is_some() {
            let counted = event.counts(route);
            self.output = counted.completion.unwrap_or(self.output);
            self.usage = counted.or(self.usage);
            self.usage.cached = prefill.cached(self.usage.cached);
        }
    }

    /// A P that runs beside D may answer after D has begun.
    pub fn so_far(&self, of_prefill: Usage) -> Usage {
        let known = Usage {
            completion: Some(self.output),
            ..self.usage
        };
        known.or(of_prefill)
    }
}

/// These streams have no usage unless it is asked for. Where there are tenants to charge, Baton asks
/// in the client's stead, and keeps the reply to itself.
pub fn needs_unasked_usage(tenant: &Tenant, sequence: &Sequence) -> bool {
    !tenant.is_alone
        && sequence.route().has_choices()
        && sequence.is_streamed()
        && !sequence.wants_usage()
}

pub fn holds_only_usage(event: &Event<'_>) -> bool {
    event.usage.is_some() && !event.is_content()
}

pub fn without_usage(route: Route, events: &[u8]) -> Bytes {
    let is_usage = |data: &[u8]| holds_only_usage(&read_event(route, data));
    let kept = sse_events(events).filter(|event| !event.data().is_some_and(|data| is_usage(&data)));
    Vec::from_iter(kept.map(|event| event.raw)).concat().into()
}
