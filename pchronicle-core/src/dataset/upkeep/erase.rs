//! Erasing a Source or a captured Run from a Dataset's whole history.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use bundle::{Digest, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::garbage::PATIENCE;
use super::succession::Succession;
use crate::dataset::background::wait;
use crate::dataset::catalog::{Catalog, Entry, SourceInfo};
use crate::dataset::copies::{Holders, Prints, with_steps_of};
use crate::dataset::error::{Error, Missing, Result};
use crate::dataset::fingerprint::Fingerprint;
use crate::dataset::id::{RevisionId, SnapshotId, SourceId};
use crate::dataset::log::{Commit, Erasures};
use crate::dataset::manifest::Manifest;
use crate::dataset::open::Dataset;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::shared::Shared;
use crate::dataset::store::verified::VerifiedFile;
use crate::dataset::store::{DATA, fail_point};
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;

/// The record that something was erased. It holds hashes and ids, and none of the erased text,
/// not even the path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tombstone {
    /// The erased Sources: a file and its copies, or a captured Run and its Bundles. Their paths are never read
    /// again, unless a later Source had taken them.
    pub sources: BTreeSet<SourceId>,
    /// The digests of each erased version of a file. Such bytes are refused under any path.
    pub digests: BTreeSet<Digest>,
    /// The erased Run, whose events and Bundles are refused.
    pub run_id: Option<RunId>,
    /// When it was erased.
    pub erased_at: Timestamp,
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
    /// Sources that hold an erased run or some of its steps, or once had the erased bytes, and have other runs too. Erasing
    /// them would take those as well, so they are still there.
    pub copies: Vec<SourceInfo>,
    /// Successor Revisions that an `augment`, an `edit` or labels shaped. These may have put
    /// erased text into another run, where it still is: remove them, and derive them again.
    pub augmented: Vec<RevisionId>,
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
    /// Erases a Source and its copies from every Snapshot and Revision, and deletes their bytes.
    ///
    /// Each Snapshot and Revision that held it gets a successor without it, and its old id is
    /// [retired](Error::RetiredSnapshot). A tombstone then keeps the path, the bytes and the runs out of later
    /// ingests. Erasing a Bundle erases its whole Run. Erasing again finishes an erasure that was
    /// interrupted, and is otherwise harmless.
    pub fn erase_source(&self, source: SourceId, reason: impl Into<String>) -> Job<Erasure> {
        let (Self { shared, formats }, reason) = (self.clone(), reason.into());
        Job::new(move |meter| {
            let writer = Writer::begin(&shared)?;
            let (mut succession, mut erasure) = (Succession::default(), None);
            writer.commit(|head, next| {
                let erasures = shared.erasures(head)?;
                let done = erasures.tombstones.iter().find(|tombstone| tombstone.sources.contains(&source));
                let mut tables = head.snapshot.tables.clone();
                writer.renew_prints(&mut tables, &formats, &BTreeSet::new())?;
                let (catalog, prints) = (shared.catalog(&tables)?, shared.prints(&tables)?);
                let (tombstone, runs) = match done {
                    Some(tombstone) => (tombstone.clone(), Vec::new()),
                    None => Tombstone::with_copies(source, &catalog, &prints, &reason)?,
                };
                let erased = if done.is_some() { &erasures.fingerprints } else { &runs };
                let holders = &Holders::of(erased, &catalog, &prints).among_others | &with_steps_of(erased, &prints);
                let others = holders.difference(&tombstone.sources).filter_map(|id| catalog.get(*id));
                let copies = others.map(|entry| entry.info.clone()).collect();
                let (snapshots, revisions, augmented) = Default::default();
                let erasure = erasure.insert(Erasure { tombstone, snapshots, revisions, copies, augmented });
                if done.is_none() {
                    succession.erase(&writer, head, next, erasure, runs, meter)?;
                }
                Ok(done.is_none())
            })?;
            fail_point("erased")?;
            shared.files.clear();
            // From here on, a caller that stops waiting must not leave the bytes behind.
            writer.sweep(PATIENCE, &succession.replaced_files(), &Meter::new(None))?;
            let mut erasure = erasure.ok_or_else(|| Error::internal("an erasure had no result"))?;
            erasure.copies.extend(shared.at_head(|head| shared.with_same_bytes(head, &erasure.tombstone))?);
            erasure.copies.sort_by(|a, b| (&a.path, a.id).cmp(&(&b.path, b.id)));
            erasure.copies.dedup_by_key(|copy| copy.id);
            erasure.augmented = shared.at_head(|head| shared.augmented_successors(head))?;
            Ok(erasure)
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
    /// or not, that still has rows or labels of the erased Sources or cannot show that it has none.
    pub fn check_erasure(&self, tombstone: &Tombstone) -> Job<Vec<String>> {
        let (shared, sources) = (Arc::clone(&self.shared), tombstone.sources.clone());
        Job::new(move |meter| {
            let (store, mut remains) = (&shared.store, shared.labels_remaining(&sources)?);
            let mut files = store.list(DATA)?;
            files.retain(|file| file.path.ends_with(".parquet"));
            meter.start(Phase::Verifying, files.len() as u64);
            for file in files {
                let is_clean = match wait(VerifiedFile::open(Arc::clone(&store.objects), file.path.as_str().into())) {
                    Ok(file) => file.seal().spans().all(|span| !sources.contains(&span.source)),
                    Err(Error::Damaged { .. }) => !store.exists(&file.path)?,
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
    /// The tombstone of a Source and of those that hold only its runs, with the runs of each.
    fn with_copies(
        source: SourceId,
        catalog: &Catalog,
        prints: &Prints,
        reason: &str,
    ) -> Result<(Self, Vec<Vec<Fingerprint>>)> {
        let mut tombstone = Self::new(source, catalog, reason)?;
        let runs_of = |source: &SourceId| Some(prints.get(source)?.iter().map(|run| run.print.clone()).collect());
        tombstone.sources.extend(Holders::of(runs_of(&source).as_slice(), catalog, prints).only);
        let pinned = || catalog.iter().filter(|entry| entry.is_pinned()).map(|entry| &entry.info);
        let digests: HashSet<_> =
            pinned().filter(|it| tombstone.sources.contains(&it.id)).map(|it| it.digest).collect();
        tombstone.sources.extend(pinned().filter(|it| digests.contains(&it.digest)).map(|it| it.id));
        let runs = tombstone.sources.iter().filter_map(runs_of).collect();
        Ok((tombstone, runs))
    }

    fn new(source: SourceId, catalog: &Catalog, reason: &str) -> Result<Self> {
        let run_id = catalog.get(source).ok_or_else(|| Error::not_found(Missing::Source, source))?.info.run_id;
        let of_run = catalog.iter().filter(|entry| run_id.is_some() && entry.info.run_id == run_id);
        // A Bundle's folder may once have been set aside, under the id of its path.
        let ids = |entry: &Arc<Entry>| [entry.info.id, SourceId::of_path(&entry.info.path)];
        let sources = of_run.flat_map(ids).chain([source]).collect();
        Ok(Self { sources, digests: BTreeSet::new(), run_id, erased_at: Timestamp::now(), reason: reason.into() })
    }
}

impl Shared {
    /// The Sources, in any Snapshot, that have bytes which `tombstone` names.
    fn with_same_bytes(&self, head: &Commit, tombstone: &Tombstone) -> Result<Vec<SourceInfo>> {
        let (mut seen, mut copies) = (HashSet::new(), BTreeMap::new());
        for version in self.versions(head)? {
            let mut unseen = Manifest::default();
            let files = version.tables.files(Table::Sources).iter();
            let files = files.filter(|file| seen.insert((file.path.clone(), file.superseded.clone())));
            unseen.files_mut(Table::Sources).extend(files.cloned());
            for entry in self.catalog(&unseen)?.iter() {
                if entry.info.digest.is_some_and(|digest| tombstone.digests.contains(&digest)) {
                    copies.insert(entry.info.id, entry.info.clone());
                }
            }
        }
        Ok(copies.into_values().collect())
    }

    fn augmented_successors(&self, head: &Commit) -> Result<Vec<RevisionId>> {
        let successors: HashSet<_> = self.erasures(head)?.retired.values().copied().collect();
        let mut found = Vec::new();
        for info in self.revisions(head)?.into_iter().map(|revision| revision.info) {
            let mixes_runs = info.kind.split(',').any(|kind| ["augment", "edit", "training"].contains(&kind));
            if (mixes_runs && successors.contains(&info.id.0)) || info.parents.iter().any(|id| found.contains(id)) {
                found.push(info.id);
            }
        }
        Ok(found)
    }
}
