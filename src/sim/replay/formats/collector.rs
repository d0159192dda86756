//! Turns a file's rows into a trace: settles their units, and says where those are in doubt.

use std::{collections::BTreeSet, num::NonZeroU32, ops::Range};

use super::row::{Dialect, Row, Time, TimeUnit};
use crate::sim::replay::trace::{BLOCK_TOKENS, Request, Trace, TraceError};

pub(super) const BAILIAN_BLOCK_TOKENS: u32 = 16;
/// The years 2001 to 2096.
const UNIX_SECONDS: Range<f64> = 1e9..4e9;
/// A trace this busy is more likely to be in seconds.
const UNLIKELY_REQUESTS_PER_SECOND: f64 = 100.0;
const NAMED_MODELS: usize = 8;

/// What the user says of a file. It beats what the file's format implies.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    pub time_unit: Option<TimeUnit>,
    pub block_tokens: Option<NonZeroU32>,
    /// Leaves out the requests for every other model.
    pub model: Option<String>,
}

#[derive(Default)]
pub(super) struct Collector {
    options: ReadOptions,
    /// The first row's dialect and time, which set the units of all.
    first: Option<(Dialect, Time)>,
    requests: Vec<Request>,
    /// One more than is ever named, at most.
    models: BTreeSet<String>,
    /// The ids of the rows that have any, and the tokens and blocks of those rows' prompts.
    ids: u64,
    tokens_with_ids: u64,
    blocks_with_ids: u64,
    failed: usize,
    /// The first of them, and their number.
    torn_lines: Option<(usize, usize)>,
}

impl Collector {
    pub fn new(options: &ReadOptions) -> Self {
        Self {
            options: options.clone(),
            ..Self::default()
        }
    }

    pub fn dialect(&self) -> Option<Dialect> {
        self.first.map(|(dialect, _)| dialect)
    }

    fn block_tokens(&self) -> u32 {
        match (self.options.block_tokens, self.dialect()) {
            (Some(tokens), _) => tokens.get(),
            (None, Some(Dialect::Bailian)) => BAILIAN_BLOCK_TOKENS,
            (None, _) => BLOCK_TOKENS,
        }
    }

    fn seconds(&mut self, row: &Row) -> Result<f64, String> {
        let (dialect, first) = *self.first.get_or_insert((row.dialect, row.time));
        let number = match (first, row.time) {
            (Time::Date(_), Time::Date(seconds)) => return Ok(seconds),
            (_, Time::Number(number)) if number < 0.0 => return Err("timestamp is negative".into()),
            (Time::Number(_), Time::Number(number)) => number,
            _ => return Err("some timestamps are dates, and some are numbers".into()),
        };
        let unit = match (self.options.time_unit, dialect) {
            (Some(unit), _) => unit,
            (None, Dialect::Mooncake | Dialect::Baton) => TimeUnit::Ms,
            (None, Dialect::Bailian | Dialect::BurstGpt) => TimeUnit::S,
            (None, Dialect::OtherCsv) => {
                return Err(format!(
                    "the timestamp {number} could be in any unit: give --time-unit s, ms, us or ns"
                ));
            }
        };
        Ok(number / unit.per_second())
    }

    pub fn add(&mut self, row: Row) -> Result<(), String> {
        let at = self.seconds(&row)?;
        let is_wanted = self.options.model.as_ref().is_none_or(|wanted| {
            (row.model.as_ref()).is_some_and(|model| model.eq_ignore_ascii_case(wanted))
        });
        if self.models.len() <= NAMED_MODELS {
            self.models.extend(row.model);
        }
        if !is_wanted {
            return Ok(());
        } else if row.dialect == Dialect::BurstGpt && row.output == 0 {
            self.failed += 1;
            return Ok(());
        }
        let (block_tokens, number) = (self.block_tokens(), self.requests.len() + 1);
        if !row.ids.is_empty() {
            self.ids += row.ids.len() as u64;
            self.tokens_with_ids += u64::from(row.input);
            self.blocks_with_ids += u64::from(row.input.div_ceil(block_tokens));
        }
        self.requests.push(Request {
            tenant: row.tenant,
            ..Request::in_blocks_of(block_tokens, number, at, row.input, row.output, &row.ids)
        });
        Ok(())
    }

