//! The commit log. The file under `log/` with the highest number is the state of the Dataset.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use bundle::{Digest, Timestamp};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::background::lock;
use super::error::{Error, Missing, Result};
use super::fingerprint::Fingerprint;
use super::id::{RevisionId, SnapshotId};
use super::label::LabelFile;
use super::manifest::Manifest;
use super::shared::Shared;
use super::store::{LOG, SPARE, document};
use super::upkeep::Tombstone;

/// What published a Snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SnapshotKind {
    /// The Dataset was made.
    Create,
    /// Sources were added or refreshed.
    Ingest,
    /// Events arrived.
    Capture,
    /// The tables were made afresh from the pinned Sources.
    Rebuild,
    /// Something was erased.
    Erase,
    /// Damaged files were replaced or given up.
    Repair,
}

impl fmt::Display for SnapshotKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A Snapshot in one layout of files. Compaction gives the same Snapshot another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) id: SnapshotId,
    pub(crate) created_at: Timestamp,
    pub(crate) kind: SnapshotKind,
    /// When this layout became the latest.
    pub(crate) committed_at: Timestamp,
    pub(crate) tables: Manifest,
}

/// The history before a commit, gathered into one file so that older commits can be deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) sequence: u64,
    pub(crate) path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) sequence: u64,
    pub(crate) writer: String,
    pub(crate) snapshot: Version,
    pub(crate) checkpoint: Option<Checkpoint>,
    /// The file of each Revision's record.
    pub(crate) revisions: BTreeMap<RevisionId, String>,
    /// Snapshots that garbage collection spares, by the host's name for them.
    pub(crate) kept: BTreeMap<String, SnapshotId>,
    /// The file of the [`Erasures`].
    pub(crate) erasures: Option<String>,
    /// The files of labels, oldest first.
    #[serde(default)]
    pub(crate) labels: Vec<LabelFile>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Erasures {
    pub(crate) tombstones: Vec<Tombstone>,
    /// The successor of each retired Snapshot and Revision.
    pub(crate) retired: BTreeMap<Digest, Digest>,
    /// The runs of each erased file, so that they are refused in any other file too.
    #[serde(default)]
    pub(crate) fingerprints: Vec<Vec<Fingerprint>>,
}

/// The Snapshots that a commit can reach, oldest first, and the commits and files of history that cannot be read.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) versions: Vec<Version>,
    pub(crate) damage: Vec<Error>,
}

impl History {
    pub(crate) fn whole(self) -> Result<Vec<Version>> {
        self.damage.into_iter().next().map_or(Ok(self.versions), Err)
    }
}

