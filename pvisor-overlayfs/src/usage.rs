//! A stage's checkpoints, and what it takes to store them.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
};

use pvisor_core::driver::CheckpointId;
use serde::{Serialize, Serializer};

use crate::{
    Result, Stage,
    apply::Ledger,
    history::{Occasion, State},
    lock::Lock,
    path::RelPath,
    printable,
    record::STAGE,
    tree::Tree,
};

/// A saved state of the stage, from which a Run can be [forked](crate::OverlayFs::fork_at).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its number within the Attempt.
    pub id: CheckpointId,
    /// The tool call that it followed, if only one had run.
    pub tool_call_id: Option<String>,
    /// The model turn that it followed.
    pub turn: Option<u64>,
    /// The paths that changed since the checkpoint before. A folder that came or went stands for all in it.
    #[serde(serialize_with = "serialize_paths")]
    pub changed: Vec<PathBuf>,
    /// How many paths differed from the workspace.
    pub changes: usize,
    /// The size of the files among them.
    pub bytes: u64,
}

/// The storage of a stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The size of the changed files, added up over every checkpoint and the final state, as if each had a copy.
    pub logical_bytes: u64,
    /// What the stage and its undo data take on disk. Equal contents are stored once.
    pub allocated_bytes: u64,
    /// The part of that which is shared with a parent or a fork by hard links, and which a drop would not free.
    pub shared_bytes: u64,
}

fn serialize_paths<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| printable::unicode(path)))
}

fn size(state: &State) -> u64 {
    let blobs = state.changes.values().filter_map(|staged| staged.node.as_ref()?.blob());
    blobs.fold(0, |bytes, blob| bytes.saturating_add(blob.size))
}

impl Stage {
    /// The Attempt's checkpoints, in their order. Those that a rewind went back past are among them.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let (mut state, mut checkpoints) = (State::default(), Vec::new());
        for line in self.log.lines(&self.log.bytes()?) {
            let line = line?;
            let (occasion, tool_call_id, turn) = (line.occasion, line.tool_call_id.clone(), line.turn);
            let keys: BTreeSet<_> = line.keys().collect();
            let outermost = keys.iter().filter(|key| !key.ancestors().any(|folder| keys.contains(&folder)));
            let changed = outermost.map(|key| self.setup.shown(key)).collect();
            line.advance(&mut state);
            if let Occasion::Checkpoint(number) = occasion {
                let id = CheckpointId::new(number);
                checkpoints.push(Checkpoint {
                    id,
                    tool_call_id,
                    turn,
                    changed,
                    changes: state.changes.len(),
                    bytes: size(&state),
                });
            }
        }
        Ok(checkpoints)
    }

    /// How much the stage holds, and how much room that takes.
    pub fn disk_usage(&self) -> Result<DiskUsage> {
        let _lock = Lock::shared(self.bundle.path())?;
        if self.bundle.is_released(STAGE)? {
            return Ok(DiskUsage::default());
        }
        let sizes = self.checkpoints()?.into_iter().map(|checkpoint| checkpoint.bytes);
        let mut usage =
            DiskUsage { logical_bytes: sizes.fold(size(&self.state), u64::saturating_add), ..DiskUsage::default() };
        let (mut tree, mut seen) = (Tree::observe(self.bundle.path())?, HashSet::new());
        for folder in [STAGE, Ledger::FOLDER] {
            tree.walk(&RelPath::default().join(folder), |_, _, meta| {
                if meta.is_file() && seen.insert(meta.stamp.inode) {
                    usage.allocated_bytes += meta.allocated;
                    usage.shared_bytes += if meta.links > 1 { meta.allocated } else { 0 };
                }
                Ok(())
            })?;
        }
        Ok(usage)
    }
}
