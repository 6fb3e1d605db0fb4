//! Buffers that a thread keeps from one Source to the next.
//!
//! Most Sources are small. Fresh buffers for each would be given back to the kernel and faulted in again
//! every time, which costs more than parsing.

use std::cell::Cell;

use crate::json::Parser;

/// A thread keeps no more than this.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Spare {
    pub(super) raw: Vec<u8>,
    pub(super) text: String,
    pub(super) parser: Parser,
}

thread_local!(static SPARE: Cell<Option<Spare>> = const { Cell::new(None) });

impl Spare {
    pub(super) fn take() -> Self {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    pub(super) fn put_back(mut self) {
        if self.raw.capacity() + self.text.capacity() + self.parser.capacity() <= MAX_BYTES {
            self.raw.clear();
            self.text.clear();
            self.parser.reset();
            // This fails only while the thread is ending, when there is no next Source.
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }
}