/// Adds damage to the list. Any other failure is passed on.
pub(crate) fn note<T>(result: Result<T>, damage: &mut Vec<Error>) -> Result<Option<T>> {
    match result {
        Err(error @ Error::Damaged { .. }) => {
            damage.push(error);
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Commit {
    /// The files that this commit names itself.
    pub(crate) fn paths(&self) -> impl Iterator<Item = String> + '_ {
        let checkpoint = self.checkpoint.iter().map(|checkpoint| &checkpoint.path);
        let documents = checkpoint.chain(self.revisions.values()).chain(&self.erasures);
        let documents = documents.chain(self.labels.iter().map(|file| &file.path));
        self.snapshot.tables.paths().chain(documents.cloned())
    }

    /// The number of the oldest commit that still matters.
    pub(crate) fn horizon(&self) -> u64 {
        self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.sequence)
    }
}

pub(crate) fn path(sequence: u64) -> String {
    format!("{LOG}/{sequence:020}.json")
}

pub(crate) fn sequence_of(path: &str) -> Option<u64> {
    path.strip_prefix(LOG)?.strip_prefix('/')?.strip_suffix(".json")?.parse().ok()
}

pub(crate) fn decode(sequence: u64, bytes: &[u8]) -> Result<Commit> {
    let commit: Commit = document::decode(&path(sequence), bytes)?;
    match commit.sequence == sequence {
        true => Ok(commit),
        false => Err(Error::damaged(path(sequence), format!("it holds commit {}", commit.sequence))),
    }
}

impl Shared {
    /// The latest commit.
    pub(crate) fn head(&self) -> Result<Arc<Commit>> {
        // Read first: the copy is written after its commit, so a sound log is never behind it.
        let least = self.spare()?.map_or(0, |spare| spare.sequence);
        let known = lock(&self.head).clone();
        // Old commits are deleted oldest first. So if a commit has no successor, and is then still
        // there itself, its successor was never written.
        if let Some(known) = &known {
            let last = self.last_in_a_row(known.sequence.max(least))?;
            if last == known.sequence && self.store.exists(&path(last))? {
                return Ok(Arc::clone(known));
            }
            if let Some(bytes) = self.store.get(&path(last))? {
                return Ok(self.advance(decode(last, &bytes)?));
            }
        }
        let mut vanished = None;
        loop {
            let listed = self.store.list(LOG)?;
            let latest = listed.iter().filter_map(|file| sequence_of(&file.path)).max();
            let latest = latest.ok_or_else(|| Error::damaged(LOG, "it holds no commit"))?;
            if latest < least && vanished.replace(latest) == Some(latest) {
                return Err(Error::damaged(path(least), "the latest commit is missing; `repair` puts it back"));
            } else if latest < least {
                // A listing can miss a commit that is written while older ones are deleted.
                continue;
            }
            match self.store.get(&path(latest))? {
                Some(bytes) => return Ok(self.advance(decode(latest, &bytes)?)),
                None if vanished == Some(latest) => return Err(Error::missing(path(latest))),
                None => vanished = Some(latest),
            }
        }
    }

    /// The copy of the latest commit, which shows if that is lost. A crash may leave it behind the log, or unreadable.
    pub(crate) fn spare(&self) -> Result<Option<Commit>> {
        match self.store.get(SPARE)?.map(|bytes| document::decode(SPARE, &bytes)) {
            Some(Err(Error::Damaged { .. })) => Ok(None),
            other => other.transpose(),
        }
    }

    /// Makes `commit`, which was just published as `bytes`, the copy of the latest one.
    pub(crate) fn save_spare(&self, commit: &Commit, mut bytes: Bytes) -> Result<()> {
        let mut sequence = commit.sequence;
        loop {
            self.store.replace(SPARE, bytes, &commit.writer)?;
            // That may have overwritten the copy of a later commit.
            let last = self.last_in_a_row(sequence)?;
            let later = if last > sequence { self.store.get(&path(last))? } else { None };
            let Some(later) = later else { return Ok(()) };
            (sequence, bytes) = (last, later);
        }
    }

    /// A number from `start` on whose successor does not exist. It takes a few probes, where
    /// listing the log would take time in proportion to its length.
    fn last_in_a_row(&self, start: u64) -> Result<u64> {
        let (mut last, mut stride) = (start, 1);
        loop {
            match self.store.exists(&path(last + stride))? {
                true => (last, stride) = (last + stride, stride * 2),
                false if stride == 1 => return Ok(last),
                false => stride /= 2,
            }
        }
    }

    pub(crate) fn advance(&self, commit: Commit) -> Arc<Commit> {
        let commit = Arc::new(commit);
        *lock(&self.head) = Some(Arc::clone(&commit));
        commit
    }

    /// Gives a Snapshot whose Sources were changed its id.
    pub(crate) fn identify(&self, version: &mut Version, kind: SnapshotKind) -> Result<()> {
        let id = self.catalog(&version.tables)?.snapshot_id();
        if id != version.id {
            (version.id, version.created_at, version.kind) = (id, Timestamp::now(), kind);
        }
        Ok(())
    }

    /// Every Snapshot that can still be opened as of `head`, oldest first.
    pub(crate) fn versions(&self, head: &Commit) -> Result<Vec<Version>> {
        self.history(head)?.whole()
    }

    /// As [`versions`](Self::versions), for work that may forget Snapshots. It passes over those whose commits are
    /// damaged, and counts them, unless one that is kept by name or for a Revision may be among them.
    pub(crate) fn readable_versions(&self, head: &Commit) -> Result<(Vec<Version>, usize)> {
        let history = self.history(head)?;
        let is_found = |id: &SnapshotId| history.versions.iter().any(|version| version.id == *id);
        match history.damage.is_empty() || self.wanted(head)?.iter().all(is_found) {
            true => Ok((history.versions, history.damage.len())),
            false => Ok((history.whole()?, 0)),
        }
    }

    /// The Snapshots that are kept by name or for a Revision.
    pub(crate) fn wanted(&self, head: &Commit) -> Result<HashSet<SnapshotId>> {
        let revised = self.revisions(head)?.into_iter().map(|revision| revision.info.snapshot_id);
        Ok(revised.chain(head.kept.values().copied()).collect())
    }

    pub(crate) fn history(&self, head: &Commit) -> Result<History> {
        let mut history = self.versions_from(head, head.horizon())?;
        if let Some(checkpoint) = &head.checkpoint {
            let earlier: Option<Vec<Version>> = note(self.store.document(&checkpoint.path), &mut history.damage)?;
            history.versions.splice(..0, earlier.unwrap_or_default());
        }
        Ok(history)
    }

    /// The Snapshots of the commits from number `first` to `head`.
    pub(crate) fn versions_from(&self, head: &Commit, first: u64) -> Result<History> {
        let mut history = History::default();
        let sequences: Vec<u64> = (first..head.sequence).collect();
        for sequences in sequences.chunks(256) {
            let paths: Vec<_> = sequences.iter().copied().map(path).collect();
            for (sequence, bytes) in sequences.iter().zip(self.store.get_all(&paths)?) {
                let commit = bytes.map_or_else(|| Err(Error::missing(path(*sequence))), |it| decode(*sequence, &it));
                history.versions.extend(note(commit, &mut history.damage)?.map(|commit| commit.snapshot));
            }
        }
        history.versions.push(head.snapshot.clone());
        Ok(history)
    }

    /// Runs `read` on the latest commit, and again if upkeep deleted files from under it.
    pub(crate) fn at_head<T>(&self, mut read: impl FnMut(&Arc<Commit>) -> Result<T>) -> Result<T> {
        loop {
            let head = self.head()?;
            match read(&head) {
                Err(Error::Damaged { .. }) if self.was_swept_since(&head)? => {}
                result => return result,
            }
        }
    }

    /// Whether files that `commit` names may have been deleted by now.
    pub(crate) fn was_swept_since(&self, commit: &Commit) -> Result<bool> {
        let head = self.head()?;
        Ok(head.checkpoint != commit.checkpoint || head.revisions != commit.revisions || head.labels != commit.labels)
    }

    pub(crate) fn version(&self, head: &Commit, id: SnapshotId) -> Result<Version> {
        if head.snapshot.id == id {
            return Ok(head.snapshot.clone());
        }
        let History { versions, mut damage } = self.history(head)?;
        let found = versions.into_iter().rfind(|version| version.id == id);
        let retired = |successor| Error::RetiredSnapshot { id, successor: SnapshotId(successor) };
        found.ok_or_else(|| damage.pop().unwrap_or_else(|| self.gone(head, Missing::Snapshot, id.0, retired)))
    }

    /// Why a Revision cannot be opened.
    pub(crate) fn revision_gone(&self, head: &Commit, id: RevisionId) -> Error {
        self.gone(head, Missing::Revision, id.0, |next| Error::RetiredRevision { id, successor: RevisionId(next) })
    }

    fn gone(&self, head: &Commit, kind: Missing, id: Digest, retired: impl FnOnce(Digest) -> Error) -> Error {
        match self.erasures(head).map(|erasures| erasures.retired.get(&id).copied()) {
            Ok(Some(successor)) => retired(successor),
            Ok(None) => Error::not_found(kind, id),
            Err(error) => error,
        }
    }

    pub(crate) fn erasures(&self, head: &Commit) -> Result<Arc<Erasures>> {
        let Some(path) = &head.erasures else { return Ok(Arc::default()) };
        if let Some((cached, erasures)) = &*lock(&self.erasures)
            && cached == path
        {
            return Ok(Arc::clone(erasures));
        }
        let erasures: Arc<Erasures> = Arc::new(self.store.document(path)?);
        *lock(&self.erasures) = Some((path.clone(), Arc::clone(&erasures)));
        Ok(erasures)
    }

    /// Every file under `data/` that something still needs.
    pub(crate) fn needed(&self, head: &Commit) -> Result<HashSet<String>> {
        let mut needed: HashSet<_> = head.paths().collect();
        for version in self.versions(head)? {
            needed.extend(version.tables.paths());
        }
        for revision in self.revisions(head)? {
            needed.extend(revision.tables.paths());
        }
        Ok(needed)
    }
}
