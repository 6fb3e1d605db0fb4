//! Where trajectory bytes come from.

pub mod conformance;
mod files;
mod objects;

use std::io::{self, Read};

pub use files::FileSource;
pub(crate) use files::spell;
pub use objects::ObjectSource;

/// A place that holds trajectories: a folder, a bucket, a host's own database.
///
/// A Source says where bytes are, and a [`SourceFormat`](crate::format::SourceFormat) says what they mean.
/// The Dataset does the pinning: it hashes and keeps exactly the bytes that it parsed.
///
/// The methods may block. They are called on the Dataset's own threads, several at a time, where
/// `tokio::runtime::Handle::current().block_on(..)` runs async code. Check an implementation with
/// [`conformance::check`].
pub trait Source: Send + Sync {
    /// Names the Source in errors.
    fn name(&self) -> String;

    /// Every item that the Source holds now, each once.
    fn list(&self) -> io::Result<Vec<SourceItem>>;

    /// Reads an item from its start. One that is gone gives [`io::ErrorKind::NotFound`].
    fn open(&self, path: &str) -> io::Result<Box<dyn Read + Send + '_>>;

    /// An item's present [version](SourceItem::with_version). It is asked after the item was read:
    /// unless it is the one that was listed, the item is read again to see that it held still.
    fn version(&self, path: &str) -> io::Result<Option<String>>;

    /// How many items to fetch ahead of the parsers. Raise it where each read waits for a network.
    fn read_ahead(&self) -> usize {
        0
    }
}

/// One file, object or record of a [`Source`]. It becomes one row of `sources`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceItem {
    pub(crate) path: String,
    pub(crate) version: Option<String>,
    pub(crate) bytes: Option<u64>,
}

impl SourceItem {
    /// An item that is known by `path` for good. No other Source may use that path for anything
    /// else, so make it absolute, or a URL such as `sqlite:/srv/app.db/chats/17`.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), version: None, bytes: None }
    }

    /// Sets a token that changes whenever the bytes do, such as an ETag. An item that has none is
    /// read at every refresh.
    #[must_use]
    pub fn with_version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Sets the size, which progress is measured by.
    #[must_use]
    pub fn with_bytes(mut self, bytes: u64) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// The item's path.
    pub fn path(&self) -> &str {
        &self.path
    }
}
