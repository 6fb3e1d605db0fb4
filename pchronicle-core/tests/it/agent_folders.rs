//! Ingesting the folders in which coding agents keep their state.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pchronicle_core::format::{Detection, Input, Output, ReadError, Record, Registry, SourceFormat};
use pchronicle_core::model::{Speaker, Step};
use pchronicle_core::{IngestReport, Label, Obstacle};
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::fixture::Fixture;

const SESSION: &str = "0a1b2c3d-0000-4000-8000-000000000001";
const SECRET: &str = "made-up-secret";

fn claude_log() -> Value {
    json!({"type": "user", "sessionId": SESSION, "message": {"content": "Hi"}})
}

/// The names of the files that were set aside.
fn set_aside(report: &IngestReport) -> Vec<(&str, Obstacle)> {
    report.set_aside.iter().map(|source| (source.path.rsplit('/').next().unwrap(), source.obstacle)).collect()
}

async fn assert_no_secret_is_pinned(it: &Fixture) {
    let snapshot = it.dataset.snapshot().await.unwrap();
    for source in snapshot.sources().await.unwrap() {
        let pinned = snapshot.original(source.id, Vec::new()).await.unwrap();
        assert!(!String::from_utf8_lossy(&pinned).contains(SECRET), "{}", source.path);
    }
}

/// Writes the folders of three agents, each with one session, under these names.
fn write_folders(it: &Fixture, [claude, codex, gemini]: [&str; 3]) {
    // A credential that some format would read shows that its file is not opened at all.
    let credential = json!({"messages": [{"role": "user", "content": SECRET}]}).to_string();
    let prompt = json!({"type": "message", "role": "user", "content": "Hi"});
    let header = json!({"sessionId": "g", "projectHash": "p"});
    let (project, chats) = (format!("{claude}/projects/-app"), format!("{gemini}/tmp/app"));
    for (path, text) in [
        (format!("{project}/{SESSION}.jsonl"), claude_log().to_string()),
        (format!("{project}/opened.jsonl"), String::new()),
        (format!("{project}/titled.jsonl"), json!({"type": "summary", "leafUuid": "u"}).to_string()),
        (format!("{project}/sessions-index.json"), "{}".into()),
        (format!("{project}/{SESSION}/subagents/agent-a.meta.json"), "{}".into()),
        (format!("{project}/{SESSION}/subagents/workflows/w/journal.jsonl"), "{}".into()),
        (format!("{project}/{SESSION}/tool-results/r.json"), credential.clone()),
        (format!("{claude}/.credentials.json"), credential.clone()),
        (format!("{claude}/plugins/p/tsconfig.json"), "// no JSON".into()),
        (format!("{claude}/of-a-later-version.json"), json!({"token": SECRET}).to_string()),
        (
            format!("{codex}/sessions/2026/01/31/rollout-1.jsonl"),
            json!({"type": "response_item", "payload": prompt}).to_string(),
        ),
        (format!("{codex}/auth.json"), credential.clone()),
        (format!("{codex}/history.jsonl"), json!({"session_id": "s", "ts": 1, "text": "Hi"}).to_string()),
        (format!("{codex}/config.toml"), String::new()),
        (
            format!("{chats}/chats/session-2026-01-31T15-00-1.jsonl"),
            format!("{header}\n{}", json!({"id": "m", "type": "user", "content": "Hi"})),
        ),
        (format!("{chats}/chats/session-2.jsonl"), header.to_string()),
        (format!("{chats}/logs.json"), "[]".into()),
        (format!("{gemini}/oauth_creds.json"), credential),
    ] {
        it.write(&path, text);
    }
}

#[tokio::test]
async fn a_healthy_state_folder_gives_its_sessions_and_nothing_else_whatever_its_name() {
    for names in [[".claude", ".codex", ".gemini"], ["a", "b", "c"]] {
        let it = Fixture::memory().await;
        write_folders(&it, names);
        for added in [3, 0] {
            let report = it.dataset.ingest().path(&it.inputs).strict().await.unwrap();
            assert_eq!((report.added, report.side_files.len(), report.ignored.len()), (added, 15, 0), "{report:?}");
        }
        let sources = it.rows("SELECT format, status FROM sources ORDER BY 1").await;
        assert_eq!(sources, json!([["claude-code", "ok"], ["codex", "ok"], ["gemini-cli", "ok"]]));
        assert_no_secret_is_pinned(&it).await;
        let logs = [".claude/projects/-app", ".codex/sessions", ".gemini/tmp"].map(|path| it.inputs.join(path));
        if names[0] == ".claude" {
            assert_eq!(it.dataset.ingest().paths(logs).strict().await.unwrap().unchanged, 3);
        }
    }
}

