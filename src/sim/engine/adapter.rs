//! Which LoRA adapter SGLang applies to a prompt. An adapter's bare name in `model` applies none.

use super::{
    failure::Failure,
    process::Process,
    request::{Api, ParsedRequest},
};
use crate::protocol::Engine;

/// One entry for each prompt.
pub(super) fn applied(
    process: &Process,
    request: &ParsedRequest,
) -> Result<Vec<Option<String>>, Failure> {
    let in_model = request.body["model"]
        .as_str()
        .and_then(|model| process.adapter_in(model));
    let of_prompt = |prompt| {
        let lora_path = request.option("lora_path", prompt).as_str();
        let name = match request.api {
            _ if process.engine() != Engine::Sglang => None,
            Api::Chat | Api::Completions => in_model.or(lora_path),
            Api::Messages => in_model,
            Api::Generate => lora_path,
            Api::Responses | Api::Tokens => None,
        };
        match name {
            Some(name)
                if !process
                    .controls
                    .adapters
                    .lock()
                    .iter()
                    .any(|loaded| loaded == name) =>
            {
                Err(Failure::bad_request(format!(
                    "Got LoRA adapter that has never been loaded: {name}"
                )))
            }
            name => Ok(name.map(str::to_owned)),
        }
    };
    (0..request.prompts.len()).map(of_prompt).collect()
}
