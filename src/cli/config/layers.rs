//! Lays flags and variables over the file, and traces a bad value back to where it was written.
//!
//! No message quotes a line of the file, since that line may hold a secret.

use std::fmt::Display;

use anyhow::{anyhow, bail};
use toml::{Table, Value, de::DeTable};

use super::Config;

/// What is wrong with one key, such as `timeouts.connect` or `instances[2].url`.
pub struct Problem {
    key: String,
    message: String,
}

impl Problem {
    pub fn new(key: impl Display, message: impl Display) -> Self {
        Self {
            key: key.to_string(),
            message: message.to_string(),
        }
    }

    pub fn needs_feature(key: &str, feature: &str) -> Self {
        let message = format!("this baton was built without the Cargo feature `{feature}`");
        Self::new(key, message)
    }
}

/// A value from a flag or a variable.
#[derive(Clone)]
pub struct Override {
    /// The flag or variable, by name.
    pub origin: String,
    pub key: String,
    pub value: Value,
}

pub struct Layers<'a> {
    file_name: &'a str,
    file_text: &'a str,
    overrides: Vec<&'a Override>,
    pub merged: Table,
}

impl<'a> Layers<'a> {
    pub fn from_file(file_name: &'a str, file_text: &'a str) -> anyhow::Result<Self> {
        let merged = file_text.parse().map_err(|error: toml::de::Error| {
            let line = line_at(file_text, error.span().map_or(0, |span| span.start));
            anyhow!("{file_name}, line {line}: bad TOML: {}", error.message())
        })?;
        Ok(Self {
            file_name,
            file_text,
            overrides: Vec::new(),
            merged,
        })
    }

    /// Later layers win.
    pub fn lay_over(&mut self, layer: &'a Override) -> anyhow::Result<()> {
        let mut names = layer.key.split('.');
        let leaf = names.next_back().unwrap_or_default();
        let mut table = &mut self.merged;
        for name in names {
            table = match table.entry(name).or_insert(Table::new().into()) {
                Value::Table(inner) => inner,
                _ => bail!("{}: {}: {name} is not a table", layer.origin, layer.key),
            };
        }
        // A secret and its file are two ways to write one setting.
        if layer.key.starts_with("auth.") {
            match leaf.strip_suffix("_file") {
                Some(inline) => table.remove(inline),
                None => table.remove(&format!("{leaf}_file")),
            };
        }
        table.insert(leaf.to_owned(), layer.value.clone());
        self.overrides.push(layer);
        Ok(())
    }

    pub fn config(&self) -> anyhow::Result<Config> {
        let config = serde_path_to_error::deserialize(self.merged.clone())
            .map_err(|error| Problem::new(error.path(), in_plain_words(error.inner().message())))
            .and_then(|config: Config| config.validate().map(|()| config));
        config
            .map_err(|Problem { key, message }| anyhow!("{}: {key}: {message}", self.origin(&key)))
    }

    fn origin(&self, key: &str) -> String {
        let is_related = |layer: &&&Override| {
            let mut common = steps(&layer.key).zip(steps(key));
            common.all(|(ours, theirs)| ours == theirs)
        };
        match (self.overrides.iter().rfind(is_related), self.line_of(key)) {
            (Some(layer), _) => layer.origin.clone(),
            (None, Some(line)) => format!("{}, line {line}", self.file_name),
            (None, None) => self.file_name.to_owned(),
        }
    }

    /// The line of a key, or of the nearest table around it that the file has.
    fn line_of(&self, key: &str) -> Option<usize> {
        let document = DeTable::parse(self.file_text).ok()?;
        let mut steps = steps(key);
        let mut found = document.get_ref().get(steps.next()?)?;
        for step in steps {
            let inner = match step.parse::<usize>() {
                Ok(index) => found.get_ref().get(index),
                Err(_) => found.get_ref().get(step),
            };
            let Some(inner) = inner else { break };
            found = inner;
        }
        Some(line_at(self.file_text, found.span().start))
    }
}

fn steps(key: &str) -> impl Iterator<Item = &str> {
    key.split(['.', '[', ']']).filter(|step| !step.is_empty())
}

fn line_at(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    1 + before.filter(|&byte| byte == b'\n').count()
}

/// serde speaks of Rust's types; the reader wrote TOML.
fn in_plain_words(message: &str) -> String {
    let wording = [
        ("unknown field", "unknown key"),
        ("missing field", "missing key"),
        ("expected a duration", "expected a duration such as \"30s\""),
        ("expected a boolean", "expected true or false"),
        ("expected u16", "expected a whole number up to 65535"),
        ("expected u32", "expected a whole number, zero or more"),
        ("expected u64", "expected a whole number, zero or more"),
        ("expected usize", "expected a whole number, zero or more"),
        ("expected f32", "expected a number"),
        ("expected f64", "expected a number"),
        (
            "type: map, expected a sequence",
            "table, expected [[a list]]",
        ),
        ("expected a sequence", "expected a list"),
        ("parsable string", "a size such as \"64 MiB\""),
    ];
    if let Some((found, _type_name)) = message.split_once("expected struct ") {
        return format!("{found}expected a table");
    }
    let reword = |message: String, (theirs, ours)| message.replace(theirs, ours);
    wording.into_iter().fold(message.to_owned(), reword)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        Config::from_toml(text).unwrap_err().to_string()
    }

    #[test]
    fn an_error_names_the_line_the_key_and_what_was_expected() {
        let instance = "[[instances]]\nid = 'a'\nrole = 'hybrid'\nurl = 'h:1'\n";
        let second = |from, to| format!("{instance}{}", instance.replace(from, to));
        for (text, place, expected) in [
            ("\npolcy = 'x'", "line 2: polcy", "`policy`"),
            ("policy = 'fast'", "line 1: policy", "round-robin"),
            ("\n\nbatch_cap = 0", "line 3: batch_cap", "512"),
            ("listen = ':80'", "line 1: listen", "0.0.0.0:8800"),
            ("protocol = 'nixl2'", "line 1: protocol", "or auto"),
            ("[timeouts]\nconnect = 2", "line 2: timeouts.connect", "30s"),
            ("[timeouts]\nstall = '0s'", "line 2: timeouts.stall", "zero"),
            ("queue.max_wait = '999y'", "line 1: queue.max_wait", "years"),
            ("[retry]\n\nbudget = nan", "line 3: retry.budget", "from 0"),
            ("[limits]\nnesting = -1", "line 2: limits.nest", "whole"),
            ("[tls]\ncert_file = 'c'", "line 2: tls.cert_file", "tls"),
            ("limits.body = 'lots'", "line 1: limits.body", "64 MiB"),
            ("log.level = ''", "line 1: log.level", "debug or trace"),
            ("a = 1\nb = \n", "line 2: bad TOML", "expected"),
            (&second("h:1", "h"), "instances[1]", "no port"),
            (&second("id = 'a'", ""), "line 5: instances[1]", "an id"),
            (&second("h:1", "h:2"), "line 6: instances[1].id", "same id"),
        ] {
            let error = refusal(text);
            assert!(error.contains(place) && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn an_error_never_repeats_a_secret() {
        for text in [
            "[auth]\nadmin_token = \"7654321",
            "[auth]\nadmin_token = 7654321",
            "[auth]\nadmin_tokn = '7654321'",
            "[auth]\napi_key = ['a', 7654321]",
            "[auth]\nengine_key = '7654321 \u{e9}'",
            "share_state = 'http://me:7654321@host'",
        ] {
            let error = refusal(text);
            assert!(!error.contains("7654321"), "{error}");
        }
    }
}
