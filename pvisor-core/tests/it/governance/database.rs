//! A database of a test's own, and other processes that use it.

use std::process::Command;

use pvisor_core::governance::{GovernanceError, authority::Authority};
use tempfile::TempDir;

pub(crate) struct Database {
    pub(super) location: String,
    /// Room for the test's other files.
    pub(super) folder: TempDir,
    #[cfg(feature = "postgres")]
    pub(super) server: Option<std::sync::Arc<super::postgres::Server>>,
}

impl Database {
    /// In a [`helper`](Self::helper), it is the database of the test that started that.
    pub(crate) fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let own = folder.path().join("governance.db").display().to_string();
        Self {
            location: std::env::var("TEST_DATABASE").unwrap_or(own),
            folder,
            #[cfg(feature = "postgres")]
            server: None,
        }
    }

    pub(super) async fn try_open(&self) -> Result<Authority, GovernanceError> {
        // A helper has the location of its test's database, and no server of its own.
        #[cfg(feature = "postgres")]
        if self.location.starts_with("host=") {
            return Authority::connect(&self.location).await;
        }
        Authority::open(&self.location).await
    }

    /// With connections of its own, as another process would have, under [`super::policy`].
    pub(crate) async fn open(&self) -> Authority {
        let authority = self.try_open().await.unwrap();
        authority.set_policy(&super::policy()).unwrap();
        authority
    }

    /// Changes the tables as the database's administrator can.
    pub(crate) async fn tamper(&self, statements: &str) {
        #[cfg(feature = "postgres")]
        if self.server.is_some() {
            return self.client("postgres").await.batch_execute(statements).await.unwrap();
        }
        rusqlite::Connection::open(&self.location).unwrap().execute_batch(statements).unwrap();
    }

    pub(super) async fn rows(&self, table: &str) -> i64 {
        let count = format!("SELECT COUNT(*) FROM {table}");
        #[cfg(feature = "postgres")]
        if self.server.is_some() {
            return self.client("postgres").await.query_one(&count, &[]).await.unwrap().get(0);
        }
        rusqlite::Connection::open(&self.location).unwrap().query_row(&count, [], |row| row.get(0)).unwrap()
    }

    /// Runs a test of this binary again in a process of its own, where [`role`] gives `role`.
    pub(crate) fn helper(&self, test: &str, role: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).env("TEST_ROLE", role).env("TEST_DATABASE", &self.location);
        command.env("TMPDIR", self.folder.path()).stdout(std::process::Stdio::null());
        command
    }
}

pub(crate) fn role() -> Option<String> {
    std::env::var("TEST_ROLE").ok()
}
