//! Escaping and unescaping.

use std::fmt::Write;

/// The position of the next quote, backslash or control character, or the end.
#[inline]
pub(super) fn next_special(bytes: &[u8], mut at: usize) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(chunk) = bytes.get(at..).and_then(<[u8]>::first_chunk::<8>) {
        // A subtraction sets a byte's high bit where that byte is below the subtrahend.
        let word = u64::from_le_bytes(*chunk);
        let control_or_quote = (word ^ (ONES * 0x02)).wrapping_sub(ONES * 0x21);
        let backslash = (word ^ (ONES * u64::from(b'\\'))).wrapping_sub(ONES);
        let found = (control_or_quote | backslash) & !word & (ONES << 7);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    while bytes.get(at).is_some_and(|&byte| byte >= 0x20 && byte != b'"' && byte != b'\\') {
        at += 1;
    }
    at
}

pub(super) fn needs_escape(text: &str) -> bool {
    // Keys are short: without a branch for each byte, this is the quickest.
    text.bytes().fold(false, |found, byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\'))
}

/// Appends `text` as a JSON string, spelt as `serde_json` would.
pub(super) fn quote(text: &str, out: &mut String) {
    out.push('"');
    let mut at = 0;
    loop {
        let special = next_special(text.as_bytes(), at);
        out.push_str(&text[at..special]);
        match text.as_bytes().get(special) {
            None => break,
            Some(b'"') => out.push_str("\\\""),
            Some(b'\\') => out.push_str("\\\\"),
            Some(b'\n') => out.push_str("\\n"),
            Some(b'\r') => out.push_str("\\r"),
            Some(b'\t') => out.push_str("\\t"),
            Some(0x08) => out.push_str("\\b"),
            Some(0x0c) => out.push_str("\\f"),
            Some(byte) => _ = write!(out, "\\u{byte:04x}"),
        }
        at = special + 1;
    }
    out.push('"');
}

pub(super) enum Unicode {
    /// The character, and the length of its escapes.
    Char(char, usize),
    HalfPair,
    Invalid,
    Cut,
}

/// Decodes the `\uXXXX` escape that `bytes` starts with, and its partner if it has one.
pub(super) fn unicode_escape(bytes: &[u8]) -> Unicode {
    fn unit(digits: &[u8]) -> Option<u32> {
        digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)?))
    }
    let Some(first) = unit(&bytes[2..bytes.len().min(6)]) else { return Unicode::Invalid };
    if bytes.len() < 6 {
        return Unicode::Cut;
    }
    if let Some(char) = char::from_u32(first) {
        return Unicode::Char(char, 6);
    }
    let next = &bytes[6..bytes.len().min(12)];
    if first >= 0xdc00 || !b"\\u".starts_with(&next[..next.len().min(2)]) {
        return Unicode::HalfPair;
    }
    if next.len() < 6 {
        return Unicode::Cut;
    }
    let second = unit(&next[2..]).filter(|second| (0xdc00..0xe000).contains(second));
    let char = second.and_then(|second| char::from_u32(0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00)));
    char.map_or(Unicode::HalfPair, |char| Unicode::Char(char, 12))
}
