//! Routes that have no hand-off.

use serde_json::{Value, json};

use super::{
    Phase, SeenRequest,
    failure::{Failure, Halt},
    process::Process,
    prompt::Transcript,
    request::read_prompts,
    text::{chain, tokenize},
};
use crate::wire::Form;

const EMBEDDINGS: &str = "/v1/embeddings";
const TOKENIZE: &str = "/tokenize";
pub(super) const PATHS: [&str; 3] = [EMBEDDINGS, TOKENIZE, "/v1/messages/count_tokens"];

pub(super) async fn answer(process: &Process, request: &SeenRequest) -> Result<Value, Halt> {
    let mut faults = process.controls.injected.lock().draw(Some(request));
    faults.reach(Phase::Arrival).await?;
    let body = request.json();
    let model = process.model(&body)?;
    if request.path == EMBEDDINGS {
        return Ok(embeddings(&model, &read_prompts(&body["input"])?.0));
    }
    let tokens = match body["prompt"].as_str() {
        Some(prompt) => tokenize(prompt),
        None => tokenize(&Transcript::of_chat(&body, process.engine())?.text),
    };
    Ok(match request.path.as_str() {
        TOKENIZE => {
            let max_model_len = process.config.max_model_len;
            json!({"count": tokens.len(), "max_model_len": max_model_len, "tokens": tokens})
        }
        _ => json!({"input_tokens": tokens.len()}),
    })
}

/// Hears only how long the file is.
pub(super) async fn transcribe(process: &Process, request: &SeenRequest) -> Result<Value, Halt> {
    let mut faults = process.controls.injected.lock().draw(Some(request));
    faults.reach(Phase::Arrival).await?;
    let content_type = request.header("content-type").unwrap_or_default();
    let form = Form::parse(content_type.as_bytes(), request.body.clone());
    let form = form.map_err(|error| Failure::bad_request(error.to_string()))?;
    let named = form.values("model").last().map(String::from_utf8_lossy);
    let model = process.model(&json!({"model": named}))?;
    let file = form.values("file").last();
    let bytes = file
        .ok_or(Failure::bad_request("the form has no file"))?
        .len();
    Ok(json!({"text": format!("{model} heard {bytes} bytes.")}))
}

fn embeddings(model: &str, inputs: &[Vec<u32>]) -> Value {
    let entry = |(index, tokens): (usize, &Vec<u32>)| {
        let bytes = tokens.iter().copied().fold(0, chain).to_le_bytes();
        let embedding = bytes.map(|byte| f64::from(byte) / 128.0 - 1.0);
        json!({"index": index, "object": "embedding", "embedding": embedding})
    };
    let tokens: usize = inputs.iter().map(Vec::len).sum();
    json!({
        "object": "list",
        "model": model,
        "data": Value::from_iter(inputs.iter().enumerate().map(entry)),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    })
}
