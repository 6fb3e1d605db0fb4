//! The course of an ingest: list, choose, read, commit.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::overwrite::ids_at;
use super::report::{IngestReport, SetAside};
use super::survey::{Listed, Survey};
use super::worker::{Outcome, Settings, Task};
use super::{Ingest, bundles, pool};
use crate::dataset::catalog::{Catalog, Entry, RECOVERED, SourceStatus};
use crate::dataset::copies::Holders;
use crate::dataset::error::{Error, Result, cause};
use crate::dataset::id::SourceId;
use crate::dataset::links::Family;
use crate::dataset::log::{Commit, SnapshotKind};
use crate::dataset::manifest::Manifest;
use crate::dataset::progress::{Meter, Phase};
use crate::dataset::snapshot::Snapshot;
use crate::dataset::source::{FileSource, Source, spell};
use crate::dataset::store::seal::name_hash;
use crate::dataset::table::Table;
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;
use crate::format::FileRole;

/// An ingest may rewrite this much beyond what it adds, to be rid of superseded rows. Small
/// Datasets then never have any, and their files can be read as they are.
pub(super) const TIDY_BYTES: u64 = 256 << 10;

pub(super) fn run(ingest: &Ingest, meter: &Meter) -> Result<IngestReport> {
    let (dataset, shared) = (&ingest.dataset, &ingest.dataset.shared);
    let unlistable = |source: &dyn Source, error| Error::Unlistable { name: source.name(), cause: cause(error) };
    let folders: Vec<_> = ingest.paths.iter().map(FileSource::new).collect();
    let (mut survey, mut bundles, mut roots) = (Survey::default(), Vec::new(), Vec::new());
    for files in &folders {
        let mut walk = files.walk().map_err(|error| unlistable(files, error))?;
        roots.push(walk.root.clone());
        bundles.append(&mut walk.bundles);
        survey.add_walk(&dataset.formats, files, walk);
    }
    for source in &ingest.sources {
        survey.add_source(&dataset.formats, &**source, source.list().map_err(|error| unlistable(&**source, error))?);
    }
    let Survey { mut listed, stores, side_files, ignored } = survey;
    for source in &stores {
        listed.extend(source.items().iter().map(|item| Listed {
            source,
            item: item.clone(),
            role: Some(FileRole::Log),
        }));
    }
    if !listed.is_empty() {
        dataset.registry()?;
    }

    let writer = Writer::begin(shared)?;
    writer.recover();
    let (head, catalog, graveyard) = shared.at_head(|head| {
        Ok((Arc::clone(head), shared.catalog(&head.snapshot.tables)?, Graveyard::of(&*shared.erasures(head)?)))
    })?;
    let mut report = IngestReport {
        snapshot: Snapshot::new(dataset, &head, head.snapshot.clone()),
        added: 0,
        updated: 0,
        unchanged: 0,
        overwritten: Vec::new(),
        set_aside: Vec::new(),
        partial: Vec::new(),
        erased: Vec::new(),
        ignored,
        side_files,
    };
    let formats: Vec<_> = dataset.formats.formats().map(|format| (format.name(), format.version())).collect();
    let attempt = name_hash(format!("{} {formats:?} {:?}", env!("CARGO_PKG_VERSION"), ingest.options).as_bytes());
    let options = ingest.options.clone().lossless(false);
    let (formats, sequence) = (&dataset.formats, head.sequence + 1);
    let settings = Settings { writer: &writer, formats, options, attempt, rebuilding: false, sequence, meter };
    let mut obsolete = obsolete_failures(&catalog, &roots, &listed, &bundles);
    let tasks = choose(listed, &settings, &catalog, &graveyard, &mut report)?;
    let bundles = bundles::choose(bundles, &catalog, &graveyard, &mut report);
    meter.start(Phase::Reading, total_bytes(&tasks).saturating_add(bundles.iter().map(|bundle| bundle.bytes).sum()));

    let (files, outcomes) = pool::read_all(&settings, &tasks, ingest.threads)?;
    let side = tasks.iter().zip(&outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Side));
    obsolete.extend(side.filter_map(|(task, _)| task.prior.clone()));
    if ingest.strict {
        let entries = tasks.iter().zip(&outcomes).filter_map(|(task, outcome)| entry_after(task, outcome));
        let failure = report.set_aside.first().cloned().or_else(|| entries.into_iter().find_map(SetAside::of));
        if let Some(failure) = failure.or_else(|| bundles.iter().find_map(bundles::Candidate::check)) {
            return Err(Error::Unreadable(failure));
        }
    }
    meter.advance(0)?;
    let mut merged = Merged::default();
    let mut head = writer.commit(|head, next| {
        merged = merge(&settings, head, next, &files, &tasks, &outcomes)?;
        let mut changed = merged.any;
        if !obsolete.is_empty() {
            let catalog = shared.catalog(&next.snapshot.tables)?;
            let standing = obsolete.iter().filter(|entry| catalog.get(entry.info.id) == Some(entry));
            let standing: BTreeSet<_> = standing.map(|entry| entry.info.id).collect();
            shared.supersede(&mut next.snapshot.tables, &Table::ALL, &standing)?;
            changed |= !standing.is_empty();
        }
        if changed {
            writer.tidy(&mut next.snapshot.tables, TIDY_BYTES + files.bytes() / 2)?;
            shared.identify(&mut next.snapshot, SnapshotKind::Ingest)?;
        }
        Ok(changed)
    })?;
    for (task, outcome) in tasks.iter().zip(&outcomes) {
        match entry_after(task, outcome) {
            Some(entry) if merged.overwritten.contains(&task.id) => {
                report.count(entry, None, true);
                report.overwritten.push(task.item.path.clone());
            }
            Some(entry) if !merged.erased.contains(&task.id) => {
                report.count(entry, task.prior.as_deref(), matches!(outcome, Outcome::Read(_)));
            }
            None if matches!(outcome, Outcome::Side) => report.side_files.push(task.item.path.clone()),
            _ => report.erased.push(task.item.path.clone()),
        }
    }
    if let Some(later) = bundles::ingest(&writer, bundles, meter, &mut report)? {
        head = later;
    }
    meter.advance(u64::MAX).ok();
    report.side_files.sort_unstable();
    report.set_aside.sort_by(|a, b| a.path.cmp(&b.path));
    report.snapshot = Snapshot::new(dataset, &head, head.snapshot.clone());
    Ok(report)
}

