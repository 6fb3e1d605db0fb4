//! The log of a stage. Each line says how the staged state differs from that of the line before.

use std::{
    collections::BTreeMap,
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bundle::internal::folder;
use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, OpenOptions};
use pvisor_core::driver::{Attribution, CheckpointId};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    error::{During, found},
    node::{self, Blob, Node, Stamp},
    path::{Key, RelPath},
    record::{self, NEWEST, VERSION},
};

pub(crate) const LOG: &str = "changes.jsonl";

/// What the host had at a path when the Attempt began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Base {
    Absent,
    Known {
        node: Node,
        stamp: Option<Stamp>,
    },
    /// The host changed it before it could be saved.
    Lost,
}

impl Base {
    pub(crate) fn of(node: Option<Node>) -> Self {
        node.map_or(Self::Absent, |node| Self::Known { node, stamp: None })
    }

    pub(crate) fn node(&self) -> Option<&Node> {
        if let Self::Known { node, .. } = self { Some(node) } else { None }
    }

    pub(crate) fn is(&self, node: Option<&Node>) -> bool {
        *self != Self::Lost && node::same(self.node(), node)
    }
}

/// What the Attempt left at a path that it changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Staged {
    /// Nothing, for a deletion.
    pub(crate) node: Option<Node>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tool_call_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) turn: Option<u64>,
    /// The first changed path of the root that is the same file, by a hard link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) link_of: Option<RelPath>,
}

pub(crate) type Changes = BTreeMap<Key, Staged>;

/// The changes at one moment. Each has a base, and a base never changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub(crate) bases: BTreeMap<Key, Base>,
    pub(crate) changes: Changes,
}

impl State {
    pub(crate) fn base(&self, key: &Key) -> &Base {
        self.bases.get(key).unwrap_or(&Base::Lost)
    }
}

/// Why a line was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Occasion {
    Fork,
    Checkpoint(u64),
    Rewind(u64),
    /// The layers were rebuilt for another backend.
    Switch,
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Line {
    version: u64,
    pub(crate) occasion: Occasion,
    pub(crate) tool_call_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) turn: Option<u64>,
    bases: Vec<(Key, Base)>,
    staged: Vec<(Key, Staged)>,
    reverted: Vec<Key>,
}

impl Line {
    /// The line that leads from `state` to `changes`, with these further bases.
    pub(crate) fn new(
        occasion: Occasion,
        attribution: &Attribution,
        state: &State,
        bases: BTreeMap<Key, Base>,
        changes: Changes,
    ) -> Self {
        Self {
            bases: bases.into_iter().collect(),
            reverted: state.changes.keys().filter(|key| !changes.contains_key(key)).cloned().collect(),
            staged: changes.into_iter().filter(|(key, staged)| state.changes.get(key) != Some(staged)).collect(),
            ..Self::unchanged(occasion, attribution)
        }
    }

    pub(crate) fn unchanged(occasion: Occasion, attribution: &Attribution) -> Self {
        let (tool_call_id, turn) = (attribution.tool_call_id.clone(), attribution.turn);
        let (bases, staged, reverted) = Default::default();
        Self { version: VERSION, occasion, tool_call_id, turn, bases, staged, reverted }
    }

    /// Leaves as they were the paths that were not looked at.
    pub(crate) fn keep(&mut self, is_unseen: impl Fn(&Key) -> bool) {
        self.reverted.retain(|key| !is_unseen(key));
    }

    /// Raises its version if it has a sparse file, or contents that `is_new` to the format, which older readers would miss.
    pub(crate) fn set_version(&mut self, is_new: impl Fn(Blob) -> bool) {
        let staged = self.staged.iter().filter_map(|(_, staged)| staged.node.as_ref());
        let mut blobs = staged.chain(self.bases.iter().filter_map(|(_, base)| base.node())).filter_map(Node::blob);
        if blobs.any(|blob| blob.sparse || is_new(blob)) {
            self.version = NEWEST;
        }
    }

