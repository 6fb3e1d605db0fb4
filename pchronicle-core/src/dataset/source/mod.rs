//! Where trajectory bytes come from: folders, object stores, or a place of your own.
//! It needs the feature `dataset`.
//!
//! ```
//! use std::io::{self, Read};
//!
//! use pchronicle_core::source::{Source, SourceItem};
//! use pchronicle_core::{Dataset, Location};
//!
//! /// Chats that never change, by number.
//! struct Archive(Vec<&'static str>);
//!
//! impl Source for Archive {
//!     fn name(&self) -> String {
//!         "the archive".into()
//!     }
//!
//!     fn list(&self) -> io::Result<Vec<SourceItem>> {
//!         Ok((0..self.0.len()).map(|at| SourceItem::new(format!("archive:{at}"))).collect())
//!     }
//!
//!     fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
//!         let at = item.path().strip_prefix("archive:").and_then(|at| at.parse::<usize>().ok());
//!         let chat = at.and_then(|at| self.0.get(at)).ok_or(io::ErrorKind::NotFound)?;
//!         Ok(Box::new(chat.as_bytes()))
//!     }
//! }
//!
//! # #[tokio::main] async fn main() -> pchronicle_core::Result<()> {
//! let archive = Archive(vec![r#"{"messages": [{"role": "user", "content": "Hello"}]}"#]);
//! let dataset = Dataset::open_or_create(Location::memory()).await?.with_formats(pchronicle_formats::registry());
//! assert_eq!(dataset.ingest().source(archive).await?.added, 1);
//! # Ok(()) }
//! ```

pub(crate) mod conformance;
mod files;
mod objects;
mod stored_logs;

use std::io::{self, Read};
use std::sync::Arc;

pub use files::FileSource;
pub(crate) use files::{Walk, spell};
pub use objects::ObjectSource;
pub(crate) use stored_logs::StoredLogs;

/// A place that holds many trajectory files: a folder, a bucket, a host's own database.
///
/// This trait is the place. Everywhere else, "a Source" is one of its [items](SourceItem): each
/// becomes a row of `sources`, with a [`SourceId`](crate::SourceId) and a status of its own, is
/// counted in an [`IngestReport`](crate::IngestReport), and can be erased alone.
///
/// It says where bytes are, and a [`SourceFormat`](crate::format::SourceFormat) says what they mean.
/// The Dataset does the pinning: it hashes and keeps exactly the bytes that it parsed.
///
/// The methods may block. They are called on the Dataset's own threads, several at a time, where
/// `tokio::runtime::Handle::current().block_on(..)` runs async code. The [module](self) has an
/// example, and [`conformance::source`](crate::conformance::source) checks an implementation.
pub trait Source: Send + Sync {
    /// Names the place in errors.
    fn name(&self) -> String;

    /// Every item that it holds now, each once.
    fn list(&self) -> io::Result<Vec<SourceItem>>;

    /// Reads what is now at a listed item's path, from its start. One that is gone gives
    /// [`io::ErrorKind::NotFound`].
    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>>;

    /// The [version](SourceItem::version) that `list` would give the item now. Implement it if `list`
    /// gives versions. It is asked after the item was read: unless it is the one that was listed,
    /// the item is read again to see that it held still.
    fn version(&self, _item: &SourceItem) -> io::Result<Option<String>> {
        Ok(None)
    }

    /// How many items to fetch ahead of the parsers. Raise it where each read waits for a network.
    fn read_ahead(&self) -> usize {
        0
    }
}

macro_rules! forward {
    ($($pointer:ident),*) => {
        $(impl<S: Source + ?Sized> Source for $pointer<S> {
            fn name(&self) -> String {
                S::name(self)
            }

            fn list(&self) -> io::Result<Vec<SourceItem>> {
                S::list(self)
            }

            fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
                S::open(self, item)
            }

            fn version(&self, item: &SourceItem) -> io::Result<Option<String>> {
                S::version(self, item)
            }

            fn read_ahead(&self) -> usize {
                S::read_ahead(self)
            }
        })*
    };
}

forward!(Box, Arc);

/// One file, object or record of a [`Source`]. It becomes one row of `sources`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceItem {
    pub(crate) path: String,
    pub(crate) version: Option<String>,
    pub(crate) bytes: Option<u64>,
}

impl SourceItem {
    /// An item that is known by `path` for good. No other Source may use that path for anything
    /// else, so make it absolute, or a URL such as `sqlite:/srv/app.db/chats/17`. The schemes
    /// `run:` and `bundle:` are taken.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), version: None, bytes: None }
    }

    /// Sets a token that changes whenever the bytes do, such as an ETag. An item that has none is
    /// read at every refresh.
    #[must_use]
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Sets the size, which progress is measured by.
    #[must_use]
    pub fn bytes(mut self, bytes: u64) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// The item's path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The version that it was listed with.
    pub fn get_version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The size that it was listed with.
    pub fn get_bytes(&self) -> Option<u64> {
        self.bytes
    }
}
