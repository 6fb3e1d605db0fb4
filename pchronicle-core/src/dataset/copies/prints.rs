//! Stores the fingerprints of runs, and takes those that are missing from the pinned bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::dataset::batch::Row;
use crate::dataset::catalog::{Entry, reader_of};
use crate::dataset::encode::Encoder;
use crate::dataset::error::{Error, Result};
use crate::dataset::fingerprint::{Fingerprint, Fingerprinter};
use crate::dataset::id::SourceId;
use crate::dataset::load::pinned_options;
use crate::dataset::manifest::Manifest;
use crate::dataset::pin::Pinned;
use crate::dataset::shared::Shared;
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;
use crate::format::Registry;

/// One row of `fingerprints`.
#[derive(Debug)]
pub(crate) struct RunPrint {
    pub(crate) source: SourceId,
    pub(crate) index: usize,
    /// What read the run. Fingerprints from two versions of a format cannot be compared.
    reader: String,
    pub(crate) print: Fingerprint,
}

/// The fingerprints of each Source's runs.
pub(crate) type Prints = BTreeMap<SourceId, Vec<Arc<RunPrint>>>;

impl RunPrint {
    fn read(row: Row<'_>) -> Result<Self> {
        let print = serde_json::from_str(row.text("fingerprint").unwrap_or_default());
        Ok(Self {
            source: row.parse("source_id")?,
            index: row.count("position").unwrap_or_default() as usize,
            reader: row.string("reader").unwrap_or_default(),
            print: print.map_err(|error| Error::damaged("column fingerprint", error))?,
        })
    }
}

impl Encoder<'_> {
    pub(crate) fn fingerprints(&mut self, source: SourceId, reader: &str, runs: &[(usize, Fingerprint)]) -> Result<()> {
        let id = source.to_string();
        for (index, print) in runs {
            let print = serde_json::to_string(print).map_err(Error::internal)?;
            self.table(Table::Fingerprints).row(source)?.text(&*id).count(*index as u64).text(reader).text(&*print);
        }
        Ok(())
    }
}

impl Shared {
    pub(crate) fn prints(&self, manifest: &Manifest) -> Result<Prints> {
        let (files, mut prints) = (manifest.files(Table::Fingerprints), Prints::new());
        for (file, open) in files.iter().zip(self.open(files)?) {
            let runs = open.decoded(&open.prints, Table::Fingerprints, None, RunPrint::read)?;
            for run in runs.iter().filter(|run| !file.superseded.contains(&run.source)) {
                prints.entry(run.source).or_default().push(Arc::clone(run));
            }
        }
        prints.values_mut().for_each(|runs| runs.sort_unstable_by_key(|run| run.index));
        Ok(prints)
    }
}

impl Writer {
    /// Takes the fingerprints of the Sources that were stored without any, or by another version of their format.
    /// Their other rows stay as they are.
    pub(crate) fn renew_prints(
        &self,
        manifest: &mut Manifest,
        formats: &Registry,
        but: &BTreeSet<SourceId>,
    ) -> Result<()> {
        let shared = &self.shared;
        let (catalog, prints) = (shared.catalog(manifest)?, shared.prints(manifest)?);
        let is_outdated =
            |entry: &Entry, reader: &str| prints.get(&entry.info.id).is_none_or(|it| it[0].reader != reader);
        let mut outdated: Vec<_> = (catalog.iter())
            .filter(|entry| entry.is_pinned() && !but.contains(&entry.info.id))
            .filter_map(|entry| Some((entry, formats.get(entry.info.format.as_ref()?)?)))
            .filter(|(entry, format)| is_outdated(entry, &reader_of(*format)))
            .collect();
        if outdated.is_empty() {
            return Ok(());
        }
        outdated.sort_unstable_by_key(|(entry, _)| &entry.info.path);
        let rows = shared.rows_by_source(manifest, &[Table::Runs, Table::RunCopies])?;
        let (mut encoder, mut renewed) = (Encoder::new(self), BTreeSet::new());
        for (entry, format) in outdated {
            let (source, mut taker, mut runs) = (entry.info.id, Fingerprinter::default(), Vec::new());
            let mut pinned = Pinned::open(shared, manifest, source, entry.info.digest)?;
            let read = formats.read(&entry.info.path, &mut pinned, &pinned_options().format(format.name()), |item| {
                runs.extend(taker.push(&item));
                ControlFlow::Continue(())
            });
            if let Some(failure) = pinned.failure() {
                return Err(failure);
            }
            // If the format now finds other runs than the rows have, only a rebuild can match them.
            if read.is_ok() && rows.get(&source) == Some(&runs.len()) {
                encoder.fingerprints(source, &reader_of(format), &runs)?;
                renewed.insert(source);
            }
        }
        shared.supersede(manifest, &[Table::Fingerprints], &renewed)?;
        manifest.append(encoder.finish()?);
        Ok(())
    }
}
