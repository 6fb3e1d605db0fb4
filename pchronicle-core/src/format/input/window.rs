//! The part of the text that is in memory, and where it lies in the whole.

use std::collections::VecDeque;

use super::decode::Text;
use crate::format::ReadErrorKind;

const CHUNK: usize = 128 << 10;

/// Detection holds all the text that it has passed, and looks for no record beyond this much.
const DETECTION_BYTES: u64 = 32 << 20;

/// A place in the text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::format) struct Position {
    pub(in crate::format) line: u64,
    pub(in crate::format) offset: u64,
}

impl Position {
    pub(in crate::format) const START: Self = Self { line: 1, offset: 0 };

    pub(in crate::format) fn after(self, text: &[u8]) -> Self {
        let lines = if text.len() < 16 {
            text.iter().filter(|&&byte| byte == b'\n').count()
        } else {
            memchr::memchr_iter(b'\n', text).count()
        };
        Self { line: self.line + lines as u64, offset: self.offset + text.len() as u64 }
    }
}

pub(super) struct Window<'a> {
    pub(super) text: Text<'a>,
    pub(super) buffer: String,
    /// The offset in the whole text of the buffer's first byte.
    base: u64,
    /// The first byte that is not consumed.
    pub(super) position: Position,
    /// Keeps consumed text, so that detection can go back to the start.
    pub(super) pinned: bool,
    /// The offsets of characters that replace bytes which were not text.
    pub(super) replaced: VecDeque<u64>,
    /// Nothing more can be appended.
    pub(super) ended: bool,
}

impl<'a> Window<'a> {
    pub(super) fn new(text: Text<'a>, buffer: String) -> Self {
        let replaced = VecDeque::new();
        Self { text, buffer, base: 0, position: Position::START, pinned: true, replaced, ended: false }
    }

    pub(super) fn gives_up(&self) -> bool {
        self.pinned && self.position.offset > DETECTION_BYTES
    }

    /// The text in memory from this place on.
    pub(super) fn at(&self, position: Position) -> &str {
        &self.buffer[(position.offset - self.base) as usize..]
    }

    /// The text in memory that is not consumed.
    pub(super) fn rest(&self) -> &str {
        self.at(self.position)
    }

    pub(super) fn consume(&mut self, bytes: usize) {
        self.position = self.position.after(&self.rest().as_bytes()[..bytes]);
    }

    /// Brings in more text, or says that there is none. `wanted` is a hint: a token that is cut in
    /// two is parsed again, so a long one needs ever larger pieces.
    pub(super) fn extend(&mut self, wanted: usize) -> Result<bool, ReadErrorKind> {
        if self.ended {
            return Ok(false);
        }
        if !self.pinned {
            self.buffer.drain(..(self.position.offset - self.base) as usize);
            self.base = self.position.offset;
            self.replaced.drain(..self.replaced.partition_point(|&offset| offset < self.base));
        }
        let goal = self.buffer.len() + wanted.max(1);
        while self.buffer.len() < goal && !self.ended {
            let (mut found, mut last) = (Vec::new(), None);
            self.text.append(CHUNK, &mut self.buffer, |at| found.push(at))?;
            // A record reports only its first, and a binary file has millions. One for each string and line will do.
            found.retain(|&at| last.replace(at).is_none_or(|last| self.buffer[last..at].contains(['"', '\n'])));
            self.replaced.extend(found.into_iter().map(|at| self.base + at as u64));
            self.ended = self.text.ended;
        }
        Ok(true)
    }

    /// The first replaced character in this range of offsets.
    pub(super) fn first_replaced(&self, start: u64, end: u64) -> Option<u64> {
        let passed = self.replaced.partition_point(|&offset| offset < start);
        self.replaced.get(passed).copied().filter(|&offset| offset < end)
    }
}
