//! The SSE framer across any split, and everything that reads or rewrites an event.
#![no_main]

use baton_fuzz::{
    protocol::{
        EventReader, Request, Route, Usage,
        merge::Merger,
        read_event,
        resume::{Finish, Splice, Transcript, tokens::take_token_ids},
    },
    wire::{SseFramer, sse_events},
};
use bytes::Bytes;
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    let Some((&step, stream)) = input.split_first() else {
        return;
    };
    let (relayed, data) = frame(stream, usize::MAX);
    assert_eq!(
        frame(stream, usize::from(step).max(1)),
        (relayed.clone(), data.clone())
    );

    for route in [Route::Chat, Route::Responses, Route::Messages] {
        splice(route, &data);
    }
    for data in &data {
        read_event(Route::Generate, data);
        take_token_ids(data, &mut Vec::new());
    }
    let mut merger = Merger::new(Route::Chat, 2, 2);
    merger.events(0, &relayed);
    merger.events(1, &relayed);
    merger.end();
});

/// The first half of the events is what the client has, and the second its continuation.
fn splice(route: Route, events: &[Vec<u8>]) {
    let request = Bytes::from_static(r#"{"stop":["ab","é"]}"#.as_bytes());
    let request = Request::parse(route, request, 8).unwrap().into();
    let (delivered, continuation) = events.split_at(events.len() / 2);
    let (mut client, mut reader) = (
        Transcript::new(route, Usage::default()),
        EventReader::default(),
    );
    for data in delivered {
        let event = reader.read(route, data);
        assert_eq!(event, read_event(route, data));
        client.note(&event, data);
    }
    let mut out = Vec::new();
    client.clone().close(&mut out, &Finish::at_limit(), true);
    let mut splice = Splice::after_text(
        &request,
        &client,
        client.plain_text().map_or(0, str::len),
        1,
    );
    for data in continuation {
        splice.source.note(&read_event(route, data), data);
        splice.tell(&mut client, &mut out);
    }
    splice.close(&mut client, &mut out);
}

/// The bytes that come out, and the data of each event in them.
fn frame(stream: &[u8], step: usize) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut framer = SseFramer::new(usize::MAX);
    let (mut relayed, mut data) = (Vec::new(), Vec::new());
    for chunk in stream.chunks(step) {
        if let Some(whole) = framer.push(Bytes::copy_from_slice(chunk)).unwrap() {
            data.extend(sse_events(&whole).filter_map(|event| Some(event.data()?.into_owned())));
            relayed.extend(whole);
        }
    }
    // The first events lose a byte-order mark.
    let unmarked = stream.strip_prefix("\u{feff}".as_bytes());
    let expected = unmarked.filter(|_| !relayed.is_empty()).unwrap_or(stream);
    assert_eq!([&relayed, framer.unfinished().raw].concat(), expected);
    (relayed, data)
}
