//! A Postgres server on a socket in a temporary folder, and what only that backend promises.

use std::{
    fs,
    net::TcpListener,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use pvisor_core::governance::{
    Cause, GovernanceError, Pulse, TripMode, TripScope,
    authority::{Authority, Completion, TokenRole},
};
use rustix::process::{Pid, Signal, getuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use super::{database::Database, found, request, tool};

const NOBODY: u32 = 65534;
const TABLES: [&str; 7] = ["audit", "approvals", "breakers", "runs", "usage", "receipts", "tokens"];

pub(super) struct Server {
    process: Child,
    folder: TempDir,
}

/// Debian keeps the server's programs off the `PATH`, and they refuse to run as root.
fn program(name: &str, folder: &Path) -> Command {
    let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = installed.map(|version| version.path().join("bin").join(name)).filter(|path| path.exists()).max();
    let mut command = Command::new(path.unwrap_or_else(|| PathBuf::from(name)));
    if getuid().is_root() {
        std::os::unix::fs::chown(folder, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder).args(["-D", "data"]).stdout(Stdio::null());
    command
}

fn cluster() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let settings = ["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-locale"];
    assert!(program("initdb", folder.path()).args(settings).status().expect("running initdb").success());
    folder
}

fn serve(folder: &Path, address: &str, port: u16) -> Child {
    let mut postgres = program("postgres", folder);
    postgres.args(["-F", "-h", address, "-p", &port.to_string(), "-k"]).arg(folder).stderr(Stdio::null());
    postgres.spawn().unwrap()
}

impl Server {
    /// Tests that run at the same time share one.
    fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Server>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap();
        running.upgrade().unwrap_or_else(|| {
            let folder = cluster();
            let server = Arc::new(Self { process: serve(folder.path(), "", 5432), folder });
            *running = Arc::downgrade(&server);
            server
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::QUIT).unwrap();
        self.process.wait().unwrap();
    }
}

async fn connect(settings: &str) -> Option<Client> {
    let (client, connection) = tokio_postgres::connect(settings, NoTls).await.ok()?;
    tokio::spawn(connection);
    Some(client)
}

impl Database {
    /// A database that an ordinary role of the same name owns.
    pub(super) async fn postgres() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (server, name) = (Server::shared(), format!("team{}", NEXT.fetch_add(1, Ordering::Relaxed)));
        let host = format!("host={}", server.folder.path().display());
        let admin = found(async || connect(&format!("{host} user=postgres")).await).await;
        admin.batch_execute(&format!("CREATE ROLE {name} LOGIN")).await.unwrap();
        admin.batch_execute(&format!("CREATE DATABASE {name} OWNER {name}")).await.unwrap();
        Self { location: format!("{host} dbname={name} user={name}"), server: Some(server), ..Self::sqlite() }
    }

    fn owner(&self) -> &str {
        self.location.rsplit('=').next().unwrap()
    }

    pub(super) async fn client(&self, user: &str) -> Client {
        connect(&format!("{} user={user}", self.location)).await.unwrap()
    }
}

#[tokio::test]
#[ignore = "needs Postgres's server programs"]
async fn row_security_holds_even_a_query_that_forgets_its_tenant() {
    let database = Database::postgres().await;
    let acme = database.open().await.tenant("acme").unwrap();
    for name in ["ask", "never"] {
        acme.decide(&request(name)).await.unwrap();
    }
    acme.pulse(&Pulse::new(bundle::RunId::generate(), bundle::AttemptId::generate())).await.unwrap();
    acme.perform(&acme.gate(), "key", tool("pay"), async || Completion::Committed(1.into())).await.unwrap();
    acme.issue_token("someone", TokenRole::Viewer).await.unwrap();
    acme.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();

    let owner = database.client(database.owner()).await;
    for (tenant, sees) in [(None, false), (Some("other"), false), (Some("acme"), true)] {
        if let Some(tenant) = tenant {
            owner.batch_execute(&format!("SET pvisor.tenant = '{tenant}'")).await.unwrap();
        }
        for table in TABLES {
            let rows = owner.query(&format!("SELECT * FROM governance_{table}"), &[]).await.unwrap();
            assert_eq!(!rows.is_empty(), sees, "{table} as {tenant:?}");
        }
    }
    for statement in ["UPDATE governance_audit SET body = ''", "DELETE FROM governance_audit"] {
        assert_eq!(owner.execute(statement, &[]).await.unwrap(), 0, "{statement}");
    }
    let planted = owner.execute("INSERT INTO governance_tokens VALUES ('other', 'hash', 'name', 0, '{}')", &[]).await;
    assert!(planted.unwrap_err().as_db_error().unwrap().message().contains("row-level security"));
}

#[tokio::test]
#[ignore = "needs Postgres's server programs"]
async fn a_role_or_a_table_that_bypasses_row_security_is_refused() {
    let database = Database::postgres().await;
    let (owner, socket) = (database.owner(), database.server.as_ref().unwrap().folder.path().display());
    Authority::connect(&format!("postgresql:///{owner}?host={socket}&user={owner}")).await.unwrap();
    let (role, table) = (format!("ALTER ROLE {owner}"), "ALTER TABLE governance_receipts");
    for (spoil, mend) in [
        (format!("{role} SUPERUSER"), format!("{role} NOSUPERUSER")),
        (format!("{role} BYPASSRLS"), format!("{role} NOBYPASSRLS")),
        (format!("{table} NO FORCE ROW LEVEL SECURITY"), format!("{table} FORCE ROW LEVEL SECURITY")),
        (format!("{table} DISABLE ROW LEVEL SECURITY"), format!("{table} ENABLE ROW LEVEL SECURITY")),
    ] {
        database.tamper(&spoil).await;
        let refusal = database.try_open().await.unwrap_err();
        assert!(matches!(refusal, GovernanceError::BypassesRowSecurity { .. }), "{spoil}: {refusal}");
        database.tamper(&mend).await;
        database.open().await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres's server programs"]
async fn a_lost_server_means_deny_and_its_return_needs_no_restart() {
    let database = Database::postgres().await;
    let (authority, owner) = (database.open().await, database.owner());
    let cut = format!("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = '{owner}'");
    database.tamper(&cut).await;
    authority.gate().check(tool("plain")).await.unwrap();
    database.tamper(&format!("ALTER ROLE {owner} NOLOGIN")).await;
    database.tamper(&cut).await;
    assert_eq!(authority.gate().check(tool("plain")).await.unwrap_err().cause(), Cause::Unreachable);
    database.tamper(&format!("ALTER ROLE {owner} LOGIN")).await;
    authority.gate().check(tool("plain")).await.unwrap();
    assert_eq!(authority.verify(None).await.unwrap().head.seq, 2);
}

#[tokio::test]
#[ignore = "needs Postgres's server programs"]
async fn a_backup_by_the_manuals_method_restores_every_tenant_and_its_row_security() {
    let (original, restored) = (Database::postgres().await, Database::postgres().await);
    let mut heads = Vec::new();
    for tenant in ["acme", "globex"] {
        let authority = original.open().await.tenant(tenant).unwrap();
        for name in ["ask", "never"] {
            authority.decide(&request(name)).await.unwrap();
        }
        authority.issue_token("someone", TokenRole::Viewer).await.unwrap();
        authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
        heads.push((tenant, authority.verify(None).await.unwrap().head));
    }
    let file = original.folder.path().join("governance.dump");
    let dump = |user: &str| {
        let source = format!("{} user={user}", original.location);
        Command::new("pg_dump").args(["--format=custom", "--dbname", &source, "--file"]).arg(&file).output().unwrap()
    };
    assert!(String::from_utf8_lossy(&dump(original.owner()).stderr).contains("row-level security"));
    let backup = format!("{}_backup", original.owner());
    original.tamper(&format!("CREATE ROLE {backup} LOGIN BYPASSRLS IN ROLE pg_read_all_data")).await;
    assert!(dump(&backup).status.success());
    let mut restore = Command::new("pg_restore");
    restore.args(["--no-owner", "--single-transaction", "--dbname", &restored.location]).arg(&file);
    assert!(restore.status().unwrap().success());

    for table in TABLES.map(|table| format!("governance_{table}")) {
        assert_eq!(restored.rows(&table).await, original.rows(&table).await, "{table}");
    }
    for (tenant, head) in heads {
        let authority = restored.open().await.tenant(tenant).unwrap();
        assert_eq!(authority.verify(None).await.unwrap().head, head);
        assert_ne!(authority.decide(&request("plain")).await.unwrap().answer, pvisor_core::governance::Answer::Allow);
    }
}

type Issuer = rcgen::CertifiedIssuer<'static, rcgen::KeyPair>;

fn issuer(name: &str) -> Issuer {
    let mut parameters = rcgen::CertificateParams::default();
    parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
    Issuer::self_signed(parameters, rcgen::KeyPair::generate().unwrap()).unwrap()
}

/// A server on loopback that is `db.test` by this issuer, and lets `team` in over TLS only. Also its port and its superuser.
async fn with_tls(issuer: &Issuer) -> (Server, u16, Client) {
    let (folder, key) = (cluster(), rcgen::KeyPair::generate().unwrap());
    let names = rcgen::CertificateParams::new(["db.test".to_owned(), "127.0.0.1".to_owned()]).unwrap();
    for (name, text) in [
        ("server.crt", names.signed_by(&key, issuer).unwrap().pem()),
        ("server.key", key.serialize_pem()),
        ("postgresql.auto.conf", "ssl = on\n".to_owned()),
        ("pg_hba.conf", "local all all trust\nhostssl all team 127.0.0.1/32 scram-sha-256\n".to_owned()),
    ] {
        let path = folder.path().join("data").join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(path, Some(folder.path().metadata().unwrap().uid()), None).unwrap();
    }
    let start = || {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        (serve(folder.path(), "127.0.0.1", port), port)
    };
    let (mut process, mut port) = start();
    let admin = found(async || {
        // Another test may have taken the port.
        if process.try_wait().unwrap().is_some() {
            (process, port) = start();
        }
        connect(&format!("host={} port={port} user=postgres", folder.path().display())).await
    })
    .await;
    let server = Server { process, folder };
    admin.batch_execute("CREATE ROLE team LOGIN PASSWORD 'sesame'").await.unwrap();
    admin.batch_execute("CREATE DATABASE team OWNER team").await.unwrap();
    (server, port, admin)
}

#[tokio::test]
#[ignore = "needs Postgres's server programs"]
async fn tls_verifies_the_server_and_never_falls_back() {
    let (ours, folder) = (issuer("ours"), tempfile::tempdir().unwrap());
    let (_server, port, admin) = with_tls(&ours).await;
    let [root, stranger, notes] =
        [("our root.pem", ours.pem()), ("other.pem", issuer("other").pem()), ("notes", "x".into())].map(
            |(name, text)| {
                fs::write(folder.path().join(name), text).unwrap();
                folder.path().join(name).display().to_string()
            },
        );
    let list = |rest: &str| format!("hostaddr=127.0.0.1 port={port} user=team password=sesame {rest}");
    let trusting = list(&format!("host=db.test sslrootcert='{root}'"));
    let encoded = root.replace(' ', "%20");
    let url = format!(
        "postgres://team:sesame@127.0.0.1:{port}/team?sslmode=verify-full&sslrootcert={encoded}&channel_binding=require"
    );
    for location in [&trusting, &url, &list(&format!("sslrootcert='{root}'"))] {
        Authority::connect(location).await.unwrap().gate().check(tool("plain")).await.unwrap();
    }
    for (rest, cause) in [
        ("host=db.test".to_owned(), "UnknownIssuer"),
        ("sslmode=require".to_owned(), "UnknownIssuer"),
        (format!("host=db.test sslrootcert={stranger}"), "UnknownIssuer"),
        (format!("host=another.test sslmode=verify-ca sslrootcert='{root}'"), "not valid for name"),
        ("host=db.test sslmode=disable".to_owned(), "no pg_hba.conf entry"),
        (format!("sslrootcert={notes}"), "holds no certificate"),
        (format!("sslrootcert={notes}.absent"), "notes.absent"),
        (format!("sslmode=disable sslrootcert='{root}'"), "sslmode=disable"),
    ] {
        let refusal = Authority::connect(&list(&rest)).await.unwrap_err().to_string();
        assert!(refusal.contains(cause) && !refusal.contains("sesame"), "{rest}: {refusal}");
    }
    admin.batch_execute("ALTER SYSTEM SET ssl = off").await.unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    let refusal = found(async || Authority::connect(&trusting).await.err()).await;
    assert!(refusal.to_string().contains("does not support TLS"), "{refusal}");
}
