//! Ingesting Run Bundles: their canonical events join the event store, and their Effects fill `effects`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use bundle::{Bundle, Digest, Effect, Event, Rejection};

use super::report::{Failure, IngestReport, Obstacle, SetAside};
use crate::dataset::catalog::{BUNDLE, Catalog, Entry, READER, SourceStatus};
use crate::dataset::encode::Encoder;
use crate::dataset::error::Result;
use crate::dataset::events::{Appended, ends_a_call};
use crate::dataset::id::SourceId;
use crate::dataset::log::{Commit, SnapshotKind};
use crate::dataset::progress::Meter;
use crate::dataset::source::spell;
use crate::dataset::table::Table;
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;
use crate::format::{Diagnostic, Severity};
use crate::json::Fields;

/// Journals are held in memory until their commit, so many Bundles take several.
const COMMIT_BYTES: u64 = 32 << 20;

/// A Bundle that is new, or whose Effects were applied or dropped since it was last read.
pub(super) struct Candidate {
    path: String,
    folder: PathBuf,
    pub(super) bytes: u64,
}

struct Contents {
    entry: Entry,
    events: Arc<Vec<Event>>,
    effects: Vec<Effect>,
    attempt: String,
    failure: Option<Failure>,
}

impl From<bundle::Error> for Failure {
    fn from(error: bundle::Error) -> Self {
        let obstacle = match error {
            bundle::Error::InUse { .. } => Obstacle::Unsteady,
            bundle::Error::NewerVersion { .. } => Obstacle::Unsupported,
            bundle::Error::Io { .. } => Obstacle::Unreadable,
            _ => Obstacle::Malformed,
        };
        Self::new(obstacle, error)
    }
}

fn id(bundle: &Bundle) -> SourceId {
    SourceId::of_bundle(bundle.manifest().attempt_id)
}

/// The record is sealed, and only what was applied or dropped changes. The count is padded, so
/// that of two copies the one that was settled more often has the greater version.
fn version(bundle: &Bundle) -> Option<String> {
    Some(format!("{:020}", bundle.settlements().ok()?))
}

/// Whether `prior` has all that a copy of its Bundle at `version` could add.
fn covers(prior: &Entry, version: &Option<String>) -> bool {
    version.is_some() && prior.version >= *version
}

pub(super) fn choose(
    mut paths: Vec<PathBuf>,
    catalog: &Catalog,
    graveyard: &Graveyard,
    report: &mut IngestReport,
) -> Vec<Candidate> {
    paths.sort();
    paths.dedup();
    let mut candidates = Vec::new();
    for folder in paths {
        let (path, bundle) = (spell(&folder), Bundle::open(&folder));
        let version = bundle.as_ref().ok().and_then(version);
        let is_erased = bundle.as_ref().is_ok_and(|bundle| graveyard.holds_run(bundle.run_id()));
        let prior = bundle.as_ref().ok().and_then(|bundle| catalog.get(id(bundle)));
        if is_erased || graveyard.holds_source(SourceId::of_path(&path)) {
            report.erased.push(path);
        } else if prior.is_some_and(|prior| covers(prior, &version)) {
            report.unchanged += 1;
        } else {
            let bytes = folder.join("events.jsonl").metadata().map_or(0, |journal| journal.len());
            // Only the path is kept, since thousands of open Bundles would use up the descriptors.
            candidates.push(Candidate { path, folder, bytes });
        }
    }
    candidates
}

impl Candidate {
    /// What is wrong with it, if anything.
    pub(super) fn check(&self) -> Option<SetAside> {
        SetAside::of(&self.read().entry)
    }

    fn read(&self) -> Contents {
        self.try_read().unwrap_or_else(|failure| Contents {
            entry: failure.entry(SourceId::of_path(&self.path), &self.path),
            events: Arc::default(),
            effects: Vec::new(),
            attempt: String::new(),
            failure: Some(failure),
        })
    }

    fn try_read(&self) -> Result<Contents, Failure> {
        let bundle = Bundle::open(&self.folder)?;
        // Taken before the Effects: if they change in between, the next ingest reads them again.
        let version = version(&bundle);
        if let [first, ..] = bundle.verify()?.faults() {
            return Err(Failure::new(Obstacle::Malformed, format!("the Bundle is not as it was sealed ({first})")));
        }
        let events = bundle.events()?.filter(|event| event.as_ref().map_or(true, Event::is_canonical));
        let (events, effects) = (Arc::new(events.collect::<Result<_, _>>()?), bundle.effects()?);
        let states: String = effects.iter().map(|effect| format!(" {}", effect.state)).collect();
        let mut entry = Entry::new(id(&bundle), self.path.clone(), SourceStatus::Ok);
        (entry.info.format, entry.info.run_id) = (Some(BUNDLE.into()), Some(bundle.run_id()));
        entry.info.digest = Some(Digest::of(format!("{}{states}", bundle.manifest().head).as_bytes()));
        (entry.info.bytes, entry.reader, entry.version) = (Some(self.bytes), Some(READER.into()), version);
        Ok(Contents { entry, events, effects, attempt: bundle.manifest().attempt_id.to_string(), failure: None })
    }
}

