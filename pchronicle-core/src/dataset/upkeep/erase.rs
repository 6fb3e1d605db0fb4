//! Erasing a Source or a captured Run from a Dataset's whole history.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use bundle::{Digest, RunId};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::garbage::PATIENCE;
use crate::dataset::background::wait;
use crate::dataset::catalog::{Catalog, Entry, SourceInfo};
use crate::dataset::error::{DatasetError, Result};
use crate::dataset::id::{RevisionId, SnapshotId, SourceId};
use crate::dataset::links::Family;
use crate::dataset::log::{Commit, Erasures, Operation};
use crate::dataset::open::Dataset;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::rewrite::Purged;
use crate::dataset::store::verified::VerifiedFile;
use crate::dataset::store::{DATA, fail_point};
use crate::dataset::writer::Writer;

/// The record that something was erased. It holds hashes and ids, and none of the erased text,
/// not even the path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tombstone {
    /// The erased Sources: a file, or a captured Run and its Bundles. Their paths are never read again.
    pub sources: BTreeSet<SourceId>,
    /// The digests of each erased version of a file. Such bytes are refused under any path.
    pub digests: BTreeSet<Digest>,
    /// The erased Run, whose events and Bundles are refused.
    pub run_id: Option<RunId>,
    /// When it was erased.
    pub erased_at: DateTime<Utc>,
    /// Why, in the host's words.
    pub reason: String,
}

/// What an erasure did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Erasure {
    /// The tombstone.
    pub tombstone: Tombstone,
    /// The successor of each Snapshot that was retired.
    pub snapshots: BTreeMap<SnapshotId, SnapshotId>,
    /// The successor of each Revision that was retired.
    pub revisions: BTreeMap<RevisionId, RevisionId>,
    /// Other Sources with the very same bytes. They are still there, and may need erasing too.
    pub copies: Vec<SourceInfo>,
}

/// All that the tombstones keep out.
#[derive(Default)]
pub(crate) struct Graveyard {
    sources: HashSet<SourceId>,
    digests: HashSet<Digest>,
    runs: HashSet<RunId>,
}

impl Graveyard {
    pub(crate) fn of(erasures: &Erasures) -> Self {
        let mut graveyard = Self::default();
        for tombstone in &erasures.tombstones {
            graveyard.sources.extend(&tombstone.sources);
            graveyard.digests.extend(&tombstone.digests);
            graveyard.runs.extend(tombstone.run_id);
        }
        graveyard
    }

    pub(crate) fn holds_source(&self, source: SourceId) -> bool {
        self.sources.contains(&source)
    }

    pub(crate) fn holds_bytes(&self, digest: Digest) -> bool {
        self.digests.contains(&digest)
    }

    pub(crate) fn holds_run(&self, run: RunId) -> bool {
        self.runs.contains(&run)
    }
}

impl Dataset {
    /// Erases a Source from every Snapshot and Revision, and deletes its bytes.
    ///
    /// Each Snapshot and Revision that held it gets a successor without it, and its old id is
    /// [retired](DatasetError::Retired). A tombstone then keeps the path and the bytes out of later
    /// ingests. Erasing a Bundle erases its whole Run. Erasing again finishes an erasure that was
    /// interrupted, and is otherwise harmless.
    pub fn erase_source(&self, source: SourceId, reason: impl Into<String>) -> Job<Erasure> {
        let (shared, reason) = (Arc::clone(&self.shared), reason.into());
        Job::new(move |meter| {
            let writer = Writer::begin(&shared)?;
            let (mut purged, mut erasure) = (Purged::new(), None);
            writer.commit(|head, next| {
                let erasures = shared.erasures(head)?;
                let done = erasures.tombstones.iter().find(|tombstone| tombstone.sources.contains(&source));
                let tombstone = match done {
                    Some(tombstone) => tombstone.clone(),
                    None => Tombstone::new(source, &shared.catalog(&head.snapshot.tables)?, &reason)?,
                };
                let (snapshots, revisions, copies) = Default::default();
                let erasure = erasure.insert(Erasure { tombstone, snapshots, revisions, copies });
                if done.is_none() {
                    writer.erase(head, next, erasure, &mut purged, meter)?;
                }
                Ok(done.is_none())
            })?;
            fail_point("erased")?;
            shared.files.clear();
            // From here on, a caller that stops waiting must not leave the bytes behind.
            writer.sweep(PATIENCE, &purged.into_keys().collect(), &Meter::new(None))?;
            erasure.ok_or_else(|| DatasetError::internal("an erasure had no result"))
        })
    }

    /// Erases a captured Run, with its events and any of its Bundles, as
    /// [`erase_source`](Self::erase_source) does. Later events of the Run are rejected.
    pub fn erase_run(&self, run: RunId, reason: impl Into<String>) -> Job<Erasure> {
        self.erase_source(SourceId::of_run(run), reason)
    }

    /// The tombstones, oldest first.
    pub async fn tombstones(&self) -> Result<Vec<Tombstone>> {
        self.background(|Self { shared, .. }| shared.at_head(|head| Ok(shared.erasures(head)?.tombstones.clone())))
            .await
    }

