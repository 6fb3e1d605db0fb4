//! Revisions: tables derived from a Snapshot by a recorded recipe.

pub(crate) mod content;
mod derive;
mod recipe;
pub(crate) mod redact;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bundle::{Digest, Timestamp};
use serde::{Deserialize, Serialize};

pub use recipe::Recipe;

use super::batch::Rows;
use super::catalog::SourceInfo;
use super::error::{Error, Result};
use super::id::{RevisionId, SnapshotId};
use super::log::Commit;
use super::manifest::Manifest;
use super::open::Dataset;
use super::progress::Job;
use super::shared::Shared;
use super::snapshot::Snapshot;
use super::table::{REVISIONS, Table};
use super::tables::Tables;
use super::writer::Writer;
use crate::json::Json;

/// How a Revision came about. The table `revisions` lists these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RevisionInfo {
    /// Its id.
    pub id: RevisionId,
    /// The Revisions that it was derived from. There are none if it was derived from its Snapshot.
    pub parents: Vec<RevisionId>,
    /// The Snapshot at the root of its lineage.
    pub snapshot_id: SnapshotId,
    /// The kinds of the recipe's steps, such as `filter` or `filter,redact`.
    pub kind: String,
    /// The recipe: a JSON array with an object for each step.
    pub recipe: String,
    /// When it was made.
    pub created_at: Timestamp,
    /// How many runs it holds.
    pub runs: u64,
    /// How many labels the recipe's SQL could see. Labels are in no Snapshot, so one recipe may
    /// choose other runs once there are more.
    pub labels: u64,
    /// What the recipe did when it ran, as counts by name: `dropped.CAUSE` (runs, or for `copied_steps`
    /// steps), `redacted.NAME` (places) and `augmented.KEY` (runs).
    pub changes: BTreeMap<String, u64>,
}

/// A Revision, as it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) info: RevisionInfo,
    /// One more than its parent's, so that records sort after their parents whatever the clocks say.
    generation: u64,
    pub(crate) tables: Manifest,
}

impl Record {
    /// Works out the id and the number of runs, from the rest.
    pub(crate) fn identify(&mut self, shared: &Shared) -> Result<()> {
        let catalog = shared.catalog(&self.tables)?;
        let runs: BTreeMap<_, _> = catalog.iter().map(|entry| (entry.info.id, &entry.version)).collect();
        let info = &mut self.info;
        let identity = ("pchronicle revision 1", info.snapshot_id, &info.parents, &info.recipe, runs);
        info.id = RevisionId(Digest::of(Json::of(&identity).as_json_text().as_bytes()));
        info.runs = self.tables.rows(Table::Runs);
        Ok(())
    }

    pub(crate) fn store(&self, writer: &Writer) -> Result<String> {
        writer.put_document("revision", self, self.tables.paths().collect())
    }
}

impl Shared {
    /// Every Revision, each after its parents.
    pub(crate) fn revisions(&self, head: &Commit) -> Result<Vec<Record>> {
        let mut records: Vec<Record> =
            head.revisions.values().map(|path| self.store.document(path)).collect::<Result<_>>()?;
        records.sort_by_key(|record| (record.generation, record.info.created_at));
        Ok(records)
    }

    fn revision(&self, head: &Commit, id: RevisionId) -> Result<Record> {
        self.store.document(head.revisions.get(&id).ok_or_else(|| self.revision_gone(head, id))?)
    }

    pub(crate) fn revision_rows(&self, head: &Commit) -> Result<RecordBatch> {
        let mut rows = Rows::new(REVISIONS);
        for Record { info, .. } in self.revisions(head)? {
            rows.text(&*info.id.to_string())
                .text(Json::of(&info.parents).as_json_text())
                .text(&*info.snapshot_id.to_string());
            rows.text(&*info.kind).text(&*info.recipe).time(info.created_at);
            rows.count(info.runs).text(Json::of(&info.changes).as_json_text());
        }
        rows.take()
    }
}

