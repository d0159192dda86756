//! Traces as people have them, and what is said of a broken or doubtful one.

use std::num::NonZeroU32;

use baton::internals::{
    schedule::Policy,
    sim::replay::{ReadOptions, TimeUnit, Trace},
};
use serde_json::{Value, json};

use crate::{
    harness::{baton, within},
    scheduling::replay::{play, scenario},
};

const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens
2031-12-31 23:59:59.2500000,1200,30
2032-01-01 00:00:01.7500000,90,7
";
const BURST_GPT: &str = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,Small,1200,30,1230,API log
7.5,Small,90,7,97,Conversation log
";
/// The same two requests.
const MOONCAKE: &str = r#"{"timestamp": 0, "input_length": 1200, "output_length": 30}
{"timestamp": 2500, "input_length": 90, "output_length": 7}
"#;

fn read_with(text: &str, options: ReadOptions) -> Result<(Trace, String), String> {
    let read = Trace::read_with(text.as_bytes(), &options).map_err(|error| error.to_string());
    read.map(|(trace, notes)| (trace, notes.join("\n")))
}

fn read(text: &str) -> Result<(Trace, String), String> {
    read_with(text, ReadOptions::default())
}

fn in_unit(unit: TimeUnit) -> ReadOptions {
    ReadOptions {
        time_unit: Some(unit),
        ..ReadOptions::default()
    }
}

#[track_caller]
fn assert_is_the_two_requests(text: &str) {
    assert_eq!(read(text), read(MOONCAKE), "{text}");
}

#[track_caller]
fn assert_refused(text: &str, words: &str) {
    let error = read(text).map(drop).unwrap_err();
    assert!(error.contains(words), "{error}");
}

/// Prompts of 2,048 tokens, two seconds apart, whose first eighth is the same.
fn in_small_blocks(with_keys: Value) -> String {
    let lines = (0..40).map(|number| {
        let ids = Vec::from_iter((0..16).chain((16..128).map(|block| 1000 * (number + 1) + block)));
        let mut line = with_keys.clone();
        line["timestamp"] = (2 * number).into();
        line["input_length"] = 2048.into();
        line["output_length"] = 5.into();
        line["hash_ids"] = ids.into();
        format!("{line}\n")
    });
    lines.collect()
}

#[test]
fn each_format_reads_alike_however_it_was_saved() {
    for clean in [AZURE, BURST_GPT, MOONCAKE] {
        assert_is_the_two_requests(clean);
        assert_is_the_two_requests(clean.trim_end());
        assert_is_the_two_requests(&format!("\u{feff}{}", clean.replace('\n', "\r\n")));
        assert_is_the_two_requests(&format!("\n{}", clean.replace('\n', "\n \n\n")));
        assert_is_the_two_requests(&clean.replace('\n', "\r"));
        assert_is_the_two_requests(&clean.to_uppercase());
        assert_is_the_two_requests(&clean.to_lowercase());
    }
}

#[test]
fn a_table_may_come_from_a_spreadsheet() {
    for clean in [AZURE, BURST_GPT] {
        assert_is_the_two_requests(&clean.replace(',', ";"));
        assert_is_the_two_requests(&clean.replace(',', "\t"));
        assert_is_the_two_requests(&clean.replace(',', " , "));
        assert_is_the_two_requests(&format!("Traffic in May,,\n,,\n{clean},,\n"));
        let quoted = |line: &str| format!("\"{}\"\r\n", line.replace(',', "\",\""));
        assert_is_the_two_requests(&String::from_iter(clean.lines().map(quoted)));
    }
}

#[test]
fn a_date_may_have_an_offset() {
    assert_is_the_two_requests(&AZURE.replace("0000,", "+00:00,"));
    assert_is_the_two_requests(&AZURE.replace(" 00:00:01.7500000", "T02:00:01.75+02:00"));
}

#[test]
fn a_broken_table_is_reported_by_line_and_cause() {
    for (row, cause) in [
        (
            "2032-01-01 00:00:02,many,7",
            "ContextTokens: expected a whole",
        ),
        (
            "2032-01-01 00:00:02,1.000,7",
            "ContextTokens: expected a whole",
        ),
        ("2032-01-01 00:00:02,-4,7", "ContextTokens: -4 is not"),
        (
            "2032-01-01 00:00:02,1,200,7",
            "it has 4 values for 3 columns",
        ),
        ("2032-01-01 00:00:02,90", "GeneratedTokens: it is missing"),
        ("01/02/2032 00:00,90,7", "TIMESTAMP: expected a number"),
        ("NaN,90,7", "TIMESTAMP: expected a number"),
        ("12,90,7", "some timestamps are dates"),
    ] {
        for ending in ["\n", "\r\n"] {
            let text = format!("{AZURE}\n{row}\n").replace('\n', ending);
            assert_refused(&text, &format!("line 5: {cause}"));
        }
    }
    assert_refused("when,in,out\n1,2,3\n", "a CSV header with Timestamp");
    assert_refused(AZURE.lines().next().unwrap(), "no requests");
}

#[test]
fn burstgpts_failed_requests_are_left_out_and_counted() {
    let (trace, notes) = read(&format!("{BURST_GPT}9,Small,50,0,50,API log\n")).unwrap();
    assert_eq!(trace, read(MOONCAKE).unwrap().0);
    assert!(notes.contains("failed requests") && notes.contains("1 in all"));
    let header = BURST_GPT.lines().next().unwrap();
    assert_refused(
        &format!("{header}\n9,Small,50,0,50,API log\n"),
        "only failed requests",
    );
}

