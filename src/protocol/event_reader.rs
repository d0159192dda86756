//! Reads one stream's events. Nearly all of them differ from the last one only in their text, and
//! those are recognised without being parsed.

use super::{Event, Route, read_event};
use crate::wire::Json;

#[derive(Debug, Default)]
pub struct EventReader {
    /// The last event that held only text, with that text cut out at `gap`.
    pattern: Vec<u8>,
    gap: usize,
}

impl EventReader {
    /// The same as [`read_event`].
    pub fn read<'a>(&mut self, route: Route, data: &'a [u8]) -> Event<'a> {
        if let Some(text) = self.text_in(data) {
            return Event {
                output: true,
                text: Some(text),
                ..Event::default()
            };
        }
        let event = read_event(route, data);
        let text_alone = Event {
            output: true,
            text: event.text,
            ..Event::default()
        };
        if event == text_alone
            && let Some((before, after)) = event.text.and_then(|text| text.surroundings(data))
        {
            (self.pattern, self.gap) = ([before, after].concat(), before.len());
        }
        event
    }

    fn text_in<'a>(&self, data: &'a [u8]) -> Option<Json<'a>> {
        let (before, after) = self.pattern.split_at(self.gap);
        let text = data
            .strip_prefix(before)
            .filter(|_| !before.is_empty())?
            .strip_suffix(after)?;
        Json::parse(text).filter(|text| text.escaped().is_some_and(|text| !text.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_resembles_the_last_is_still_read_for_what_it_is() {
        let mut reader = EventReader::default();
        for content in [
            r#""a""#,
            r#""b\"\n""#,
            r#""""#,
            "null",
            "7",
            r#""c","tool_calls":[{}],"x":"d""#,
            r#""e"#,
            r#""f""#,
        ] {
            let data = format!(r#"{{"choices":[{{"delta":{{"content":{content}}}}}]}}"#);
            let data = data.as_bytes();
            assert_eq!(
                reader.read(Route::Chat, data),
                read_event(Route::Chat, data),
                "{content}"
            );
        }
    }
}
