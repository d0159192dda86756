//! Checks JSON syntax and finds where values end, without building anything.

use std::ops::Range;

use smallvec::SmallVec;

use super::runs::{escape_length, integer_run, plain_run, string_run};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("it is empty")]
    Empty,
    #[error("it is not valid UTF-8 (at byte {0})")]
    Encoding(usize),
    #[error("it is not a JSON object")]
    NotAnObject,
    #[error("it is not valid JSON: expected {expected} at byte {at}")]
    Syntax { expected: &'static str, at: usize },
    #[error("it is not valid JSON: it ends early, where {0} should follow")]
    Truncated(&'static str),
    #[error("its nesting is deeper than the limit of {0} levels")]
    TooDeep(usize),
    #[error("it has more than {0} top-level keys")]
    TooWide(usize),
}

/// A position in JSON text. It keeps its own stack, so deep input cannot overflow the thread's.
#[derive(Clone, Debug)]
pub(super) struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    /// Skips white space, then takes `byte` if it comes next.
    pub fn eat(&mut self, byte: u8) -> bool {
        self.skip_space();
        self.take(|next| next == byte)
    }

    pub fn position(&self) -> usize {
        self.at
    }

    pub fn end(&mut self) -> Result<(), JsonError> {
        self.skip_space();
        if self.peek().is_some() {
            return Err(self.expected("the end of the text"));
        }
        Ok(())
    }

    /// Takes a key and its colon. The range includes the key's quotes.
    pub fn key(&mut self) -> Result<Range<usize>, JsonError> {
        if !self.eat(b'"') {
            return Err(self.expected("a key in double quotes"));
        }
        let start = self.at - 1;
        self.rest_of_string()?;
        let key = start..self.at;
        if !self.eat(b':') {
            return Err(self.expected("':'"));
        }
        Ok(key)
    }

    /// Takes what follows an entry of a container: true after a comma, false after `closer`.
    pub fn more(&mut self, closer: u8) -> Result<bool, JsonError> {
        if self.eat(b',') {
            Ok(true)
        } else if self.eat(closer) {
            Ok(false)
        } else {
            Err(self.expected(if closer == b'}' {
                "',' or '}'"
            } else {
                "',' or ']'"
            }))
        }
    }

    pub fn value(&mut self) -> Result<Range<usize>, JsonError> {
        self.watched_value(usize::MAX, |_| {})
    }

    /// Takes one value that may hold `levels` of nesting, showing `on_key` each key inside it.
    pub fn watched_value(
        &mut self,
        levels: usize,
        mut on_key: impl FnMut(&[u8]),
    ) -> Result<Range<usize>, JsonError> {
        self.skip_space();
        let start = self.at;
        let mut closers = SmallVec::<[u8; 16]>::new();
        loop {
            if closers.last() == Some(&b'}') {
                on_key(&self.text[self.key()?]);
            } else if !closers.is_empty() {
                self.at += integer_run(&self.text[self.at..]);
            }
            if let Some(closer) = self.scalar_or_opener()? {
                if closers.len() == levels {
                    return Err(JsonError::TooDeep(levels));
                }
                if !self.eat(closer) {
                    closers.push(closer);
                    continue;
                }
            }
            loop {
                match closers.last() {
                    None => return Ok(start..self.at),
                    Some(&closer) if self.more(closer)? => break,
                    Some(_) => closers.pop(),
                };
            }
        }
    }

    /// Takes a whole scalar, or the first byte of a container, whose closer it then returns.
    fn scalar_or_opener(&mut self) -> Result<Option<u8>, JsonError> {
        self.skip_space();
        match self.peek() {
            Some(b'"') => {
                self.at += 1;
                self.rest_of_string()?;
            }
            Some(opener @ (b'{' | b'[')) => {
                self.at += 1;
                return Ok(Some(if opener == b'{' { b'}' } else { b']' }));
            }
            Some(b'-' | b'0'..=b'9') => self.number()?,
            _ => {
                let rest = &self.text[self.at..];
                let word = ["null", "true", "false"]
                    .iter()
                    .find(|word| rest.starts_with(word.as_bytes()));
                self.at += word.ok_or_else(|| self.expected("a value"))?.len();
            }
        }
        Ok(None)
    }

    fn number(&mut self) -> Result<(), JsonError> {
        self.take(|byte| byte == b'-');
        if !self.take(|byte| byte == b'0') {
            self.digits()?;
        }
        if self.take(|byte| byte == b'.') {
            self.digits()?;
        }
        if self.take(|byte| matches!(byte, b'e' | b'E')) {
            self.take(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), JsonError> {
        if !self.take(|byte| byte.is_ascii_digit()) {
            return Err(self.expected("a digit"));
        }
        while self.take(|byte| byte.is_ascii_digit()) {}
        Ok(())
    }

    fn rest_of_string(&mut self) -> Result<(), JsonError> {
        loop {
            self.at += plain_run(&self.text[self.at..]);
            match self.peek() {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(());
                }
                Some(b'\\') => {
                    let escape = escape_length(&self.text[self.at + 1..]);
                    self.at += 1 + escape.ok_or_else(|| self.expected("a valid escape"))?;
                }
                Some(0x20..) => {}
                _ => return Err(self.expected("a closing quote or an escaped control character")),
            }
            self.at += string_run(&self.text[self.at..]);
        }
    }

    fn peek(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    fn take(&mut self, wanted: impl FnOnce(u8) -> bool) -> bool {
        let taken = self.peek().is_some_and(wanted);
        self.at += usize::from(taken);
        taken
    }

    fn skip_space(&mut self) {
        while self.take(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t')) {}
    }

    fn expected(&self, expected: &'static str) -> JsonError {
        match self.peek() {
            Some(_) => JsonError::Syntax {
                expected,
                at: self.at,
            },
            None => JsonError::Truncated(expected),
        }
    }
}
