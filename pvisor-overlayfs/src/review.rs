//! The net effect of a stage, as it stands now.

mod change;
mod diff;
#[cfg(feature = "html")]
mod html;
mod ignored;
mod outline;
mod patch;
mod text;

use std::path::{Path, PathBuf};

use bundle::{Connection, Effect, lifecycle::Stop};
use serde::{Serialize, Serializer};

pub use change::{Change, ChangeKind, Entry, EntryKind, Lines};
pub use ignored::Ignored;
pub(crate) use outline::{Outline, Sources};

use self::outline::Row;
use crate::{
    Backend, ConflictKind, Repository, Result, Stage,
    apply::{self, Ledger},
    lock::Lock,
    printable,
    record::STAGE,
    survey::Survey,
};

/// What applying the rest of a stage would do. It prints as a summary, and serializes as JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Review {
    /// The version of its JSON, which is 1.
    pub version: u64,
    /// The workspace.
    #[serde(serialize_with = "serialize_path")]
    pub workspace: PathBuf,
    /// How the Attempt ended, by its [name](bundle::Outcome::name), such as `succeeded` or `budget_spent`.
    pub outcome: String,
    /// What stopped the agent before it had finished, if anything did.
    pub stop: Option<Stop>,
    /// What held its changes, unless the Attempt never started. [`Stage::roots`] has it for every root.
    pub backend: Option<Backend>,
    /// Why that was not the overlay.
    pub backend_reason: Option<String>,
    /// Whether all roots were there to be checked for conflicts.
    pub checked: bool,
    /// Whether the stage was dropped, which leaves no changes.
    pub dropped: bool,
    /// The changes in path order, without those that `repositories` and `ignored` stand for. A change
    /// with a flag is always here. A folder is here only if its files do not imply it.
    pub changes: Vec<Change>,
    /// Git's own files.
    pub repositories: Vec<Repository>,
    /// What git would ignore, such as build output. An apply takes it like the rest.
    pub ignored: Vec<Ignored>,
    /// The connections that the Attempt made or tried.
    pub connections: Vec<Connection>,
    /// The external actions that the Attempt performed or tried, and the tool calls that the Gateway denied, whose
    /// dimension is `Model`. Dropping the stage takes no action back.
    pub external: Vec<Effect>,
}

impl Review {
    /// Whether nothing is left to apply.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.repositories.is_empty() && self.ignored.is_empty()
    }

    /// Whether any change has a conflict.
    pub fn has_conflicts(&self) -> bool {
        self.changes.iter().any(|change| change.conflict.is_some())
            || self.ignored.iter().any(|ignored| ignored.conflicts > 0)
    }

    /// Whether applying everything would hold a change back.
    pub fn has_flags(&self) -> bool {
        self.changes.iter().any(|change| change.flag.is_some())
    }

    /// The review as JSON in which no control character is raw, not even those that JSON allows.
    ///
    /// The keys are the names of the fields. A later release may add keys and values, and changes none.
    pub fn to_json(&self) -> String {
        // Plain data with string keys always serializes.
        bundle::text::json(&serde_json::to_string_pretty(self).unwrap_or_default())
    }
}

impl Stage {
    /// What is left to apply, held against the workspace as it is now. It writes nothing.
    ///
    /// # Errors
    /// [`Error::Damaged`](crate::Error::Damaged) if staged contents do not match their digest. A workspace that
    /// is away is no error: see [`Review::checked`].
    pub fn review(&self) -> Result<Review> {
        self.look(|outline, ignored, sources| self.summarize(outline, ignored, sources))
    }

    /// Lays the pending changes out for one view of them.
    fn look<T>(&self, view: impl FnOnce(&Outline<'_>, Vec<Ignored>, &mut Sources<'_>) -> Result<T>) -> Result<T> {
        let lock = Lock::shared(self.bundle.path())?;
        let (survey, hosts) = if self.bundle.is_released(STAGE)? {
            (Survey::default(), Vec::new())
        } else {
            self.survey(&Ledger::open(&self.bundle)?, &self.folders())?
        };
        // A view may wait for its reader, as a patch does in a pager, and must not hold up an apply.
        drop(lock);
        let mut sources = Sources { stage: self, hosts };
        let mut outline = Outline::of(&self.setup, &survey, &self.contents)?;
        let ignored = ignored::fold(&mut outline.rows, &mut sources)?;
        view(&outline, ignored, &mut sources)
    }

    fn summarize(&self, outline: &Outline<'_>, ignored: Vec<Ignored>, sources: &mut Sources<'_>) -> Result<Review> {
        let changes = outline.rows.iter().map(|row| self.describe(row, sources)).collect::<Result<_>>()?;
        let repositories = outline.repositories.keys().map(|top| Repository::of(top, outline, sources));
        let manifest = self.bundle.manifest();
        Ok(Review {
            version: 1,
            outcome: manifest.outcome.name(manifest.stop.as_ref()),
            stop: manifest.stop.clone(),
            repositories: repositories.collect::<Result<_>>()?,
            workspace: self.named_root(0).unwrap_or(self.setup.root(0)).to_owned(),
            backend: self.roots[0].backend,
            backend_reason: self.roots[0].backend_reason.clone(),
            checked: sources.hosts.iter().all(Option::is_some),
            dropped: self.bundle.is_released(STAGE)?,
            connections: self.connections.iter().filter_map(|effect| effect.connection.clone()).collect(),
            external: self.external.to_vec(),
            changes,
            ignored,
        })
    }

    fn describe(&self, row: &Row<'_>, sources: &mut Sources<'_>) -> Result<Change> {
        let item = row.item;
        let texts = diff::Texts::of(row, sources)?;
        let mergeable = match (&mut sources.hosts[item.key.root], item.conflict) {
            (Some(host), Some(ConflictKind::Modified)) => apply::merge(self, item, host)?.is_ok(),
            _ => false,
        };
        Ok(Change {
            path: self.setup.shown(&item.key),
            kind: row.kind(),
            from: row.from.map(|from| self.setup.shown(&from.key)),
            conflict: row.conflict(),
            mergeable,
            flag: item.flag,
            before: row.old().before().map(Entry::of),
            after: item.after.as_ref().map(Entry::of),
            binary: matches!(texts, diff::Texts::Binary),
            lines: texts.lines(),
            tool_call_id: item.tool_call_id.clone(),
            turn: item.turn,
        })
    }
}

pub(crate) fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&printable::unicode(path))
}
