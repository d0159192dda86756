//! Passes many bytes at a time over what most JSON here is made of: long strings, and lists of
//! token or block ids.

use memchr::memchr2;
use wide::u8x16;

const LANES: usize = 16;
/// Most strings end within this many blocks, and are not worth a call to `memchr`.
const SHORT_STRING_BLOCKS: usize = 4;

/// How many bytes precede the first quote, backslash or control character.
#[inline]
pub fn plain_run(text: &[u8]) -> usize {
    let blocks = text.as_chunks::<LANES>().0.iter().take(SHORT_STRING_BLOCKS);
    let seen = blocks.len() * LANES;
    for (index, block) in blocks.enumerate() {
        let bytes = u8x16::from_array(*block);
        // Flipping one bit moves the quote (0x22) next to the control characters.
        let stops = at_most(bytes ^ u8x16::splat(0x02), 0x20) | equal_to(bytes, b'\\');
        if stops != 0 {
            return index * LANES + stops.trailing_zeros() as usize;
        }
    }
    seen + long_plain_run(&text[seen..])
}

fn long_plain_run(text: &[u8]) -> usize {
    let run = &text[..memchr2(b'"', b'\\', text).unwrap_or(text.len())];
    // A minimum has no early exit, so it compiles to vector code.
    match run.iter().fold(u8::MAX, |least, &byte| least.min(byte)) {
        0x20.. => run.len(),
        _ => run.iter().take_while(|&&byte| byte >= 0x20).count(),
    }
}

/// The length of a leading run of valid whole numbers that each end with a comma. It may stop
/// short of the whole run.
#[inline]
pub fn integer_run(text: &[u8]) -> usize {
    let mut length = 0;
    while let Some(window @ [b'0'..=b'9', ..]) = text[length..].first_chunk::<{ 4 * LANES }>() {
        let [mut digits, mut commas, mut zeros] = [0u64; 3];
        for (index, block) in window.as_chunks::<LANES>().0.iter().enumerate() {
            let bytes = u8x16::from_array(*block);
            digits |= at_most(bytes ^ u8x16::splat(b'0'), 9) << (index * LANES);
            commas |= equal_to(bytes, b',') << (index * LANES);
            zeros |= equal_to(bytes, b'0') << (index * LANES);
        }
        let starts = commas << 1 | 1;
        let faults = !(digits | commas) | (starts & commas) | (starts & zeros & digits >> 1);
        let before_any_fault = faults.wrapping_sub(1) & !faults;
        match (commas & before_any_fault).checked_ilog2() {
            Some(last_comma) => length += last_comma as usize + 1,
            None => break,
        }
    }
    length
}

/// One bit for each byte, the first byte's lowest.
fn equal_to(bytes: u8x16, wanted: u8) -> u64 {
    bytes.simd_eq(u8x16::splat(wanted)).to_bitmask().into()
}

fn at_most(bytes: u8x16, most: u8) -> u64 {
    bytes
        .min(u8x16::splat(most))
        .simd_eq(bytes)
        .to_bitmask()
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Json;

    #[test]
    fn a_plain_run_stops_at_exactly_the_bytes_that_matter_wherever_they_are() {
        for byte in 0..=u8::MAX {
            let stops = byte < 0x20 || byte == b'"' || byte == b'\\';
            for at in 0..170 {
                let mut text = [b'a'; 170];
                text[at] = byte;
                assert_eq!(
                    plain_run(&text),
                    if stops { at } else { 170 },
                    "{byte:#x} at {at}"
                );
            }
        }
    }

    #[test]
    fn a_list_of_ids_is_judged_as_serde_json_does_whichever_byte_is_changed() {
        let list =
            format!("{:?}", Vec::from_iter((0..60).map(|id| id * id % 1001))).replace(' ', "");
        assert!(integer_run(&list.as_bytes()[1..]) > list.len() - 4 * LANES - 2);
        for byte in *b"01,-.e ]\":/" {
            for at in 0..list.len() {
                let mut text = list.clone().into_bytes();
                text[at] = byte;
                let is_valid = serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok();
                assert_eq!(
                    Json::parse(&text).is_some(),
                    is_valid,
                    "{}",
                    text.escape_ascii()
                );
            }
        }
    }
}
