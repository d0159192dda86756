//! Joins the answers of a request's sequences into the one answer that its client expects.

use bytes::Bytes;
use serde_json::Value;

use super::{
    Route, Usage,
    event::{DONE, is_done},
};
use crate::wire::{Edits, Json, Object, sse_events, write_event};

pub struct Merger {
    route: Route,
    per_prompt: usize,
    /// The latest usage of each sequence.
    usages: Vec<Option<Value>>,
    /// The first answer's id and time, which all the others take.
    identity: Option<Edits>,
    /// An event that held only usage, as a pattern for the total.
    usage_event: Option<Object>,
}

impl Merger {
    pub fn new(route: Route, sequences: usize, per_prompt: usize) -> Self {
        Self {
            route,
            per_prompt,
            usages: vec![None; sequences],
            identity: None,
            usage_event: None,
        }
    }

    /// Joins whole answers, given in order. `None` if one of them is not an answer.
    pub fn whole(&mut self, answers: Vec<Bytes>) -> Option<Bytes> {
        let answers = answers.into_iter().map(|answer| Object::parse(answer).ok());
        let answers: Vec<Object> = answers.collect::<Option<_>>()?;
        let mut items = Vec::new();
        for (index, answer) in answers.iter().enumerate() {
            self.note_usage(index, answer);
            items.push(match self.route {
                Route::Generate => answer.text().to_vec(),
                _ => renumbered(answer.get("choices")?.first()?, index)?,
            });
        }
        let items = [b"[", &items.join(&b',')[..], b"]"].concat();
        match self.route {
            Route::Generate => Some(items.into()),
            _ => Some(
                answers
                    .first()?
                    .edited(&self.with_total(Edits::default().set("choices", items))),
            ),
        }
    }

    /// Rewrites whole events of the sequence `index`. Its ending is kept back for [`Self::end`].
    pub fn events(&mut self, index: usize, whole: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(whole.len());
        for event in sse_events(whole) {
            let data = event.data();
            if data.as_deref().is_some_and(is_done) {
                continue;
            }
            match data.and_then(|data| Object::parse(data.into_owned().into()).ok()) {
                Some(chunk) if chunk.get("error").is_none() => self.chunk(index, chunk, &mut out),
                _ => out.extend_from_slice(event.raw),
            }
        }
        out
    }

    /// The events that close the stream, once every sequence has ended.
    pub fn end(&self) -> Vec<u8> {
        let mut out = Vec::new();
        if let Some(pattern) = &self.usage_event {
            let edits = self.with_total(self.identity.clone().unwrap_or_default());
            write_event(&mut out, None, &pattern.edited(&edits));
        }
        write_event(&mut out, None, DONE);
        out
    }

    pub fn usage(&self) -> Usage {
        let total = self
            .total()
            .map(|total| total.to_string())
            .unwrap_or_default();
        Json::parse(total.as_bytes())
            .map(|total| Usage::read(self.route, total))
            .unwrap_or_default()
    }

    fn chunk(&mut self, index: usize, chunk: Object, out: &mut Vec<u8>) {
        self.note_usage(index, &chunk);
        if self.route == Route::Generate {
            return write_event(
                out,
                None,
                &chunk.edited(&Edits::default().set("index", index.to_string())),
            );
        }
        let identity = self
            .identity
            .get_or_insert_with(|| identity_of(&chunk))
            .clone();
        match chunk
            .get("choices")
            .and_then(Json::first)
            .and_then(|choice| renumbered(choice, index))
        {
            Some(choice) => write_event(
                out,
                None,
                &chunk.edited(&identity.set("choices", [b"[", &choice[..], b"]"].concat())),
            ),
            None if chunk.get("usage").is_some() => self.usage_event = Some(chunk),
            None => write_event(out, None, &chunk.edited(&identity)),
        }
    }

    fn note_usage(&mut self, index: usize, answer: &Object) {
        let usage = answer.get(if self.route == Route::Generate {
            "meta_info"
        } else {
            "usage"
        });
        if let (Some(usage), Some(slot)) = (usage, self.usages.get_mut(index)) {
            *slot = serde_json::from_slice(usage.raw()).ok();
        }
    }

    fn with_total(&self, edits: Edits) -> Edits {
        match self.total() {
            Some(total) => edits.set("usage", total.to_string()),
            None => edits,
        }
    }

    /// Every count summed, but a prompt's only once however many samples it has.
    fn total(&self) -> Option<Value> {
        let mut total = serde_json::Map::new();
        for (index, usage) in self.usages.iter().enumerate() {
            let repeats_prompt = index % self.per_prompt != 0;
            for (key, count) in usage.iter().filter_map(Value::as_object).flatten() {
                if !(repeats_prompt && (key.starts_with("prompt_tokens") || key == "cached_tokens"))
                {
                    add(total.entry(key).or_insert(Value::Null), count);
                }
            }
        }
        let count = |key| total.get(key).and_then(Value::as_u64);
        let sum = count("prompt_tokens")?.saturating_add(count("completion_tokens")?);
        total.insert("total_tokens".to_owned(), sum.into());
        Some(total.into())
    }
}

fn add(total: &mut Value, more: &Value) {
    match (total, more) {
        (total @ Value::Null, _) => *total = more.clone(),
        (Value::Object(totals), Value::Object(more)) => {
            for (key, count) in more {
                add(totals.entry(key).or_insert(Value::Null), count);
            }
        }
        (total, _) => {
            if let (Some(sum), Some(count)) = (total.as_u64(), more.as_u64()) {
                *total = sum.saturating_add(count).into();
            }
        }
    }
}

fn renumbered(choice: Json<'_>, index: usize) -> Option<Vec<u8>> {
    choice.with_member_in(choice.raw(), "index", index.to_string().as_bytes())
}

/// The changes that give another answer this one's id and time.
fn identity_of(answer: &Object) -> Edits {
    ["id", "request_id", "created"]
        .into_iter()
        .fold(Edits::default(), |edits, key| match answer.get(key) {
            Some(value) => edits.set(key, value.raw().to_vec()),
            None => edits,
        })
}
