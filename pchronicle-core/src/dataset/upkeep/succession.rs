//! The successors that an erasure gives to Snapshots and Revisions.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bundle::Digest;

use super::erase::{Erasure, Tombstone};
use crate::dataset::error::Result;
use crate::dataset::fingerprint::Fingerprint;
use crate::dataset::id::{SnapshotId, SourceId};
use crate::dataset::links::Family;
use crate::dataset::log::{Checkpoint, Commit, Erasures, SnapshotKind, Version};
use crate::dataset::progress::{Meter, Phase};
use crate::dataset::rewrite::Purged;
use crate::dataset::writer::Writer;

/// The work done so far. It outlives a lost race, so that the next try handles only the commits
/// since, and can catch up with a steady capture.
#[derive(Default)]
pub(super) struct Succession {
    sources: BTreeSet<SourceId>,
    /// The checkpoint and the number of the commit that `versions` reaches.
    reached: Option<(Option<Checkpoint>, u64)>,
    versions: Vec<Version>,
    retired: BTreeMap<SnapshotId, SnapshotId>,
    digests: BTreeSet<Digest>,
    purged: Purged,
}

impl Succession {
    /// The files that held the erased rows.
    pub(super) fn replaced_files(self) -> HashSet<String> {
        self.purged.into_keys().collect()
    }

    fn catch_up(&mut self, writer: &Writer, head: &Commit, tombstone: &Tombstone, meter: &Meter) -> Result<()> {
        let shared = &writer.shared;
        if self.sources != tombstone.sources {
            *self = Self { sources: tombstone.sources.clone(), ..Self::default() };
        }
        let versions = match self.reached.take() {
            Some((checkpoint, last)) if checkpoint == head.checkpoint => {
                shared.versions_from(head, last + 1)?.whole()?
            }
            _ => {
                (self.versions, self.retired) = Default::default();
                shared.readable_versions(head)?.0
            }
        };
        meter.start(Phase::Erasing, (versions.len() + head.revisions.len()) as u64);
        for mut version in versions {
            let catalog = shared.catalog(&version.tables)?;
            let held: Vec<_> = self.sources.iter().filter_map(|source| catalog.get(*source)).collect();
            self.digests.extend(held.iter().filter(|entry| entry.is_pinned()).filter_map(|entry| entry.info.digest));
            writer.purge(&mut version.tables, &self.sources, &mut self.purged, &Meter::new(None))?;
            if !held.is_empty() {
                writer.relink(&mut version.tables, Family::Files)?;
                let successor = shared.catalog(&version.tables)?.snapshot_id();
                self.retired.insert(std::mem::replace(&mut version.id, successor), successor);
            }
            self.versions.push(version);
            meter.advance(1)?;
        }
        self.reached = Some((head.checkpoint.clone(), head.sequence));
        Ok(())
    }

    /// Makes `next` the commit that erases, and fills in `erasure`.
    pub(super) fn erase(
        &mut self,
        writer: &Writer,
        head: &Commit,
        next: &mut Commit,
        erasure: &mut Erasure,
        runs: Vec<Vec<Fingerprint>>,
        meter: &Meter,
    ) -> Result<()> {
        let (shared, tombstone) = (&writer.shared, &mut erasure.tombstone);
        self.catch_up(writer, head, tombstone, meter)?;
        tombstone.digests.clone_from(&self.digests);
        erasure.snapshots.clone_from(&self.retired);
        writer.erase_labels(next, &self.sources)?;
        let dropped = head.labels.iter().filter(|file| !next.labels.contains(file));
        self.purged.extend(dropped.map(|file| (file.path.clone(), Vec::new())));
        for mut revision in shared.revisions(head)? {
            writer.purge(&mut revision.tables, &self.sources, &mut self.purged, &Meter::new(None))?;
            let info = &mut revision.info;
            // A parent is older than its children, so its successor is known by now.
            info.snapshot_id = *erasure.snapshots.get(&info.snapshot_id).unwrap_or(&info.snapshot_id);
            info.parents.iter_mut().for_each(|parent| *parent = *erasure.revisions.get(parent).unwrap_or(parent));
            let retired = info.id;
            revision.identify(shared)?;
            if revision.info.id != retired {
                erasure.revisions.insert(retired, revision.info.id);
                next.revisions.remove(&retired);
                next.revisions.insert(revision.info.id, revision.store(writer)?);
            }
            meter.advance(1)?;
        }
        let (latest, earlier) = self.versions.split_last().unwrap_or((&head.snapshot, &[]));
        next.snapshot = Version { created_at: tombstone.erased_at, kind: SnapshotKind::Erase, ..latest.clone() };
        next.kept.values_mut().for_each(|id| *id = *erasure.snapshots.get(id).unwrap_or(id));
        writer.checkpoint(next, earlier)?;

        let snapshots = erasure.snapshots.iter().map(|(old, new)| (old.0, new.0));
        let retired: BTreeMap<_, _> =
            snapshots.chain(erasure.revisions.iter().map(|(old, new)| (old.0, new.0))).collect();
        let mut erasures = Erasures::clone(&*shared.erasures(head)?);
        erasures.retired.values_mut().for_each(|successor| *successor = *retired.get(successor).unwrap_or(successor));
        erasures.retired.extend(retired);
        erasures.tombstones.push(tombstone.clone());
        erasures.fingerprints.extend(runs);
        next.erasures = Some(writer.put_document("erasures", &erasures, Vec::new())?);
        Ok(())
    }
}
