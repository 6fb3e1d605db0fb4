//! Adding events to a Snapshot's tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewBuilder};
use bundle::lifecycle::Finished;
use bundle::{AttemptId, Digest, Event, Record, Rejection, RunId};
use serde::Deserialize;

use crate::dataset::batch::{self, Rows};
use crate::dataset::catalog::{EVENTS, Entry, READER, SourceStatus};
use crate::dataset::encode::Encoder;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::{SourceId, run_path};
use crate::dataset::links::Family;
use crate::dataset::manifest::Manifest;
use crate::dataset::progress::Meter;
use crate::dataset::store::seal::name_hash;
use crate::dataset::table::Table;
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;
use crate::format::{Diagnostic, Severity};
use crate::projection::Projection;

/// The tables that a projection fills.
const PROJECTED: [Table; 4] = [Table::Diagnostics, Table::Runs, Table::Steps, Table::ToolCalls];
/// A Run with more events than this is projected again only when it has grown by an eighth, or an
/// Attempt ends. Otherwise a very long Run would cost time in the square of its length.
const ALWAYS_PROJECTED_BYTES: u64 = 16 << 20;
/// Each stage holds several copies of an event. So new events of this size are stored before they are projected, and
/// one that is this large alone is lent to Arrow, not copied.
const LARGE_BYTES: usize = 8 << 20;
const KEY_COLUMNS: &[&str] = &["run_id", "attempt_id", "seq", "timestamp", "_digest", "_terminal"];

/// What became of some batches of events.
pub(crate) struct Appended {
    /// For each batch, the events that were refused.
    pub(crate) rejections: Vec<Vec<Rejection>>,
    pub(crate) any_new: bool,
}

/// What the store knows of one Run, short of its payloads.
#[derive(Default)]
struct Ledger<'a> {
    /// Each event's digest and time.
    known: BTreeMap<(AttemptId, u64), (String, i64)>,
    terminal: Option<AttemptId>,
    new: Vec<&'a Event>,
}

fn is_terminal(event: &Event) -> bool {
    // Read on its own, so that an outcome which a later release adds still counts.
    #[derive(Deserialize)]
    struct Ending {
        terminal: bool,
    }
    event.kind == Finished::KIND && serde_json::from_str(event.payload.get()).is_ok_and(|Ending { terminal }| terminal)
}

/// Leaves out the time, so that a sender which builds an event anew for each try still repeats it.
fn digest(event: &Event) -> String {
    name_hash(&[name_hash(event.payload.get().as_bytes()).as_bytes(), event.kind.as_bytes()].concat())
}

impl<'a> Ledger<'a> {
    /// Takes an event unless it is a repeat. An error says why it will never be taken.
    fn admit(&mut self, event: &'a Event) -> Result<(), String> {
        if !event.is_canonical() {
            return Err(format!("`{}` is not a kind of canonical event", event.kind));
        }
        if i64::try_from(event.seq).is_err() {
            return Err("its seq does not fit in 63 bits".into());
        }
        let (key, digest) = ((event.attempt_id, event.seq), digest(event));
        match self.known.get(&key) {
            Some((known, _)) if *known == digest => return Ok(()),
            Some(_) => return Err("another event is already stored with this Attempt and seq".into()),
            None => {}
        }
        if is_terminal(event) {
            if let Some(attempt) = self.terminal {
                return Err(format!("the Run already has its terminal result, from Attempt {attempt}"));
            }
            self.terminal = Some(event.attempt_id);
        }
        self.known.insert(key, (digest, event.timestamp.unix_micros()));
        self.new.push(event);
        Ok(())
    }

