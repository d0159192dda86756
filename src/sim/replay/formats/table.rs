//! Traces in CSV: Azure's, BurstGPT's, and tables with Mooncake's keys for columns.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord, Terminator, Trim};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{
    collector::Collector,
    row::{Dialect, Row, Time, token_count},
};
use crate::sim::replay::trace::TraceError;

const DELIMITERS: [u8; 3] = *b",;\t";
/// A spreadsheet may have a title above its header.
const HEADER_WITHIN_LINES: usize = 20;
/// Names are in lower case, and have nothing between their words.
const INPUT: [&str; 3] = ["contexttokens", "requesttokens", "inputlength"];
const OUTPUT: [&str; 3] = ["generatedtokens", "responsetokens", "outputlength"];

fn reader<R: Read>(source: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        // So that a record has passed its line's end once it is read. A carriage return is trimmed.
        .terminator(Terminator::Any(b'\n'))
        .from_reader(source)
}

/// Where each value is.
pub(super) struct Header {
    line: usize,
    delimiter: u8,
    names: StringRecord,
    dialect: Dialect,
    time: usize,
    input: usize,
    output: usize,
    ids: Option<usize>,
    tenant: Option<usize>,
    model: Option<usize>,
}

impl Header {
    /// Looks in the opening of a file.
    pub fn find(opening: &[u8]) -> Option<Self> {
        let lines = (1..=HEADER_WITHIN_LINES).zip(opening.split(|&byte| byte == b'\n'));
        let mut guesses = lines.flat_map(|line| DELIMITERS.map(|delimiter| (line, delimiter)));
        guesses.find_map(|((line, text), delimiter)| Self::parse(line, text, delimiter))
    }

    fn parse(line: usize, text: &[u8], delimiter: u8) -> Option<Self> {
        let names = reader(text, delimiter).into_records().next()?.ok()?;
        let plain = |name: &str| name.to_lowercase().replace([' ', '\u{a0}', '_', '-'], "");
        let column = |any: &[&str]| names.iter().position(|name| any.contains(&&*plain(name)));
        Some(Self {
            line,
            delimiter,
            dialect: column(&["requesttokens"]).map_or(Dialect::OtherCsv, |_| Dialect::BurstGpt),
            time: column(&["timestamp"])?,
            input: column(&INPUT)?,
            output: column(&OUTPUT)?,
            ids: column(&["hashids"]),
            tenant: column(&["tenant"]),
            model: column(&["model"]),
            names,
        })
    }

    fn row(&self, cells: &StringRecord) -> Result<Row, String> {
        // An unquoted `1,200` would shift the values after it into the wrong columns.
        if cells.iter().skip(self.names.len()).any(|it| !it.is_empty()) {
            let (found, expected) = (cells.len(), self.names.len());
            return Err(format!("it has {found} values for {expected} columns"));
        }
        let filled = |column: Option<usize>| cells.get(column?).filter(|cell| !cell.is_empty());
        let ids = match filled(self.ids).and(self.ids) {
            Some(column) => self.cell(cells, column, ids)?,
            None => Vec::new(),
        };
        Ok(Row {
            dialect: self.dialect,
            time: self.cell(cells, self.time, time)?,
            input: self.cell(cells, self.input, length)?,
            output: self.cell(cells, self.output, length)?,
            ids,
            tenant: filled(self.tenant).map(Into::into),
            model: filled(self.model).map(Into::into),
        })
    }

    fn cell<T>(
        &self,
        cells: &StringRecord,
        column: usize,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        let name = &self.names[column];
        match cells.get(column).unwrap_or_default() {
            "" => Err(format!("{name}: it is missing")),
            text => parse(text).map_err(|problem| format!("{name}: {problem}")),
        }
    }
}

fn expected(what: &str, text: &str) -> String {
    let excerpt = &text[..text.floor_char_boundary(40)];
    format!("expected {what}, found {excerpt:?}")
}

/// A date without an offset counts as UTC, which is as good as any: only differences matter.
fn time(text: &str) -> Result<Time, String> {
    if let Some(number) = text.parse().ok().filter(|number: &f64| number.is_finite()) {
        return Ok(Time::Number(number));
    }
    let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    match text.parse::<Timestamp>().or_else(in_utc) {
        Ok(moment) if text.contains(':') => Ok(Time::Date(moment.as_duration().as_secs_f64())),
        _ => Err(expected(
            "a number such as 7.5, or a time such as 2024-02-03 09:00:07.5",
            text,
        )),
    }
}

fn length(text: &str) -> Result<u32, String> {
    // Much of the world writes a thousand as `1.000`.
    let may_be_grouped = (text.split_once('.')).is_some_and(|(whole, rest)| {
        (1..=3).contains(&whole.len()) && whole != "0" && rest.len() == 3
    });
    match text.parse() {
        Ok(tokens) if !may_be_grouped => token_count(tokens),
        _ => Err(expected("a whole number without separators", text)),
    }
}

fn ids(text: &str) -> Result<Vec<u64>, String> {
    serde_json::from_str(text).map_err(|_| expected("a list such as [0, 1, 2]", text))
}

/// `source` is the whole file, header included.
pub(super) fn read(
    source: impl Read,
    header: &Header,
    rows: &mut Collector,
) -> Result<(), TraceError> {
    let mut records = reader(source.chain(&b"\n"[..]), header.delimiter);
    let mut cells = StringRecord::new();
    while records.read_record(&mut cells).map_err(io::Error::from)? {
        let line = records.position().line() as usize - 1;
        // Files that were joined repeat their header.
        let unmarked = cells.iter().map(|it| it.trim_matches(['\u{feff}', '"']));
        if line <= header.line || cells.iter().all(str::is_empty) || unmarked.eq(&header.names) {
            continue;
        }
        let rows_within = |cell: &str| {
            let lines = cell.lines().skip(1);
            let is_row = |text: &&str| {
                let mut records = reader(text.as_bytes(), header.delimiter).into_records();
                matches!(records.next(), Some(Ok(cells)) if header.row(&cells).is_ok())
            };
            lines.filter(is_row).count()
        };
        if let swallowed @ 1.. = cells.iter().map(rows_within).sum::<usize>() {
            let problem = format!("a quote before it is not closed, and hides {swallowed} rows");
            return Err(TraceError::Line { line, problem });
        }
        let added = header.row(&cells).and_then(|row| rows.add(row));
        added.map_err(|problem| TraceError::Line { line, problem })?;
    }
    Ok(())
}
