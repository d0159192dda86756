//! Reads a trace, and tells its format from its content.

mod collector;
mod jsonl;
mod row;
mod table;

use std::io::{self, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use self::{collector::Collector, table::Header};
pub use self::{collector::ReadOptions, row::TimeUnit};
use super::trace::{Trace, TraceError};

/// How much of a file may be looked at to find its format.
const OPENING_BYTES: u64 = 64 << 10;

impl Trace {
    /// In the units that its format implies.
    pub fn read(source: impl Read) -> Result<Self, TraceError> {
        Ok(Self::read_with(source, &ReadOptions::default())?.0)
    }

    /// Also returns what the user should know: what was left out, and which units are in doubt.
    pub fn read_with(
        source: impl Read,
        options: &ReadOptions,
    ) -> Result<(Self, Vec<String>), TraceError> {
        let mut decoded = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(source);
        let mut opening = Vec::new();
        (decoded.by_ref().take(OPENING_BYTES)).read_to_end(&mut opening)?;
        let line_end = match opening.contains(&b'\r') && !opening.contains(&b'\n') {
            true => b'\r',
            false => b'\n',
        };
        to_newlines(&mut opening, line_end);
        let whole = opening.as_slice().chain(Newlines {
            source: decoded,
            line_end,
        });

        let mut rows = Collector::new(options);
        match opening.trim_ascii_start().first() {
            None | Some(b'{' | b'[') => jsonl::read(BufReader::new(whole), &mut rows)?,
            Some(_) => {
                let header = Header::find(&opening).ok_or(TraceError::UnknownFormat)?;
                table::read(whole, &header, &mut rows)?;
            }
        }
        rows.finish()
    }
}

/// Spreadsheets on a Mac may end lines with a carriage return alone.
struct Newlines<R> {
    source: R,
    line_end: u8,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        to_newlines(&mut buffer[..length], self.line_end);
        Ok(length)
    }
}

fn to_newlines(text: &mut [u8], line_end: u8) {
    if line_end != b'\n' {
        let ends = text.iter_mut().filter(|byte| **byte == line_end);
        ends.for_each(|byte| *byte = b'\n');
    }
}
