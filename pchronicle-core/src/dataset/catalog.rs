//! The Sources that a Snapshot holds, from which its id follows.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bundle::{Digest, RunId};
use serde::Serialize;

use super::batch::Row;
use super::encode::Encoder;
use super::error::{Error, Result};
use super::id::{SnapshotId, SourceId};
use super::manifest::Manifest;
use super::shared::Shared;
use super::table::Table;
use crate::format::SourceFormat;

/// The `format` of a captured Run.
pub(crate) const EVENTS: &str = "events";
/// The `format` of an ingested Bundle.
pub(crate) const BUNDLE: &str = "bundle";

/// Opens the `path` of a file whose path was lost to damage.
pub(crate) const RECOVERED: &str = "recovered:";

/// Opens each `_reader`. Raise it when the same runs or events would give other rows. It is not the
/// crate's version, which would change every Snapshot's id at each release.
pub(crate) const READER: &str = "1";

/// The `_reader` of the rows that `format` gives.
pub(crate) fn reader_of(format: &dyn SourceFormat) -> String {
    format!("{READER}+{}", format.version())
}

/// How much of a Source is in the tables: the `status` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SourceStatus {
    /// All of it.
    Ok,
    /// All but some broken records, which `diagnostics` names.
    Partial,
    /// An earlier version of it, because the present one could not be read.
    Stale,
    /// None of it.
    SetAside,
    /// A captured Run that has no terminal result yet.
    InProgress,
    /// All of it, as it was before other runs took its path.
    Replaced,
}

impl SourceStatus {
    const ALL: [Self; 6] = [Self::Ok, Self::Partial, Self::Stale, Self::SetAside, Self::InProgress, Self::Replaced];

    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Partial => "partial",
            Self::Stale => "stale",
            Self::SetAside => "set_aside",
            Self::InProgress => "in_progress",
            Self::Replaced => "replaced",
        }
    }
}

impl fmt::Display for SourceStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Source as a Snapshot holds it: one row of `sources`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SourceInfo {
    /// Its id: the column `source_id`.
    pub id: SourceId,
    /// Its absolute path or URL. A captured Run's is `run:` and its id.
    pub path: String,
    /// The format that read it, or `events` for a captured Run, or `bundle`.
    pub format: Option<String>,
    /// The digest of what is pinned. A Source that was set aside has none.
    pub digest: Option<Digest>,
    /// The size of what is pinned.
    pub bytes: Option<u64>,
    /// How much of it is in the tables.
    pub status: SourceStatus,
    /// The Run, for a captured Run or a Bundle: the column `source_run_id`.
    pub run_id: Option<RunId>,
    /// Why it is stale, or was set aside.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) info: SourceInfo,
    /// What made its rows.
    pub(crate) reader: Option<String>,
    /// The Source's token for the bytes last seen. While it stays the same, they are not read.
    pub(crate) version: Option<String>,
    /// For a captured Run, how many bytes of its events the other tables reflect.
    pub(crate) projected: Option<u64>,
    /// For a file, about which commit first had it. Of equal runs, the first to arrive is the one that counts.
    pub(crate) arrived: Option<u64>,
}

impl Entry {
    pub(crate) fn new(id: SourceId, path: String, status: SourceStatus) -> Self {
        let info = SourceInfo { id, path, format: None, digest: None, bytes: None, status, run_id: None, reason: None };
        Self { info, reader: None, version: None, projected: None, arrived: None }
    }

    pub(crate) fn is(&self, format: &str) -> bool {
        self.info.run_id.is_some() && self.info.format.as_deref() == Some(format)
    }

    /// Whether its bytes are in `originals`.
    pub(crate) fn is_pinned(&self) -> bool {
        self.info.run_id.is_none() && self.info.digest.is_some()
    }

    /// Whether it has the rows of a file whose pinned bytes were lost to damage.
    pub(crate) fn has_lost_its_bytes(&self) -> bool {
        self.info.run_id.is_none() && self.info.digest.is_none() && self.info.status != SourceStatus::SetAside
    }

    /// Whether `reader` made its rows, in an ingest or a rebuild.
    pub(crate) fn was_read_by(&self, reader: &str) -> bool {
        self.reader.as_deref().and_then(|stored| stored.split('#').next()) == Some(reader)
    }