#[test]
fn one_of_several_models_can_be_chosen() {
    let text = format!("{BURST_GPT}1,Large,50,9,59,API log\n");
    let only = |model: &str| {
        let options = ReadOptions {
            model: Some(model.to_owned()),
            ..ReadOptions::default()
        };
        read_with(&text, options)
    };

    let (all, notes) = read(&text).unwrap();
    assert_eq!(all.request_count(), 3);
    assert!(notes.contains("--only-model"), "{notes}");
    assert_eq!(only("small"), read(MOONCAKE));
    assert!(only("Huge").unwrap_err().contains(r#""Large", "Small""#));
}

#[test]
fn bailians_trace_is_read_in_seconds_and_small_blocks() {
    let (trace, notes) = read(&in_small_blocks(json!({"chat_id": 1, "turn": 1}))).unwrap();
    let mut scenario = scenario(Policy::CacheAware, 1.0);
    scenario.layout = "1p1d".parse().unwrap();

    let summary = play(&scenario, &trace);

    assert_eq!(summary.cache_hits, Some(39.0 / 40.0 / 8.0));
    assert!((0.5..0.52).contains(&summary.requests_per_second));
    assert!(notes.contains("Bailian"), "{notes}");
}

#[test]
fn small_blocks_without_bailians_keys_need_their_flags() {
    let unmarked = in_small_blocks(json!({}));
    assert_refused(&unmarked, "every 16 tokens, not 512");
    assert_refused(&unmarked, "--block-tokens");

    let options = ReadOptions {
        block_tokens: NonZeroU32::new(16),
        ..in_unit(TimeUnit::S)
    };
    let marked = in_small_blocks(json!({"chat_id": 1, "turn": 1}));
    let told = read_with(&unmarked, options).unwrap().0;
    assert_eq!(told, read(&marked).unwrap().0);
}

#[test]
fn bailians_trace_may_open_with_a_request_that_has_no_ids() {
    let first = r#"{"chat_id":0,"turn":1,"timestamp":0,"input_length":900,"output_length":5,"hash_ids":[]}"#;
    let rest = in_small_blocks(json!({"chat_id": 1, "turn": 1}));
    let (_, notes) = read(&format!("{first}\n{rest}")).unwrap();
    assert!(notes.contains("in seconds and in blocks of 16"), "{notes}");
}

#[test]
fn bailians_keys_on_large_blocks_change_nothing() {
    assert_is_the_two_requests(&MOONCAKE.replace('{', r#"{"chat_id":1,"turn":1,"#));
}

#[test]
fn a_quote_that_is_never_closed_hides_no_rows() {
    let table = "Timestamp,Request tokens,Response tokens,Model\n0,5,5,\"a\n1,5,5,b\n2,5,5,b\n";
    assert_refused(table, "is not closed, and hides 2 rows");
}

#[test]
fn joined_tables_may_each_have_a_byte_order_mark() {
    let table = "\u{feff}Timestamp,Request tokens,Response tokens\n0,5,5\n";
    assert_eq!(read(&table.repeat(2)).unwrap().0.request_count(), 2);
}

#[test]
fn a_doubtful_unit_of_time_names_its_flag() {
    let table = "timestamp,input_length,output_length\n0,1200,30\n2500000,90,7\n";
    assert_refused(table, "line 2: the timestamp 0 could be in any unit");
    assert_eq!(read_with(table, in_unit(TimeUnit::Us)), read(MOONCAKE));

    let in_seconds = MOONCAKE
        .replace(": 0,", ": 1900000000,")
        .replace("2500", "1900000002.5");
    assert!(read(&in_seconds).unwrap().1.contains("--time-unit"));
    assert_eq!(read_with(&in_seconds, in_unit(TimeUnit::S)), read(MOONCAKE));
}

#[test]
fn a_recorded_line_may_be_torn_anywhere_but_no_other() {
    let recorded = MOONCAKE.replace('{', r#"{"baton_trace":1,"model":"é","#);
    let (first, second) = recorded.split_once('\n').unwrap();
    // Without the newline, another recording has been joined to the torn line.
    for (cut, after_cut) in (1..first.len()).flat_map(|cut| [(cut, "\n"), (cut, "")]) {
        let torn = [
            first.as_bytes(),
            b"\n",
            &first.as_bytes()[..cut],
            after_cut.as_bytes(),
            second.as_bytes(),
        ];
        let (trace, notes) = Trace::read_with(&torn.concat()[..], &ReadOptions::default()).unwrap();
        assert_eq!(trace, read(MOONCAKE).unwrap().0);
        assert!(notes[0].ends_with("the first at line 2"), "{notes:?}");
    }
    assert_refused(&MOONCAKE[..MOONCAKE.len() - 5], "line 2: EOF");
    assert_refused(
        &recorded.replace(":1,", ":2,"),
        "line 1: it was recorded in version 2",
    );
}

#[tokio::test]
async fn the_command_takes_the_units_and_keeps_its_notes_off_the_report() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, in_small_blocks(json!({}))).unwrap();
    let replay = async |flags: &[&str]| {
        let mut command = baton(&["replay", "--json", "--fleet=1h", "--policy=cache-aware"]);
        let output = within(command.arg(file.path()).args(flags).output())
            .await
            .unwrap();
        let report = serde_json::from_slice::<Value>(&output.stdout).unwrap();
        (report["runs"][0]["within_target"].clone(), output.stderr)
    };

    assert_eq!(
        replay(&["--block-tokens=16", "--time-unit=S"]).await,
        (json!(1.0), vec![])
    );
    let (_, note) = replay(&["--block-tokens=16"]).await;
    assert!(String::from_utf8(note).unwrap().contains("--time-unit"));
}
