//! The scanner and the splicer, held to `serde_json`.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::*;

fn parse(text: &str) -> Result<Object, JsonError> {
    Object::parse(Bytes::copy_from_slice(text.as_bytes()))
}

fn spliced(text: &str, edits: &Edits) -> String {
    let rope = parse(text).unwrap().splice(|name| name == b"rid", edits);
    assert_eq!(rope.size(), rope.to_bytes().len());
    String::from_utf8(rope.to_bytes().into()).unwrap()
}

#[test]
fn untouched_bytes_keep_their_spelling() {
    let text = "{ \"b\" : 1.50e+3,\r\n \"stream\":true , \"a\":\"\\u00e9\" }\r\n";
    assert_eq!(spliced(text, &Edits::default()), text);
    assert_eq!(
        spliced(
            text,
            &Edits::default().set("stream", "false").set("new", "[]")
        ),
        "{ \"b\" : 1.50e+3,\r\n \"stream\":false , \"a\":\"\\u00e9\",\"new\":[] }\r\n",
    );
}

#[test]
fn an_unwanted_key_goes_however_often_and_however_it_is_spelled() {
    let text = r#"{"rid":1,"\u0072id":2,"a":{"rid":3},"r\u0069d":4}"#;
    assert_eq!(spliced(text, &Edits::default()), r#"{"a":{"rid":3}}"#);
    assert_eq!(
        spliced(r#"{"rid":1}"#, &Edits::default().set("rid", "2")),
        r#"{"rid":2}"#
    );
}

#[test]
fn a_byte_order_mark_is_dropped() {
    assert_eq!(
        spliced("\u{feff}{\"a\":1}", &Edits::default()),
        r#"{"a":1}"#
    );
}

#[test]
fn a_large_value_is_shared_with_the_original_buffer() {
    let object = parse(&format!(
        r#"{{"prompt":"{}","stream":true}}"#,
        "x".repeat(4096)
    ))
    .unwrap();
    let rope = object.splice(|_| false, &Edits::default().set("stream", "false"));
    assert_eq!(
        rope.pieces().next().unwrap().as_ptr(),
        object.text().as_ptr()
    );
}

#[test]
fn nesting_is_allowed_up_to_the_limit_and_no_further() {
    let nested = |levels: usize| {
        let text = format!(
            "{{\"a\":{}{}}}",
            "[".repeat(levels - 1),
            "]".repeat(levels - 1)
        );
        Object::scan(text.into(), 256, |_| {}).err()
    };
    assert_eq!(nested(256), None);
    assert_eq!(nested(257), Some(JsonError::TooDeep(256)));
    assert_eq!(nested(1_000_000), Some(JsonError::TooDeep(256)));
}

#[test]
fn members_that_are_picked_together_are_those_that_are_got_one_by_one() {
    let object = Json::parse(br#"{"a":null,"b":{"c":1},"a":2,"d":3,"b":4}"#).unwrap();
    let names = ["d", "c", "b", "a"];
    assert_eq!(object.pick(names), names.map(|name| object.get(name)));
    assert_eq!(object.pick(["d"]), [Json::parse(b"3")]);
}

#[test]
fn each_fault_is_named() {
    let syntax = |expected, at| JsonError::Syntax { expected, at };
    assert_eq!(parse(" \r\n").unwrap_err(), JsonError::Empty);
    assert_eq!(parse("[1]").unwrap_err(), JsonError::NotAnObject);
    assert_eq!(
        parse(r#"{"a":1,}"#).unwrap_err(),
        syntax("a key in double quotes", 7)
    );
    assert_eq!(
        parse(r#"{"a":1} x"#).unwrap_err(),
        syntax("the end of the text", 8)
    );
    assert_eq!(
        parse(r#"{"a":[1"#).unwrap_err(),
        JsonError::Truncated("',' or ']'")
    );
    let latin1 = Bytes::from_static(b"{\"a\":\"\xe9\"}");
    assert_eq!(Object::parse(latin1).unwrap_err(), JsonError::Encoding(6));
}

const KEYS: [&str; 5] = ["a", "b", "stream", "rid", "é"];

fn space() -> impl Strategy<Value = &'static str> {
    select(&["", "", " ", "\r\n\t"][..])
}

fn object_of(values: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let key = select(&["a", "b", "stream", "rid", "é", "r\\u0069d", "\\u0061"][..]);
    let member =
        (space(), key, space(), values, space()).prop_map(|(before, key, middle, value, after)| {
            format!("{before}\"{key}\"{middle}:{middle}{value}{after}")
        });
    (vec(member, 0..6), space())
        .prop_map(|(members, end)| format!("{{{}{end}}}{end}", members.join(",")))
}

fn document() -> impl Strategy<Value = String> {
    let scalar = prop_oneof![
        select(
            &[
                "null",
                "true",
                "false",
                "0",
                "-0.5e-3",
                "12E+2",
                "9223372036854775807"
            ][..]
        )
        .prop_map(String::from),
        ".{0,90}".prop_map(|text| Value::from(text).to_string()),
        (500..700usize).prop_map(|length| format!("\"{}\"", "x".repeat(length))),
    ];
    object_of(scalar.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|items| format!("[{}]", items.join(", "))),
            object_of(inner)
        ]
    }))
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_scanner_accepts_what_serde_json_accepts(
        text in document(),
        damage in vec((any::<Index>(), select(&b"\"\\{}[],:0-.eu \n\xff"[..])), 0..3),
    ) {
        let mut text = text.into_bytes();
        for (place, byte) in damage {
            *place.get_mut(&mut text) = byte;
        }
        let is_object = |text: &str| text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok();
        prop_assert_eq!(str::from_utf8(&text).is_ok_and(is_object), Object::parse(text.into()).is_ok());
    }

    #[test]
    fn splicing_equals_editing_a_document_tree(
        text in document(),
        changes in vec((select(&KEYS[..]), prop::option::of(0..9u8)), 0..4),
    ) {
        let mut expected: Map<String, Value> = serde_json::from_str(&text).unwrap();
        expected.remove("rid");
        let mut edits = Edits::default();
        for (key, value) in changes {
            edits = match value {
                Some(value) => edits.set(key, value.to_string()),
                None => edits.remove(key),
            };
            match value {
                Some(value) => expected.insert(key.into(), value.into()),
                None => expected.remove(key),
            };
        }
        prop_assert_eq!(serde_json::from_str::<Map<_, _>>(&spliced(&text, &edits)).unwrap(), expected);
    }
}
