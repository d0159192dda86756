//! The events of Anthropic's Messages.

use serde_json::{Value, json};
use twox_hash::XxHash3_128;

use crate::{
    protocol::resume::transcript::{Block, Finish, Kind, Stage, Transcript},
    wire::{Json, write_event},
};

pub fn read(transcript: &mut Transcript, event: Json<'_>) -> Option<()> {
    let text = |path: &[&str]| event.at(path).and_then(Json::as_str);
    match event.get("type")?.escaped()? {
        b"message_start" | b"message_stop" | b"ping" => {}
        b"content_block_start" => {
            let field = |key| text(&["content_block", key]);
            let input = event.at(&["content_block", "input"]);
            let kind = match &*field("type")? {
                "text" => Kind::Text,
                "thinking" => Kind::Reasoning,
                "tool_use" if input.is_none_or(Json::is_blank) => Kind::ToolCall {
                    id: field("id")?.into_owned(),
                    name: field("name")?.into_owned(),
                },
                _ => return None,
            };
            transcript.open(kind, event.get("index")?.as_u64()?, Value::Null);
            transcript.extend(&field("text").or(field("thinking")).unwrap_or_default())?;
        }
        b"content_block_delta" => match &*text(&["delta", "type"])? {
            "text_delta" => transcript.extend(&text(&["delta", "text"])?)?,
            "thinking_delta" => transcript.extend(&text(&["delta", "thinking"])?)?,
            "input_json_delta" => transcript.extend(&text(&["delta", "partial_json"])?)?,
            "signature_delta" => transcript.stage = transcript.stage.max(Stage::Summed),
            _ => return None,
        },
        b"content_block_stop" => transcript.stage = Stage::Closed,
        b"message_delta" => {
            let stop_reason = text(&["delta", "stop_reason"])?;
            let reason = match &*stop_reason {
                "end_turn" | "stop_sequence" => "stop",
                "max_tokens" => "length",
                "tool_use" => "tool_calls",
                other => other,
            };
            let matched = event.at(&["delta", "stop_sequence"]).map(Json::to_value);
            transcript.finish = Some(Finish::new(reason, matched.unwrap_or_default()));
        }
        _ => return None,
    }
    Some(())
}

pub fn tell(
    transcript: &mut Transcript,
    out: &mut Vec<u8>,
    like: &Block,
    opens: bool,
    text: &str,
) -> Option<()> {
    let (block, delta) = match &like.kind {
        Kind::Text => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
        ),
        Kind::Reasoning => (
            json!({"type": "thinking", "thinking": ""}),
            json!({"type": "thinking_delta", "thinking": text}),
        ),
        Kind::ToolCall { id, name } => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": text}),
        ),
    };
    if opens {
        close_block(transcript, out)?;
        let index = transcript.next_index();
        let start = json!({"type": "content_block_start", "index": index, "content_block": block});
        write(transcript, out, &start)?;
    }
    if !text.is_empty() {
        write_delta(transcript, out, &delta)?;
    }
    Some(())
}

fn close_block(transcript: &mut Transcript, out: &mut Vec<u8>) -> Option<()> {
    let last = transcript.blocks.last();
    let Some(last) = last.filter(|_| transcript.stage < Stage::Closed) else {
        return Some(());
    };
    let stop = json!({"type": "content_block_stop", "index": last.index});
    if last.kind == Kind::Reasoning && transcript.stage < Stage::Summed {
        // Clients insist on a signature. vLLM makes one up too, and never checks it.
        let signature = format!("{:032x}", XxHash3_128::oneshot(last.text.as_bytes()));
        let delta = json!({"type": "signature_delta", "signature": signature});
        write_delta(transcript, out, &delta)?;
    }
    write(transcript, out, &stop)
}

pub fn close(transcript: &mut Transcript, out: &mut Vec<u8>, finish: &Finish) -> Option<()> {
    if transcript.finish.is_none() {
        close_block(transcript, out)?;
        let sequence = finish.matched.as_str();
        let reason = match &*finish.reason {
            "length" => "max_tokens",
            "tool_calls" => "tool_use",
            "stop" if sequence.is_some() => "stop_sequence",
            "stop" => "end_turn",
            other => other,
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        let mut usage = json!({"output_tokens": transcript.tokens});
        if let Some(prompt) = transcript.prompt_tokens {
            let cached = transcript.cached_tokens.unwrap_or(0).min(prompt);
            usage["input_tokens"] = json!(prompt - cached);
            usage["cache_read_input_tokens"] = json!(cached);
            usage["cache_creation_input_tokens"] = json!(0);
        }
        let event = json!({"type": "message_delta", "delta": delta, "usage": usage});
        write(transcript, out, &event)?;
    }
    write(transcript, out, &json!({"type": "message_stop"}))
}

fn write_delta(transcript: &mut Transcript, out: &mut Vec<u8>, delta: &Value) -> Option<()> {
    let index = transcript.blocks.last()?.index;
    let event = json!({"type": "content_block_delta", "index": index, "delta": delta});
    write(transcript, out, &event)
}

fn write(transcript: &mut Transcript, out: &mut Vec<u8>, event: &Value) -> Option<()> {
    let data = event.to_string().into_bytes();
    write_event(out, event["type"].as_str(), &data);
    read(transcript, Json::parse(&data)?)
}
