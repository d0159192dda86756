//! How each API writes an answer, whole or as events.

mod answer;
mod completions;
mod generate;
mod messages;
mod responses;

pub(super) use answer::Answer;
use answer::{data_event, named_event};
pub(super) use completions::chat_delta;
use serde_json::Value;

use super::{failure::Failure, request::Api, sequence::Delta};
use crate::protocol::Engine;

const DONE: &str = "data: [DONE]\n\n";

impl Answer {
    pub fn whole(&self) -> Value {
        match self.request.api {
            Api::Chat | Api::Completions | Api::Tokens => completions::whole(self),
            Api::Responses => responses::whole(self),
            Api::Messages => messages::whole(self),
            Api::Generate => generate::whole(self),
        }
    }

    /// The events that precede any output.
    pub fn opening(&mut self) -> String {
        match self.request.api {
            Api::Chat => completions::roles(self),
            Api::Responses => responses::opening(self),
            Api::Messages => messages::opening(self),
            Api::Completions | Api::Generate | Api::Tokens => String::new(),
        }
    }

    /// The events for what was just added to a sequence.
    pub fn delta(&mut self, index: usize, delta: &Delta) -> String {
        match self.request.api {
            Api::Chat | Api::Completions | Api::Tokens => completions::delta(self, index, delta),
            Api::Responses => responses::delta(self, delta),
            Api::Messages => messages::delta(self, delta),
            Api::Generate => generate::delta(self, index),
        }
    }

    pub fn closing(&mut self) -> String {
        match self.request.api {
            Api::Chat | Api::Completions | Api::Tokens => completions::usage_event(self) + DONE,
            Api::Responses => responses::closing(self),
            Api::Messages => messages::closing(self),
            Api::Generate => DONE.to_owned(),
        }
    }

    /// The events that report a failure, or `None` where the engine just breaks the stream.
    pub fn failure(&mut self, failure: &Failure) -> Option<String> {
        match (self.request.api, self.engine) {
            (_, Engine::Trtllm) | (Api::Responses, Engine::Vllm) => None,
            (Api::Responses, _) => Some(responses::failed(self, failure)),
            (Api::Messages, _) => Some(named_event(&failure.anthropic())),
            _ => Some(data_event(&failure.openai()) + DONE),
        }
    }
}