    /// Checks a tombstone against the storage itself: it gives the URL of each stored file, needed
    /// or not, that still has rows of the erased Sources or cannot show that it has none.
    pub fn check_erasure(&self, tombstone: &Tombstone) -> Job<Vec<String>> {
        let (shared, sources) = (Arc::clone(&self.shared), tombstone.sources.clone());
        Job::new(move |meter| {
            let (store, mut remains) = (&shared.store, Vec::new());
            let mut files = store.list(DATA)?;
            files.retain(|file| file.path.ends_with(".parquet"));
            meter.start(Phase::Verifying, files.len() as u64);
            for file in files {
                let is_clean = match wait(VerifiedFile::open(Arc::clone(&store.objects), file.path.as_str().into())) {
                    Ok(file) => file.seal().spans().all(|span| !sources.contains(&span.source)),
                    Err(DatasetError::Damaged { .. }) => !store.exists(&file.path)?,
                    Err(error) => return Err(error),
                };
                remains.extend((!is_clean).then(|| store.url(&file.path)));
                meter.advance(1)?;
            }
            Ok(remains)
        })
    }
}

impl Tombstone {
    fn new(source: SourceId, catalog: &Catalog, reason: &str) -> Result<Self> {
        let run_id = catalog.get(source).ok_or_else(|| DatasetError::not_found("Source", source))?.info.run_id;
        let of_run = catalog.iter().filter(|entry| run_id.is_some() && entry.info.run_id == run_id);
        // A Bundle's folder may once have been set aside, under the id of its path.
        let ids = |entry: &Arc<Entry>| [entry.info.id, SourceId::of_path(&entry.info.path)];
        let sources = of_run.flat_map(ids).chain([source]).collect();
        Ok(Self { sources, digests: BTreeSet::new(), run_id, erased_at: Utc::now(), reason: reason.into() })
    }
}

impl Writer {
    fn erase(
        &self,
        head: &Commit,
        next: &mut Commit,
        erasure: &mut Erasure,
        purged: &mut Purged,
        meter: &Meter,
    ) -> Result<()> {
        let (shared, tombstone) = (&self.shared, &mut erasure.tombstone);
        let (mut versions, mut revisions) = (shared.versions(head)?, shared.revisions(head)?);
        let family = if tombstone.run_id.is_some() { Family::Captured } else { Family::Files };
        let unwatched = Meter::new(None);
        meter.start(Phase::Erasing, (versions.len() + revisions.len()) as u64);
        for version in &mut versions {
            let catalog = shared.catalog(&version.tables)?;
            let held: Vec<_> = tombstone.sources.iter().filter_map(|source| catalog.get(*source)).collect();
            tombstone
                .digests
                .extend(held.iter().filter(|entry| entry.is_pinned()).filter_map(|entry| entry.info.digest));
            self.purge(&mut version.tables, &tombstone.sources, purged, &unwatched)?;
            if !held.is_empty() {
                self.relink(&mut version.tables, family)?;
                let successor = shared.catalog(&version.tables)?.snapshot_id();
                erasure.snapshots.insert(std::mem::replace(&mut version.id, successor), successor);
            }
            meter.advance(1)?;
        }
        for revision in &mut revisions {
            self.purge(&mut revision.tables, &tombstone.sources, purged, &unwatched)?;
            let info = &mut revision.info;
            // A parent is older than its children, so its successor is known by now.
            info.snapshot_id = *erasure.snapshots.get(&info.snapshot_id).unwrap_or(&info.snapshot_id);
            info.parents.iter_mut().for_each(|parent| *parent = *erasure.revisions.get(parent).unwrap_or(parent));
            let retired = info.id;
            revision.identify(shared)?;
            if revision.info.id != retired {
                erasure.revisions.insert(retired, revision.info.id);
                next.revisions.remove(&retired);
                next.revisions.insert(revision.info.id, revision.store(self)?);
            }
            meter.advance(1)?;
        }
        next.snapshot = versions.pop().unwrap_or_else(|| head.snapshot.clone());
        (next.snapshot.created_at, next.snapshot.operation) = (tombstone.erased_at, Operation::Erase);
        next.kept.values_mut().for_each(|id| *id = *erasure.snapshots.get(id).unwrap_or(id));
        self.checkpoint(next, &versions)?;

        let catalog = shared.catalog(&next.snapshot.tables)?;
        let is_copy = |entry: &&Arc<Entry>| entry.info.digest.is_some_and(|digest| tombstone.digests.contains(&digest));
        erasure.copies = catalog.iter().filter(is_copy).map(|entry| entry.info.clone()).collect();
        let snapshots = erasure.snapshots.iter().map(|(old, new)| (old.0, new.0));
        let retired: BTreeMap<_, _> =
            snapshots.chain(erasure.revisions.iter().map(|(old, new)| (old.0, new.0))).collect();
        let mut erasures = Erasures::clone(&*shared.erasures(head)?);
        erasures.retired.values_mut().for_each(|successor| *successor = *retired.get(successor).unwrap_or(successor));
        erasures.retired.extend(retired);
        erasures.tombstones.push(tombstone.clone());
        next.erasures = Some(self.put_document("erasures", &erasures, Vec::new())?);
        Ok(())
    }
}
