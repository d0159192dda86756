//! Reads the Prometheus text format, without copying.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// Everything after the name.
    rest: &'a str,
}

/// Only names are read here: an engine lists hundreds of samples, and few are wanted.
pub fn samples(text: &str) -> impl Iterator<Item = Sample<'_>> {
    text.lines()
        .map(str::trim_ascii_start)
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| {
            let end = memchr::memchr3(b'{', b' ', b'\t', line.as_bytes())?;
            let (name, rest) = line.split_at(end);
            Some(Sample { name, rest })
        })
}

impl<'a> Sample<'a> {
    /// `None` unless it is a finite number.
    pub fn value(&self) -> Option<f64> {
        // Label values may hold braces, but nothing after the labels does.
        let after_labels = self.rest.rsplit('}').next()?;
        let value: f64 = after_labels.split_ascii_whitespace().next()?.parse().ok()?;
        value.is_finite().then_some(value)
    }

    /// The value as it was written, with its escapes.
    pub fn label(&self, wanted: &str) -> Option<&'a str> {
        let mut rest = self.rest.trim_ascii_start().strip_prefix('{')?;
        loop {
            let (name, after) = rest.split_once('=')?;
            let quoted = after.trim_ascii_start().strip_prefix('"')?;
            let mut escaped = false;
            let end = quoted.bytes().position(|byte| {
                let closes = byte == b'"' && !escaped;
                escaped = byte == b'\\' && !escaped;
                closes
            })?;
            if name.trim_matches([',', ' ', '\t']) == wanted {
                return Some(&quoted[..end]);
            }
            rest = &quoted[end + 1..];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn labels_may_hold_anything() {
        let line = r#"up{model="a} \"b=\",rank=\"9\" \\", rank="1",} 2.5e1 1700000000"#;
        let sample = samples(line).next().unwrap();

        assert_eq!(
            (sample.name, sample.label("rank"), sample.value()),
            ("up", Some("1"), Some(25.0))
        );
        assert_eq!(sample.label("absent"), None);
    }

    #[test]
    fn comments_blank_lines_and_non_numbers_give_no_value() {
        let text = "# HELP a b\r\n\r\na NaN\r\nb +Inf\r\nc\t3\r\n";
        assert_eq!(
            Vec::from_iter(samples(text).filter_map(|sample| sample.value())),
            [3.0]
        );
    }

    proptest! {
        #[test]
        fn a_label_is_always_part_of_its_line(text in r#"[a{}=", \\\né0-9]{0,40}"#) {
            for sample in samples(&text) {
                prop_assert!(sample.value().is_none_or(f64::is_finite));
                prop_assert!(sample.label("a").is_none_or(|label| text.contains(label)));
            }
        }
    }
}
