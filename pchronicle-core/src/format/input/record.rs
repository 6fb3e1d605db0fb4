use crate::json::{Json, Node};

/// Where a record lies in its Source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// At the top: the whole document, a line of JSONL, or one of several concatenated documents.
    Root,
    /// In an array at the top.
    #[non_exhaustive]
    Item {
        /// Which of the Source's arrays, from 0.
        array: u64,
        /// The position in it, from 0.
        index: u64,
    },
    /// In the array under a [wrapper key](crate::format::SourceFormat::wrapper_key).
    #[non_exhaustive]
    Wrapped {
        /// The key.
        key: &'static str,
        /// The position in the array, from 0.
        index: u64,
    },
    /// An object of the members beside a wrapper key: one comes before the array, and one after it.
    #[non_exhaustive]
    Envelope {
        /// The key.
        key: &'static str,
    },
}

/// One JSON value of a Source.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The value.
    pub value: Node<'a>,
    /// Where it lies.
    pub place: Place,
    /// The line that it starts on, from 1.
    pub line: u64,
    /// Its text is valid JSON on one line.
    pub(super) is_plain: bool,
}

impl Record<'_> {
    /// A copy of the record to write back. Unlike [`Node::to_json`], it may keep the spaces and escapes
    /// that the Source has, which is quicker.
    #[doc(hidden)]
    pub fn to_json(&self) -> Json {
        if self.is_plain { self.value.as_spelt() } else { self.value.to_json() }
    }
}
