//! Forgetting old Snapshots, and deleting the files that nothing needs.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use bundle::Timestamp;

use crate::dataset::error::{Error, Result};
use crate::dataset::id::SnapshotId;
use crate::dataset::log::{self, Checkpoint, Commit, Version};
use crate::dataset::manifest::Manifest;
use crate::dataset::open::Dataset;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::store::lease::writer_of;
use crate::dataset::store::{DATA, LOG, fail_point};
use crate::dataset::writer::Writer;

const HOUR: Duration = Duration::from_secs(3600);
/// How long a writer in an object store may be silent before it counts as dead.
pub(super) const PATIENCE: Duration = HOUR;

/// Which Snapshots garbage collection spares. It always spares the latest, those that are
/// [kept](Dataset::keep) by name, every Revision, and each Revision's Snapshot.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SnapshotRetention {
    last: usize,
    grace: Duration,
    patience: Duration,
}

impl Default for SnapshotRetention {
    fn default() -> Self {
        Self { last: 1, grace: HOUR, patience: PATIENCE }
    }
}

impl SnapshotRetention {
    /// Spares what was the latest Snapshot at any time in the last hour.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also spares the last `count` Snapshots.
    pub fn last(self, count: usize) -> Self {
        Self { last: count, ..self }
    }

    /// Spares what was the latest Snapshot within this time, since queries may still be reading it.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// In an object store, takes a writer for dead once it has written nothing for this long. The
    /// default is an hour. If it was alive, its commit fails and nothing is damaged.
    pub fn abandon_writers_after(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Keeps what is spared of `versions`, which are oldest first and end with the latest.
    fn apply(&self, versions: Vec<Version>, mut wanted: HashSet<SnapshotId>) -> Vec<Version> {
        let mut last = HashSet::new();
        for version in versions.iter().rev() {
            if last.len() < self.last {
                last.insert(version.id);
            }
        }
        wanted.extend(last);
        let (now, mut replaced_at) = (Timestamp::now(), None);
        let mut spared: Vec<_> = (versions.into_iter().rev())
            .filter(|version| {
                let age =
                    replaced_at.replace(version.committed_at).map(|at| now.duration_since(at).unwrap_or_default());
                // Of a Snapshot's layouts, only the newest is wanted.
                wanted.remove(&version.id) || age.is_none_or(|age| age < self.grace)
            })
            .collect();
        spared.reverse();
        spared
    }
}

/// What [`Dataset::collect_garbage`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GarbageCollection {
    /// How many Snapshots can no longer be opened.
    pub snapshots: u64,
    /// How many files were deleted.
    pub files: u64,
}

impl Dataset {
    /// Forgets the Snapshots that `retention` does not spare, and deletes every file that nothing
    /// needs any more. Other processes may read and write meanwhile. It also works on a full disk.
    pub fn collect_garbage(&self, retention: SnapshotRetention) -> Job<GarbageCollection> {
        let shared = self.shared.clone();
        Job::new(move |meter| {
            // Each try has a writer of its own, which takes its half-written files with it.
            let collect = |is_full| Writer::begin(&shared)?.collect(retention, is_full, meter);
            collect(false).or_else(|error| if is_disk_full(&error) { collect(true) } else { Err(error) })
        })
    }
}