    fn entry(&self, run: RunId, prior: Option<&Entry>, renew: bool) -> Entry {
        let mut hasher = blake3::Hasher::new();
        for ((attempt, seq), (digest, micros)) in &self.known {
            hasher.update(format!("{attempt} {seq} {micros} {digest}\n").as_bytes());
        }
        let status = if self.terminal.is_some() { SourceStatus::Ok } else { SourceStatus::InProgress };
        let mut entry = Entry::new(SourceId::of_run(run), run_path(run), status);
        let added: u64 = self.new.iter().map(|event| event.payload.get().len() as u64).sum();
        let bytes = prior.and_then(|prior| prior.info.bytes).unwrap_or_default() + added;
        (entry.info.format, entry.info.run_id, entry.info.bytes) = (Some(EVENTS.into()), Some(run), Some(bytes));
        entry.info.digest = Some(Digest::from_bytes(hasher.finalize().into()));
        entry.reader = prior.map_or(Some(READER.into()), |prior| prior.reader.clone());
        let projected = prior.and_then(|prior| prior.projected).unwrap_or_default();
        let has_ended = self.terminal.is_some() || self.new.iter().any(|event| event.kind == Finished::KIND);
        let is_due = renew || has_ended || bytes <= ALWAYS_PROJECTED_BYTES || bytes >= projected + projected / 8;
        entry.projected = Some(if is_due { bytes } else { projected });
        entry
    }
}

fn fill(row: &mut Rows, source: SourceId, event: &Event, payload: &str) {
    row.text(&*event.run_id.to_string()).text(&*event.attempt_id.to_string()).count(event.seq);
    row.time(event.timestamp).text(&*event.kind).text(payload).text(&*source.to_string());
    row.int(i64::from(event.timestamp.unix().1 % 1000));
    row.text(&*digest(event)).flag(is_terminal(event));
}

/// The payload of the event at a position in a batch.
struct Payload(Arc<Vec<Event>>, usize);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self.0[self.1].payload.get().as_bytes()
    }
}

impl Payload {
    fn find(event: &Event, batches: &[Arc<Vec<Event>>]) -> Option<Self> {
        let position = |events: &[Event]| events.iter().position(|other| std::ptr::eq(other, event));
        batches.iter().find_map(|events| position(events).map(|at| Self(Arc::clone(events), at)))
    }

    /// A `payload` column of one row, which shares the event's memory.
    fn into_column(self) -> Result<RecordBatch> {
        let length = u32::try_from(self.as_ref().len()).map_err(Error::internal)?;
        let mut column = StringViewBuilder::new();
        let block = column.append_block(bytes::Bytes::from_owner(self).into());
        column.try_append_view(block, 0, length).map_err(Error::internal)?;
        RecordBatch::try_from_iter([("payload", Arc::new(column.finish()) as ArrayRef)]).map_err(Error::internal)
    }
}

impl Encoder<'_> {
    /// Writes an event of one of `batches`.
    fn event(&mut self, source: SourceId, event: &Event, batches: &[Arc<Vec<Event>>]) -> Result<()> {
        let table = self.table(Table::Events);
        let large = (event.payload.get().len() > LARGE_BYTES).then(|| Payload::find(event, batches)).flatten();
        let Some(payload) = large else {
            return table.row(source).map(|row| fill(row, source, event, event.payload.get()));
        };
        let mut row = Rows::new(Table::Events.columns());
        fill(&mut row, source, event, "");
        table.append(&batch::replace(&row.take()?, &payload.into_column()?)?)
    }

    fn projection(&mut self, entry: &Entry, projection: &Projection) -> Result<()> {
        let source = entry.info.id;
        for problem in &projection.problems {
            self.diagnostic(source, &Diagnostic::new(&*entry.info.path, Severity::Warning, problem.to_string()))?;
        }
        projection.trajectories.iter().try_for_each(|trajectory| self.trajectory(source, trajectory, None))
    }
}

