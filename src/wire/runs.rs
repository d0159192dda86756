//! Passes many bytes at a time over what most JSON here is made of: prose, code with its many escapes,
//! and lists of token or block ids.
//!
//! Long runs use the widest vectors that the processor has. Whatever is generic over [`Simd`] must be
//! inlined into `dispatch!`, or it is compiled without them.

use fearless_simd::{Level, dispatch, prelude::*, u8x16, u8x64};

const LANES: usize = 16;
/// As many bytes as a mask has bits.
const WINDOW: usize = 64;

/// How many bytes precede the first quote, backslash or control character, as far as one window
/// goes. Most strings end within that, too soon for a choice of vectors to pay.
#[inline]
pub fn plain_run(text: &[u8]) -> usize {
    let (blocks, rest) = text[..text.len().min(WINDOW)].as_chunks::<LANES>();
    for (index, block) in blocks.iter().enumerate() {
        let stops = dispatch!(Level::baseline(), simd => {
            let bytes = u8x16::load_array_ref(simd, block);
            (quotes_and_controls(bytes) | bytes.simd_eq(b'\\')).to_bitmask()
        });
        if stops != 0 {
            return index * LANES + stops.trailing_zeros() as usize;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, ..0x20 | b'"' | b'\\');
    blocks.len() * LANES + rest.iter().take_while(is_plain).count()
}

/// How many bytes of a string, escapes included, are valid. It stops at the closing quote or earlier,
/// and never inside a two-byte escape.
pub fn string_run(text: &[u8]) -> usize {
    dispatch!(Level::new(), simd => string_run_with(simd, text))
}

#[inline(always)]
fn string_run_with<S: Simd>(simd: S, text: &[u8]) -> usize {
    let (mut length, mut opens_escaped) = (0, 0);
    for window in text.as_chunks::<WINDOW>().0 {
        let bytes = u8x64::load_array_ref(simd, window);
        let (stops, backslashes) = (quotes_and_controls(bytes), bytes.simd_eq(b'\\'));
        if opens_escaped != 0 || (stops | backslashes).any_true() {
            let (stops, backslashes) = (stops.to_bitmask(), backslashes.to_bitmask());
            let (escaped, next_opens_escaped) = escaped_bytes(backslashes, opens_escaped);
            let usual = bytes.simd_eq(b'n') | bytes.simd_eq(b'"') | bytes.simd_eq(b't');
            let ends = stops & !escaped;
            let unusual = escaped & !usual.to_bitmask() & !backslashes;
            if ends | unusual != 0 {
                let before_end = ends.wrapping_sub(1) & !ends;
                if !are_valid_escapes(&text[length..], bytes, unusual & before_end) {
                    break;
                } else if ends != 0 {
                    return length + ends.trailing_zeros() as usize;
                }
            }
            opens_escaped = next_opens_escaped;
        }
        length += WINDOW;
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
#[inline(always)]
fn are_valid_escapes<S: Simd>(text: &[u8], window: u8x64<S>, mut places: u64) -> bool {
    // Python writes each letter of most scripts as `\uXXXX`.
    if places.count_ones() > 2 {
        let digits =
            ((window ^ b'0').simd_le(9) | ((window | 0x20) - b'a').simd_le(5)).to_bitmask();
        let before_four_digits = digits >> 1 & digits >> 2 & digits >> 3 & digits >> 4;
        places &= !(window.simd_eq(b'u').to_bitmask() & before_four_digits);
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

/// The length of a leading run of valid whole numbers that each end with a comma, and may follow a
/// space, as Python writes them. It may stop short of the whole run.
#[inline]
pub fn integer_run(text: &[u8]) -> usize {
    match text.first_chunk::<WINDOW>() {
        Some([b'0'..=b'9', ..] | [b' ', b'0'..=b'9', ..]) => {
            dispatch!(Level::new(), simd => integer_run_with(simd, text))
        }
        _ => 0,
    }
}

#[inline(always)]
fn integer_run_with<S: Simd>(simd: S, text: &[u8]) -> usize {
    let mut length = 0;
    while let Some(window) = text[length..].first_chunk::<WINDOW>() {
        let bytes = u8x64::load_array_ref(simd, window);
        let digits = (bytes ^ b'0').simd_le(9).to_bitmask();
        let commas = bytes.simd_eq(b',').to_bitmask();
        let zeros = bytes.simd_eq(b'0').to_bitmask();
        let after_commas = commas << 1 | 1;
        let gaps = bytes.simd_eq(b' ').to_bitmask() & after_commas;
        let starts = after_commas | gaps << 1;
        let faults = !(digits | commas | gaps) | (starts & commas) | (starts & zeros & digits >> 1);
        let before_any_fault = faults.wrapping_sub(1) & !faults;
        match (commas & before_any_fault).checked_ilog2() {
            Some(last_comma) => length += last_comma as usize + 1,
            None => break,
        }
    }
    length
}

/// Flipping one bit moves the quote (0x22) next to the control characters.
#[inline(always)]
fn quotes_and_controls<S: Simd, V: SimdInt<S, Element = u8>>(bytes: V) -> V::Mask {
    (bytes ^ 0x02).simd_le(0x20)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Json;

    /// Every kind of vector that this processor has.
    fn levels() -> impl Iterator<Item = Level> {
        let best = Level::new();
        let levels = [Level::baseline(), best].into_iter();
        #[cfg(target_arch = "x86_64")]
        let levels = levels
            .chain(best.as_sse4_2().map(Level::Sse4_2))
            .chain(best.as_avx2().map(Level::Avx2));
        levels
    }

    fn assert_judged_as_serde_json_does(text: &[u8]) {
        let is_valid = serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok();
        let shown = text.escape_ascii();
        assert_eq!(Json::parse(text).is_some(), is_valid, "{shown}");
        let (string, list) = (&text[2..], &text[1..]);
        let runs = |level: Level| dispatch!(level, simd => (string_run_with(simd, string), integer_run_with(simd, list)));
        for level in levels() {
            assert_eq!(runs(level), runs(Level::new()), "{level:?} on {shown}");
        }
    }

    #[test]
    fn a_string_holds_exactly_the_bytes_that_it_may_wherever_they_are() {
        for byte in 0..=u8::MAX {
            let is_plain = byte >= 0x20 && byte != b'"' && byte != b'\\';
            for at in 1..2 * WINDOW + LANES + 4 {
                let mut text = [&b"\""[..], &[b'a'; 2 * WINDOW + LANES + 4], b"\""].concat();
                text[at] = byte;
                assert_eq!(Json::parse(&text).is_some(), is_plain, "{byte:#x} at {at}");
            }
        }
    }

    #[test]
    fn code_is_passed_to_its_closing_quote_in_one_run() {
        let code = r#"if a == \"b\\\":\n\t\u00e9\u4e2D\/\r\n"#.repeat(40);
        let text = format!("{code}\"{}", " ".repeat(WINDOW));
        assert_eq!(string_run(text.as_bytes()), code.len());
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
            assert_judged_as_serde_json_does(text.as_bytes());
        }
    }

    #[test]
    fn a_list_of_ids_is_judged_as_serde_json_does_whichever_byte_is_changed() {
        let spaced = format!("{:?}", Vec::from_iter((0..60).map(|id| id * id % 1001)));
        for list in [spaced.replace(' ', ""), spaced] {
            assert!(integer_run(&list.as_bytes()[1..]) > list.len() - WINDOW - 2);
            for byte in *b"01,-.e ]\":/" {
                for at in 0..list.len() {
                    let mut text = list.clone().into_bytes();
                    text[at] = byte;
                    assert_judged_as_serde_json_does(&text);
                }
            }
        }
    }
}
