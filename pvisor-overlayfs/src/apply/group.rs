//! The moves of a batch that are swapped in together, and their scratch names.

use std::ops::Range;

use super::batch::{Batch, Move};
use crate::{
    Result,
    node::{self, Node},
    path::RelPath,
    tree::Tree,
};

/// A move whose folder stays, with the moves below it.
pub(super) struct Group<'a> {
    pub(super) batch: &'a Batch,
    range: Range<usize>,
}

impl<'a> Group<'a> {
    pub(super) fn all_of(batch: &'a Batch) -> Vec<Self> {
        batch.groups().into_iter().map(|range| Self { batch, range }).collect()
    }

    pub(super) fn top(&self) -> &'a Move {
        &self.batch.moves[self.range.start]
    }

    pub(super) fn moves(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Move)> + use<'a> {
        self.range.clone().zip(&self.batch.moves[self.range.clone()])
    }

    pub(super) fn scratch(&self, at: usize, kind: &str) -> RelPath {
        self.top()
            .key
            .path
            .parent()
            .unwrap_or_default()
            .join(format!(".pvisor-{:x}-{at}.{kind}", self.batch.planned_at))
    }

    /// Where the new tree is built. After an exchange, the old file is there.
    pub(super) fn fresh(&self) -> RelPath {
        self.scratch(self.range.start, "new")
    }

    /// Where the file of one move goes when it is taken away.
    pub(super) fn displaced(&self, at: usize) -> RelPath {
        self.scratch(at, "old")
    }

    /// What the group creates, as it lies when its top is at `place`.
    pub(super) fn created(&self, place: &RelPath) -> impl Iterator<Item = (RelPath, &'a Move, &'a Node)> {
        let top = &self.top().key.path;
        self.moves().filter_map(move |(_, one)| Some((place.join(one.key.path.after(top)?), one, one.to.as_ref()?)))
    }

    /// Whether exactly what the group creates is at `place`.
    pub(super) fn is_at(&self, host: &mut Tree, place: &RelPath) -> Result<bool> {
        let (mut wanted, mut found) = (0, 1);
        for (path, _, node) in self.created(place) {
            let there = host.look(&path, Some(node))?;
            if !(node::same(there.as_ref(), Some(node)) || (node.is_folder() && node::is_folder(there.as_ref()))) {
                return Ok(false);
            }
            wanted += 1;
            found += if node.is_folder() { host.list(&path)?.len() } else { 0 };
        }
        Ok(wanted == found)
    }
}
