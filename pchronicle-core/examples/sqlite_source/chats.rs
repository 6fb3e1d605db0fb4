//! A `Source` over an application's own table, which has one trajectory in each row.

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Mutex;

use pchronicle_core::source::{Source, SourceItem};
use rusqlite::types::FromSql;
use rusqlite::{Connection, OpenFlags, OptionalExtension};

/// The application's table. `AUTOINCREMENT` never gives a number twice, so each save has a new one.
pub(crate) const SCHEMA: &str =
    "CREATE TABLE chats (save INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, body BLOB NOT NULL)";
/// How the application saves a chat.
pub(crate) const SAVE: &str = "INSERT OR REPLACE INTO chats (id, body) VALUES (?1, ?2)";

pub(crate) struct Chats {
    /// What each item's path starts with. It names the database, so that two never share a path.
    prefix: String,
    database: Mutex<Connection>,
}

impl Chats {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let prefix = format!("sqlite:{}/chats/", path.canonicalize()?.display());
        let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(io::Error::other)?;
        Ok(Self { prefix, database: Mutex::new(database) })
    }

    fn with<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> io::Result<T> {
        query(&*self.database.lock().map_err(|_| io::Error::other("a query panicked"))?).map_err(io::Error::other)
    }

    fn select<T: FromSql>(&self, column: &str, path: &str) -> io::Result<T> {
        let (sql, id) = (format!("SELECT {column} FROM chats WHERE id = ?1"), path.strip_prefix(&self.prefix));
        let value = self.with(|database| database.query_one(&sql, [id], |row| row.get(0)).optional())?;
        value.ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Source for Chats {
    fn name(&self) -> String {
        self.prefix.clone()
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        self.with(|database| {
            let mut statement = database.prepare("SELECT id, CAST(save AS TEXT), octet_length(body) FROM chats")?;
            let items = statement.query_map([], |row| {
                let (id, save, bytes): (String, String, u32) = row.try_into()?;
                Ok(SourceItem::new(format!("{}{id}", self.prefix)).version(save).bytes(bytes.into()))
            })?;
            items.collect()
        })
    }

    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        Ok(Box::new(Cursor::new(self.select::<Vec<u8>>("CAST(body AS BLOB)", item.path())?)))
    }

    fn version(&self, item: &SourceItem) -> io::Result<Option<String>> {
        self.select("CAST(save AS TEXT)", item.path())
    }
}
