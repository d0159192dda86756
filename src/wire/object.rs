//! A JSON object that is scanned once, then sent on with a few top-level members changed.

use std::ops::Range;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::{Json, JsonError, Rope, scan::Cursor};

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Bounds the table of members, and the pieces of each splice. The largest request schema of any
/// engine has about a hundred keys.
const MAX_MEMBERS: usize = 1024;
/// No key that is looked up is longer, even with every letter escaped.
const MAX_UNESCAPED_KEY: usize = 512;

#[derive(Debug)]
struct Member {
    /// With its quotes.
    key: Range<usize>,
    unescaped_key: Option<Box<str>>,
    value: Range<usize>,
}

#[derive(Debug)]
pub struct Object {
    text: Bytes,
    /// Just past the opening brace.
    inside: usize,
    members: Vec<Member>,
}

impl Object {
    pub fn parse(text: Bytes) -> Result<Self, JsonError> {
        Self::scan(text, usize::MAX, |_| {})
    }

    /// Validates all of `text` in one pass. `on_inner_key` sees each key below the top level,
    /// with its quotes.
    pub fn scan(
        mut text: Bytes,
        max_depth: usize,
        mut on_inner_key: impl FnMut(&[u8]),
    ) -> Result<Self, JsonError> {
        if text.starts_with(BYTE_ORDER_MARK) {
            text.advance(BYTE_ORDER_MARK.len());
        }
        simdutf8::compat::from_utf8(&text)
            .map_err(|error| JsonError::Encoding(error.valid_up_to()))?;
        let mut cursor = Cursor::new(&text);
        if !cursor.eat(b'{') {
            return Err(if cursor.end().is_ok() {
                JsonError::Empty
            } else {
                JsonError::NotAnObject
            });
        }
        let inside = cursor.position();
        let mut members = Vec::with_capacity(8);
        let mut more = !cursor.eat(b'}');
        while more {
            if members.len() == MAX_MEMBERS {
                return Err(JsonError::TooWide(MAX_MEMBERS));
            }
            let key = cursor.key()?;
            let value = match cursor.watched_value(max_depth.saturating_sub(1), &mut on_inner_key) {
                Err(JsonError::TooDeep(_)) => Err(JsonError::TooDeep(max_depth)),
                other => other,
            }?;
            let written = &text[key.clone()];
            let unescaped_key = (written.len() <= MAX_UNESCAPED_KEY && written.contains(&b'\\'))
                .then(|| Json(written).as_str())
                .flatten();
            members.push(Member {
                key,
                unescaped_key: unescaped_key.map(Box::from),
                value,
            });
            more = cursor.more(b'}')?;
        }
        cursor.end()?;
        Ok(Self {
            text,
            inside,
            members,
        })
    }

    pub fn text(&self) -> &Bytes {
        &self.text
    }

    /// Each top-level key, unescaped, with its value.
    pub fn members(&self) -> impl DoubleEndedIterator<Item = (&[u8], Json<'_>)> {
        self.members
            .iter()
            .map(|member| (self.name(member), Json(&self.text[member.value.clone()])))
    }

