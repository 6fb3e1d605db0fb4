//! Reads a SQLite database that its program may be using, without creating or changing any file.
//!
//! A plain read-only connection would not do: it creates the `-wal` and `-shm` files, and writes to the latter.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

/// How often a read is tried while the files change under it.
const TRIES: usize = 4;

pub(super) struct Database {
    path: PathBuf,
    connection: Mutex<Option<(Access, Connection)>>,
}

/// A file's size and time of modification, if it exists.
type Stamp = Option<(u64, Option<SystemTime>)>;

#[derive(PartialEq)]
enum Access {
    /// The write-ahead log has an index, whose locks keep a writer from overwriting what is being read.
    Locked,
    /// Nobody has the database open, so a read holds if the files are the same after it.
    Unlocked { database: Stamp, log: Stamp },
}

impl Database {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), connection: Mutex::default() }
    }

    /// Runs `query` on one committed state of the database.
    pub(super) fn read<T>(&self, query: impl Fn(&Connection) -> rusqlite::Result<T>) -> io::Result<T> {
        let mut held = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..TRIES {
            let access = self.access();
            let kept = held.take().filter(|(then, _)| *then == access).map(|(_, connection)| connection);
            let read = kept.map_or_else(|| self.connect(&access), Ok).and_then(|connection| {
                let value = query(&*connection.unchecked_transaction()?)?;
                Ok((value, connection))
            });
            if self.access() == access {
                let (value, connection) = read.map_err(io::Error::other)?;
                *held = Some((access, connection));
                return Ok(value);
            }
        }
        Err(io::Error::other("the database kept changing while it was read"))
    }

    fn access(&self) -> Access {
        let [database, log, index] = ["", "-wal", "-shm"].map(|suffix| {
            let mut path = self.path.clone().into_os_string();
            path.push(suffix);
            std::fs::metadata(path).ok().map(|file| (file.len(), file.modified().ok()))
        });
        if log.is_some() && index.is_some() { Access::Locked } else { Access::Unlocked { database, log } }
    }

    fn connect(&self, access: &Access) -> rusqlite::Result<Connection> {
        let (options, has_own_index) = match access {
            Access::Locked => ("readonly_shm=1", false),
            Access::Unlocked { log: None, .. } => ("immutable=1", false),
            // A copy was made without the index. In exclusive mode, SQLite builds one in memory.
            Access::Unlocked { .. } => (if cfg!(windows) { "vfs=win32-none" } else { "vfs=unix-none" }, true),
        };
        let path = percent_encode(self.path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(format!("file:{path}?{options}"), flags)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // The file is outside data: a view in place of a table could compute without end.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
        if has_own_index {
            connection.pragma_update(None, "locking_mode", "exclusive")?;
        }
        Ok(connection)
    }
}
