//! The store in Postgres, where row-level security keeps tenants apart.

mod settings;

use std::{collections::HashMap, error::Error as _, time::Duration};

use tokio::runtime::Runtime;
use tokio_postgres::{
    Client, Row, Statement,
    types::{ToSql, Type},
};

pub(super) use settings::Settings;

use super::{Cell, Connection, schema, storage};
use crate::governance::{GovernanceError, Result};

const TIMEOUT: Duration = Duration::from_secs(20);
const TABLES: [&str; 7] = ["audit", "approvals", "breakers", "runs", "usage", "receipts", "tokens"];

/// A connection with a runtime of its own, so that it works whatever becomes of the host's.
pub(super) struct Postgres {
    statements: HashMap<&'static str, Statement>,
    client: Client,
    runtime: Runtime,
}

fn explain(cause: &tokio_postgres::Error) -> String {
    cause.source().map_or_else(|| cause.to_string(), |source| format!("{cause}: {source}"))
}

fn wait<T>(runtime: &Runtime, call: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
    let answer = runtime.block_on(async { tokio::time::timeout(TIMEOUT, call).await });
    answer
        .map_err(|_| storage(format!("Postgres gave no answer for {TIMEOUT:?}")))?
        .map_err(|cause| storage(explain(&cause)))
}

/// FORCE holds the tables' owner to the policies too. Only an audit entry cannot be changed once it is written.
fn row_security() -> String {
    let secure = |table: &&str| {
        let own = "tenant = current_setting('pvisor.tenant', true)";
        let policy = |name, rest: String| format!("CREATE POLICY {name} ON governance_{table} {rest};");
        let policies = match *table {
            "audit" => {
                policy("own", format!("FOR SELECT USING ({own})"))
                    + &policy("append", format!("FOR INSERT WITH CHECK ({own})"))
            }
            "breakers" => policy("own", format!("USING ({own} OR tenant = '*')")),
            _ => policy("own", format!("USING ({own})")),
        };
        format!("ALTER TABLE governance_{table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; {policies}")
    };
    TABLES.iter().map(secure).collect()
}

impl Postgres {
    pub(super) fn connect(Settings { config, tls }: &Settings) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(storage)?;
        let (client, connection) = wait(&runtime, config.connect(tls.clone()))?;
        runtime.spawn(connection);
        let mut postgres = Self { statements: HashMap::new(), client, runtime };

        let bypassing =
            "SELECT rolname::text FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolbypassrls)";
        if let [Cell::Text(role)] = &postgres.query(bypassing, &[])?.concat()[..] {
            return Err(GovernanceError::BypassesRowSecurity {
                cause: format!("the role {role:?} bypasses row-level security"),
            });
        }
        // A host that hangs within a transaction must not keep the tenant's lock from the one that trips the breaker.
        postgres.run("SET idle_in_transaction_session_timeout = '10s'")?;
        postgres.begin("", true)?;
        if postgres.query("SELECT 1::bigint WHERE to_regclass('governance_version') IS NOT NULL", &[])?.is_empty() {
            postgres.run(&(schema::CREATE.to_owned() + &row_security()))?;
        }
        postgres.commit()?;
        schema::check_version(&postgres.query(schema::READ_VERSION, &[])?)?;
        for table in TABLES.map(|table| format!("governance_{table}")) {
            if postgres.query("SELECT 1::bigint WHERE row_security_active($1)", &[Cell::text(&table)])?.is_empty() {
                return Err(GovernanceError::BypassesRowSecurity {
                    cause: format!("row-level security is off for {table}"),
                });
            }
        }
        Ok(postgres)
    }

    fn run(&self, statements: &str) -> Result<()> {
        wait(&self.runtime, self.client.batch_execute(statements))
    }
}

fn cells(row: &Row) -> Result<Vec<Cell>> {
    let cell = |at: usize| match *row.columns()[at].type_() {
        Type::INT8 => row.try_get(at).map(Cell::Integer),
        _ => row.try_get(at).map(Cell::Text),
    };
    (0..row.len()).map(|at| cell(at).map_err(|cause| storage(explain(&cause)))).collect()
}

impl Connection for Postgres {
    fn begin(&mut self, tenant: &str, writes: bool) -> Result<()> {
        // Each statement after the lock must see what the lock's last holder wrote, whatever the server's default.
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED")?;
        let enter = match writes {
            true => {
                "SELECT set_config('pvisor.tenant', $1, true) FROM pg_advisory_xact_lock(hashtextextended($1, 28790))"
            }
            false => "SELECT set_config('pvisor.tenant', $1, true)",
        };
        self.query(enter, &[Cell::text(tenant)]).map(drop)
    }

    fn query(&mut self, text: &'static str, parameters: &[Cell]) -> Result<Vec<Vec<Cell>>> {
        let typed = parameters.iter().map(|cell| match cell {
            Cell::Text(text) => (Type::TEXT, text as &(dyn ToSql + Sync)),
            Cell::Integer(number) => (Type::INT8, number as &(dyn ToSql + Sync)),
        });
        let (types, values): (Vec<_>, Vec<_>) = typed.unzip();
        if !self.statements.contains_key(text) {
            self.statements.insert(text, wait(&self.runtime, self.client.prepare_typed(text, &types))?);
        }
        wait(&self.runtime, self.client.query(&self.statements[text], &values))?.iter().map(cells).collect()
    }

    fn commit(&mut self) -> Result<()> {
        self.run("COMMIT")
    }
}
