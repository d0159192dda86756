//! Reads a trace, and tells its format from its content.

mod collector;
mod jsonl;
mod row;
mod table;

use std::io::{BufReader, Read};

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
        let whole = opening.as_slice().chain(decoded);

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
