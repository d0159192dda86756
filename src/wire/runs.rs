//! Passes many bytes at a time over what most JSON here is made of: prose, code with its many escapes,
//! and lists of token or block ids.

use memchr::memchr2;
use wide::u8x16;

const LANES: usize = 16;
/// As many bytes as a mask has bits.
const WINDOW: usize = 64;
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
        let stops =
            (at_most(bytes ^ u8x16::splat(0x02), 0x20) | equal_to(bytes, b'\\')).to_bitmask();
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

/// How many bytes of a string, escapes included, are valid. It stops at the closing quote or earlier,
/// and never inside a two-byte escape.
pub fn escaped_run(text: &[u8]) -> usize {
    // After this many windows without an escape, `plain_run` is quicker.
    const MOST_PLAIN_WINDOWS: u32 = 4;
    let (mut length, mut opens_escaped, mut plain_windows) = (0, 0, 0);
    for window in text.as_chunks::<WINDOW>().0 {
        let backslashes = mask(window, |bytes| equal_to(bytes, b'\\'));
        let (escaped, next_opens_escaped) = escaped_bytes(backslashes, opens_escaped);
        let stops = mask(window, |bytes| at_most(bytes ^ u8x16::splat(0x02), 0x20));
        let usual = mask(window, |bytes| {
            equal_to(bytes, b'n') | equal_to(bytes, b'"') | equal_to(bytes, b't')
        });
        let (ends, unusual) = (stops & !escaped, escaped & !usual & !backslashes);
        if ends | unusual != 0 {
            let before_end = ends.wrapping_sub(1) & !ends;
            if !are_valid_escapes(&text[length..], window, unusual & before_end) {
                break;
            } else if ends != 0 {
                return length + ends.trailing_zeros() as usize;
            }
        }
        (length, opens_escaped) = (length + WINDOW, next_opens_escaped);
        plain_windows = (plain_windows + 1) * u32::from(backslashes == 0);
        if plain_windows == MOST_PLAIN_WINDOWS {
            break;
        }
    }
    length - opens_escaped as usize
}

/// The bytes that follow an odd number of backslashes, and whether the next window's first does.
///
/// Subtracting a run of backslashes from alternating bits leaves a pattern that depends on whether the
/// run starts at an odd place. The method is simdjson's.
fn escaped_bytes(backslashes: u64, opens_escaped: u64) -> (u64, u64) {
    const ODD_BITS: u64 = 0xaaaa_aaaa_aaaa_aaaa;
    let may_escape = backslashes & !opens_escaped;
    let pattern = (may_escape << 1 | ODD_BITS).wrapping_sub(may_escape) ^ ODD_BITS;
    (
        pattern ^ (backslashes | opens_escaped),
        (pattern & backslashes) >> 63,
    )
}

/// Whether each of these `places` in the `window` that `text` starts with may follow a backslash.
fn are_valid_escapes(text: &[u8], window: &[u8; WINDOW], mut places: u64) -> bool {
    // Python writes each letter of most scripts as `\uXXXX`.
    if places.count_ones() > 2 {
        let digits = mask(window, |bytes| {
            let letters = (bytes | u8x16::splat(0x20)) - u8x16::splat(b'a');
            at_most(bytes ^ u8x16::splat(b'0'), 9) | at_most(letters, 5)
        });
        let before_four_digits = digits >> 1 & digits >> 2 & digits >> 3 & digits >> 4;
        places &= !(mask(window, |bytes| equal_to(bytes, b'u')) & before_four_digits);
    }
    while places != 0 && escape_length(&text[places.trailing_zeros() as usize..]).is_some() {
        places &= places - 1;
    }
    places == 0
}

/// The length of what follows a backslash, if that is a valid escape.
pub fn escape_length(text: &[u8]) -> Option<usize> {
    match *text {
        [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Some(1),
        [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => Some(5),
        _ => None,
    }
}

/// The length of a leading run of valid whole numbers that each end with a comma. It may stop
/// short of the whole run.
#[inline]
pub fn integer_run(text: &[u8]) -> usize {
    let mut length = 0;
    while let Some(window @ [b'0'..=b'9', ..]) = text[length..].first_chunk::<WINDOW>() {
        let digits = mask(window, |bytes| at_most(bytes ^ u8x16::splat(b'0'), 9));
        let [commas, zeros] = [b',', b'0'].map(|byte| mask(window, |bytes| equal_to(bytes, byte)));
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

/// One bit for each byte that passes the `test`, the first byte's lowest.
#[inline(always)]
fn mask(window: &[u8; WINDOW], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let blocks = window.as_chunks::<LANES>().0.iter().enumerate();
    blocks.fold(0, |mask, (index, block)| {
        mask | u64::from(test(u8x16::from_array(*block)).to_bitmask()) << (index * LANES)
    })
}

fn equal_to(bytes: u8x16, wanted: u8) -> u8x16 {
    bytes.simd_eq(u8x16::splat(wanted))
}

fn at_most(bytes: u8x16, most: u8) -> u8x16 {
    bytes.min(u8x16::splat(most)).simd_eq(bytes)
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
    fn code_is_passed_to_its_closing_quote_in_one_run() {
        let code = r#"if a == \"b\\\":\n\t\u00e9\u4e2D\/\r\n"#.repeat(40);
        let text = format!("{code}\"{}", " ".repeat(WINDOW));
        assert_eq!(escaped_run(text.as_bytes()), code.len());
    }

    #[test]
    fn a_string_of_escapes_is_judged_as_serde_json_does_wherever_the_windows_fall() {
        let sound = [
            r"\n", r"\\", r#"\""#, r"\u00eF", r"\/", r"\r", "a", "u", "n", "0", " ",
        ];
        let flaws = [
            "\\", "\"", "\n", "\\\n", r"\x", r"\u12g4", r"\u12", r"\U0041", "\0",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..4000 {
            let kinds = random.usize(1..=sound.len());
            let piece = |_| sound[random.usize(..kinds)];
            let mut pieces = Vec::from_iter((0..150).map(piece));
            pieces.truncate(random.usize(1..150));
            if random.bool() {
                pieces.insert(
                    random.usize(..pieces.len()),
                    flaws[random.usize(..flaws.len())],
                );
            }
            let text = format!("[\"{}\", \"{}\\n\"]", pieces.concat(), "b".repeat(WINDOW));
            let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            assert_eq!(Json::parse(text.as_bytes()).is_some(), is_valid, "{text}");
        }
    }

    #[test]
    fn a_list_of_ids_is_judged_as_serde_json_does_whichever_byte_is_changed() {
        let list =
            format!("{:?}", Vec::from_iter((0..60).map(|id| id * id % 1001))).replace(' ', "");
        assert!(integer_run(&list.as_bytes()[1..]) > list.len() - WINDOW - 2);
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