#[tokio::test]
async fn damage_in_a_state_folder_is_reported_and_a_trajectory_there_is_read() {
    let it = Fixture::memory().await;
    write_folders(&it, [".claude", ".codex", ".gemini"]);
    it.write(".claude/projects/-app/broken.jsonl", "{\"type\": ]\n");
    it.write(".codex/sessions/2026/01/31/rollout-2.jsonl", "{\"other\": 1}\n");
    it.write(".claude/exports/mine.jsonl", claude_log());
    let inside = it.write(".codex/worktrees/w/chats/mine.jsonl", claude_log());
    let report = it.ingest().await;
    assert_eq!(
        set_aside(&report),
        [("broken.jsonl", Obstacle::Malformed), ("rollout-2.jsonl", Obstacle::Unrecognized)]
    );
    assert_eq!(report.added, 4);
    assert_eq!(it.dataset.ingest().path(inside.parent().unwrap()).await.unwrap().added, 1);

    it.write(".gemini/tmp/app/chats/session-2026-01-31T15-00-1.jsonl", "");
    assert!(
        it.ingest()
            .await
            .set_aside
            .iter()
            .any(|source| source.is_stale && source.path.ends_with("session-2026-01-31T15-00-1.jsonl"))
    );
}

#[tokio::test]
async fn a_side_file_that_was_set_aside_before_loses_its_row() {
    let it = Fixture::memory().await;
    let files = [".claude/settings.json", ".claude/other.json"].map(|name| it.write(name, "{}"));
    assert_eq!(it.dataset.ingest().paths(&files).await.unwrap().set_aside.len(), 2);
    assert_eq!(set_aside(&it.ingest().await), []);
    assert_eq!(it.rows("SELECT count(*) FROM sources").await, json!([[0]]));
}

#[cfg(unix)]
#[tokio::test]
async fn settings_that_are_a_link_are_known_by_the_links_place() {
    let it = Fixture::memory().await;
    let (target, folder) = (it.write("dotfiles/claude.json", "{}"), it.inputs.join(".claude"));
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(target, folder.join("settings.json")).unwrap();
    assert_eq!(it.dataset.ingest().path(folder).strict().await.unwrap().side_files.len(), 1);
}

/// An opencode that is running: what it writes stays in the write-ahead log.
struct Opencode(Connection);

impl Opencode {
    fn start(it: &Fixture, folder: &str) -> Self {
        let path = it.write(&format!("{folder}/auth.json"), json!({"key": SECRET})).with_file_name("opencode.db");
        let connection = Connection::open(path).unwrap();
        let schema = format!(
            "PRAGMA journal_mode = wal;
            CREATE TABLE session (id PRIMARY KEY, parent_id, project_id, slug, directory, title, version, time_created, time_updated);
            CREATE TABLE message (id PRIMARY KEY, session_id, time_created, time_updated, data);
            CREATE TABLE part (id PRIMARY KEY, message_id, session_id, time_updated, data);
            CREATE TABLE credential AS SELECT '{SECRET}' AS value;"
        );
        connection.execute_batch(&schema).unwrap();
        Self(connection)
    }

