//! One change, as a review describes it.

use std::{fmt, path::PathBuf};

use serde::{Serialize, Serializer, ser::SerializeMap};

use super::serialize_path;
use crate::{ConflictKind, Flag, node::Node, printable};

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Nothing was there.
    Added,
    /// It has other contents, another mode or another type.
    Modified,
    /// Nothing will be there.
    Deleted,
    /// It came from [`Change::from`], and may have been edited too.
    Renamed,
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One change that waits to be applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// Relative in the workspace, and absolute in any other root. JSON has bytes that are not UTF-8 as `\xNN`.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Where a renamed file was.
    #[serde(serialize_with = "serialize_optional_path")]
    pub from: Option<PathBuf>,
    /// Why it cannot be applied as it is. JSON has a boolean `conflict`, and this as `conflict_kind`.
    #[serde(flatten, serialize_with = "serialize_conflict")]
    pub conflict: Option<ConflictKind>,
    /// Whether a merge would resolve the conflict.
    pub mergeable: bool,
    /// Why it is applied only when named.
    pub flag: Option<Flag>,
    /// What was there.
    pub before: Option<Entry>,
    /// What will be there.
    pub after: Option<Entry>,
    /// Whether either side is a file that is not text.
    pub binary: bool,
    /// How many lines changed, for text of up to 16 MiB.
    pub lines: Option<Lines>,
    /// The tool call that last changed it, where a checkpoint tells.
    pub tool_call_id: Option<String>,
    /// The model turn during which it last changed: the number of the reply, from 1.
    pub turn: Option<u64>,
}

/// One side of a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// What it is.
    pub kind: EntryKind,
    /// Its permission bits. A link has none.
    pub mode: Option<u32>,
    /// A file's size.
    pub bytes: Option<u64>,
    /// Where a link leads.
    #[serde(serialize_with = "serialize_optional_path")]
    pub target: Option<PathBuf>,
}

/// The type of what is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A named pipe.
    Fifo,
    /// A Unix socket's name.
    Socket,
    /// A device. It is only ever the host's.
    Device,
}

impl fmt::Display for EntryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The size of a diff.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Lines {
    /// Lines that are new.
    pub added: usize,
    /// Lines that are gone.
    pub removed: usize,
}

impl Entry {
    pub(super) fn of(node: &Node) -> Self {
        let (kind, target) = match node {
            Node::File { .. } => (EntryKind::File, None),
            Node::Folder { .. } => (EntryKind::Folder, None),
            Node::Link { target } => (EntryKind::Link, Some(target.as_path().to_owned())),
            Node::Fifo { .. } => (EntryKind::Fifo, None),
            Node::Socket { .. } => (EntryKind::Socket, None),
            Node::Device => (EntryKind::Device, None),
        };
        Self { kind, mode: node.mode(), bytes: node.blob().map(|blob| blob.size), target }
    }
}

fn serialize_optional_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(printable::unicode).serialize(serializer)
}

fn serialize_conflict<S: Serializer>(conflict: &Option<ConflictKind>, serializer: S) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(Some(2))?;
    map.serialize_entry("conflict", &conflict.is_some())?;
    map.serialize_entry("conflict_kind", conflict)?;
    map.end()
}
