//! The journal of the batch under way, and the batches that are in effect.
//!
//! A batch is one file. Its name is its phase, so that moving on needs no room on the disk.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read},
    path::{Path, PathBuf},
};

use bundle::{Bundle, internal::folder};
use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use super::{batch::Batch, step};
use crate::{
    Result,
    contents::Contents,
    error::{During, found},
    node::Node,
    path::Key,
    record, tree,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The new files are being written under scratch names. Nothing of the host's has moved.
    Preparing,
    /// They are being swapped in. What they displace has scratch names.
    Swapping,
    /// The batch is in effect, and only scratch files and folder modes are left to see to.
    Committed,
}

impl Phase {
    const ALL: [Self; 3] = [Self::Preparing, Self::Swapping, Self::Committed];

    fn file(self) -> &'static str {
        match self {
            Self::Preparing => "preparing.json",
            Self::Swapping => "swapping.json",
            Self::Committed => "committed.json",
        }
    }
}

const APPLIED: &str = "applied-";

fn applied_file(id: u64) -> String {
    format!("{APPLIED}{id}.json")
}

#[derive(Debug)]
pub(crate) struct Ledger {
    bundle: Bundle,
    path: PathBuf,
    /// It is made by the first batch, so that a review writes nothing.
    dir: Option<Dir>,
    /// The applies that were not undone when the ledger was opened, oldest first.
    batches: Vec<Batch>,
}

impl Ledger {
    pub(crate) const FOLDER: &'static str = "state/staging";

    fn locate(bundle: &Bundle) -> Result<Self> {
        let path = bundle.path().join(Self::FOLDER);
        let dir = found(bundle.dir().open_dir_nofollow(Self::FOLDER)).during("opening", || &path)?;
        Ok(Self { bundle: bundle.clone(), path, dir, batches: Vec::new() })
    }

    pub(crate) fn open(bundle: &Bundle) -> Result<Self> {
        let mut ledger = Self::locate(bundle)?;
        let Some(dir) = &ledger.dir else { return Ok(ledger) };
        for entry in dir.entries().during("listing", || &ledger.path)? {
            let name = entry.during("listing", || &ledger.path)?.file_name().to_string_lossy().into_owned();
            if name.starts_with(APPLIED) {
                ledger.batches.extend(ledger.load(&name)?);
            }
        }
        ledger.batches.sort_by_key(|batch| batch.id);
        Ok(ledger)
    }

    pub(crate) fn remove(bundle: &Bundle) -> Result<()> {
        let state = found(bundle.dir().open_dir_nofollow("state"));
        let removed = state.and_then(|state| state.map_or(Ok(()), |state| tree::remove_all(&state, "staging")));
        removed.during("removing", || bundle.path().join(Self::FOLDER))
    }

    fn load(&self, name: &str) -> Result<Option<Batch>> {
        let Some(dir) = &self.dir else { return Ok(None) };
        let mut bytes = Vec::new();
        let read = found(folder::open_regular(dir, name).and_then(|mut file| file.read_to_end(&mut bytes)));
        read.during("reading", || self.path.join(name))?
            .map(|_| record::parse(&bytes, &self.path.join(name)))
            .transpose()
    }

    /// Each path that has been applied to these folders, with what was put there.
    pub(crate) fn applied(&self, folders: &[Option<PathBuf>]) -> HashMap<&Key, Option<&Node>> {
        let batches = self.batches.iter().filter(|batch| batch.concerns(folders));
        batches.flat_map(|batch| &batch.moves).map(|one| (&one.key, one.to.as_ref())).collect()
    }

    pub(super) fn next_id(&self) -> u64 {
        self.batches.last().map_or(1, |last| last.id.saturating_add(1))
    }

    pub(super) fn last(&self, folders: &[Option<PathBuf>]) -> Option<&Batch> {
        self.batches.iter().rfind(|batch| batch.concerns(folders))
    }

    /// What merges produced and what batches replaced, where the stage does not have it.
    pub(crate) fn contents(&self) -> Result<Option<Contents>> {
        self.dir.as_ref().map(|dir| Contents::open(dir, self.path.clone())).transpose()
    }

    /// Makes the ledger ready for a batch, and returns its contents.
    pub(super) fn create(&mut self) -> Result<Contents> {
        if self.dir.is_none() {
            let made = tree::subfolder(self.bundle.dir(), "state").and_then(|state| {
                let dir = tree::subfolder(&state, "staging")?;
                folder::sync(&state).and_then(|()| folder::sync(self.bundle.dir())).map(|()| dir)
            });
            self.dir = Some(made.during("creating", || &self.path)?);
        }
        self.prune()?;
        Contents::open(self.dir()?, self.path.clone())
    }

    /// A large file is saved by a hard link. If its batch did not happen, the link leads to a live file.
    pub(super) fn prune(&self) -> Result<()> {
        let moves = self.batches.iter().flat_map(|batch| &batch.moves);
        let blobs = moves.flat_map(|one| [&one.from, &one.to]).filter_map(|node| node.as_ref()?.blob());
        let wanted: HashSet<_> = blobs.map(|blob| blob.digest).collect();
        Contents::prune(self.dir()?, |digest| wanted.contains(&digest)).during("tidying", || &self.path)
    }

    fn dir(&self) -> Result<&Dir> {
        self.dir.as_ref().ok_or(io::ErrorKind::NotFound).during("opening", || &self.path)
    }

    pub(super) fn unfinished(&self) -> Result<Option<(Phase, Batch)>> {
        let mut found = Phase::ALL.into_iter().map(|phase| Ok(self.load(phase.file())?.map(|batch| (phase, batch))));
        found.find_map(Result::transpose).transpose()
    }

    pub(super) fn unfinished_in(bundle: &Bundle) -> Result<Option<(Phase, Batch)>> {
        Self::locate(bundle)?.unfinished()
    }

    /// Whether the Bundle in this folder has a batch under way.
    pub(super) fn is_unfinished(bundle: &Path) -> bool {
        Phase::ALL.iter().any(|phase| bundle.join(Self::FOLDER).join(phase.file()).exists())
    }

    fn change(&self, change: impl FnOnce(&Dir) -> io::Result<()>) -> Result<()> {
        let dir = self.dir()?;
        step().and_then(|()| change(dir)).and_then(|()| step()).during("writing the journal in", || &self.path)
    }

    pub(super) fn begin(&self, batch: &Batch) -> Result<()> {
        self.change(|dir| folder::write_atomically(dir, Phase::Preparing.file(), &serde_json::to_vec(batch)?))
    }

    pub(super) fn advance(&self, from: Phase, to: Phase) -> Result<()> {
        self.change(|dir| dir.rename(from.file(), dir, to.file()).and_then(|()| folder::sync(dir)))
    }

    /// Files a committed batch. If a power cut loses this, recovery tidies up once more.
    pub(super) fn close(&mut self, batch: &Batch) -> Result<()> {
        let committed = Phase::Committed.file();
        let Some(undone) = batch.undoes else {
            return self.change(|dir| dir.rename(committed, dir, applied_file(batch.id)));
        };
        self.change(|dir| found(dir.remove_file(applied_file(undone))).and_then(|_| folder::sync(dir)))?;
        self.change(|dir| dir.remove_file(committed))?;
        self.batches.retain(|batch| batch.id != undone);
        self.prune()
    }

    pub(super) fn abandon(&self) -> Result<()> {
        self.change(|dir| dir.remove_file(Phase::Preparing.file()))?;
        self.prune()
    }
}
