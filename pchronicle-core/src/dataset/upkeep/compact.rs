//! Merging the latest Snapshot's files.

use crate::dataset::background;
use crate::dataset::error::{Error, Result};
use crate::dataset::open::Dataset;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::rewrite::is_small;
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;

/// How often a compaction starts over when other writers have merged its files first.
const ROUNDS: usize = 8;

/// What [`Dataset::compact`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// How many files the latest Snapshot had.
    pub files_before: u64,
    /// How many it has.
    pub files_after: u64,
    /// Their size before.
    pub bytes_before: u64,
    /// Their size now. The old files stay until garbage is [collected](Dataset::collect_garbage).
    pub bytes_after: u64,
}

impl Dataset {
    /// Merges the latest Snapshot's small files, and drops superseded rows. The Snapshot keeps its
    /// id and its rows.
    ///
    /// Every commit does some of this, so it is never needed for speed. It is the way to get files
    /// that another program can read with no filter.
    pub fn compact(&self) -> Job<Compaction> {
        let dataset = self.clone();
        Job::new(move |meter| compact(&dataset, meter))
    }
}

fn compact(Dataset { shared, .. }: &Dataset, meter: &Meter) -> Result<Compaction> {
    let writer = Writer::begin(shared)?;
    let before = shared.head()?;
    let mut tables = Table::ALL.to_vec();
    for _ in 0..ROUNDS {
        let rewrites = shared.at_head(|head| {
            let mut inputs = Vec::new();
            for table in &tables {
                let mut files = head.snapshot.tables.files(*table).to_vec();
                files.retain(|file| is_small(file) || !file.superseded.is_empty());
                if files.len() > 1 || files.iter().any(|file| !file.superseded.is_empty()) {
                    inputs.push((*table, files));
                }
            }
            meter.start(Phase::Rewriting, inputs.iter().flat_map(|(_, files)| files).map(|file| file.bytes).sum());
            background::each(inputs, |(table, files)| Ok((table, writer.rewrite(table, files, meter)?)))
        })?;
        let head = writer.commit(|_, next| {
            tables.clear();
            for (table, rewrite) in &rewrites {
                if !writer.apply(rewrite, &mut next.snapshot.tables)? {
                    tables.push(*table);
                }
            }
            Ok(tables.len() < rewrites.len())
        })?;
        if tables.is_empty() {
            let (before, after) = (&before.snapshot.tables, &head.snapshot.tables);
            return Ok(Compaction {
                files_before: before.all_files().count() as u64,
                files_after: after.all_files().count() as u64,
                bytes_before: before.bytes(),
                bytes_after: after.bytes(),
            });
        }
    }
    Err(Error::overtaken(format!("other writers kept replacing the files of `{}`", tables[0])))
}
