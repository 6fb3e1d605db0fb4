//! Makes a damaged Dataset whole again, and says what that cost.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use super::salvage::{Lost, salvage};
use crate::dataset::error::{Error, Result};
use crate::dataset::id::RevisionId;
use crate::dataset::log::{self, Commit, History, SnapshotKind, note};
use crate::dataset::manifest::Manifest;
use crate::dataset::open::{Dataset, MARKER, is_marked, not_a_dataset};
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::revision::Record;
use crate::dataset::shared::Shared;
use crate::dataset::store::location::Location;
use crate::dataset::store::{LOG, SPARE, Store, document};
use crate::dataset::writer::Writer;
use crate::format::Registry;

/// What [`Dataset::repair`] found, and what it could not bring back.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Repair {
    /// One [`Error::Damaged`] for each file that was missing or altered. The Dataset no longer needs any of them.
    pub damage: Vec<Error>,
    /// What was only in those files.
    pub lost: Vec<Lost>,
}

/// A line for each damaged file, and one for each loss.
impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.damage.iter().try_for_each(|damage| writeln!(f, "{damage}"))?;
        self.lost.iter().try_for_each(|lost| writeln!(f, "lost: {lost}"))?;
        match (self.damage.len(), self.lost.len()) {
            (0, _) => write!(f, "nothing is damaged"),
            (_, 0) => write!(f, "repaired, and nothing was lost"),
            _ => write!(f, "repaired, with the losses above"),
        }
    }
}

impl Dataset {
    /// Checks every stored byte, makes afresh what other files still allow, and gives up the rest by name. Afterwards
    /// [`verify`](Self::verify) finds nothing. A sound Dataset is left as it is.
    ///
    /// It takes a location, since a Dataset whose latest commit is damaged does not open. If you have a backup of a
    /// damaged file, put that back instead.
    pub fn repair(location: impl Into<Location>, formats: Registry) -> Job<Repair> {
        let location = location.into();
        Job::new(move |meter| {
            let dataset = Self { shared: Arc::new(Shared::new(Store::new(&location)?)), formats };
            let shared = &dataset.shared;
            let mut first = Repair::default();
            let is_marked = note(is_marked(&shared.store), &mut first.damage)?;
            let base = last_readable(shared)?;
            let base = base.ok_or_else(|| not_a_dataset(&location, "it has no commit that can be read"))?;
            let writer = Writer::begin(shared)?;
            if is_marked != Some(true) {
                first.damage.extend(is_marked.map(|_| Error::missing(MARKER)));
                shared.store.delete(MARKER)?;
                shared.store.publish(MARKER, document::encode(&serde_json::Map::new())?, &writer.lease.id)?;
            }
            if note(shared.head(), &mut first.damage)?.is_none() {
                writer.restore_head(base, &mut first.lost)?;
            }
            let mut repair = Repair::default();
            writer.commit(|head, next| {
                repair = first.clone();
                writer.mend(&dataset, head, next, &mut repair, meter)?;
                Ok(!repair.damage.is_empty())
            })?;
            Ok(repair)
        })
    }
}

/// The latest commit that can be read, from the log or the spare copy, and the highest number that was taken.
fn last_readable(shared: &Shared) -> Result<Option<(Commit, u64)>> {
    let mut best = shared.spare()?;
    let listed: Vec<_> = shared.store.list(LOG)?.iter().filter_map(|file| log::sequence_of(&file.path)).collect();
    for &sequence in listed.iter().rev() {
        if best.as_ref().is_some_and(|best| best.sequence >= sequence) {
            break;
        }
        let commit = shared.store.get(&log::path(sequence))?.map(|bytes| log::decode(sequence, &bytes));
        best = note(commit.transpose(), &mut Vec::new())?.flatten().or(best);
    }
    Ok(best.map(|best| {
        let last = best.sequence.max(listed.last().copied().unwrap_or_default());
        (best, last)
    }))
}

impl Writer {
    /// Stores `commit` under the number `last`, in place of the damaged or missing one.
    fn restore_head(&self, (mut commit, last): (Commit, u64), lost: &mut Vec<Lost>) -> Result<()> {
        let store = &self.shared.store;
        if commit.sequence < last {
            lost.push(Lost::Changes { since: commit.snapshot.committed_at });
        }
        commit.sequence = last;
        // The spare copy first, so that no writer takes the number while it is free.
        let bytes = document::encode(&commit)?;
        store.replace(SPARE, bytes.clone(), &self.lease.id)?;
        store.delete(&log::path(last))?;
        store.publish(&log::path(last), bytes, &self.lease.id).map(drop)
    }

