//! A `multipart/form-data` body that is read in place, and sent on with one field changed at most.
//!
//! Whatever two parsers might read differently is refused, so an engine sees the fields that Baton saw.

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;

use super::Rope;

const MAX_PARTS: usize = 1024;
const MAX_PART_HEADERS: usize = 16;
const MAX_BOUNDARY_BYTES: usize = 70;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormError {
    #[error("this route needs the Content-Type multipart/form-data, with one boundary")]
    NotMultipart,
    #[error("it does not begin with the boundary that its Content-Type names")]
    NoBoundary,
    #[error("it ends before its closing boundary, or its lines do not end with CRLF")]
    Truncated,
    #[error("part {0} has malformed headers, or no Content-Disposition with one plain name")]
    BadPart(usize),
    #[error("it has more than {MAX_PARTS} parts")]
    TooManyParts,
}

#[derive(Debug)]
pub struct Form {
    content_type: String,
    text: Bytes,
    /// Each part's name, and where its value is.
    fields: Vec<(String, Range<usize>)>,
}

impl Form {
    pub fn parse(content_type: &[u8], text: Bytes) -> Result<Self, FormError> {
        let content_type = str::from_utf8(content_type).or(Err(FormError::NotMultipart))?;
        let boundary = parameter(content_type, "multipart/form-data", "boundary")
            .filter(|boundary| {
                (1..=MAX_BOUNDARY_BYTES).contains(&boundary.len()) && boundary.is_ascii()
            })
            .ok_or(FormError::NotMultipart)?;
        let delimiter = format!("\r\n--{boundary}");
        let (opening, next) = (&delimiter.as_bytes()[2..], memmem::Finder::new(&delimiter));

        // A preamble could hold a whole other form.
        let rest = text.trim_ascii_start().strip_prefix(opening);
        let mut at = text.len() - rest.ok_or(FormError::NoBoundary)?.len();
        let mut fields = Vec::new();
        while !text[at..].starts_with(b"--") {
            if fields.len() == MAX_PARTS {
                return Err(FormError::TooManyParts);
            }
            let end = at + next.find(&text[at..]).ok_or(FormError::Truncated)?;
            let (name, head) =
                read_head(&text[at..end]).ok_or(FormError::BadPart(fields.len() + 1))?;
            fields.push((name.to_owned(), at + head..end));
            at = end + delimiter.len();
        }
        if memmem::find(&text[at..], opening).is_some() {
            return Err(FormError::BadPart(fields.len() + 1));
        }
        Ok(Self {
            content_type: content_type.to_owned(),
            text,
            fields,
        })
    }

    pub fn content_type(&self) -> &str {
        &self.content_type
    }

    pub fn text(&self) -> &Bytes {
        &self.text
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.places(name).map(|place| &self.text[place.clone()])
    }

    /// The text byte for byte, but with `value` in the field `name`, if it has that field.
    pub fn with_value(&self, name: &str, value: &[u8]) -> Rope {
        let Some(place) = self.places(name).next() else {
            return self.text.clone().into();
        };
        let mut rope = Rope::default();
        rope.push_slice(&self.text, &self.text[..place.start]);
        rope.push_copy(value);
        rope.push_slice(&self.text, &self.text[place.end..]);
        rope
    }

    fn places(&self, name: &str) -> impl Iterator<Item = &Range<usize>> {
        let named = self.fields.iter().filter(move |(own, _)| own == name);
        named.map(|(_, place)| place)
    }
}

/// A part's name, and the length of what precedes its value.
fn read_head(part: &[u8]) -> Option<(&str, usize)> {
    let mut room = [httparse::EMPTY_HEADER; MAX_PART_HEADERS];
    let parsed = httparse::parse_headers(part.strip_prefix(b"\r\n")?, &mut room);
    let httparse::Status::Complete((length, headers)) = parsed.ok()? else {
        return None;
    };
    let is_disposition =
        |it: &&httparse::Header| it.name.eq_ignore_ascii_case("content-disposition");
    let disposition = only(headers.iter().filter(is_disposition))?.value;
    // A file's name may be in any encoding, and follows the field's.
    let readable = disposition.utf8_chunks().next()?.valid();
    let ends_with_crlf = part[..length + 2].ends_with(b"\r\n\r\n");
    let name = parameter(readable, "form-data", "name").filter(|_| ends_with_crlf)?;
    let hides_a_parameter = disposition[readable.len()..].contains(&b'=');
    (!hides_a_parameter).then_some((name, length + 2))
}