    pub fn skip_torn(&mut self, line: usize) {
        self.torn_lines.get_or_insert((line, 0)).1 += 1;
    }

    /// Also returns what the user should know of how the file was read.
    pub fn finish(mut self) -> Result<(Trace, Vec<String>), TraceError> {
        if self.requests.is_empty() && self.failed > 0 {
            return Err(TraceError::OnlyFailed);
        }
        if let (Some(model), [], Some(_)) = (&self.options.model, &*self.requests, self.first) {
            return Err(TraceError::NoSuchModel {
                model: model.clone(),
                others: self.model_names(),
            });
        }
        self.check_block_size()?;
        let trace = Trace::new(std::mem::take(&mut self.requests))?;
        let notes = self.notes(&trace);
        Ok((trace, notes))
    }

    /// Ids may end before a prompt does, but they cannot go on long after it. Bailian's cover all of it.
    fn check_block_size(&self) -> Result<(), TraceError> {
        let has_surplus = self.ids > self.blocks_with_ids * 3 / 2 + 2;
        let has_gaps =
            self.dialect() == Some(Dialect::Bailian) && self.ids < self.blocks_with_ids / 2;
        if self.options.block_tokens.is_none() && (has_surplus || has_gaps) {
            return Err(TraceError::BlockSize {
                assumed: self.block_tokens(),
                found: self.tokens_with_ids.div_ceil(self.ids),
            });
        }
        Ok(())
    }

    fn model_names(&self) -> String {
        let named = self.models.iter().take(NAMED_MODELS);
        let names = Vec::from_iter(named.map(|name| format!("{name:?}"))).join(", ");
        match self.models.len() {
            0 => "no model".to_owned(),
            1..=NAMED_MODELS => names,
            _ => names + " and more",
        }
    }

    fn may_be_in_seconds(&self, trace: &Trace) -> bool {
        let (None, Some((dialect @ (Dialect::Mooncake | Dialect::Baton), Time::Number(first)))) =
            (self.options.time_unit, self.first)
        else {
            return false;
        };
        let span = trace.requests().last().map_or(0.0, |last| last.at);
        let rate = (trace.request_count() - 1) as f64 / span;
        let is_too_busy = dialect == Dialect::Mooncake
            && trace.request_count() >= 10
            && rate > UNLIKELY_REQUESTS_PER_SECOND;
        span > 0.0 && (UNIX_SECONDS.contains(&first) || is_too_busy)
    }

    fn notes(&self, trace: &Trace) -> Vec<String> {
        let (options, mut notes) = (&self.options, Vec::new());
        if self.dialect() == Some(Dialect::Bailian) && options.time_unit.is_none() {
            notes.push(format!(
                "the trace has Bailian's keys, so it is read in seconds and in blocks of {} tokens; \
                 --time-unit and --block-tokens change that",
                self.block_tokens()
            ));
        }
        if self.may_be_in_seconds(trace) {
            notes.push(
                "the timestamps are read as milliseconds, but look like seconds: say which with \
                 --time-unit s or --time-unit ms"
                    .to_owned(),
            );
        }
        if self.models.len() > 1 && options.model.is_none() {
            notes.push(format!(
                "the requests for {} are played as if for one model: choose one with --only-model",
                self.model_names()
            ));
        }
        if self.failed > 0 {
            notes.push(format!(
                "failed requests, which have no response tokens, are left out: {} in all",
                self.failed
            ));
        }
        notes.extend(self.torn_lines.map(|(first, count)| {
            format!("unfinished lines are left out: {count} in all, the first at line {first}")
        }));
        notes
    }
}
