//! The store in one SQLite file, which the processes of one machine can share.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use rusqlite::{ErrorCode, params_from_iter, types::ValueRef};

use super::{Cell, Connection, schema, storage};
use crate::governance::Result;

pub(super) struct Sqlite(rusqlite::Connection);

/// SQLite's own handler backs off so far that a busy process would starve the one that trips the breaker.
fn wait_for_lock(tries: i32) -> bool {
    std::thread::sleep(Duration::from_micros(500));
    tries < 20_000
}

impl Sqlite {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let failed = |cause: &dyn ToString| storage(format!("{}: {}", path.display(), cause.to_string()));
        let is_new = !path.exists();
        let mut connection = rusqlite::Connection::open(path).map_err(|cause| failed(&cause))?;
        if is_new {
            // By its path: closing a descriptor of our own would release SQLite's locks.
            fs::set_permissions(path, fs::Permissions::from_mode(0o600)).map_err(|cause| failed(&cause))?;
        }
        connection.busy_handler(Some(wait_for_lock)).map_err(storage)?;
        connection.set_prepared_statement_cache_capacity(64);
        // A change of the journal's mode does not call the handler.
        let mut tries = 0;
        while let Err(cause) = connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL") {
            tries += 1;
            if cause.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(tries) {
                return Err(failed(&cause));
            }
        }
        let mut sqlite = Self(connection);
        let is_empty = |sqlite: &mut Self| {
            sqlite
                .query("SELECT 1 FROM sqlite_master WHERE name = 'governance_version'", &[])
                .map(|rows| rows.is_empty())
        };
        if is_empty(&mut sqlite)? {
            sqlite.begin("", true)?;
            if is_empty(&mut sqlite)? {
                sqlite.0.execute_batch(schema::CREATE).map_err(|cause| failed(&cause))?;
            }
            sqlite.commit()?;
        }
        schema::check_version(&sqlite.query(schema::READ_VERSION, &[])?)?;
        Ok(sqlite)
    }
}

impl Connection for Sqlite {
    fn begin(&mut self, _: &str, writes: bool) -> Result<()> {
        self.query(if writes { "BEGIN IMMEDIATE" } else { "BEGIN" }, &[]).map(drop)
    }

    fn query(&mut self, statement: &'static str, parameters: &[Cell]) -> Result<Vec<Vec<Cell>>> {
        let mut statement = self.0.prepare_cached(&statement.replace('$', "?")).map_err(storage)?;
        let columns = statement.column_count();
        let parameters = parameters.iter().map(|cell| match cell {
            Cell::Text(text) => ValueRef::Text(text.as_bytes()),
            Cell::Integer(number) => ValueRef::Integer(*number),
        });
        let cell = |value: ValueRef<'_>| match value {
            ValueRef::Integer(number) => Cell::Integer(number),
            other => Cell::text(String::from_utf8_lossy(other.as_bytes().unwrap_or_default())),
        };
        let rows = statement
            .query_map(params_from_iter(parameters), |row| (0..columns).map(|at| row.get_ref(at).map(cell)).collect());
        rows.and_then(Iterator::collect).map_err(storage)
    }

    fn commit(&mut self) -> Result<()> {
        self.query("COMMIT", &[]).map(drop)
    }
}