    /// The paths that it changes.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.staged.iter().map(|(key, _)| key).chain(&self.reverted)
    }

    pub(crate) fn advance(self, state: &mut State) {
        state.bases.extend(self.bases);
        for key in &self.reverted {
            state.changes.remove(key);
        }
        state.changes.extend(self.staged);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.reverted.is_empty()
    }

    fn is_valid(&self, roots: usize) -> bool {
        let sound = |node: Option<&Node>| node.and_then(Node::mode).is_none_or(|mode| mode <= 0o7777);
        self.bases.iter().all(|(key, base)| key.root < roots && sound(base.node()))
            && self.staged.iter().all(|(key, Staged { node, .. })| {
                key.root < roots && sound(node.as_ref()) && (!key.path.is_root() || node::is_folder(node.as_ref()))
            })
    }
}

/// The file `changes.jsonl`, which is made when its first line is.
#[derive(Debug)]
pub(crate) struct Log {
    dir: Dir,
    path: PathBuf,
    roots: usize,
    end: u64,
}

impl Log {
    pub(crate) fn new(dir: &Dir, stage: &Path, roots: usize) -> Result<Self> {
        Ok(Self { dir: dir.try_clone().during("opening", || stage)?, path: stage.join(LOG), roots, end: 0 })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.end == 0
    }

    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = found(folder::open_regular(&self.dir, LOG).and_then(|mut file| file.read_to_end(&mut bytes)));
        read.during("reading", || &self.path).map(|_| bytes)
    }

    /// The whole lines of `bytes`. Half a line, as a crash leaves it, is none.
    pub(crate) fn lines<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = Result<Line>> + 'a {
        bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")).map(|line| {
            let line: Line = record::parse(line, &self.path)?;
            if line.is_valid(self.roots) { Ok(line) } else { Err(Error::damaged(&self.path, "a change is not valid")) }
        })
    }

    /// The state at the last sound line of a log that was never synced, and whether that is final. Further
    /// lines go after it.
    pub(crate) fn resume(&mut self) -> Result<(State, bool)> {
        let (bytes, mut state, mut ended, mut end) = (self.bytes()?, State::default(), false, 0);
        for (line, raw) in self.lines(&bytes).zip(bytes.split_inclusive(|&byte| byte == b'\n')) {
            let line = match line {
                Err(Error::Damaged { .. }) => break,
                other => other?,
            };
            (ended, end) = (line.occasion == Occasion::End, end + raw.len() as u64);
            line.advance(&mut state);
        }
        self.end = end;
        Ok((state, ended))
    }

    /// The changes as they were at a checkpoint.
    pub(crate) fn changes_at(&self, id: CheckpointId) -> Result<Changes> {
        let mut state = State::default();
        for line in self.lines(&self.bytes()?) {
            let line = line?;
            let reached = line.occasion == Occasion::Checkpoint(id.number());
            line.advance(&mut state);
            if reached {
                return Ok(state.changes);
            }
        }
        Err(Error::NoCheckpoint { id })
    }

    pub(crate) fn append(&mut self, line: &Line) -> Result<()> {
        let written = serde_json::to_vec(line).map_err(Into::into).and_then(|mut bytes| {
            bytes.push(b'\n');
            let file =
                self.dir.open_with(LOG, OpenOptions::new().write(true).create(true).follow(FollowSymlinks::No))?;
            let file = file.into_std();
            file.set_len(self.end)?;
            // Half a line would keep the last free space of a full disk.
            file.write_all_at(&bytes, self.end).inspect_err(|_| _ = file.set_len(self.end))?;
            if line.occasion == Occasion::End {
                file.sync_all()?;
                folder::sync(&self.dir)?;
            }
            Ok::<_, std::io::Error>(bytes.len() as u64)
        });
        self.end += written.during("writing", || &self.path)?;
        Ok(())
    }
}
