//! Reads a small file as editors on any system save it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, anyhow, ensure};

const MAX_FILE_BYTES: u64 = 16 << 20;

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_FILE_BYTES + 1);
    match file.read_to_end(&mut bytes)? as u64 {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is larger than 16 MiB")),
    }
}

/// The text of a UTF-8 or UTF-16 file, without a BOM and with `\n` for line ends.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = read_bounded(path).map_err(Into::into).and_then(decode);
    text.with_context(|| format!("cannot read {}", path.display()))
}

fn decode(bytes: Vec<u8>) -> anyhow::Result<String> {
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            anyhow!("line {line} is not valid UTF-8; save the file as UTF-8")
        })?,
    };
    ensure!(!text.contains('\0'), "it is not text; save it as UTF-8");
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> anyhow::Result<String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    let text = text.ok().filter(|_| odd_byte.is_empty());
    text.context("it begins as UTF-16 but does not stay so; save it as UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let clean = "# caf\u{e9}\npolicy = 1\n";
        for bom in ["", "\u{feff}"] {
            for line_end in ["\n", "\r\n", "\r"] {
                let text = format!("{bom}{}", clean.replace('\n', line_end));
                let wide = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
                let utf8 = text.clone().into_bytes();
                for bytes in [utf8, wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
                    assert_eq!(decode(bytes).unwrap(), clean);
                }
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_the_remedy() {
        let latin1 = decode(b"a = 1\n# caf\xe9\n".to_vec()).unwrap_err();
        assert!(latin1.to_string().starts_with("line 2 is not valid UTF-8"));
        for bytes in [&b"\xff\xfea\0b"[..], b"\xff\xfe\0\0a\0\0\0"] {
            let error = decode(bytes.to_vec()).unwrap_err().to_string();
            assert!(error.ends_with("save it as UTF-8"), "{error}");
        }
    }
}
