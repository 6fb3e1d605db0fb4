//! The records that runs were read from, kept so that an unchanged run is written back as it came.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Item, Layout, Output, Place, Record};
use crate::json::{Fields, Json};
use crate::model::{Step, Trajectory};

#[derive(Debug)]
pub(super) struct Kept {
    /// The formats in which the records are valid output.
    pub(super) formats: Vec<&'static str>,
    pub(super) records: Vec<Json>,
    /// How many runs the records hold.
    runs: usize,
    pub(super) layout: Option<Layout>,
    /// Set when the records mean the same only in a file of their own: the members beside a wrapper key.
    pub(super) envelope: Option<Fields>,
}

#[derive(Clone, Default)]
pub(crate) struct Original(Option<Share>);

#[derive(Clone)]
struct Share {
    kept: Arc<Kept>,
    /// Which of the records' runs this is.
    position: usize,
    /// The run as it was read. Without this, an edit such as a redaction would be undone by writing.
    fingerprint: Option<blake3::Hash>,
}

/// Where a run came from is no part of its value.
impl PartialEq for Original {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl std::fmt::Debug for Original {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Original").finish_non_exhaustive()
    }
}

fn fingerprint(trajectory: &Trajectory) -> Option<blake3::Hash> {
    let mut hasher = std::io::BufWriter::with_capacity(16 << 10, blake3::Hasher::new());
    serde_json::to_writer(&mut hasher, trajectory).ok()?;
    Some(hasher.into_inner().ok()?.finalize())
}

/// The records that the first of `runs` came from and the number of runs in them, if `runs` opens with
/// all of those runs, unchanged, and the records are `usable`.
pub(super) fn intact(runs: &[Trajectory], usable: impl Fn(&Kept) -> bool) -> Option<(&Kept, usize)> {
    let kept = Some(&runs.first()?.run.original.0.as_ref()?.kept).filter(|kept| usable(kept))?;
    let unchanged = runs.get(..kept.runs)?.iter().enumerate().all(|(position, trajectory)| {
        trajectory.run.original.0.as_ref().is_some_and(|original| {
            Arc::ptr_eq(&original.kept, kept)
                && original.position == position
                && original.fingerprint.is_some_and(|hash| Some(hash) == fingerprint(trajectory))
        })
    });
    unchanged.then_some((kept, kept.runs))
}

impl Output<'_> {
    /// Hands out all the runs of one record, in the order of their indexes. While they are unchanged,
    /// writing them in the same format gives the record back.
    pub fn document(&mut self, record: &Record<'_>, runs: Vec<Trajectory>) {
        let records = if self.may_be_written_as(self.format) { vec![record.to_json()] } else { Vec::new() };
        let layout = matches!(record.place, Place::Item { .. }).then_some(Layout::Array);
        self.hand_out(Kept { formats: vec![self.format], records, runs: runs.len(), layout, envelope: None }, runs);
    }

    /// As [`document`](Self::document), for a record that is a root array, and came item by item.
    pub fn array_document(&mut self, items: &[Json], runs: Vec<Trajectory>) {
        let (formats, records) = (vec![self.format], vec![Json::array(items)]);
        self.hand_out(Kept { formats, records, runs: runs.len(), layout: None, envelope: None }, runs);
    }

    /// As [`document`](Self::document), for runs that are spread over all the records of a Source.
    /// Each of `formats` gives the records back. `envelope` holds the members beside a wrapper key.
    pub fn spread_document(
        &mut self,
        formats: &[&'static str],
        records: Vec<Json>,
        layout: Layout,
        envelope: Fields,
        runs: Vec<Trajectory>,
    ) {
        let (layout, envelope) = (Some(layout), Some(envelope));
        self.hand_out(Kept { formats: formats.to_vec(), records, runs: runs.len(), layout, envelope }, runs);
    }

    fn hand_out(&mut self, kept: Kept, runs: Vec<Trajectory>) {
        let kept = kept.formats.iter().any(|format| self.may_be_written_as(format)).then(|| Arc::new(kept));
        for (position, mut trajectory) in runs.into_iter().enumerate() {
            trajectory.run.original.0 = kept.clone().map(|kept| Share { kept, position, fingerprint: None });
            self.trajectory(trajectory);
        }
    }
}

/// Puts a reader's pieces together again.
#[derive(Debug, Default)]
pub struct Collector {
    steps: BTreeMap<usize, Vec<Step>>,
    group: Vec<Trajectory>,
}

impl Collector {
    /// Takes the next item. At the end of a group of related runs, returns them in the order of their
    /// indexes, ready for a [`Writer`](super::Writer). Diagnostics are the caller's to keep.
    pub fn push(&mut self, item: Item) -> Option<Vec<Trajectory>> {
        match item {
            Item::Steps { run, steps } => self.steps.entry(run).or_default().extend(steps),
            Item::Run(run) => {
                let mut trajectory = Trajectory { steps: self.steps.remove(&run.index).unwrap_or_default(), run: *run };
                if let Some(original) = trajectory.run.original.0.take() {
                    trajectory.run.original.0 = Some(Share { fingerprint: fingerprint(&trajectory), ..original });
                }
                self.group.push(trajectory);
            }
            Item::EndOfGroup => {
                self.group.sort_by_key(|trajectory| trajectory.run.index);
                return Some(std::mem::take(&mut self.group));
            }
            Item::Diagnostic(_) => {}
        }
        None
    }
}
