//! An answer so far, and how each API writes it, whole or as events.

mod completions;
mod generate;
mod messages;
mod responses;

use serde_json::Value;

use super::{
    ask::{Api, Ask},
    failure::Failure,
    text::Sequence,
};
use crate::protocol::Engine;

const DONE: &str = "data: [DONE]\n\n";

pub(super) struct Answer {
    pub ask: Ask,
    pub id: String,
    pub model: String,
    pub created: u64,
    pub engine: Engine,
    pub sequences: Vec<Sequence>,
    /// The cached tokens of each prompt, once it has its KV.
    pub cached: Vec<usize>,
    /// False on a D that was handed the KV, and so lacks the prompt's logprobs.
    pub computed_prompt: bool,
    /// The Responses events written so far.
    pub events: usize,
}

impl Answer {
    pub fn cached_tokens(&self) -> usize {
        self.cached.iter().sum()
    }

    fn output_tokens(&self) -> usize {
        let sequences = self.sequences.iter();
        sequences.map(|sequence| sequence.tokens.len()).sum()
    }

    pub fn whole(&self) -> Value {
        match self.ask.api {
            Api::Chat | Api::Completions => completions::whole(self),
            Api::Responses => responses::whole(self),
            Api::Messages => messages::whole(self),
            Api::Generate => generate::whole(self),
        }
    }

    /// The events that precede any output.
    pub fn opening(&mut self) -> String {
        match self.ask.api {
            Api::Chat => completions::roles(self),
            Api::Responses => responses::opening(self),
            Api::Messages => messages::opening(self),
            Api::Completions | Api::Generate => String::new(),
        }
    }

    /// The events for text that was just added to a sequence.
    pub fn delta(&mut self, index: usize, text: &str) -> String {
        match self.ask.api {
            Api::Chat | Api::Completions => completions::delta(self, index, text),
            Api::Responses => responses::delta(self, text),
            Api::Messages => messages::delta(self, text),
            Api::Generate => generate::delta(self, index),
        }
    }

    pub fn closing(&mut self) -> String {
        match self.ask.api {
            Api::Chat | Api::Completions => completions::usage_event(self) + DONE,
            Api::Responses => responses::closing(self),
            Api::Messages => messages::closing(self),
            Api::Generate => DONE.to_owned(),
        }
    }

    /// The events that report a failure, or `None` where the engine just breaks the stream.
    pub fn failure(&mut self, failure: &Failure) -> Option<String> {
        match (self.ask.api, self.engine) {
            (_, Engine::Trtllm) | (Api::Responses, Engine::Vllm) => None,
            (Api::Responses, _) => Some(responses::failed(self, failure)),
            (Api::Messages, _) => Some(named_event(&failure.anthropic())),
            _ => Some(data_event(&failure.openai()) + DONE),
        }
    }

    /// Whether `text` is all that the only sequence has produced.
    fn is_first(&self, text: &str) -> bool {
        self.sequences[0].text.len() == text.len()
    }
}

fn data_event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

fn named_event(data: &Value) -> String {
    let name = data["type"].as_str().unwrap_or("");
    format!("event: {name}\n{}", data_event(data))
}