    fn say(&self, session: &str, text: &str) {
        let time = 1_769_871_600_000 + self.0.total_changes() as i64;
        let (message, part) =
            (json!({"role": "user", "time": {"created": time}}), json!({"type": "text", "text": text}));
        let statements = format!(
            "INSERT OR IGNORE INTO session (id, time_created, time_updated) VALUES ('{session}', {time}, {time});
            INSERT INTO message VALUES ('msg_{time}', '{session}', {time}, {time}, '{message}');
            INSERT INTO part VALUES ('prt_{time}', 'msg_{time}', '{session}', {time}, '{part}');"
        );
        self.0.execute_batch(&statements).unwrap();
    }
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

const SAID: &str = "SELECT session_id, message FROM steps JOIN runs USING (run_key) ORDER BY 1, step_id";

#[tokio::test]
async fn a_database_in_use_is_read_by_session_and_again_where_it_grew() {
    let it = Fixture::memory().await;
    let opencode = Opencode::start(&it, "opencode");
    opencode.say("ses_a", "one");
    opencode.say("ses_b", "two");
    assert_eq!(it.dataset.ingest().path(&it.inputs).strict().await.unwrap().added, 2);
    let keys = it.rows("SELECT run_key FROM runs ORDER BY 1").await;

    opencode.say("ses_b", "three");
    opencode.0.execute_batch("BEGIN").unwrap();
    opencode.say("ses_a", "not committed");
    let report = it.ingest().await;
    assert_eq!((report.added, report.updated, report.unchanged), (0, 1, 1));
    drop(opencode);
    assert_eq!(it.ingest().await.unchanged, 2);

    fs::remove_dir_all(it.inputs.join("opencode")).unwrap();
    it.dataset.rebuild().await.unwrap();
    assert_eq!(it.rows(SAID).await, json!([["ses_a", "one"], ["ses_b", "two"], ["ses_b", "three"]]));
    assert_eq!(it.rows("SELECT run_key FROM runs ORDER BY 1").await, keys);
    assert_no_secret_is_pinned(&it).await;
}

#[tokio::test]
async fn no_file_of_a_database_is_created_or_changed() {
    let origin = Fixture::memory().await;
    let opencode = Opencode::start(&origin, "live");
    opencode.say("ses_a", "one");
    let live = contents(&origin.inputs.join("live"));
    drop(opencode);
    let closed = contents(&origin.inputs.join("live"));
    let without_index = live.clone().into_iter().filter(|(path, _)| !path.ends_with("opencode.db-shm")).collect();
    for (files, count) in [(live, 4), (without_index, 3), (closed, 2)] {
        let it = Fixture::memory().await;
        let folder = it.inputs.join("a copy? 100% #1");
        fs::create_dir(&folder).unwrap();
        files.iter().for_each(|(path, bytes)| fs::write(folder.join(path.file_name().unwrap()), bytes).unwrap());
        let before = contents(&folder);
        assert_eq!(set_aside(&it.ingest().await), []);
        assert_eq!((it.rows(SAID).await, before.len()), (json!([["ses_a", "one"]]), count));
        assert!(contents(&folder) == before, "one of {count} files has changed");
    }
}

#[tokio::test]
async fn a_damaged_database_or_row_is_reported_and_a_renamed_database_is_read() {
    let it = Fixture::memory().await;
    let opencode = Opencode::start(&it, "good");
    ["one", "two", "three"].into_iter().for_each(|text| opencode.say("ses_a", text));
    opencode.0.execute("UPDATE part SET data = '{\"type\": ]' WHERE data LIKE '%two%'", []).unwrap();
    drop(opencode);
    let backup = it.scratch.path().join("backup.sqlite");
    fs::rename(it.inputs.join("good/opencode.db"), &backup).unwrap();
    it.write("bad/opencode.db", "no database, and long enough to show it".repeat(9));
    let report = it.dataset.ingest().paths([backup, it.inputs.join("bad")]).await.unwrap();
    assert_eq!((set_aside(&report), report.partial.len()), (vec![("opencode.db", Obstacle::Unreadable)], 1));
    assert_eq!(it.rows(SAID).await, json!([["ses_a", "one"], ["ses_a", "three"]]));
}

/// Reads a log as the first release did, which took a prompt that opens with a reminder for the harness's.
struct EarlierReader;

impl SourceFormat for EarlierReader {
    fn name(&self) -> &'static str {
        "claude-code"
    }

    fn detect(&self, _: &Record<'_>) -> Detection {
        Detection::Yes
    }

    fn read(&self, _: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let mut run = out.new_run();
        run.session_id = Some(SESSION.into());
        out.steps(&run, vec![Step::new(Speaker::System, "<system-reminder>"), Step::new(Speaker::User, "Hi")]);
        out.end_run(run);
        Ok(())
    }
}

#[tokio::test]
async fn a_run_whose_task_an_earlier_reader_missed_still_loads_and_keeps_its_label() {
    let (it, mut first) = (Fixture::memory().await, claude_log());
    first["message"]["content"] = "<system-reminder>Be brief.</system-reminder>\nFix it.".into();
    let log = it.write("log.jsonl", format!("{first}\n{}\n", claude_log()));
    let earlier = it.dataset.clone().with_formats(Registry::new().with(EarlierReader));
    let stored = earlier.ingest().path(log).await.unwrap().snapshot;
    let key = stored.sql("SELECT run_key FROM runs").rows::<String>().await.unwrap().remove(0);
    stored.label([Label::new(&key, "me").accepted()]).await.unwrap();

    assert_eq!(it.dataset.snapshot().await.unwrap().trajectory(&key).await.unwrap().steps.len(), 2);
    assert_eq!(it.ingest().await.updated, 1);
    assert_eq!(it.rows("SELECT task FROM labels JOIN runs USING (run_key)").await, json!([["Fix it."]]));
}