impl Writer {
    /// Adds the events that are new to `manifest`, and brings their Runs' rows up to date.
    /// The Runs in `renew` are projected again even if none of their events is new.
    pub(crate) fn append_events(
        &self,
        manifest: &mut Manifest,
        graveyard: &Graveyard,
        batches: &[Arc<Vec<Event>>],
        renew: &BTreeSet<RunId>,
    ) -> Result<Appended> {
        let shared = &self.shared;
        let runs: BTreeSet<_> = batches.iter().flat_map(|events| events.iter()).map(|event| event.run_id).collect();
        let sources: BTreeSet<_> = runs.into_iter().map(SourceId::of_run).collect();
        let mut ledgers = BTreeMap::<RunId, Ledger<'_>>::new();
        for batch in shared.read(Table::Events, manifest.files(Table::Events), Some(&sources), Some(KEY_COLUMNS))? {
            for row in batch::rows(&batch?) {
                let (ledger, attempt) = (ledgers.entry(row.parse("run_id")?).or_default(), row.parse("attempt_id")?);
                let micros = row.time("timestamp").map_or(0, bundle::Timestamp::unix_micros);
                let known = (row.string("_digest").unwrap_or_default(), micros);
                ledger.known.insert((attempt, row.count("seq").unwrap_or_default()), known);
                ledger.terminal = ledger.terminal.or((row.flag("_terminal") == Some(true)).then_some(attempt));
            }
        }
        let mut rejections = vec![Vec::new(); batches.len()];
        for (events, rejections) in batches.iter().zip(&mut rejections) {
            for event in events.iter() {
                let admitted = match graveyard.holds_run(event.run_id) {
                    true => Err("the Run was erased".to_owned()),
                    false => ledgers.entry(event.run_id).or_default().admit(event),
                };
                rejections.extend(admitted.err().map(|reason| Rejection::new(event.seq, reason)));
            }
        }
        ledgers.retain(|run, ledger| !ledger.new.is_empty() || renew.contains(run));
        if ledgers.is_empty() {
            return Ok(Appended { rejections, any_new: false });
        }

        let catalog = shared.catalog(manifest)?;
        let entry = |(run, ledger): (&RunId, &Ledger<'_>)| {
            ledger.entry(*run, catalog.get(SourceId::of_run(*run)).map(Arc::as_ref), renew.contains(run))
        };
        let entries: Vec<_> = ledgers.iter().map(entry).collect();
        let is_due = |entry: &Entry| entry.projected == entry.info.bytes;
        let due: BTreeSet<_> = entries.iter().filter(|entry| is_due(entry)).map(|entry| entry.info.id).collect();
        let stored = shared.events(manifest.files(Table::Events), &due)?;
        let (mut encoder, mut spans) = (Encoder::new(self), Vec::new());
        for ((run, ledger), entry) in ledgers.iter().zip(&entries) {
            entry.write(&mut encoder)?;
            let is_large = ledger.new.iter().map(|event| event.payload.get().len()).sum::<usize>() > LARGE_BYTES;
            let mut own = is_large.then(|| Encoder::new(self));
            ledger
                .new
                .iter()
                .try_for_each(|event| own.as_mut().unwrap_or(&mut encoder).event(entry.info.id, event, batches))?;
            if let Some(own) = own {
                manifest.append(own.finish()?);
            }
            if is_due(entry) {
                let events = stored.get(run).into_iter().flatten().chain(ledger.new.iter().copied());
                let projection = shared.project(manifest, events)?;
                spans.extend(projection.trajectories.iter().filter_map(|it| it.run.links.calls.span));
                encoder.projection(entry, &projection)?;
            }
        }
        shared.supersede(manifest, &PROJECTED, &due)?;
        shared.supersede(manifest, &[Table::Sources], &entries.iter().map(|entry| entry.info.id).collect())?;
        manifest.append(encoder.finish()?);
        spans.dedup();
        let family = if self.has_log_within(manifest, &spans)? { Family::Files } else { Family::Captured };
        self.relink(manifest, family)?;
        Ok(Appended { rejections, any_new: true })
    }

    /// Replaces the rows of captured Runs with a new projection of their events.
    pub(crate) fn reproject(&self, manifest: &mut Manifest, runs: &[Arc<Entry>], meter: &Meter) -> Result<()> {
        let mut encoder = Encoder::new(self);
        for prior in runs {
            let events = self.shared.events(manifest.files(Table::Events), &BTreeSet::from([prior.info.id]))?;
            let entry =
                Entry { reader: Some(prior.next_reader(READER)), projected: prior.info.bytes, ..Entry::clone(prior) };
            entry.write(&mut encoder)?;
            encoder.projection(&entry, &self.shared.project(manifest, events.values().flatten())?)?;
            meter.advance(0)?;
        }
        let sources = runs.iter().map(|entry| entry.info.id).collect();
        self.shared.supersede(manifest, &PROJECTED, &sources)?;
        self.shared.supersede(manifest, &[Table::Sources], &sources)?;
        manifest.append(encoder.finish()?);
        self.relink(manifest, Family::Files)
    }
}
