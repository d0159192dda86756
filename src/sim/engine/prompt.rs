//! Turns each API's conversation into the text that the model reads.

use serde_json::Value;
use twox_hash::XxHash3_64;

use super::{failure::Failure, text::REASONING};
use crate::protocol::Engine;

const MEDIA_TYPES: [&str; 4] = ["image_url", "audio_url", "input_audio", "video_url"];
const MEDIA_TOKENS: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Transcript {
    pub text: String,
    /// The hash of each media item.
    pub media: Vec<String>,
}

impl Transcript {
    pub fn of_chat(body: &Value, engine: Engine) -> Result<Self, Failure> {
        let Some([earlier @ .., last]) = body["messages"].as_array().map(Vec::as_slice) else {
            return Err(Failure::bad_request("messages must be a non-empty list"));
        };
        let continues = body["continue_final_message"] == true;
        if continues && engine == Engine::Vllm && body["add_generation_prompt"] != false {
            return Err(Failure::bad_request(
                "Cannot set both `continue_final_message` and `add_generation_prompt` to True.",
            ));
        }
        let mut transcript = Self::default();
        transcript.turn("system", &body["system"]);
        earlier.iter().for_each(|turn| transcript.message(turn));
        transcript.message(last);
        if !continues {
            transcript.open_answer(body);
        }
        Ok(transcript)
    }

    /// Adds the input of a Responses call.
    pub fn with_input(mut self, body: &Value, engine: Engine) -> Result<Self, Failure> {
        self.turn("system", &body["instructions"]);
        match &body["input"] {
            text @ Value::String(_) => self.turn("user", text),
            Value::Array(items) => items.iter().for_each(|item| self.message(item)),
            _ => return Err(Failure::bad_request("input must be a string or a list")),
        }
        let last = body["input"].as_array().and_then(|items| items.last());
        if engine != Engine::Vllm || last.is_none_or(|item| item["status"] != "incomplete") {
            self.open_answer(body);
        }
        Ok(self)
    }

    /// The template opens the model's reasoning, if the request asks for any.
    fn open_answer(&mut self, body: &Value) {
        self.open("assistant");
        let options = &body["chat_template_kwargs"];
        if options["thinking"] == true
            || options["enable_thinking"] == true
            || body["thinking"]["type"] == "enabled"
            || body["reasoning"]["effort"].is_string()
        {
            self.text.push_str(REASONING);
        }
    }

    fn message(&mut self, message: &Value) {
        let role = message["role"].as_str().unwrap_or("user");
        self.turn(role, &message["content"]);
    }

    fn open(&mut self, role: &str) {
        self.text.push_str(&format!("\n<{role}>\n"));
    }

    fn turn(&mut self, role: &str, content: &Value) {
        match content {
            Value::String(text) => {
                self.open(role);
                self.text.push_str(text);
            }
            Value::Array(parts) => {
                self.open(role);
                parts.iter().for_each(|part| self.part(part));
            }
            _ => {}
        }
    }

    fn part(&mut self, part: &Value) {
        match part["type"].as_str() {
            Some(kind) if MEDIA_TYPES.contains(&kind) => {
                let hash = format!(
                    "{:016x}",
                    XxHash3_64::oneshot(part[kind].to_string().as_bytes())
                );
                let token = format!(" {}", &hash[..7]);
                self.text.push_str(&token.repeat(MEDIA_TOKENS));
                self.media.push(hash);
            }
            _ => self.text.push_str(part["text"].as_str().unwrap_or("")),
        }
    }
}
