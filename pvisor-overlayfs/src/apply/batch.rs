//! Everything that one apply or undo does, written down before it starts.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    node::{self, Nanos, Node, Stamp},
    path::{Bytes, Key, RelPath},
};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Batch {
    pub(super) version: u64,
    /// Above that of every batch in effect. A clock can stand still or go back, so a time will not do.
    pub(super) id: u64,
    /// It also tells the batch's scratch files from those of other Bundles.
    pub(super) planned_at: Nanos,
    /// The batch that this one takes back.
    pub(super) undoes: Option<u64>,
    /// The folder of each root that it writes to.
    pub(super) roots: Vec<Option<Bytes>>,
    /// In path order.
    pub(super) moves: Vec<Move>,
    /// The folders whose modes change, if only while the batch is written. In path order.
    pub(super) modes: Vec<FolderMode>,
}

/// One path, from what is there to what will be.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Move {
    pub(super) key: Key,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) from: Option<Node>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) to: Option<Node>,
    /// The user and the group of what is there, or of what an undo puts back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) owner: Option<(u32, u32)>,
    /// Of what is there, to notice a change between the check and the swap.
    #[serde(skip)]
    pub(super) stamp: Option<Stamp>,
    /// The earlier move of which this file is a hard link.
    #[serde(skip)]
    pub(super) link_of: Option<RelPath>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct FolderMode {
    pub(super) key: Key,
    pub(super) before: Option<u32>,
    pub(super) after: Option<u32>,
}

impl Move {
    pub(super) fn is_mode_of_folder(&self) -> bool {
        node::is_folder(self.from.as_ref()) && node::is_folder(self.to.as_ref())
    }

    /// Whether it takes away a file, a link or the like.
    pub(super) fn displaces(&self) -> bool {
        self.from.as_ref().is_some_and(|from| !from.is_folder())
    }
}

impl Batch {
    pub(super) fn folders(&self) -> Vec<Option<PathBuf>> {
        self.roots.iter().map(|root| root.as_ref().map(|root| root.as_path().to_owned())).collect()
    }

    /// Whether it was written to these folders.
    pub(super) fn concerns(&self, folders: &[Option<PathBuf>]) -> bool {
        self.roots.len() == folders.len()
            && self
                .roots
                .iter()
                .zip(folders)
                .all(|(ours, theirs)| ours.as_ref().is_none_or(|ours| theirs.as_deref() == Some(ours.as_path())))
    }

    /// The moves in runs: one whose folder stays, then all that appears or goes below it.
    pub(super) fn groups(&self) -> Vec<Range<usize>> {
        let mut groups: Vec<Range<usize>> = Vec::new();
        for (at, one) in self.moves.iter().enumerate().filter(|(_, one)| !one.is_mode_of_folder()) {
            match groups.last_mut() {
                Some(group) if one.key.is_within(&self.moves[group.start].key) => group.end = at + 1,
                _ => groups.push(at..at + 1),
            }
        }
        groups
    }

    pub(super) fn validate(&self, roots: usize, bundle: &Path) -> Result<()> {
        let known = |key: &Key| self.roots.get(key.root).is_some_and(Option::is_some);
        let valid = self.roots.len() == roots
            && self.moves.iter().all(|one| known(&one.key) && (!one.key.path.is_root() || one.is_mode_of_folder()))
            && self.modes.iter().all(|mode| known(&mode.key));
        if valid { Ok(()) } else { Err(Error::damaged(bundle.join(super::Ledger::FOLDER), "a batch is not valid")) }
    }
}
