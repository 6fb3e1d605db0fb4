//! The ids of Sources, Snapshots and Revisions.

use std::fmt;
use std::str::FromStr;

use bundle::{AttemptId, Digest, RunId};
use serde::{Deserialize, Serialize};

use super::error::Error;

/// Names a Source in a Dataset: 16 hexadecimal digits, which depend on its path, and on how many Sources that path had before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SourceId(u64);

impl SourceId {
    pub(crate) fn of_path(path: &str) -> Self {
        let hash = blake3::hash(path.as_bytes());
        Self(u64::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at])))
    }

    pub(crate) fn of_run(run: RunId) -> Self {
        Self::of_path(&run_path(run))
    }

    /// A Bundle is known by its Attempt, so it counts once however often it is copied or moved.
    pub(crate) fn of_bundle(attempt: AttemptId) -> Self {
        Self::of_path(&format!("bundle:{attempt}"))
    }

    /// The Source that a run came from. Every `run_key` starts with its id.
    pub(crate) fn of_run_key(run_key: &str) -> Option<Self> {
        run_key.get(..16)?.parse().ok()
    }

    pub(crate) fn from_number(number: u64) -> Self {
        Self(number)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

/// The `path` of a captured Run in the `sources` table.
pub(crate) fn run_path(run: RunId) -> String {
    format!("run:{run}")
}

impl fmt::Display for SourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for SourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for SourceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match u64::from_str_radix(text, 16) {
            Ok(number) if text.len() == 16 && !text.starts_with('+') => Ok(Self(number)),
            _ => Err(Error::invalid("Source id", format!("{text:?} is not 16 hexadecimal digits"))),
        }
    }
}

impl From<SourceId> for String {
    fn from(id: SourceId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for SourceId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

macro_rules! digest_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub(crate) Digest);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                text.parse().map(Self).map_err(|error| Error::invalid($what, error))
            }
        }
    };
}

digest_id! {
    /// Names a Snapshot by what it holds: the same Sources with the same bytes give the same id,
    /// in any Dataset and however they are laid out in files.
    SnapshotId, "Snapshot id"
}
digest_id! {
    /// Names a Revision by its parent, its recipe and the runs that came out.
    RevisionId, "Revision id"
}
