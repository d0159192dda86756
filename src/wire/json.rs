//! A borrowed view of one JSON value, read only as far as it is asked.

use std::{borrow::Cow, iter};

use bytes::Bytes;

use super::scan::Cursor;

/// Valid JSON text with no white space around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Json<'a>(pub(super) &'a [u8]);

impl<'a> Json<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor::new(text);
        let value = cursor.value().ok()?;
        cursor.end().ok()?;
        Some(Self(&text[value]))
    }

    pub fn raw(self) -> &'a [u8] {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == b"null"
    }

    pub fn is_true(self) -> bool {
        self.0 == b"true"
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with(b"[")
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with(b"{")
    }

    /// Whether it is null, false, or an empty string, array or object.
    pub fn is_blank(self) -> bool {
        match self.0 {
            b"null" | b"false" | b"\"\"" => true,
            [b'[' | b'{', inside @ .., _] => inside.trim_ascii().is_empty(),
            _ => false,
        }
    }

    /// A whole number that is not negative. Like the engines, it takes `3.0` for 3.
    pub fn as_u64(self) -> Option<u64> {
        let text = str::from_utf8(self.0).ok()?;
        text.parse().ok().or_else(|| {
            let number: f64 = text.parse().ok()?;
            (number >= 0.0 && number.fract() == 0.0).then_some(number as u64)
        })
    }

    /// A count, held at `u32::MAX` if it is larger.
    pub fn as_count(self) -> Option<u32> {
        self.as_u64()
            .map(|number| number.try_into().unwrap_or(u32::MAX))
    }

    /// What stands between a string's quotes, with its escapes as written.
    pub fn escaped(self) -> Option<&'a [u8]> {
        self.0.strip_prefix(b"\"")?.strip_suffix(b"\"")
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let escaped = self.escaped()?;
        if escaped.contains(&b'\\') {
            serde_json::from_slice(self.0).ok().map(Cow::Owned)
        } else {
            str::from_utf8(escaped).ok().map(Cow::Borrowed)
        }
    }

    /// A tree, for a small value. Null if a tree cannot hold it.
    pub fn to_value(self) -> serde_json::Value {
        serde_json::from_slice(self.0).unwrap_or_default()
    }

    /// What stands between an array's brackets.
    pub fn listed(self) -> Option<&'a [u8]> {
        Some(self.0.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii())
    }

    /// Whether it is the string `text`, however that is escaped.
    pub fn is(self, text: &str) -> bool {
        self.as_str().is_some_and(|string| string == text)
    }

    /// An object's member. A null one counts as absent.
    pub fn get(self, name: &str) -> Option<Self> {
        let (_, value) = self.members().find(|(key, _)| *key == name.as_bytes())?;
        (!value.is_null()).then_some(value)
    }

    /// The same as [`Self::get`] for each name, but the object is read only once.
    pub fn pick<const N: usize>(self, names: [&str; N]) -> [Option<Self>; N] {
        let mut found = [None; N];
        for (key, value) in self.members() {
            if let Some(at) = names.iter().position(|name| name.as_bytes() == key) {
                found[at].get_or_insert(value);
            }
        }
        found.map(|value| value.filter(|value| !value.is_null()))
    }

    pub fn at(self, path: &[&str]) -> Option<Self> {
        path.iter().try_fold(self, |value, name| value.get(name))
    }

    /// An object's keys, without quotes and with escapes as written, and their values.
    pub fn members(self) -> impl Iterator<Item = (&'a [u8], Self)> {
        self.entries(b'{', b'}', move |cursor| {
            let key = cursor.key().ok()?;
            Some((
                &self.0[key.start + 1..key.end - 1],
                Self(&self.0[cursor.value().ok()?]),
            ))
        })
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.entries(b'[', b']', move |cursor| {
            Some(Self(&self.0[cursor.value().ok()?]))
        })
    }

    pub fn first(self) -> Option<Self> {
        self.items().next()
    }

    fn entries<T>(
        self,
        opener: u8,
        closer: u8,
        read: impl Fn(&mut Cursor<'a>) -> Option<T>,
    ) -> impl Iterator<Item = T> {
        let mut cursor = Cursor::new(self.0);
        let mut more = cursor.eat(opener) && !cursor.eat(closer);
        iter::from_fn(move || {
            let entry = more.then(|| read(&mut cursor)).flatten();
            more = entry.is_some() && cursor.more(closer) == Ok(true);
            entry
        })
    }

    /// What comes before and after this value in `text`, if it is a part of that.
    pub fn surroundings(self, text: &[u8]) -> Option<(&[u8], &[u8])> {
        let start = self.0.as_ptr().addr().checked_sub(text.as_ptr().addr())?;
        Some((text.get(..start)?, text.get(start + self.0.len()..)?))
    }

    /// A copy of `text`, of which this value must be a part, with `new` in the value's place.
    pub fn replaced_in(self, text: &[u8], new: &[&[u8]]) -> Option<Vec<u8>> {
        let (before, after) = self.surroundings(text)?;
        Some([&[before], new, &[after]].concat().concat())
    }

    /// A copy of `text` in which this object, a part of it, has the member `name` set to `new`.
    pub fn with_member_in(self, text: &[u8], name: &str, new: &[u8]) -> Option<Vec<u8>> {
        if let Some((_, old)) = self.members().find(|(key, _)| *key == name.as_bytes()) {
            return old.replaced_in(text, &[new]);
        }
        let open = self.0.strip_suffix(b"}")?;
        let comma: &[u8] = if self.is_blank() { b"" } else { b"," };
        self.replaced_in(text, &[open, comma, &quoted(name), b":", new, b"}"])
    }
}

/// `text` as a JSON string.
pub fn quoted(text: &str) -> Bytes {
    serde_json::Value::from(text).to_string().into()
}