    /// The `_reader` after a rebuild. It is a new one, since the same bytes may now give other rows.
    pub(crate) fn next_reader(&self, reader: &str) -> String {
        let rebuilds = self.reader.as_ref().and_then(|reader| reader.rsplit_once('#')?.1.parse().ok());
        format!("{reader}#{}", rebuilds.unwrap_or(0u64) + 1)
    }

    pub(crate) fn write(&self, encoder: &mut Encoder<'_>) -> Result<()> {
        let SourceInfo { id, path, format, digest, bytes, status, run_id, reason } = &self.info;
        let row = encoder.table(Table::Sources).row(*id)?;
        row.text(&*id.to_string()).text(&**path).text(format.as_deref());
        row.text(digest.map(|digest| digest.to_string()).as_deref()).count(*bytes).text(status.name());
        row.text(reason.as_deref()).text(run_id.map(|run| run.to_string()).as_deref());
        row.text(self.reader.as_deref()).text(self.version.as_deref()).count(self.projected).count(self.arrived);
        Ok(())
    }

    fn read(row: Row<'_>) -> Result<Self> {
        let status = SourceStatus::ALL.into_iter().find(|status| Some(status.name()) == row.text("status"));
        let info = SourceInfo {
            id: row.parse("source_id")?,
            path: row.string("path").unwrap_or_default(),
            format: row.string("format"),
            digest: row.text("digest").and_then(|digest| digest.parse().ok()),
            bytes: row.count("bytes"),
            status: status.ok_or_else(|| Error::damaged("sources", "a status is unknown"))?,
            run_id: row.text("source_run_id").and_then(|run| run.parse().ok()),
            reason: row.string("reason"),
        };
        Ok(Self {
            info,
            reader: row.string("_reader"),
            version: row.string("_version"),
            projected: row.count("_projected"),
            arrived: row.has("_arrived").then(|| row.count("_arrived")).flatten(),
        })
    }

    /// Appends all that decides this Source's rows.
    fn identify(&self, into: &mut Vec<u8>) {
        let info = &self.info;
        let texts = [
            Some(&*info.path),
            info.format.as_deref(),
            Some(info.status.name()),
            info.reason.as_deref(),
            self.reader.as_deref(),
        ];
        for text in texts.map(Option::unwrap_or_default) {
            into.extend((text.len() as u64).to_le_bytes());
            into.extend(text.as_bytes());
        }
        into.extend(info.digest.as_ref().map_or(&[0; 32], Digest::as_bytes));
        into.extend(self.projected.unwrap_or_default().to_le_bytes());
    }
}

pub(crate) struct Catalog(HashMap<SourceId, Arc<Entry>>);

impl Catalog {
    pub(crate) fn get(&self, source: SourceId) -> Option<&Arc<Entry>> {
        self.0.get(&source)
    }

    /// The entries, in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.0.values()
    }

    pub(crate) fn snapshot_id(&self) -> SnapshotId {
        let mut entries: Vec<_> = self.0.iter().map(|(id, entry)| (*id, entry)).collect();
        entries.sort_unstable_by_key(|(id, _)| *id);
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), b"pchronicle snapshot 1\n".to_vec());
        for entries in entries.chunks(256) {
            entries.iter().for_each(|(_, entry)| entry.identify(&mut buffer));
            hasher.update(&buffer);
            buffer.clear();
        }
        SnapshotId(Digest::from_bytes(hasher.update(&buffer).finalize().into()))
    }

    pub(crate) fn empty() -> Self {
        Self(HashMap::new())
    }
}

impl Shared {
    pub(crate) fn catalog(&self, manifest: &Manifest) -> Result<Catalog> {
        let files = manifest.files(Table::Sources);
        let mut catalog = HashMap::with_capacity(files.iter().map(|file| file.live_rows as usize).sum());
        for (file, open) in files.iter().zip(self.open(files)?) {
            let entries = open.decoded(&open.entries, Table::Sources, None, Entry::read)?;
            let live = entries.iter().filter(|entry| !file.superseded.contains(&entry.info.id));
            catalog.extend(live.map(|entry| (entry.info.id, Arc::clone(entry))));
        }
        Ok(Catalog(catalog))
    }
}
