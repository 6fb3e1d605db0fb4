//! Makes the latest Snapshot's tables afresh from those of its files that are sound.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use bundle::{Digest, RunId, Timestamp};

use super::erase::Graveyard;
use crate::dataset::batch;
use crate::dataset::catalog::{BUNDLE, EVENTS, Entry, RECOVERED, SourceStatus};
use crate::dataset::encode::Encoder;
use crate::dataset::error::Result;
use crate::dataset::id::{RevisionId, SnapshotId, SourceId};
use crate::dataset::ingest::Reread;
use crate::dataset::links::Family;
use crate::dataset::log::Commit;
use crate::dataset::manifest::Manifest;
use crate::dataset::open::Dataset;
use crate::dataset::progress::Meter;
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;

/// Something that a [repair](Dataset::repair) could not bring back. It displays with what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lost {
    /// Whatever the latest commits changed, since neither they nor a copy can be read.
    Changes {
        /// When the Snapshot that the Dataset is now at was committed.
        since: Timestamp,
    },
    /// The earlier Snapshots that a commit or a file of history listed, unless another lists them too.
    History {
        /// That file.
        file: String,
    },
    /// A Snapshot.
    Snapshot {
        /// Its id.
        id: SnapshotId,
    },
    /// The Snapshot that was [kept](Dataset::keep) under a name.
    Name {
        /// The name, which is now free.
        name: String,
    },
    /// A Revision.
    Revision {
        /// Its id.
        id: RevisionId,
    },
    /// Labels.
    Labels {
        /// How many.
        count: u64,
    },
    /// The record of what was erased.
    Tombstones,
    /// A file's pinned bytes.
    Bytes {
        /// The file.
        path: String,
        /// Whether its runs are still in the tables, where they can be queried but not exported.
        has_rows: bool,
    },
    /// A file's path. Its bytes and runs are whole.
    Path {
        /// The Source.
        source: SourceId,
    },
    /// Some or all of a captured Run's events, and the steps that were made from them.
    Events {
        /// The Run.
        run_id: RunId,
    },
    /// Rows of `effects`, `diagnostics` or `sources`, of Sources that may no longer be known.
    Rows {
        /// The table.
        table: Table,
    },
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changes { since } => write!(f, "the changes after {since}; ingest, label and erase again"),
            Self::History { file } => write!(f, "the earlier Snapshots that only {file} listed"),
            Self::Snapshot { id } => write!(f, "Snapshot {id}"),
            Self::Name { name } => write!(f, "the Snapshot that was kept as {name:?}"),
            Self::Revision { id } => write!(f, "Revision {id}; derive it again"),
            Self::Labels { count } => write!(f, "{count} label(s)"),
            Self::Tombstones => write!(f, "the tombstones, so an ingest no longer refuses what was erased"),
            Self::Bytes { path, has_rows: true } => {
                write!(f, "the bytes of {path:?}, but not its rows; ingest it again")
            }
            Self::Bytes { path, has_rows: false } => write!(f, "the bytes and the rows of {path:?}; ingest it again"),
            Self::Path { source } => write!(f, "the path of Source {source}, but not its runs; an ingest restores it"),
            Self::Events { run_id } => write!(f, "events of Run {run_id}; ingest its Bundle"),
            Self::Rows { table } => {
                write!(f, "any rows of `{table}` about Bundles and unreadable files; ingest them again")
            }
        }
    }
}

