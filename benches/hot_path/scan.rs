//! Scanning a request body, and splicing a leg from it.

use std::hint::black_box;

use baton::internals::{
    protocol::{Request, Route, Sequence},
    wire::Edits,
};
use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, Throughput};
use serde_json::Value;

/// A chat of about `size` bytes, made of repeats of `line`, which is written as in JSON. It has ten
/// messages, or 2,000 from a megabyte on.
fn chat(line: &str, size: usize) -> Bytes {
    let count = if size < 1_000_000 { 10 } else { 2000 };
    let text = line.repeat(size / count / line.len());
    let messages = vec![format!(r#"{{"role":"user","content":"{text}"}}"#); count].join(",");
    format!(r#"{{"model":"m","messages":[{messages}],"max_tokens":64,"stream":true}}"#).into()
}

pub fn benches(criterion: &mut Criterion) {
    const PROSE: &str = "The ship left the harbour at dawn, with all hands. ";
    const CODE: &str = r#"    if name == \"baton\":\n        return path\n"#;
    const ESCAPED_CHINESE: &str = r"\u8239\u5728\u9ece\u660e\u65f6\u5206\u3002";
    const CHINESE: &str = "船在黎明时分离开了港口。";

    let overrides = Edits::default()
        .set("stream", "false")
        .set("max_tokens", "1");
    let mut group = criterion.benchmark_group("body_scan");
    for (kind, line, size) in [
        ("prose", PROSE, 1_000),
        ("prose", PROSE, 48_000),
        ("prose", PROSE, 480_000),
        ("code", CODE, 48_000),
        ("code", CODE, 3_000_000),
        ("chinese", CHINESE, 48_000),
        ("escaped-chinese", ESCAPED_CHINESE, 48_000),
    ] {
        let body = chat(line, size);
        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(BenchmarkId::new(kind, size), |bencher| {
            bencher.iter(|| {
                let request = Request::parse(Route::Chat, black_box(body.clone()), 256);
                request.map(|request| Sequence::from(request).body(&overrides))
            });
        });
    }
    let body = chat(PROSE, 48_000);
    group.throughput(Throughput::Bytes(body.len() as u64));
    group.bench_function("document_tree_for_comparison/48000", |bencher| {
        bencher.iter(|| {
            serde_json::from_slice::<Value>(black_box(&body)).map(|tree| tree.to_string())
        });
    });
    group.finish();
}
