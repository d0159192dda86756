//! A response as a client understands it, on any route, streamed or not.

use std::fmt;

use http::HeaderMap;
use serde_json::Value;

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    /// The body as JSON, or null.
    pub json: Value,
    /// The JSON data of each whole event of a stream.
    pub events: Vec<Value>,
    /// Whether the connection broke before the body ended.
    pub broken: bool,
}

impl Answer {
    pub(super) fn new(status: u16, headers: HeaderMap, body: &[u8], broken: bool) -> Self {
        let body = String::from_utf8_lossy(body).into_owned();
        let whole_events = body.rfind("\n\n").map_or("", |end| &body[..end]);
        let data = whole_events
            .lines()
            .filter_map(|line| line.strip_prefix("data:"));
        Self {
            status,
            headers,
            json: serde_json::from_str(&body).unwrap_or_default(),
            events: data
                .filter_map(|data| serde_json::from_str(data).ok())
                .collect(),
            body,
            broken,
        }
    }

    /// Empty if the header is absent.
    pub fn header(&self, name: &str) -> &str {
        let value = self.headers.get(name);
        value.map_or("", |value| value.to_str().unwrap())
    }

    /// Each event, or the body, or each item of a body that is a list.
    fn documents(&self) -> &[Value] {
        match &self.json {
            Value::Null => &self.events,
            Value::Array(items) => items,
            body => std::slice::from_ref(body),
        }
    }

    /// The generated text of each choice, by index.
    pub fn texts(&self) -> Vec<String> {
        let mut texts = Vec::new();
        for (position, document) in self.documents().iter().enumerate() {
            let choices = document["choices"].as_array();
            for part in choices.map_or(std::slice::from_ref(document), Vec::as_slice) {
                let Some(text) = text_of(part) else { continue };
                let listed = if self.json.is_array() { position } else { 0 };
                let index = part["index"]
                    .as_u64()
                    .map_or(listed, |index| index as usize);
                texts.resize(texts.len().max(index + 1), String::new());
                // `/generate` repeats the text so far in each event.
                if part["meta_info"].is_object() {
                    texts[index].clear();
                }
                texts[index] += text;
            }
        }
        texts
    }

    pub fn text(&self) -> String {
        self.texts().concat()
    }

    /// The error object of the body, or of an event.
    pub fn error(&self) -> Option<&Value> {
        let paths = ["/error", "/response/error"];
        self.documents().iter().find_map(|document| {
            let nested = paths.iter().filter_map(|path| document.pointer(path));
            let flat = document["object"] == "error" || document["type"] == "error";
            nested
                .chain(flat.then_some(document))
                .find(|error| error.is_object())
        })
    }

    /// Empty if there is no error.
    pub fn error_message(&self) -> &str {
        self.error()
            .and_then(|error| error["message"].as_str())
            .unwrap_or("")
    }

    /// Whether a client would take this for a whole, successful answer.
    pub fn is_complete(&self) -> bool {
        let ends = ["message_stop", "response.completed", "response.incomplete"];
        let last = self.events.last().and_then(|event| event["type"].as_str());
        let ended = !self.json.is_null()
            || self.body.ends_with("data: [DONE]\n\n")
            || last.is_some_and(|name| ends.contains(&name));
        self.status == 200 && ended && !self.broken && self.error().is_none()
    }

    /// The last usage that was reported, or null.
    pub fn usage(&self) -> &Value {
        let paths = ["/usage", "/response/usage", "/meta_info"];
        let documents = self.documents().iter().rev();
        documents
            .flat_map(|document| paths.iter().filter_map(|path| document.pointer(path)))
            .find(|usage| usage.is_object())
            .unwrap_or(&Value::Null)
    }

    /// For a page of metrics: the sum of the series of `name` whose line holds each of `labels`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let series = self.body.lines().filter(|line| {
            let rest = line.strip_prefix(name);
            rest.is_some_and(|rest| rest.starts_with(['{', ' ']))
                && labels.iter().all(|label| line.contains(label))
        });
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }
}

fn text_of(part: &Value) -> Option<&str> {
    let paths: &[&str] = match part["type"].as_str() {
        Some("response.output_text.delta") => &["/delta"],
        Some("content_block_delta") => &["/delta/text"],
        Some("message") => &["/content/0/text"],
        Some(_) => &[],
        None => &[
            "/text",
            "/delta/content",
            "/message/content",
            "/output/0/content/0/text",
        ],
    };
    paths.iter().find_map(|path| part.pointer(path)?.as_str())
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = if self.broken { " (broken)" } else { "" };
        write!(f, "{}{ending} {:.4000}", self.status, self.body)
    }
}
