//! Writing runs out in a trajectory format.

use std::io::Write;

use super::background::wait;
use super::error::{Error, cause};
use super::load::Selection;
use super::normalize::run_key;
use super::progress::{Job, Phase};
use super::sql::Query;
use super::tables::Tables;
use crate::format::Loss;

/// An export, made by [`Tables::export`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `write_to` is awaited"]
pub struct Export {
    tables: Tables,
    format: String,
    runs: Query,
    reencode: bool,
}

/// What an export wrote.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exported<W> {
    /// The writer, flushed.
    pub out: W,
    /// How many runs.
    pub runs: u64,
    /// What the format could not carry.
    pub losses: Vec<Loss>,
}

impl Tables {
    /// Prepares to write all runs in one of the Dataset's [formats](crate::Dataset::with_formats).
    pub fn export(&self, format: impl Into<String>) -> Export {
        Export {
            tables: self.clone(),
            format: format.into(),
            runs: self.sql("SELECT run_key FROM runs"),
            reencode: false,
        }
    }
}

impl Export {
    /// Writes only the runs in the `run_key` column of this query's result.
    pub fn runs(self, runs: Query) -> Self {
        Self { runs, ..self }
    }

    /// Encodes every run afresh, so that the output is valid even where a Source was not.
    ///
    /// Otherwise a run that is already in the format is written as it came. Runs that are spread over
    /// a log's records are so only if that Source is exported whole and alone. A Revision's never are.
    pub fn reencode(self) -> Self {
        Self { reencode: true, ..self }
    }

    /// Streams the runs into `out`, in the order of their Sources' paths. Only one group of related
    /// runs, and 16 MiB of the next Sources, are in memory at a time. `out` may block, and needs no buffer.
    pub fn write_to<W: Write + Send + 'static>(self, mut out: W) -> Job<Exported<W>> {
        Job::new(move |meter| {
            let Self { tables, format, runs, reencode } = self;
            let failed = |error| Error::Export { format: format.clone(), cause: cause(error) };
            let formats = tables.dataset.registry()?;
            let mut writer = formats.writer(&format, &mut out).map_err(failed)?;
            let selection = Selection::of(&wait(runs.collect())?)?;
            // A Source that is exported alone keeps its own layout, and so can come out as it went in.
            let layout = formats.get(&format).and_then(|format| format.layout());
            if let Some(layout) = layout.filter(|_| selection.sources() > 1) {
                writer = writer.layout(layout);
            }
            if reencode {
                writer = writer.reencode();
            }
            meter.start(Phase::Writing, selection.len());
            tables.load(&selection, |entry, group| {
                let trajectories: Vec<_> = group.into_iter().map(|(trajectory, _)| trajectory).collect();
                writer.write(&trajectories).map_err(failed)?;
                writer.name_runs(|index| run_key(entry.info.id, index));
                meter.advance(trajectories.len() as u64)
            })?;
            let losses = writer.finish().map_err(failed)?;
            Ok(Exported { out, runs: selection.len(), losses })
        })
    }
}
