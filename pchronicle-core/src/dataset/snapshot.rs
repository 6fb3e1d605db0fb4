//! Snapshots: opening, listing, naming and comparing them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use bundle::Timestamp;
use serde::Serialize;

use super::browse::RunInfo;
use super::catalog::SourceInfo;
use super::error::{Error, Missing, Result};
use super::id::{SnapshotId, SourceId};
use super::log::{Commit, SnapshotKind, Version};
use super::open::Dataset;
use super::table::Table;
use super::tables::Tables;
use super::writer::Writer;
use super::{background, batch};

/// An immutable set of pinned Sources. It dereferences to its [`Tables`], which answer SQL.
#[derive(Clone, Debug)]
pub struct Snapshot {
    info: SnapshotInfo,
    tables: Tables,
}

/// One entry of a Dataset's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// The Snapshot's id.
    pub id: SnapshotId,
    /// When it was published.
    pub created_at: Timestamp,
    /// What published it.
    pub kind: SnapshotKind,
    /// How many Sources it holds.
    pub sources: u64,
    /// How many runs it holds.
    pub runs: u64,
    /// The names under which it is [kept](Dataset::keep).
    pub names: Vec<String>,
}

impl SnapshotInfo {
    fn of(version: &Version, head: &Commit) -> Self {
        let names = head.kept.iter().filter(|(_, id)| **id == version.id).map(|(name, _)| name.clone());
        Self {
            id: version.id,
            created_at: version.created_at,
            kind: version.kind,
            sources: version.tables.rows(Table::Sources),
            runs: version.tables.rows(Table::Runs),
            names: names.collect(),
        }
    }
}

/// What differs between two sets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Diff<T> {
    /// Only in the later one.
    pub added: Vec<T>,
    /// Only in the earlier one.
    pub removed: Vec<T>,
    /// In both, and not the same.
    pub changed: Vec<Changed<T>>,
}

/// One thing in two states.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Changed<T> {
    /// As it was.
    pub before: T,
    /// As it is.
    pub after: T,
}

impl<T: PartialEq> Diff<T> {
    fn between<K: Ord>(mut earlier: BTreeMap<K, T>, later: BTreeMap<K, T>) -> Self {
        let (mut added, mut changed) = (Vec::new(), Vec::new());
        for (key, now) in later {
            match earlier.remove(&key) {
                None => added.push(now),
                Some(before) if before != now => changed.push(Changed { before, after: now }),
                Some(_) => {}
            }
        }
        Self { added, removed: earlier.into_values().collect(), changed }
    }

    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty() && self.changed.is_empty()
    }
}

/// What differs between two Snapshots.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SnapshotDiff {
    /// The Sources. One has changed if its bytes or its status have.
    pub sources: Diff<SourceInfo>,
    /// The runs. One has changed if its [`RunInfo`] has.
    pub runs: Diff<RunInfo>,
}

impl Snapshot {
    pub(crate) fn new(dataset: &Dataset, head: &Arc<Commit>, version: Version) -> Self {
        Self { info: SnapshotInfo::of(&version, head), tables: Tables::new(dataset, head, version.tables, false) }
    }

    /// The id, by which [`Dataset::snapshot_at`] opens it again.
    pub fn id(&self) -> SnapshotId {
        self.info.id
    }

    /// When and how it came about.
    pub fn info(&self) -> &SnapshotInfo {
        &self.info
    }

    /// What changed from this Snapshot to `later`. To compare them in SQL, [register](Tables::register) both.
    pub async fn diff(&self, later: &Self) -> Result<SnapshotDiff> {
        let (earlier, later) = (self.tables.clone(), later.tables.clone());
        let by_id = |sources: Vec<SourceInfo>| sources.into_iter().map(|source| (source.id, source)).collect();
        let sources = Diff::between::<SourceId>(by_id(earlier.sources().await?), by_id(later.sources().await?));
        background::run(move || {
            let runs = Diff::between(earlier.runs_not_in(&later)?, later.runs_not_in(&earlier)?);
            Ok(SnapshotDiff { sources, runs })
        })
        .await
    }
}

impl Tables {
    /// The runs, but for those that are the very same rows in `other`.
    fn runs_not_in(&self, other: &Self) -> Result<BTreeMap<String, RunInfo>> {
        let mut runs = BTreeMap::new();
        for file in self.manifest.files(Table::Runs).chunks(1) {
            let shared = other.manifest.files(Table::Runs).iter().find(|theirs| theirs.path == file[0].path);
            let only: Option<&BTreeSet<_>> = shared.map(|theirs| &theirs.superseded);
            for batch in self.dataset.shared.read(Table::Runs, file, only, None)? {
                runs.extend(batch::rows(&batch?).map(RunInfo::read).map(|run| (run.run_key.clone(), run)));
            }
        }
        Ok(runs)
    }
}

impl Deref for Snapshot {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        &self.tables
    }
}

impl Dataset {
    /// The latest Snapshot. Hold on to it for several queries: they then agree, and share caches.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.background(|dataset| {
            let head = dataset.shared.head()?;
            Ok(Snapshot::new(dataset, &head, head.snapshot.clone()))
        })
        .await
    }

    /// An earlier Snapshot, which stays until it is [collected](Self::collect_garbage).
    pub async fn snapshot_at(&self, id: SnapshotId) -> Result<Snapshot> {
        self.background(move |dataset| {
            dataset.shared.at_head(|head| Ok(Snapshot::new(dataset, head, dataset.shared.version(head, id)?)))
        })
        .await
    }

    /// The Snapshot that is [kept](Self::keep) under this name.
    pub async fn snapshot_named(&self, name: &str) -> Result<Snapshot> {
        let id = self.snapshot().await?.head.kept.get(name).copied();
        self.snapshot_at(id.ok_or_else(|| Error::not_found(Missing::Snapshot, name))?).await
    }

    /// The Snapshots that can be opened, oldest first.
    pub async fn history(&self) -> Result<Vec<SnapshotInfo>> {
        self.background(|dataset| {
            dataset.shared.at_head(|head| {
                let mut versions = dataset.shared.versions(head)?;
                versions.dedup_by_key(|version| version.id);
                Ok(versions.iter().map(|version| SnapshotInfo::of(version, head)).collect())
            })
        })
        .await
    }

    /// Names a Snapshot, so that garbage collection spares it. A name in use moves to this one.
    pub async fn keep(&self, name: impl Into<String>, id: SnapshotId) -> Result<()> {
        let name = name.into();
        self.background(move |Dataset { shared, .. }| {
            let keep = |head: &Commit, next: &mut Commit| {
                shared.version(head, id)?;
                Ok(next.kept.insert(name.clone(), id) != Some(id))
            };
            Writer::begin(shared)?.commit(keep).map(drop)
        })
        .await
    }

    /// Takes a name away, so that its Snapshot can be collected.
    pub async fn release(&self, name: impl Into<String>) -> Result<()> {
        let name = name.into();
        self.background(move |Dataset { shared, .. }| {
            let release = |_: &Commit, next: &mut Commit| match next.kept.remove(&name) {
                Some(_) => Ok(true),
                None => Err(Error::not_found(Missing::Snapshot, &name)),
            };
            Writer::begin(shared)?.commit(release).map(drop)
        })
        .await
    }
}
