//! Keeping real keys out of replies and records.
//!
//! A key is overwritten with as many asterisks, so no length and no position changes.

use std::borrow::Cow;

use bundle::transcript::{Message, Part};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;

/// A shorter key, such as a local server's `EMPTY` or `x`, occurs in honest text too.
pub(crate) const SHORTEST: usize = 8;

#[derive(Default)]
pub(crate) struct Mask(Vec<Finder<'static>>);

impl Mask {
    /// Masks the keys of at least `shortest` bytes, also as JSON and URLs spell them.
    pub(crate) fn new(keys: &[String], shortest: usize) -> Self {
        let mut spellings = Vec::new();
        for key in keys.iter().filter(|key| key.len() >= shortest.max(1)) {
            let in_json = key.replace('\\', "\\\\").replace('"', "\\\"");
            let percent = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            let html_safe = in_json.replace('=', "\\u003d").replace('+', "\\u002B").replace('&', "\\u0026");
            spellings.extend([
                key.to_owned(),
                in_json.replace('/', "\\/"),
                in_json,
                html_safe,
                key.bytes().map(percent).collect(),
            ]);
        }
        // Longest first, in case one key holds another.
        spellings.sort_by(|one, other| other.len().cmp(&one.len()).then_with(|| one.cmp(other)));
        spellings.dedup();
        Self(spellings.iter().map(|spelling| Finder::new(spelling).into_owned()).collect())
    }

    pub(crate) fn bytes<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut masked = Cow::Borrowed(bytes);
        for key in &self.0 {
            for at in key.find_iter(bytes) {
                masked.to_mut()[at..at + key.needle().len()].fill(b'*');
            }
        }
        masked
    }

    /// Returns whether there was a key.
    pub(crate) fn text(&self, text: &mut String) -> bool {
        let Cow::Owned(masked) = self.bytes(text.as_bytes()) else {
            return false;
        };
        *text = String::from_utf8_lossy(&masked).into_owned();
        true
    }

    /// Returns whether there was a key, which the bytes can only have held in pieces.
    pub(crate) fn message(&self, message: &mut Message) -> bool {
        let mut found = false;
        for part in &mut message.parts {
            found |= match part {
                Part::Text { text, .. } | Part::Reasoning { text, .. } | Part::ToolCall { arguments: text, .. } => {
                    self.text(text)
                }
                Part::Other { data, .. } if !self.0.is_empty() => {
                    let mut text = data.to_string();
                    self.text(&mut text).then(|| *data = text.into()).is_some()
                }
                _ => false,
            };
        }
        found
    }

    pub(crate) fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Cow::Owned(masked) = self.bytes(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }

    /// Masks the next read of a stream. An end that could be the start of a key waits in `held`.
    pub(crate) fn read(&self, held: &mut Bytes, read: Bytes) -> Bytes {
        let joined = if held.is_empty() { read } else { [&held[..], &read].concat().into() };
        let mut masked = match self.bytes(&joined) {
            Cow::Owned(masked) => masked.into(),
            Cow::Borrowed(_) => joined,
        };
        let starts = self.0.iter().map(Finder::needle).filter_map(|key| {
            let from = masked.len().saturating_sub(key.len() - 1);
            memchr::memchr_iter(key[0], &masked[from..]).map(|at| from + at).find(|&at| key.starts_with(&masked[at..]))
        });
        *held = starts.min().map_or_else(Bytes::new, |at| masked.split_off(at));
        masked
    }
}
