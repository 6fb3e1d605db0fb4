//! Lets a format say what the files in a folder are before they are opened, and open a database of many logs.

use std::io;

/// What an ingest does with a listed file. Where formats disagree, the later variant wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FileRole {
    /// No format knows it by its place. It is read, and set aside if that fails.
    #[default]
    Unknown,
    /// It lies among a program's own files. It is read, and is a side file if it is empty or in no known format.
    Stray,
    /// A program's log. It is read, and is a side file while it is still empty.
    Log,
    /// A database of logs, for [`SourceFormat::open_store`](super::SourceFormat::open_store). Only the logs
    /// are kept, so whatever else it holds stays out of the Dataset.
    Store,
    /// Settings, credentials, a cache or an index. It is never opened.
    Side,
}

/// A file that was found in a folder, for [`SourceFormat::survey`](super::SourceFormat::survey).
#[derive(Debug, Clone)]
pub struct ListedFile<'a> {
    path: &'a str,
    role: FileRole,
}

impl<'a> ListedFile<'a> {
    /// A file whose role is not known yet.
    pub fn new(path: &'a str) -> Self {
        Self { path, role: FileRole::Unknown }
    }

    /// The path or URL at which it was found. That of a link is the link's own.
    pub fn path(&self) -> &'a str {
        self.path
    }

    /// Its role so far.
    pub fn role(&self) -> FileRole {
        self.role
    }

    /// Gives it a role, unless it has one that wins over this.
    pub fn mark(&mut self, role: FileRole) {
        self.role = self.role.max(role);
    }
}

/// A database that holds many logs. Each becomes a Source, whose path is the database's, a `/` and its name.
///
/// The methods may block, and are called from several threads. They must leave the database's files as they are.
pub trait LogStore: Send + Sync {
    /// The name of each log.
    fn names(&self) -> io::Result<Vec<String>>;

    /// A token that changes whenever the log does.
    fn version(&self, name: &str) -> io::Result<String>;

    /// One log, in a form that the format detects and reads.
    fn read(&self, name: &str) -> io::Result<Vec<u8>>;
}
