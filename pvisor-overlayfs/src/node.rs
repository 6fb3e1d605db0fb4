//! What can be at a path.

use bundle::Digest;
use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::path::Bytes;

/// Nanoseconds since 1970.
pub(crate) type Nanos = i64;

pub(crate) const SECOND: Nanos = 1_000_000_000;

/// A file, a folder or the like, by all that a change can alter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Node {
    File {
        blob: Blob,
        mode: u32,
        mtime: Nanos,
    },
    Folder {
        mode: u32,
    },
    Link {
        target: Bytes,
    },
    Fifo {
        mode: u32,
    },
    Socket {
        mode: u32,
    },
    /// Only ever the host's: an Attempt cannot make one.
    Device,
}

/// Names some contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    /// They are mostly zeros, and the digest is that of their compact form.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) sparse: bool,
}

impl Blob {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64, sparse: false }
    }
}

impl Node {
    pub(crate) fn file(blob: Blob, meta: &Meta) -> Self {
        Self::File { blob, mode: meta.mode, mtime: meta.stamp.mtime }
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub(crate) fn blob(&self) -> Option<Blob> {
        if let Self::File { blob, .. } = self { Some(*blob) } else { None }
    }

    pub(crate) fn is_sparse(&self) -> bool {
        self.blob().is_some_and(|blob| blob.sparse)
    }

    pub(crate) fn mode_mut(&mut self) -> Option<&mut u32> {
        match self {
            Self::File { mode, .. } | Self::Folder { mode } | Self::Fifo { mode } | Self::Socket { mode } => Some(mode),
            Self::Link { .. } | Self::Device => None,
        }
    }

    pub(crate) fn mode(&self) -> Option<u32> {
        match self {
            Self::File { mode, .. } | Self::Folder { mode } | Self::Fifo { mode } | Self::Socket { mode } => {
                Some(*mode)
            }
            Self::Link { .. } | Self::Device => None,
        }
    }
}

/// Whether two states of a path differ in nothing but times.
pub(crate) fn same(one: Option<&Node>, other: Option<&Node>) -> bool {
    match (one, other) {
        (Some(one @ Node::File { .. }), Some(other)) => one.blob() == other.blob() && one.mode() == other.mode(),
        _ => one == other,
    }
}

pub(crate) fn is_folder(node: Option<&Node>) -> bool {
    node.is_some_and(Node::is_folder)
}

/// Stat data that moves with every change to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) inode: u64,
    pub(crate) size: u64,
    pub(crate) mtime: Nanos,
    pub(crate) ctime: Nanos,
}

impl Stamp {
    /// Whether the last change surely came before `moment`.
    pub(crate) fn predates(&self, moment: Nanos) -> bool {
        // A time without a fraction comes from a filesystem that rounds down, by up to two seconds.
        self.ctime.saturating_add(if self.ctime % SECOND == 0 { 2 * SECOND } else { 0 }) < moment
    }
}

/// What `stat` says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Meta {
    pub(crate) kind: FileType,
    pub(crate) mode: u32,
    pub(crate) stamp: Stamp,
    pub(crate) owner: (u32, u32),
    pub(crate) device: u64,
    pub(crate) links: u64,
    pub(crate) allocated: u64,
    /// How the kernel overlay marks a deletion.
    pub(crate) is_whiteout: bool,
}

impl Meta {
    pub(crate) fn is_folder(&self) -> bool {
        self.kind == FileType::Directory
    }

    /// Whether a hard link to the file would be its only other name, and one that we can read.
    pub(crate) fn is_linkable(&self) -> bool {
        self.links == 1 && self.mode & 0o400 != 0 && self.owner.0 == rustix::process::geteuid().as_raw()
    }

    pub(crate) fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }
}

impl From<Stat> for Meta {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types depend on the architecture")]
    fn from(stat: Stat) -> Self {
        let nanos = |seconds: i64, fraction: i64| seconds.saturating_mul(SECOND).saturating_add(fraction);
        let kind = FileType::from_raw_mode(stat.st_mode);
        Self {
            kind,
            mode: stat.st_mode & 0o7777,
            stamp: Stamp {
                inode: stat.st_ino,
                size: stat.st_size as u64,
                mtime: nanos(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
                ctime: nanos(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            },
            owner: (stat.st_uid, stat.st_gid),
            device: stat.st_dev,
            links: stat.st_nlink as u64,
            allocated: stat.st_blocks as u64 * 512,
            is_whiteout: kind == FileType::CharacterDevice && stat.st_rdev == 0,
        }
    }
}