    /// A top-level member: the last of its name, as engines read it. A null one counts as absent.
    pub fn get(&self, name: &str) -> Option<Json<'_>> {
        let (_, value) = self.members().rfind(|(key, _)| *key == name.as_bytes())?;
        (!value.is_null()).then_some(value)
    }

    /// A part of this object, as bytes that share its buffer.
    pub fn share(&self, part: Json<'_>) -> Bytes {
        self.text.slice_ref(part.raw())
    }

    /// The text byte for byte, but without the members that `unwanted` names, and with `edits`.
    pub fn splice(&self, unwanted: impl Fn(&[u8]) -> bool, edits: &Edits) -> Rope {
        let mut rope = Rope::default();
        self.splice_into(&mut rope, &unwanted, edits);
        rope
    }

    fn splice_into(&self, rope: &mut Rope, unwanted: &dyn Fn(&[u8]) -> bool, edits: &Edits) {
        let mut copied = 0;
        let mut cut = |rope: &mut Rope, gap: Range<usize>| {
            rope.push_slice(&self.text, &self.text[copied..gap.start]);
            copied = gap.end;
        };
        // A new value is written once, however often its key is repeated.
        let mut unwritten: SmallVec<[_; 8]> =
            edits.0.iter().map(|(_, value)| value.as_ref()).collect();
        let mut any_kept = false;
        let mut previous_end = self.inside;
        for (index, member) in self.members.iter().enumerate() {
            let name = self.name(member);
            let change = match unwanted(name) {
                true => Some(None),
                false => edits.position(name).map(|at| unwritten[at].take()),
            };
            match change {
                // A removed member takes the comma before it or, at the front, the one after it.
                Some(None) if any_kept => cut(rope, previous_end..member.value.end),
                Some(None) => {
                    let next = self.members.get(index + 1).map(|next| next.key.start);
                    cut(rope, member.key.start..next.unwrap_or(member.value.end));
                }
                Some(Some(value)) => {
                    cut(rope, member.value.clone());
                    value.write(rope);
                    any_kept = true;
                }
                None => any_kept = true,
            }
            previous_end = member.value.end;
        }
        for ((name, _), value) in edits.0.iter().zip(unwritten) {
            let Some(value) = value else { continue };
            cut(rope, previous_end..previous_end);
            for punctuated in [if any_kept { ",\"" } else { "\"" }, name, "\":"] {
                rope.push_copy(punctuated.as_bytes());
            }
            value.write(rope);
            any_kept = true;
        }
        cut(rope, self.text.len()..self.text.len());
    }

    /// A copy with `edits`, for a small object.
    pub fn edited(&self, edits: &Edits) -> Bytes {
        self.splice(|_| false, edits).to_bytes()
    }

    fn name<'a>(&'a self, member: &'a Member) -> &'a [u8] {
        match &member.unescaped_key {
            Some(name) => name.as_bytes(),
            None => &self.text[member.key.start + 1..member.key.end - 1],
        }
    }
}

/// Changes to top-level members. Values are JSON text, and a later change to a key wins.
#[derive(Clone, Debug, Default)]
pub struct Edits(Vec<(&'static str, Option<NewValue>)>);

#[derive(Clone, Debug)]
struct NewValue {
    text: Bytes,
    /// Changes to the members of `text`, which are made as it is written.
    inner: Edits,
}

impl NewValue {
    fn write(&self, rope: &mut Rope) {
        match (!self.inner.is_empty()).then(|| Object::parse(self.text.clone())) {
            Some(Ok(object)) => object.splice_into(rope, &|_| false, &self.inner),
            _ => rope.push_slice(&self.text, &self.text),
        }
    }
}

impl Edits {
    #[must_use]
    pub fn set(self, name: &'static str, value: impl Into<Bytes>) -> Self {
        self.set_edited(name, value.into(), Self::default())
    }

    /// Sets a member to the object `text` with the changes `inner`, and copies none of it.
    #[must_use]
    pub fn set_edited(self, name: &'static str, text: Bytes, inner: Self) -> Self {
        self.with(name, Some(NewValue { text, inner }))
    }

    #[must_use]
    pub fn remove(self, name: &'static str) -> Self {
        self.with(name, None)
    }

    /// These changes, then those of `later`.
    #[must_use]
    pub fn then(self, later: &Self) -> Self {
        later
            .0
            .iter()
            .fold(self, |edits, (name, value)| edits.with(name, value.clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `Some(None)` if the member is removed. The value is without its inner changes.
    pub fn lookup(&self, name: &[u8]) -> Option<Option<&Bytes>> {
        let (_, value) = &self.0[self.position(name)?];
        Some(value.as_ref().map(|value| &value.text))
    }

    /// The changes inside the member `name`.
    pub fn inside(&self, name: &str) -> Self {
        let value = self
            .position(name.as_bytes())
            .and_then(|at| self.0[at].1.as_ref());
        value.map(|value| value.inner.clone()).unwrap_or_default()
    }

    fn position(&self, name: &[u8]) -> Option<usize> {
        self.0
            .iter()
            .position(|(edited, _)| edited.as_bytes() == name)
    }

    fn with(mut self, name: &'static str, value: Option<NewValue>) -> Self {
        self.0.retain(|(edited, _)| *edited != name);
        self.0.push((name, value));
        self
    }
}

#[cfg(test)]
mod tests;