pub(super) fn total_bytes(tasks: &[Task<'_>]) -> u64 {
    tasks.iter().map(|task| task.item.bytes.unwrap_or(1)).fold(0, u64::saturating_add)
}

fn entry_after<'a>(task: &'a Task<'_>, outcome: &'a Outcome) -> Option<&'a Entry> {
    match outcome {
        Outcome::Read(entry) | Outcome::Noted(entry) => Some(entry),
        Outcome::Same => task.prior.as_deref(),
        Outcome::Side => None,
    }
}

impl IngestReport {
    pub(super) fn count(&mut self, entry: &Entry, prior: Option<&Entry>, was_read: bool) {
        match SetAside::of(entry) {
            Some(failure) => self.set_aside.push(failure),
            None if !was_read => self.unchanged += 1,
            None if prior.is_some_and(|prior| prior.info.digest.is_some()) => self.updated += 1,
            None => self.added += 1,
        }
        if was_read && entry.info.status == SourceStatus::Partial {
            self.partial.push(entry.info.clone());
        }
    }
}

/// What was set aside under `roots`, and is no longer there to fail. It never had rows to keep.
fn obsolete_failures(
    catalog: &Catalog,
    roots: &[String],
    listed: &[Listed<'_>],
    bundles: &[PathBuf],
) -> Vec<Arc<Entry>> {
    let failed = catalog.iter().filter(|entry| entry.info.status == SourceStatus::SetAside);
    let walked = failed.filter(|entry| roots.iter().any(|root| Path::new(&entry.info.path).starts_with(root)));
    let mut obsolete: HashMap<_, _> = walked.map(|entry| (entry.info.path.as_str(), entry)).collect();
    if !obsolete.is_empty() {
        let items = listed.iter().map(|listed| listed.item.path.clone());
        for path in items.chain(bundles.iter().map(|folder| spell(folder))) {
            obsolete.remove(path.as_str());
        }
    }
    obsolete.into_values().cloned().collect()
}

/// Picks the items that must be read, and reports the others.
fn choose<'a>(
    listed: Vec<Listed<'a>>,
    settings: &Settings<'_>,
    catalog: &Catalog,
    graveyard: &Graveyard,
    report: &mut IngestReport,
) -> Result<Vec<Task<'a>>> {
    let (mut tasks, mut seen) = (Vec::new(), HashMap::new());
    for Listed { source, item, role } in &listed {
        let (id, _) = ids_at(&item.path, catalog, graveyard);
        let (prior, twin) = (catalog.get(id), seen.insert(id, item.path.as_str()));
        let holder = twin.or(prior.map(|prior| prior.info.path.as_str()));
        if holder.is_some_and(|path| path != item.path && !path.starts_with(RECOVERED))
            || item.path.starts_with("run:")
            || item.path.starts_with("bundle:")
        {
            return Err(Error::invalid("Source", format!("the id of {} belongs to another", item.path)));
        }
        let is_known = |prior: &&Arc<Entry>| match (&item.version, &prior.info.reason) {
            (None, _) => false,
            (Some(version), None) => prior.version.as_ref() == Some(version) && settings.would_agree(prior),
            (Some(version), Some(_)) => prior.version == Some(settings.failed_version(version)),
        };
        match prior.filter(is_known) {
            _ if twin.is_some() => {}
            _ if graveyard.holds_source(id) => report.erased.push(item.path.clone()),
            Some(prior) => report.count(prior, Some(prior), false),
            None => tasks.push(Task { source: *source, item: item.clone(), id, role: *role, prior: prior.cloned() }),
        }
    }
    // The largest go first, so that no thread is left with one at the end.
    tasks.sort_by_key(|task| std::cmp::Reverse(task.item.bytes.unwrap_or_default() >> 22));
    Ok(tasks)
}