/// Takes the `damaged` files out of `next`, and fills the gaps.
pub(super) fn salvage(
    writer: &Writer,
    dataset: &Dataset,
    next: &mut Commit,
    damaged: &HashSet<String>,
    lost: &mut Vec<Lost>,
    meter: &Meter,
) -> Result<()> {
    let (shared, tables) = (&writer.shared, &mut next.snapshot.tables);
    let mut hit = Table::ALL.to_vec();
    hit.retain(|table| tables.files_mut(*table).extract_if(.., |file| damaged.contains(&file.path)).count() > 0);
    let has_rows = !Reread::TABLES.iter().any(|table| hit.contains(table));
    let partial = [Table::Sources, Table::Diagnostics, Table::Effects].into_iter().filter(|table| hit.contains(table));
    lost.extend(partial.map(|table| Lost::Rows { table }));

    let (catalog, mut pinned) = (shared.catalog(tables)?, pinned_sizes(writer, tables)?);
    let (mut entries, mut dropped, mut unpinned) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    let (mut known, mut runs): (Vec<_>, _) = (catalog.iter().collect(), event_bytes(writer, tables)?);
    known.sort_unstable_by_key(|entry| &entry.info.path);
    for entry in known {
        let (info, mut mended) = (&entry.info, Entry { version: None, ..Entry::clone(entry) });
        if entry.is(EVENTS) && runs.get(&info.id) == info.bytes.as_ref() {
            runs.remove(&info.id);
        } else if let Some(run_id) = info.run_id.filter(|_| entry.is(EVENTS)) {
            runs.entry(info.id).or_default();
            lost.push(Lost::Events { run_id });
        } else if entry.is(BUNDLE) || info.status == SourceStatus::SetAside {
            // Without its version, the next ingest reads it again.
            entries.push(mended);
        } else if pinned.remove(&info.id) != info.bytes || (entry.has_lost_its_bytes() && !has_rows) {
            lost.push(Lost::Bytes { path: info.path.clone(), has_rows });
            (mended.info.digest, mended.info.bytes) = (None, None);
            if info.status != SourceStatus::Replaced {
                mended.info.status = SourceStatus::Stale;
                mended.info.reason = Some("unreadable: its pinned bytes were lost".into());
            }
            if has_rows { &mut unpinned } else { &mut dropped }.insert(info.id);
            entries.extend(has_rows.then_some(mended));
        }
    }
    // Bytes that no entry names are whole unless a file of them is damaged too.
    for (source, bytes) in pinned.into_iter().filter(|_| !hit.contains(&Table::Originals)) {
        let mut entry = Entry::new(source, format!("{RECOVERED}{source}"), SourceStatus::Ok);
        (entry.info.digest, entry.info.bytes) = (Some(pinned_digest(writer, tables, source)?), Some(bytes));
        lost.push(Lost::Path { source });
        entries.push(entry);
    }
    let noted: BTreeSet<_> = entries.iter().map(|entry| entry.info.id).collect();
    let is_unknown = |source: &SourceId| catalog.get(*source).is_none() && !noted.contains(source);
    dropped.extend(shared.rows_by_source(tables, &Table::ALL)?.into_keys().filter(is_unknown));

    // The events that are left of a Run are stored anew, which gives it an entry that fits them.
    let runs: BTreeSet<_> = runs.into_keys().collect();
    let events = shared.events(tables.files(Table::Events), &runs)?;
    shared.supersede(tables, &Table::ALL, &(&dropped | &runs))?;
    shared.supersede(tables, &[Table::Originals], &unpinned)?;
    shared.supersede(tables, &[Table::Sources], &noted)?;
    let mut encoder = Encoder::new(writer);
    entries.iter().try_for_each(|entry| entry.write(&mut encoder))?;
    tables.append(encoder.finish()?);
    if !has_rows {
        Reread::TABLES.into_iter().for_each(|table| tables.files_mut(table).clear());
    }
    let batches: Vec<_> = events.into_values().map(Arc::new).collect();
    writer.append_events(tables, &Graveyard::default(), &batches, &BTreeSet::new())?;

    let (base, head) = (tables.clone(), next.clone());
    Reread::with(writer, dataset, &base, meter, |reread| reread.apply(&head, next))?;
    writer.relink(&mut next.snapshot.tables, Family::Files)
}

/// How many bytes of each Source are in `originals`.
fn pinned_sizes(writer: &Writer, tables: &Manifest) -> Result<BTreeMap<SourceId, u64>> {
    let mut sizes = BTreeMap::new();
    for batch in writer.shared.read(Table::Originals, tables.files(Table::Originals), None, None)? {
        for row in batch::rows(&batch?) {
            *sizes.entry(row.parse("source_id")?).or_default() += row.bytes("chunk").len() as u64;
        }
    }
    Ok(sizes)
}

/// How many bytes of payloads each captured Run has in `events`.
fn event_bytes(writer: &Writer, tables: &Manifest) -> Result<BTreeMap<SourceId, u64>> {
    let (mut sizes, columns): (_, &[&str]) = (BTreeMap::new(), &["payload", "source_id"]);
    for batch in writer.shared.read(Table::Events, tables.files(Table::Events), None, Some(columns))? {
        for row in batch::rows(&batch?) {
            *sizes.entry(row.parse("source_id")?).or_default() += row.text("payload").map_or(0, str::len) as u64;
        }
    }
    Ok(sizes)
}

/// The digest of a Source's chunks, in the order of their offsets.
fn pinned_digest(writer: &Writer, tables: &Manifest, source: SourceId) -> Result<Digest> {
    let (only, mut hasher, mut ahead) = (BTreeSet::from([source]), blake3::Hasher::new(), BTreeMap::new());
    for batch in writer.shared.read(Table::Originals, tables.files(Table::Originals), Some(&only), None)? {
        for row in batch::rows(&batch?) {
            ahead.insert(row.count("byte_offset"), row.bytes("chunk").to_vec());
            while let Some(chunk) = ahead.remove(&Some(hasher.count())) {
                hasher.update(&chunk);
            }
        }
    }
    Ok(Digest::from_bytes(hasher.finalize().into()))
}
