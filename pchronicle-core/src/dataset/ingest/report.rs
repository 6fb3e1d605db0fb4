//! What an ingest did.

use crate::dataset::catalog::{Entry, SourceInfo, SourceStatus};
use crate::dataset::id::SourceId;
use crate::dataset::snapshot::Snapshot;
use crate::dataset::table::Table;
use crate::format::{Diagnostic, FileRole, ReadError, ReadErrorKind, Severity};

/// What an ingest did with each Source that it was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IngestReport {
    /// The Snapshot that holds the result. If nothing changed, it is the one from before.
    pub snapshot: Snapshot,
    /// How many Sources are new.
    pub added: u64,
    /// How many had changed, and were read again.
    pub updated: u64,
    /// How many were as before.
    pub unchanged: u64,
    /// The paths whose earlier runs are no longer all there, as after another run wrote over the file.
    /// The earlier contents stay, as a [`Replaced`](SourceStatus::Replaced) Source, and the new ones count as added.
    pub overwritten: Vec<String>,
    /// Those that could not be read, now or when they last changed.
    pub set_aside: Vec<SetAside>,
    /// Those that were read now, but for some broken records. `diagnostics` has the lines.
    pub partial: Vec<SourceInfo>,
    /// The paths that were left out because they were erased.
    pub erased: Vec<String>,
    /// The files in folders that were not opened, because of their names or their types.
    pub ignored: Vec<String>,
    /// The files that hold no run and are not meant to: an agent's settings, credentials and indexes, and
    /// sessions in which nothing was said. Nothing of them is in the Dataset.
    pub side_files: Vec<String>,
}

/// A Source that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {reason}")]
#[non_exhaustive]
pub struct SetAside {
    /// Its path.
    pub path: String,
    /// The kind of problem.
    pub obstacle: Obstacle,
    /// The problem, with its line where there is one.
    pub reason: String,
    /// Whether the tables still hold an earlier version of it.
    pub is_stale: bool,
}

/// Why a Source was set aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// It could not be opened or read. The next ingest tries again.
    Unreadable,
    /// It kept changing while it was read. The next ingest tries again.
    Unsteady,
    /// It holds nothing.
    Empty,
    /// It is broken JSON or broken compression, or a Bundle that fails verification.
    Malformed,
    /// It is in none of the registered formats.
    Unrecognized,
    /// It is in a version or a variant that is not read.
    Unsupported,
    /// It passes one of the [`ReadLimits`](crate::format::ReadLimits).
    OverLimit,
}

impl Obstacle {
    const NAMES: [(Self, &str); 7] = [
        (Self::Unreadable, "unreadable"),
        (Self::Unsteady, "unsteady"),
        (Self::Empty, "empty"),
        (Self::Malformed, "malformed"),
        (Self::Unrecognized, "unrecognized"),
        (Self::Unsupported, "unsupported"),
        (Self::OverLimit, "over_limit"),
    ];

    pub(super) fn is_transient(self) -> bool {
        matches!(self, Self::Unreadable | Self::Unsteady)
    }
}

/// Why a Source could not be read, before it is known what that means for the Dataset.
pub(super) struct Failure {
    pub(super) obstacle: Obstacle,
    pub(super) message: String,
    pub(super) line: Option<u64>,
    pub(super) byte_offset: Option<u64>,
    /// It is a sound file in a known format, with nothing but bookkeeping in it.
    has_no_runs: bool,
}

impl Failure {
    pub(super) fn new(obstacle: Obstacle, message: impl ToString) -> Self {
        Self { obstacle, message: message.to_string(), line: None, byte_offset: None, has_no_runs: false }
    }

    /// Whether this is what a healthy file in such a place gives.
    pub(super) fn is_expected_of(&self, role: FileRole) -> bool {
        self.has_no_runs
            || matches!(
                (role, self.obstacle),
                (FileRole::Log | FileRole::Stray, Obstacle::Empty) | (FileRole::Stray, Obstacle::Unrecognized)
            )
    }

    pub(super) fn entry(&self, id: SourceId, path: &str) -> Entry {
        let mut entry = Entry::new(id, path.into(), SourceStatus::SetAside);
        entry.info.reason = Some(self.reason());
        entry
    }

    pub(super) fn diagnostic(&self, path: &str) -> Diagnostic {
        Diagnostic {
            line: self.line,
            byte_offset: self.byte_offset,
            ..Diagnostic::new(path, Severity::Error, &self.message)
        }
    }

    /// The `reason` column.
    pub(super) fn reason(&self) -> String {
        let name = Obstacle::NAMES.iter().find(|(obstacle, _)| *obstacle == self.obstacle).map_or("", |(_, name)| name);
        let line = self.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        format!("{name}: {line}{}", self.message)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(Obstacle::Unreadable, error)
    }
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        let obstacle = match error.kind {
            ReadErrorKind::Io(_) | ReadErrorKind::Stopped => Obstacle::Unreadable,
            ReadErrorKind::Damaged(_) | ReadErrorKind::Malformed(_) => Obstacle::Malformed,
            ReadErrorKind::Empty | ReadErrorKind::NoRuns(_) => Obstacle::Empty,
            ReadErrorKind::Unrecognized(_) | ReadErrorKind::UnknownFormat(_) => Obstacle::Unrecognized,
            ReadErrorKind::Unsupported(_) => Obstacle::Unsupported,
            ReadErrorKind::Limit { .. } => Obstacle::OverLimit,
        };
        let has_no_runs = matches!(error.kind, ReadErrorKind::NoRuns(_));
        Self { line: error.line, byte_offset: error.byte_offset, has_no_runs, ..Self::new(obstacle, error.kind) }
    }
}

impl SetAside {
    /// What the `sources` table says against an entry, if anything.
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        let (name, reason) = entry.info.reason.as_ref()?.split_once(": ")?;
        let obstacle = Obstacle::NAMES.iter().find(|(_, known)| *known == name)?.0;
        let is_stale = entry.info.status == SourceStatus::Stale;
        Some(Self { path: entry.info.path.clone(), obstacle, reason: reason.into(), is_stale })
    }
}

/// One line: the counts, then the Snapshot.
impl std::fmt::Display for IngestReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { added, updated, unchanged, set_aside, partial, erased, ignored, side_files, .. } = self;
        let info = self.snapshot.info();
        write!(f, "{added} added, {updated} updated, {unchanged} unchanged, {} set aside", set_aside.len())?;
        let others = [
            (partial.len(), "read in part"),
            (self.overwritten.len(), "overwritten and kept"),
            (erased.len(), "erased"),
            (ignored.len(), "not opened"),
            (side_files.len(), "side file(s)"),
        ];
        for (count, what) in others.into_iter().filter(|(count, _)| *count > 0) {
            write!(f, ", {count} {what}")?;
        }
        write!(f, "; {} runs", info.runs)?;
        match self.snapshot.manifest.rows(Table::RunCopies) {
            0 => write!(f, " in Snapshot {}", info.id),
            copies => write!(f, " in Snapshot {}, not counting {copies} copies", info.id),
        }
    }
}