impl Contents {
    fn write_entry(&self, encoder: &mut Encoder<'_>, rejections: &[Rejection]) -> Result<Entry> {
        let mut entry = self.entry.clone();
        let (source, path) = (entry.info.id, &*self.entry.info.path);
        if let Some(failure) = &self.failure {
            encoder.diagnostic(source, &failure.diagnostic(path))?;
        }
        for Rejection { seq, reason, .. } in rejections {
            entry.info.status = SourceStatus::Partial;
            let diagnostic = Diagnostic::new(path, Severity::Error, format!("event {seq} was left out: {reason}"));
            encoder.diagnostic(source, &Diagnostic { line: Some(*seq), ..diagnostic })?;
        }
        entry.write(encoder).map(|()| entry)
    }

    fn write_effects(&self, encoder: &mut Encoder<'_>) -> Result<()> {
        let source = self.entry.info.id;
        let (id, run) = (source.to_string(), self.entry.info.run_id.map(|run| run.to_string()));
        for effect in &self.effects {
            let mut detail = Fields::new();
            detail.keep_some("content", effect.content);
            detail.keep_some("connection", effect.connection.as_ref());
            effect.detail.iter().for_each(|(key, value)| detail.keep_some(key, Some(value)));
            let detail = detail.non_empty().map(Fields::to_json);
            let row = encoder.table(Table::Effects).row(source)?;
            row.text(run.as_deref()).text(&*self.attempt).text(effect.tool_call_id.as_deref());
            row.text(&*effect.dimension.to_string()).text(&*effect.action).text(&*effect.target);
            row.text(&*effect.state.to_string()).text(effect.command.as_deref());
            row.text(detail.as_ref().map(|detail| detail.as_json_text())).text(&*id);
        }
        Ok(())
    }
}

/// Reads and commits the Bundles, and returns the last commit if there were any.
pub(super) fn ingest(
    writer: &Writer,
    candidates: Vec<Candidate>,
    meter: &Meter,
    report: &mut IngestReport,
) -> Result<Option<Arc<Commit>>> {
    let (mut candidates, mut head) = (candidates.into_iter().peekable(), None);
    while candidates.peek().is_some() {
        let (mut group, mut bytes) = (Vec::<Contents>::new(), 0);
        while let Some(candidate) = candidates.next_if(|_| bytes < COMMIT_BYTES) {
            let contents = candidate.read();
            match group.iter_mut().find(|other| other.entry.info.id == contents.entry.info.id) {
                Some(copy) => {
                    report.unchanged += 1;
                    if !covers(&copy.entry, &contents.entry.version) {
                        *copy = contents;
                    }
                }
                None => group.push(contents),
            }
            bytes += candidate.bytes;
            meter.advance(candidate.bytes)?;
        }
        let before = report.clone();
        head = Some(writer.commit(|head, next| {
            report.clone_from(&before);
            add(writer, head, next, &group, report)
        })?);
    }
    Ok(head)
}

fn add(
    writer: &Writer,
    head: &Commit,
    next: &mut Commit,
    group: &[Contents],
    report: &mut IngestReport,
) -> Result<bool> {
    let (shared, tables) = (&writer.shared, &mut next.snapshot.tables);
    let (catalog, graveyard) = (shared.catalog(tables)?, Graveyard::of(&*shared.erasures(head)?));
    let (mut encoder, mut taken) = (Encoder::new(writer), Vec::new());
    let (mut replaced, mut renew) = (BTreeSet::new(), BTreeSet::new());
    for (at, contents) in group.iter().enumerate() {
        let (info, prior) = (&contents.entry.info, catalog.get(contents.entry.info.id).map(Arc::as_ref));
        if info.run_id.is_some_and(|run| graveyard.holds_run(run)) {
            report.erased.push(info.path.clone());
        } else if prior.is_some_and(|prior| *prior == contents.entry || covers(prior, &contents.entry.version)) {
            report.count(&contents.entry, prior, false);
        } else {
            contents.write_effects(&mut encoder)?;
            taken.push((at, prior));
            // The folder may have been set aside earlier, while its Attempt was still running.
            replaced.extend([info.id, SourceId::of_path(&info.path)]);
            renew.extend(info.run_id.filter(|_| prior.is_none() && contents.effects.iter().any(ends_a_call)));
        }
    }
    // The Effects go in first, since a projection reads from them how calls ended.
    shared.supersede(tables, &Table::ALL, &replaced)?;
    tables.append(encoder.finish()?);
    let batches: Vec<_> = group.iter().map(|contents| Arc::clone(&contents.events)).collect();
    let Appended { rejections, any_new } = writer.append_events(tables, &graveyard, &batches, &renew)?;
    if !any_new && taken.is_empty() {
        return Ok(false);
    }
    let mut encoder = Encoder::new(writer);
    for (at, prior) in taken {
        report.count(&group[at].write_entry(&mut encoder, &rejections[at])?, prior, true);
    }
    tables.append(encoder.finish()?);
    writer.tidy(tables, super::refresh::TIDY_BYTES)?;
    shared.identify(&mut next.snapshot, SnapshotKind::Ingest).map(|()| true)
}
