//! Knows the lines that a thread has had before, as when overlapping copies of its rollout were joined.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

/// A repeat begins where time jumps back to a known line, and lasts while the lines are known.
#[derive(Default)]
pub(super) struct Repeats {
    hasher: RandomState,
    /// Hashes of each line's time and size.
    seen: HashSet<u64>,
    previous_time: String,
    is_under_way: bool,
    pub(super) lines: u64,
}

impl Repeats {
    /// Takes the next line, and says whether it is a repeat. Codex writes times that sort as text.
    pub(super) fn has(&mut self, time: Option<&str>, size: usize) -> bool {
        let Some(time) = time else { return false };
        let is_known = !self.seen.insert(self.hasher.hash_one((time, size)));
        self.is_under_way = is_known && (self.is_under_way || time < self.previous_time.as_str());
        time.clone_into(&mut self.previous_time);
        self.lines += u64::from(self.is_under_way);
        self.is_under_way
    }

    pub(super) fn goes_on_with(&self, time: Option<&str>, size: usize) -> bool {
        self.is_under_way && time.is_some_and(|time| self.seen.contains(&self.hasher.hash_one((time, size))))
    }
}