    /// Makes `next` a commit that needs no damaged file.
    fn mend(
        &self,
        dataset: &Dataset,
        head: &Commit,
        next: &mut Commit,
        repair: &mut Repair,
        meter: &Meter,
    ) -> Result<()> {
        let (shared, Repair { damage, lost }) = (&self.shared, repair);
        if note(shared.erasures(head), damage)?.is_none() {
            next.erasures = None;
            lost.push(Lost::Tombstones);
        }
        for file in &head.labels {
            if note(shared.labels(std::slice::from_ref(file)), damage)?.is_none() {
                next.labels.retain(|other| other != file);
                lost.push(Lost::Labels { count: file.count as u64 });
            }
        }
        let History { mut versions, damage: commits } = shared.history(head)?;
        lost.extend(commits.iter().filter_map(|error| match error {
            Error::Damaged { path, .. } => Some(Lost::History { file: path.clone() }),
            _ => None,
        }));
        damage.extend(commits);
        let mut revisions = BTreeMap::<RevisionId, Record>::new();
        for (id, path) in &head.revisions {
            revisions.extend(note(shared.store.document(path), damage)?.map(|record| (*id, record)));
        }
        let manifests = versions.iter().map(|it| &it.tables).chain(revisions.values().map(|it| &it.tables));
        let damaged = shared.damaged_files(manifests, damage, meter)?;
        if damage.is_empty() {
            return Ok(());
        }
        let is_sound = |tables: &Manifest| tables.all_files().all(|file| !damaged.contains(&file.path));

        // A Revision's lineage needs its parents.
        revisions.retain(|_, record| is_sound(&record.tables));
        let is_orphan = |all: &BTreeMap<_, Record>, it: &Record| it.info.parents.iter().any(|id| !all.contains_key(id));
        while let Some(id) = revisions.values().find(|it| is_orphan(&revisions, it)).map(|it| it.info.id) {
            revisions.remove(&id);
        }
        lost.extend(
            head.revisions.keys().filter(|id| !revisions.contains_key(id)).map(|id| Lost::Revision { id: *id }),
        );
        next.revisions.retain(|id, _| revisions.contains_key(id));

        let mut gone: BTreeSet<_> = versions.iter().map(|version| version.id).collect();
        versions.retain(|version| is_sound(&version.tables));
        if !is_sound(&head.snapshot.tables) {
            let losses = lost.len();
            salvage(self, dataset, next, &damaged, lost, meter)?;
            shared.identify(&mut next.snapshot, SnapshotKind::Repair)?;
            // With all its Sources whole, the new Snapshot stands for the latest one.
            if lost.len() == losses {
                gone.remove(&head.snapshot.id);
                next.kept.values_mut().filter(|id| **id == head.snapshot.id).for_each(|id| *id = next.snapshot.id);
            }
        }
        let left: HashSet<_> = versions.iter().chain([&next.snapshot]).map(|version| version.id).collect();
        lost.extend(gone.into_iter().filter(|id| !left.contains(id)).map(|id| Lost::Snapshot { id }));
        lost.extend(next.kept.extract_if(.., |_, id| !left.contains(id)).map(|(name, _)| Lost::Name { name }));
        self.checkpoint(next, &versions)
    }
}

impl Shared {
    /// Reads every byte of the manifests' files, and gives the paths of those that are damaged.
    pub(super) fn damaged_files<'a>(
        &self,
        manifests: impl Iterator<Item = &'a Manifest>,
        damage: &mut Vec<Error>,
        meter: &Meter,
    ) -> Result<HashSet<String>> {
        let files: BTreeMap<_, _> = manifests.flat_map(Manifest::all_files).map(|file| (&file.path, file)).collect();
        meter.start(Phase::Verifying, files.values().map(|file| file.bytes).sum());
        let mut damaged = HashSet::new();
        for file in files.into_values() {
            if note(self.open(std::slice::from_ref(file)).and_then(|open| open[0].verify()), damage)?.is_none() {
                damaged.insert(file.path.clone());
            }
            meter.advance(file.bytes)?;
        }
        Ok(damaged)
    }
}
