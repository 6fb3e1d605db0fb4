//! Writing a table's rows into new files: to merge small files, or to be rid of some rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::background::{self, lock};
use super::encode::{FILE_BYTES, TableEncoder};
use super::error::Result;
use super::id::SourceId;
use super::manifest::{Manifest, TableFile};
use super::progress::Meter;
use super::table::Table;
use super::writer::Writer;

/// This many files of about one size become one, so a row is rewritten only a few times.
const FAN_IN: usize = 8;

pub(crate) fn is_small(file: &TableFile) -> bool {
    file.live_bytes() < FILE_BYTES / 2
}

/// New files that hold the live rows of old ones.
pub(crate) struct Rewrite {
    table: Table,
    inputs: Vec<TableFile>,
    outputs: Vec<TableFile>,
}

/// What each file became once some Sources were purged from it.
pub(crate) type Purged = HashMap<String, Vec<TableFile>>;

impl Writer {
    pub(crate) fn rewrite(&self, table: Table, inputs: Vec<TableFile>, meter: &Meter) -> Result<Rewrite> {
        let mut encoder = TableEncoder::new(self, table);
        self.shared.open(&inputs)?;
        for input in inputs.chunks(1) {
            for batch in self.shared.read(table, input, None, None)? {
                encoder.append(&batch?)?;
            }
            meter.advance(input[0].bytes)?;
        }
        Ok(Rewrite { table, inputs, outputs: encoder.finish()? })
    }

    /// Puts a rewrite's files in place of its inputs, if `manifest` still has them all.
    pub(crate) fn apply(&self, rewrite: &Rewrite, manifest: &mut Manifest) -> Result<bool> {
        let mut since = BTreeSet::new();
        for input in &rewrite.inputs {
            match manifest.files(rewrite.table).iter().find(|file| file.path == input.path) {
                Some(file) if file.superseded.is_superset(&input.superseded) => {
                    since.extend(file.superseded.difference(&input.superseded));
                }
                _ => return Ok(false),
            }
        }
        manifest.files_mut(rewrite.table).retain(|file| rewrite.inputs.iter().all(|input| input.path != file.path));
        manifest.append(self.without(rewrite.table, &rewrite.outputs, &since)?);
        Ok(true)
    }

    fn without(&self, table: Table, files: &[TableFile], sources: &BTreeSet<SourceId>) -> Result<Manifest> {
        let mut manifest = Manifest::default();
        *manifest.files_mut(table) = files.to_vec();
        self.shared.supersede(&mut manifest, &[table], sources)?;
        Ok(manifest)
    }

    /// The upkeep that every commit does: it merges small files once there are enough of a size,
    /// and drops the superseded rows of up to `budget` bytes of files, and of any that are mostly so.
    pub(crate) fn tidy(&self, manifest: &mut Manifest, mut budget: u64) -> Result<()> {
        let mut merges = lock(&self.merges);
        for merge in merges.iter() {
            self.apply(merge, manifest)?;
        }
        let mut chosen = BTreeMap::<Table, Vec<TableFile>>::new();
        let mut others = Vec::new();
        for table in Table::ALL {
            let tier = |file: &TableFile| is_small(file).then(|| (file.live_bytes() >> 12).max(1).ilog(FAN_IN as u64));
            let tiers: Vec<_> = manifest.files(table).iter().map(tier).collect();
            for (file, tier) in manifest.files(table).iter().zip(&tiers) {
                let crowded = tier.is_some() && tiers.iter().filter(|other| *other == tier).count() >= FAN_IN;
                if crowded || (file.live_rows < file.rows / 2 && file.bytes > FILE_BYTES / 16) {
                    chosen.entry(table).or_default().push(file.clone());
                } else if !file.superseded.is_empty() {
                    others.push((table, file));
                }
            }
        }
        others.sort_by_key(|(_, file)| file.bytes);
        for (table, file) in others {
            let Some(left) = budget.checked_sub(file.bytes) else { break };
            budget = left;
            chosen.entry(table).or_default().push(file.clone());
        }
        let unwatched = Meter::new(None);
        for merge in background::each(chosen, |(table, inputs)| self.rewrite(table, inputs, &unwatched))? {
            self.apply(&merge, manifest)?;
            merges.push(merge);
        }
        Ok(())
    }

    /// Replaces each file that holds a row of `sources`, even a superseded one, with files that do
    /// not. `done` saves the work on a file that several manifests share.
    pub(crate) fn purge(
        &self,
        manifest: &mut Manifest,
        sources: &BTreeSet<SourceId>,
        done: &mut Purged,
        meter: &Meter,
    ) -> Result<()> {
        for table in Table::ALL {
            let files = std::mem::take(manifest.files_mut(table));
            for (open, file) in self.shared.open(&files)?.iter().zip(files) {
                if sources.iter().all(|source| open.count(*source) == 0) {
                    manifest.files_mut(table).push(file);
                    continue;
                }
                if !done.contains_key(&file.path) {
                    // Rows that this manifest has superseded stay, since another may count them.
                    let input = TableFile { superseded: sources.clone(), ..file.clone() };
                    done.insert(file.path.clone(), self.rewrite(table, vec![input], meter)?.outputs);
                }
                manifest.append(self.without(table, &done[&file.path], &file.superseded)?);
            }
        }
        Ok(())
    }
}
