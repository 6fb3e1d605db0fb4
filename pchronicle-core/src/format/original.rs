//! The records that runs were read from, kept so that an unchanged run is written back as it came.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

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
    /// Unset while the Source is still being read.
    kept: Arc<OnceLock<Kept>>,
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
/// all of those runs, in order and unchanged, and the records are valid in `format`.
pub(super) fn intact<'a>(runs: &'a [Trajectory], format: &str) -> Option<(&'a Kept, usize)> {
    let shared = &runs.first()?.run.original.0.as_ref()?.kept;
    let kept = shared.get().filter(|kept| kept.formats.contains(&format))?;
    let runs = runs.get(..kept.runs)?;
    // From the end, where a slice that starts in mid-document fails at once.
    let unchanged = runs.iter().rev().all(|trajectory| {
        trajectory.run.original.0.as_ref().is_some_and(|original| {
            Arc::ptr_eq(&original.kept, shared)
                && original.fingerprint.is_some_and(|hash| Some(hash) == fingerprint(trajectory))
        })
    });
    (unchanged && runs.is_sorted_by(|a, b| a.run.index < b.run.index)).then_some((kept, kept.runs))
}

/// The records of a Source that is one document, while it is being read.
pub(super) struct Keeping {
    kept: Kept,
    shared: Arc<OnceLock<Kept>>,
}

impl Keeping {
    /// Counts one more run among those that the records hold.
    pub(super) fn share(&mut self) -> Original {
        self.kept.runs += 1;
        Original(Some(Share { kept: Arc::clone(&self.shared), fingerprint: None }))
    }

    pub(super) fn seal(self) {
        self.shared.get_or_init(|| self.kept);
    }
}

impl Output<'_> {
    /// Hands out all the runs of one record, in the order of their indexes.
    /// While the runs are unchanged, writing them in the same format gives the record back.
    /// Once a record has been [kept](Self::keep), this one joins it.
    pub fn document(&mut self, record: &Record<'_>, runs: Vec<Trajectory>) {
        if self.keeping.is_some() {
            self.keep(record);
            return runs.into_iter().for_each(|run| self.trajectory(run));
        }
        let records = if self.may_be_written_as(self.format) { vec![record.to_json()] } else { Vec::new() };
        let layout = matches!(record.place, Place::Item { .. }).then_some(Layout::Array);
        self.hand_out(Kept { formats: vec![self.format], records, runs: runs.len(), layout, envelope: None }, runs);
    }

    /// Keeps a record of a Source whose runs are spread over its records, such as a log. Call it for each record
    /// that is not left out, before ending a run that the record belongs to.
    ///
    /// While all the Source's runs are unchanged, writing them in the same format, into a file of their own, gives
    /// the records back. The Source is then one group, and its records stay in memory. Nothing is kept when the
    /// runs will not be written in this format, as when a Dataset fills its tables.
    pub fn keep(&mut self, record: &Record<'_>) {
        if !self.may_be_written_as(self.format) {
            return;
        }
        let Keeping { kept, .. } = self.keeping.get_or_insert_with(|| {
            let layout = Some(match record.place {
                Place::Root => Layout::Lines,
                Place::Item { .. } => Layout::Array,
                Place::Wrapped { key, .. } | Place::Envelope { key } => Layout::Wrapped(key),
            });
            let (formats, envelope) = (vec![self.format], Some(Fields::new()));
            Keeping { kept: Kept { formats, records: Vec::new(), runs: 0, layout, envelope }, shared: Arc::default() }
        });
        match record.place {
            Place::Envelope { .. } => kept.envelope.get_or_insert_default().merge(&record.value.into()),
            _ => kept.records.push(record.to_json()),
        }
    }

    /// As [`document`](Self::document), for a record that is a root array, and came item by item.
    #[doc(hidden)]
    pub fn array_document(&mut self, items: &[Json], runs: Vec<Trajectory>) {
        let (formats, records) = (vec![self.format], vec![Json::array(items)]);
        self.hand_out(Kept { formats, records, runs: runs.len(), layout: None, envelope: None }, runs);
    }

    /// As [`keep`](Self::keep), for records that share their Source with other documents.
    /// Each of `formats` gives the records back. `envelope` holds the members beside a wrapper key.
    #[doc(hidden)]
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
        let wanted = kept.formats.iter().any(|format| self.may_be_written_as(format));
        let kept = wanted.then(|| Arc::new(OnceLock::from(kept)));
        for mut trajectory in runs {
            trajectory.run.original.0 = kept.clone().map(|kept| Share { kept, fingerprint: None });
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
    /// A collector that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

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
