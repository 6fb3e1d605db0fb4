//! Gives each session in `opencode.db` as JSON lines, in the shapes of `opencode export`: first the session with no
//! messages, then each message with its parts.
//!
//! The database also has tables of accounts and credentials, which are never read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use pchronicle_core::format::LogStore;
use pchronicle_core::serde_json::{Value, json};
use rusqlite::{Connection, OptionalExtension, Row};

use super::database::Database;
use super::files::is_database;

const VERSION: &str = "SELECT concat_ws('-', time_updated,
    (SELECT concat_ws('-', count(*), total(time_updated), total(octet_length(data))) FROM message WHERE session_id = ?1),
    (SELECT concat_ws('-', count(*), total(time_updated), total(octet_length(data))) FROM part WHERE session_id = ?1))
    FROM session WHERE id = ?1";
const SESSION: &str =
    "SELECT parent_id, project_id, slug, directory, title, version, time_created FROM session WHERE id = ?1";
const MESSAGES: &str = "SELECT id, data FROM message WHERE session_id = ?1 ORDER BY time_created, id";
const PARTS: &str = "SELECT id, data FROM part WHERE message_id = ?1 ORDER BY id";

pub(super) struct Sessions(Database);

impl Sessions {
    /// A file with another name than opencode gives it is taken only if it has opencode's tables.
    pub(super) fn open(path: &Path) -> io::Result<Option<Self>> {
        let database = Database::new(path);
        if path.file_name().and_then(|name| name.to_str()).is_some_and(is_database) {
            return Ok(Some(Self(database)));
        }
        let mut magic = [0; 16];
        let is_sqlite =
            File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"SQLite format 3\0";
        let has_tables = |it: &Connection| Ok(it.table_exists(None, "session")? && it.table_exists(None, "part")?);
        Ok((is_sqlite && database.read(has_tables)?).then_some(Self(database)))
    }
}

impl LogStore for Sessions {
    fn names(&self) -> io::Result<Vec<String>> {
        self.0.read(|it| it.prepare("SELECT id FROM session ORDER BY id")?.query_map([], |row| row.get(0))?.collect())
    }

    fn version(&self, name: &str) -> io::Result<String> {
        let version = self.0.read(|it| it.query_row(VERSION, [name], |row| row.get(0)).optional())?;
        Ok(version.unwrap_or_default())
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        self.0.read(|connection| export(connection, name))?
    }
}

fn export(connection: &Connection, id: &str) -> rusqlite::Result<io::Result<Vec<u8>>> {
    let info = |row: &Row<'_>| {
        let text = |column| row.get::<_, Option<String>>(column);
        Ok(json!({
            "id": id, "parentID": text(0)?, "projectID": text(1)?, "slug": text(2)?, "directory": text(3)?,
            "title": text(4)?, "version": text(5)?, "time": {"created": row.get::<_, i64>(6)?},
        }))
    };
    let Some(info) = connection.query_row(SESSION, [id], info).optional()? else {
        return Ok(Err(io::Error::new(io::ErrorKind::NotFound, "the session was deleted")));
    };
    let mut lines = format!("{{\"info\":{info},\"messages\":[]}}\n").into_bytes();
    let header = lines.len();
    let (mut messages, mut parts) = (connection.prepare(MESSAGES)?, connection.prepare(PARTS)?);
    let mut messages = messages.query([id])?;
    while let Some(message) = messages.next()? {
        lines.extend(b"{\"info\":");
        write_row(&mut lines, message, id)?;
        lines.extend(b",\"parts\":[");
        let mut parts = parts.query([message.get::<_, String>(0)?])?;
        while let Some(part) = parts.next()? {
            lines.extend((lines.last() != Some(&b'[')).then_some(b','));
            write_row(&mut lines, part, id)?;
        }
        lines.extend(b"]}\n");
    }
    const NEWER: &str = "SELECT 1 FROM session_message WHERE session_id = ?1 AND type = 'assistant'";
    if lines.len() == header
        && connection.table_exists(None, "session_message")?
        && connection.prepare(NEWER)?.exists([id])?
    {
        let why = "its messages are in the table `session_message`, which is not read";
        return Ok(Err(io::Error::new(io::ErrorKind::Unsupported, why)));
    }
    Ok(Ok(lines))
}

/// Writes a row's `data` with the ids that its columns hold. It is not parsed: the reader reports what is broken.
fn write_row(lines: &mut Vec<u8>, row: &Row<'_>, session: &str) -> rusqlite::Result<()> {
    let (id, session) = (Value::from(row.get::<_, String>(0)?), Value::from(session));
    lines.extend(format!("{{\"id\":{id},\"sessionID\":{session},").bytes());
    let data = row.get_ref(1)?.as_bytes()?.trim_ascii();
    lines.extend(data.strip_prefix(b"{").unwrap_or(data).iter().map(|&byte| if byte == b'\n' { b' ' } else { byte }));
    Ok(())
}