fn is_disk_full(error: &Error) -> bool {
    let Error::Storage { cause, .. } = error else { return false };
    let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

impl Writer {
    fn collect(&self, retention: SnapshotRetention, is_full: bool, meter: &Meter) -> Result<GarbageCollection> {
        let (mut snapshots, mut files, mut tried) = (0, 0, None::<(Commit, Option<Checkpoint>)>);
        self.commit(|head, next| {
            // Commits that only added Snapshots since the last try leave its checkpoint good.
            // Reading the history again would lose every race against a steady capture.
            if let Some((base, checkpoint)) = &tried
                && (&base.checkpoint, &base.kept, &base.revisions) == (&head.checkpoint, &head.kept, &head.revisions)
            {
                next.checkpoint.clone_from(checkpoint);
                return Ok(true);
            }
            let count = |versions: &[Version]| versions.iter().map(|version| version.id).collect::<HashSet<_>>().len();
            let (versions, unreadable) = self.shared.readable_versions(head)?;
            let before = count(&versions);
            let spared = retention.apply(versions, self.shared.wanted(head)?);
            snapshots = (before + unreadable - count(&spared)) as u64;
            if is_full {
                let freed = self.make_room(head, &spared)?;
                files += freed;
                if freed == 0 && unreadable == 0 {
                    snapshots = 0;
                    return Ok(false);
                }
            }
            self.checkpoint(next, &spared)?;
            tried = Some((head.clone(), next.checkpoint.clone()));
            Ok(true)
        })?;
        Ok(GarbageCollection { snapshots, files: files + self.sweep(retention.patience, &HashSet::new(), meter)? })
    }

    /// Deletes what only the Snapshots that are about to be forgotten need, since the commit that forgets them takes
    /// space too. If that commit never comes, they are damaged until the next collection. Returns how many files went.
    fn make_room(&self, head: &Commit, spared: &[Version]) -> Result<u64> {
        let (shared, store) = (&self.shared, &self.shared.store);
        let files = store.list(DATA)?;
        let others = self.lease.others(store, &files, PATIENCE)?;
        if shared.head()?.sequence != head.sequence {
            return Err(Error::overtaken("another writer committed while the disk was full"));
        }
        let revisions = shared.revisions(head)?;
        let manifests = spared.iter().map(|version| &version.tables).chain(revisions.iter().map(|it| &it.tables));
        let needed: HashSet<_> = manifests.flat_map(Manifest::paths).chain(head.paths()).collect();
        let is_abandoned = |path: &str| writer_of(path).is_some_and(|id| !others.alive.contains(id));
        let mut unneeded: Vec<_> = files.into_iter().map(|file| file.path).collect();
        unneeded.retain(|path| !needed.contains(path) && is_abandoned(path));
        store.delete_all(&unneeded)?;
        let mut deleted = unneeded.len() as u64;
        let commits = store.list(LOG)?.into_iter().filter_map(|file| log::sequence_of(&file.path));
        for sequence in commits.filter(|sequence| *sequence < head.sequence && others.alive.is_empty()) {
            let commit = store.get(&log::path(sequence))?.and_then(|bytes| log::decode(sequence, &bytes).ok());
            let is_spared = |commit: Commit| spared.iter().any(|version| version.id == commit.snapshot.id);
            if sequence >= head.horizon() && commit.is_some_and(is_spared) {
                break;
            }
            store.delete(&log::path(sequence))?;
            deleted += 1;
        }
        Ok(deleted)
    }

    /// Deletes what dead writers left behind, if there are any. That can wait, so it never fails.
    pub(crate) fn recover(&self) {
        let has_dead = self.lease.others(&self.shared.store, &[], PATIENCE).map(|others| !others.dead.is_empty());
        let swept = has_dead.and_then(|has_dead| match has_dead {
            true => self.sweep(PATIENCE, &HashSet::new(), &Meter::new(None)),
            false => Ok(0),
        });
        if let Err(error) = swept {
            tracing::warn!(%error, "the files of a dead writer are left for the next sweep");
        }
    }

    /// Deletes the files that no commit needs and no living writer may yet commit, and returns how
    /// many. Those in `released` were committed once, so they go whoever wrote them.
    pub(crate) fn sweep(&self, patience: Duration, released: &HashSet<String>, meter: &Meter) -> Result<u64> {
        let (shared, store) = (&self.shared, &self.shared.store);
        // The order matters. A writer that is not alive after its file was listed has either
        // committed it before the latest commit is read, or never will.
        let horizon = shared.head()?.horizon();
        let files = store.list(DATA)?;
        let others = self.lease.others(store, &files, patience)?;
        if !self.lease.is_lock() {
            others.dead.iter().try_for_each(|lease| lease.release(store))?;
            // One that only seemed dead now loses its race, and then misses its lease.
            self.commit(|_, _| Ok(true))?;
        }
        let needed = shared.at_head(|head| shared.needed(head))?;
        let is_abandoned = |path: &str| writer_of(path).is_some_and(|id| !others.alive.contains(id));
        let mut unneeded: Vec<_> = files.into_iter().map(|file| file.path).collect();
        unneeded.retain(|path| !needed.contains(path) && (is_abandoned(path) || released.contains(path)));
        // A living writer may be about to take the number after an old commit, which must stay taken.
        let mut obsolete: Vec<_> = store.list(LOG)?.into_iter().map(|file| file.path).collect();
        obsolete.retain(|path| {
            others.alive.is_empty() && log::sequence_of(path).is_some_and(|sequence| sequence < horizon)
        });

        meter.start(Phase::Deleting, (unneeded.len() + obsolete.len()) as u64);
        fail_point("sweeping")?;
        for paths in unneeded.chunks(256) {
            store.delete_all(paths)?;
            meter.advance(paths.len() as u64)?;
        }
        store.sync(DATA)?;
        for path in &obsolete {
            store.delete(path)?;
            fail_point("log-trimmed")?;
            meter.advance(1)?;
        }
        others.dead.iter().try_for_each(|lease| lease.release(store))?;
        Ok((unneeded.len() + obsolete.len()) as u64)
    }
}
