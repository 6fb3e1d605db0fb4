//! Recognizing a message when a client sends it back.
//!
//! Clients drop reasoning, trim and re-split text, and re-spell arguments, so only the text without
//! its white space and the names of the calls count. Fingerprints add up, because one reply may come
//! back as several messages.

use std::hash::{DefaultHasher, Hash, Hasher};

use bundle::transcript::{Message, Part};

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint {
    /// A polynomial in the text's bytes.
    text: u64,
    length: u32,
    calls: u64,
    /// The calls' ids, which some clients make up or change.
    ids: u64,
}

const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

impl Fingerprint {
    pub(super) fn of(message: &Message) -> Self {
        let mut print = Self::default();
        for part in &message.parts {
            match part {
                Part::Text { text, .. } => print.add_text(text),
                Part::ToolResult { content, .. } => print.add_text(content),
                Part::ToolCall { id, name, .. } => print.add_call(name, id),
                Part::Other { data, .. } if data["type"] == "compaction" => {
                    print.add_call("", data["encrypted_content"].as_str().unwrap_or_default());
                }
                _ => {}
            }
        }
        print
    }

    fn add_text(&mut self, text: &str) {
        for byte in text.bytes().filter(|byte| !byte.is_ascii_whitespace()) {
            self.text = self.text.wrapping_mul(BASE).wrapping_add(byte.into());
            self.length = self.length.wrapping_add(1);
        }
    }

    fn add_call(&mut self, name: &str, id: &str) {
        self.calls = self.calls.wrapping_add(hash(name));
        self.ids = self.ids.wrapping_add(if id.is_empty() { 0 } else { hash(id) });
    }

    /// The fingerprint of this message and the next as one.
    pub(super) fn then(self, next: Self) -> Self {
        Self {
            text: self.text.wrapping_mul(BASE.wrapping_pow(next.length)).wrapping_add(next.text),
            length: self.length.wrapping_add(next.length),
            calls: self.calls.wrapping_add(next.calls),
            ids: self.ids.wrapping_add(next.ids),
        }
    }

    pub(super) fn without_ids(self) -> Self {
        Self { ids: 0, ..self }
    }

    /// Whether another conversation is unlikely to hold the same message by chance.
    pub(super) fn is_distinctive(self) -> bool {
        self.ids != 0 || self.length >= 32
    }
}