/// Runs derived from a Snapshot by a [`Recipe`]. It dereferences to its [`Tables`].
///
/// It has its own copy of its runs, under the `run_key`s and `source_id`s that they had. Its
/// `events`, `effects` and `diagnostics` are empty, since a recipe does not edit those.
#[derive(Clone, Debug)]
pub struct Revision {
    info: RevisionInfo,
    tables: Tables,
}

/// The way back from a Revision to its Sources.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RevisionLineage {
    /// The Revision itself, then its parent, and so on.
    pub revisions: Vec<RevisionInfo>,
    /// The Snapshot that the last of them was derived from. It has the Sources' pinned bytes.
    pub snapshot_id: SnapshotId,
    /// The Sources that the Revision's runs came from. Their paths are redacted as the runs are: the Snapshot
    /// has the real ones, under the same ids.
    pub sources: Vec<SourceInfo>,
}

impl Revision {
    fn new(dataset: &Dataset, head: &Arc<Commit>, record: Record) -> Self {
        Self { info: record.info, tables: Tables::new(dataset, head, record.tables, true) }
    }

    /// The id, by which [`Dataset::revision`] opens it again.
    pub fn id(&self) -> RevisionId {
        self.info.id
    }

    /// Its parents, its recipe and what that changed.
    pub fn info(&self) -> &RevisionInfo {
        &self.info
    }

    /// Derives a further Revision from this one.
    pub fn revise(&self, recipe: Recipe) -> Job<Self> {
        derive::job(&self.tables, self.info.snapshot_id, Some(self.info.id), recipe)
    }

    /// Walks back to the Snapshot and the Sources.
    pub async fn lineage(&self) -> Result<RevisionLineage> {
        let (head, mut revisions) = (Arc::clone(&self.tables.head), vec![self.info.clone()]);
        let revisions = self.tables.dataset.background(move |dataset| {
            while let Some(parent) = revisions.last().and_then(|info| info.parents.first()) {
                revisions.push(dataset.shared.revision(&head, *parent)?.info);
            }
            Ok(revisions)
        });
        Ok(RevisionLineage {
            revisions: revisions.await?,
            snapshot_id: self.info.snapshot_id,
            sources: self.sources().await?,
        })
    }
}

impl Deref for Revision {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        &self.tables
    }
}

impl Snapshot {
    /// Derives a Revision, and records it in the Dataset. If the same recipe on the same Snapshot
    /// gives the same runs, it is the same Revision. It may give others if it reads `labels`, or
    /// if the host's code, texts or key in it differ.
    pub fn revise(&self, recipe: Recipe) -> Job<Revision> {
        derive::job(self, self.id(), None, recipe)
    }
}

impl Dataset {
    /// Opens a Revision.
    pub async fn revision(&self, id: RevisionId) -> Result<Revision> {
        self.background(move |dataset| {
            dataset.shared.at_head(|head| Ok(Revision::new(dataset, head, dataset.shared.revision(head, id)?)))
        })
        .await
    }

    /// The Revisions, each after its parents.
    pub async fn revisions(&self) -> Result<Vec<RevisionInfo>> {
        let records = self.background(|Self { shared, .. }| shared.at_head(|head| shared.revisions(head))).await?;
        Ok(records.into_iter().map(|record| record.info).collect())
    }

    /// Forgets a Revision that no other was derived from. Garbage collection then deletes its files.
    pub async fn remove_revision(&self, id: RevisionId) -> Result<()> {
        self.background(move |Self { shared, .. }| {
            let remove = |head: &Commit, next: &mut Commit| {
                next.revisions.remove(&id).ok_or_else(|| shared.revision_gone(head, id))?;
                match shared.revisions(head)?.iter().find(|record| record.info.parents.contains(&id)) {
                    Some(child) => {
                        Err(Error::invalid("removal", format!("Revision {} descends from it", child.info.id)))
                    }
                    None => Ok(true),
                }
            };
            Writer::begin(shared)?.commit(remove).map(drop)
        })
        .await
    }
}