/// Whether what was read for `task` is a later state than the one that another writer committed meanwhile.
fn is_later(task: &Task<'_>, ours: &Entry, theirs: &Entry) -> bool {
    if theirs.info == ours.info {
        return false;
    }
    if theirs.info.digest == task.prior.as_ref().and_then(|prior| prior.info.digest) {
        return true;
    }
    match task.source.version(&task.item) {
        Ok(now @ Some(_)) if now == ours.version => true,
        Ok(now @ Some(_)) if now == theirs.version => false,
        // It has moved on from both, or is gone. Logs only grow.
        _ => ours.info.bytes > theirs.info.bytes,
    }
}

/// What became of the Sources that were read.
#[derive(Default)]
pub(super) struct Merged {
    /// Whether anything was left to add.
    pub(super) any: bool,
    /// Those that a tombstone keeps out.
    erased: BTreeSet<SourceId>,
    overwritten: BTreeSet<SourceId>,
}

/// Adds what was read to `next`, given what other writers did meanwhile.
pub(super) fn merge(
    settings: &Settings<'_>,
    head: &Commit,
    next: &mut Commit,
    files: &Manifest,
    tasks: &[Task<'_>],
    outcomes: &[Outcome],
) -> Result<Merged> {
    let (writer, shared) = (settings.writer, &settings.writer.shared);
    let (catalog, erasures) = (shared.catalog(&next.snapshot.tables)?, shared.erasures(head)?);
    let (graveyard, mut erased) = (Graveyard::of(&erasures), BTreeSet::new());
    if !erasures.fingerprints.is_empty() && !settings.rebuilding {
        let holders = Holders::of(&erasures.fingerprints, &shared.catalog(files)?, &shared.prints(files)?);
        erased = &holders.only | &holders.among_others;
    }
    let (mut replaced, mut noted, mut overtaken) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (task, outcome) in tasks.iter().zip(outcomes) {
        let (Outcome::Read(entry) | Outcome::Noted(entry)) = outcome else { continue };
        let theirs = catalog.get(task.id).filter(|now| Some(*now) != task.prior.as_ref());
        let is_read = matches!(outcome, Outcome::Read(_));
        let is_better = |theirs: &Arc<Entry>| {
            let is_past = theirs.info.status == SourceStatus::Replaced;
            !is_read || !entry.is_pinned() || settings.rebuilding || is_past || !is_later(task, entry, theirs)
        };
        let is_new_content = is_read && !settings.rebuilding;
        let set = match theirs {
            _ if graveyard.holds_source(task.id) || erased.contains(&task.id) => &mut erased,
            _ if is_new_content && entry.info.digest.is_some_and(|digest| graveyard.holds_bytes(digest)) => &mut erased,
            Some(theirs) if is_better(theirs) => &mut overtaken,
            _ if is_read => &mut replaced,
            _ => &mut noted,
        };
        set.insert(task.id);
    }
    if replaced.is_empty() && noted.is_empty() {
        return Ok(Merged { erased, ..Merged::default() });
    }
    let mut files = files.clone();
    shared.supersede(&mut files, &Table::ALL, &overtaken)?;
    if !erased.is_empty() {
        writer.purge(&mut files, &erased, &mut Default::default(), &Meter::new(None))?;
    }
    let tables = &mut next.snapshot.tables;
    let mut overwritten = BTreeSet::new();
    if !replaced.is_empty() && !settings.rebuilding {
        overwritten = writer.overwritten(tables, &files, &replaced, settings.formats)?;
    }
    if !overwritten.is_empty() {
        writer.keep_both(&catalog, &graveyard, &mut files, &overwritten, next.sequence)?;
    }
    shared.supersede(tables, &Table::ALL, &(&replaced - &overwritten))?;
    shared.supersede(tables, &[Table::Sources], &(&noted | &overwritten))?;
    tables.append(files);
    if !replaced.is_empty() {
        writer.relink(tables, Family::Files)?;
    }
    Ok(Merged { any: true, erased, overwritten })
}
