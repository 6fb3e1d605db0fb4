//! Keeps the runs of a file that was overwritten, rotated or truncated.
//!
//! The earlier contents stay the Source that they were, so their `run_key`s and labels do not move. The new contents become
//! the path's next Source.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use bundle::Digest;

use crate::dataset::batch::{self, Rows, replace};
use crate::dataset::catalog::{Catalog, Entry, SourceStatus};
use crate::dataset::copies::Prints;
use crate::dataset::encode::Encoder;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::manifest::Manifest;
use crate::dataset::pin::Pinned;
use crate::dataset::table::{Kind, Table};
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;
use crate::format::Registry;

/// The id of the latest Source at `path`, or of its first if it has had none, and the id that the next would get.
pub(super) fn ids_at(path: &str, catalog: &Catalog, graveyard: &Graveyard) -> (SourceId, SourceId) {
    let (mut latest, mut number) = (SourceId::of_path(path), 1);
    loop {
        let next = SourceId::of_path(&format!("{path}\0{number}"));
        if catalog.get(next).is_none() && !graveyard.holds_source(next) {
            return (latest, next);
        }
        (latest, number) = (next, number + 1);
    }
}

/// Whether each earlier run of `source` is still in its place.
fn keeps_its_runs(source: SourceId, before: &Prints, after: &Prints) -> bool {
    before.get(&source).zip(after.get(&source)).is_some_and(|(before, after)| {
        let mut pairs = before.iter().zip(after);
        before.len() <= after.len()
            && pairs.all(|(old, new)| old.index == new.index && old.print.goes_on_as(&new.print))
    })
}

impl Writer {
    /// Those of the `read` Sources whose new rows, in `files`, must not replace the ones in `tables`.
    pub(super) fn overwritten(
        &self,
        tables: &mut Manifest,
        files: &Manifest,
        read: &BTreeSet<SourceId>,
        formats: &Registry,
    ) -> Result<BTreeSet<SourceId>> {
        let shared = &self.shared;
        let (catalog, after) = (shared.catalog(tables)?, shared.prints(files)?);
        let (new, mut overwritten) = (shared.catalog(files)?, BTreeSet::new());
        let before = shared.prints(tables)?;
        for (prior, now) in read.iter().filter_map(|source| catalog.get(*source).zip(new.get(*source))) {
            let has_runs = prior.is_pinned() || before.contains_key(&prior.info.id);
            if has_runs && !keeps_its_runs(prior.info.id, &before, &after) && !self.only_grew(prior, now, files)? {
                overwritten.insert(prior.info.id);
            }
        }
        self.renew_prints(tables, formats, &(read - &overwritten))?;
        if !overwritten.is_empty() {
            let before = shared.prints(tables)?;
            overwritten.retain(|source| !keeps_its_runs(*source, &before, &after));
        }
        Ok(overwritten)
    }

    /// Whether the bytes that `files` has for a Source start with all its earlier ones.
    fn only_grew(&self, prior: &Entry, now: &Entry, files: &Manifest) -> Result<bool> {
        if now.info.digest == prior.info.digest || now.info.bytes <= prior.info.bytes {
            return Ok(now.info.digest == prior.info.digest);
        }
        let mut pinned = Pinned::open(&self.shared, files, now.info.id, now.info.digest)?;
        let start = Digest::of_reader((&mut pinned).take(prior.info.bytes.unwrap_or_default()));
        Ok(Some(start.map_err(|error| pinned.failure().unwrap_or_else(|| Error::internal(error)))?)
            == prior.info.digest)
    }

    /// Gives the rows in `files` of each `overwritten` Source the next id at its path, and marks the earlier Source.
    pub(super) fn keep_both(
        &self,
        catalog: &Catalog,
        graveyard: &Graveyard,
        files: &mut Manifest,
        overwritten: &BTreeSet<SourceId>,
        sequence: u64,
    ) -> Result<()> {
        let shared = &self.shared;
        let (new, mut encoder, mut ids) = (shared.catalog(files)?, Encoder::new(self), BTreeMap::new());
        for (prior, now) in overwritten.iter().filter_map(|source| catalog.get(*source).zip(new.get(*source))) {
            let (mut prior, mut now) = (Entry::clone(prior), Entry::clone(now));
            (prior.info.status, prior.info.reason, prior.version) = (SourceStatus::Replaced, None, None);
            (now.info.id, now.arrived) = (ids_at(&now.info.path, catalog, graveyard).1, Some(sequence));
            ids.insert(prior.info.id, now.info.id.to_string());
            prior.write(&mut encoder)?;
            now.write(&mut encoder)?;
        }
        for table in Table::ALL.into_iter().filter(|table| *table != Table::Sources) {
            for batch in shared.read(table, files.files(table), Some(overwritten), None)? {
                let (batch, mut patch) = (batch?, Rows::new(&[("source_id", Kind::Text), ("run_key", Kind::Text)]));
                for row in batch::rows(&batch) {
                    let id = &ids[&row.parse::<SourceId>("source_id")?];
                    let position = row.has("run_key").then(|| row.text("run_key")?.get(id.len()..)).flatten();
                    patch.text(&**id).text(position.map(|position| format!("{id}{position}")).as_deref());
                }
                encoder.table(table).append(&replace(&batch, &patch.take()?)?)?;
            }
        }
        shared.supersede(files, &Table::ALL, overwritten)?;
        files.append(encoder.finish()?);
        Ok(())
    }
}
