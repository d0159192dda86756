//! Traces with one JSON object on each line: Mooncake's, Bailian's and Baton's own.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read},
};

use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};

use super::{
    collector::{BAILIAN_BLOCK_TOKENS, Collector},
    row::{Dialect, Row, Time, token_count},
};
use crate::sim::replay::trace::{BLOCK_TOKENS, TraceError};

const MAX_LINE_BYTES: u64 = 16 << 20;
const RECORDED_VERSION: u32 = 1;
const RECORDED_OPENING: &str = r#"{"baton_trace":"#;

pub(super) fn read(mut lines: impl BufRead, rows: &mut Collector) -> Result<(), TraceError> {
    let mut text = String::new();
    for line in 1.. {
        text.clear();
        let at_line = |problem| TraceError::Line { line, problem };
        match lines.by_ref().take(MAX_LINE_BYTES).read_line(&mut text)? as u64 {
            0 => break,
            MAX_LINE_BYTES => {
                let problem = "it is longer than 16 MiB: expected one JSON object on each line";
                return Err(at_line(problem.to_owned()));
            }
            _ => {}
        }
        // Files that were joined may each have brought a byte-order mark.
        let mut text = text.trim_start_matches('\u{feff}').trim();
        // A recording that was joined to an unfinished line begins inside that line.
        if let Some(start @ 1..) = text.rfind(RECORDED_OPENING)
            && is_recorded(&text[..start], rows)
        {
            rows.skip_torn(line);
            text = &text[start..];
        }
        if text.is_empty() {
            continue;
        } else if !text.starts_with('{') {
            return Err(at_line("expected one JSON object on each line".to_owned()));
        }
        match serde_json::from_str(text) {
            Ok(keys) => (Object::new(keys).row())
                .and_then(|row| rows.add(row))
                .map_err(at_line)?,
            Err(error) if error.is_eof() && is_recorded(text, rows) => rows.skip_torn(line),
            Err(error) => {
                let problem = error.to_string().replace(" at line 1 column", " at column");
                return Err(at_line(problem));
            }
        }
    }
    Ok(())
}

/// A router that is still writing, has crashed or has filled its disk leaves a line unfinished.
fn is_recorded(text: &str, rows: &Collector) -> bool {
    text.starts_with(RECORDED_OPENING)
        || (RECORDED_OPENING.starts_with(text) && rows.dialect() == Some(Dialect::Baton))
}

/// Its keys are in lower case.
struct Object<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Object<'a> {
    fn new(keys: BTreeMap<String, &'a RawValue>) -> Self {
        let lowered = |(key, value): (String, _)| (key.to_ascii_lowercase(), value);
        Self(keys.into_iter().map(lowered).collect())
    }

    fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let value = self.0.get(key).map_or("null", |value| value.get());
        serde_json::from_str(value).map_err(|error| {
            let error = error.to_string();
            let cause = error.split(" at line ").next().unwrap_or_default();
            format!("{key}: {cause}")
        })
    }

    fn number(&self, key: &str) -> Result<f64, String> {
        self.optional(key)?
            .ok_or_else(|| format!("{key}: it is missing"))
    }

    fn length(&self, key: &str) -> Result<u32, String> {
        token_count(self.number(key)?).map_err(|problem| format!("{key}: {problem}"))
    }

    /// Many traces number their users.
    fn name(&self, key: &str) -> Result<Option<String>, String> {
        match self.optional(key)? {
            None => Ok(None),
            Some(Value::String(name)) => Ok(Some(name)),
            Some(Value::Number(number)) => Ok(Some(number.to_string())),
            Some(_) => Err(format!("{key}: expected a name or a number")),
        }
    }

    fn dialect(&self) -> Result<Dialect, String> {
        let is_bailian = self.0.contains_key("chat_id") && self.0.contains_key("turn");
        match self.optional("baton_trace")? {
            Some(RECORDED_VERSION) => Ok(Dialect::Baton),
            Some(other) => Err(format!(
                "it was recorded in version {other} of the format: use a newer Baton"
            )),
            None if is_bailian => Ok(Dialect::Bailian),
            None => Ok(Dialect::Mooncake),
        }
    }

    fn row(&self) -> Result<Row, String> {
        let mut row = Row {
            dialect: self.dialect()?,
            time: Time::Number(self.number("timestamp")?),
            input: self.length("input_length")?,
            output: self.length("output_length")?,
            ids: self.optional("hash_ids")?.unwrap_or_default(),
            tenant: self.name("tenant")?.map(Into::into),
            model: self.name("model").unwrap_or_default(),
        };
        // People add Bailian's keys to Mooncake's traces, whose ids are far fewer, or absent.
        let has_empty_list = row.ids.is_empty() && self.0.contains_key("hash_ids");
        let has_large_blocks = row.input > BAILIAN_BLOCK_TOKENS
            && !has_empty_list
            && row.ids.len() <= row.input.div_ceil(BLOCK_TOKENS) as usize;
        if row.dialect == Dialect::Bailian && has_large_blocks {
            row.dialect = Dialect::Mooncake;
        }
        Ok(row)
    }
}