/// The one parameter `name` of a header such as `kind; name="value"`.
fn parameter<'a>(header: &'a str, kind: &str, name: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let mut pieces = header.split(|letter| {
        is_quoted ^= letter == '"';
        letter == ';' && !is_quoted
    });
    pieces
        .next()
        .filter(|first| first.trim_ascii().eq_ignore_ascii_case(kind))?;
    let pairs = pieces.filter_map(|piece| piece.trim_ascii().split_once('='));
    let is_named = |key: &str| {
        key.split('*')
            .next()
            .is_some_and(|key| key.trim().eq_ignore_ascii_case(name))
    };
    let (key, value) = only(pairs.filter(|(key, _)| is_named(key)))?;
    let unquoted = value
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    let value = unquoted.unwrap_or(value);
    // Parsers disagree on escapes, so none may come before another parameter.
    let after_escape = header.split_once('\\').unwrap_or_default().1;
    let is_plain = key.len() == name.len()
        && value == value.trim()
        && !value.contains(['\\', '"'])
        && !after_escape.contains('=');
    is_plain.then_some(value)
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KIND: &[u8] = b"Multipart/Form-Data; charset=utf-8; boundary=\"b; 1\"";

    fn form(parts: &[(&[u8], &[u8])]) -> Vec<u8> {
        let mut text = Vec::new();
        for (disposition, value) in parts {
            let head = b"--b; 1\r\ncontent-disposition: form-data; ";
            text.extend([head, *disposition, b"\r\n\r\n", value, b"\r\n"].concat());
        }
        [text, b"--b; 1--\r\n".to_vec()].concat()
    }

    fn parse(text: &[u8]) -> Result<Form, FormError> {
        Form::parse(KIND, text.to_vec().into())
    }

    #[test]
    fn a_field_is_replaced_and_the_rest_stays_byte_for_byte() {
        let file: (&[u8], &[u8]) = (
            b"name=file; filename=\"a; name=model caf\xe9.wav\"",
            b"\xff\r\n--b\0name=\"model\"",
        );
        let text = form(&[file, (b"name=\"model\"", b"old")]);

        let parsed = parse(&text).unwrap();

        assert_eq!(Vec::from_iter(parsed.values("model")), [b"old"]);
        assert_eq!(
            parsed.with_value("model", b"newer").to_bytes(),
            form(&[file, (b"name=\"model\"", b"newer")])
        );
    }

    #[test]
    fn a_name_that_an_engine_might_read_otherwise_is_refused() {
        let names: [&[u8]; 7] = [
            b"name=\"\"model\"\"",
            b"name=a; name=model",
            b"name=a; name*=utf-8''model",
            b"name=\"mo\\del\"",
            b"name=a; x=\xff; name=model",
            b"name=a\r\nContent-Disposition: form-data; name=model",
            b"filename=model",
        ];
        for name in names {
            let refusal = parse(&form(&[(name, b"x")])).unwrap_err();
            assert_eq!(refusal, FormError::BadPart(1), "{}", name.escape_ascii());
        }
    }

    #[test]
    fn no_other_form_can_hide_behind_another_reading_of_the_boundary() {
        let text = form(&[(b"name=model", b"m")]);
        let doubled = Form::parse(
            b"multipart/form-data; boundary=\"\"b\"\"",
            text.clone().into(),
        );
        assert_eq!(doubled.unwrap_err(), FormError::NotMultipart);
        assert!(parse(&[b"--other\r\n", &text[..]].concat()).is_err());
        assert!(parse(&[b"\r\n", &text[..]].concat()).is_ok());
    }

    #[test]
    fn a_form_that_is_cut_anywhere_is_refused() {
        let text = form(&[(b"name=model", b"m"), (b"name=file", b"")]);
        for length in 0..text.len() - 2 {
            assert!(parse(&text[..length]).is_err(), "{length}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_form_is_refused_or_passes_unchanged(at in 0usize..120, byte: u8) {
            let mut text = form(&[(b"name=model", b"m"), (b"name=file", b"sound")]);
            text[at] = byte;
            if let Ok(parsed) = parse(&text) {
                prop_assert_eq!(parsed.with_value("absent", b"").to_bytes(), text);
            }
        }
    }
}
