//! The four rules of the design, and the rules of the crate graph.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::json;

use crate::programs::{example, exits, query, run, stdout, workspace};

/// The packages that a user of `package` compiles.
fn dependencies(package: &str) -> BTreeSet<String> {
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--offline", "--edges", "normal,build", "--prefix", "none", "--package", package]);
    tree.env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION");
    let listed = stdout(tree.current_dir(env!("CARGO_MANIFEST_DIR")));
    listed.lines().skip(1).filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

#[test]
fn each_crate_uses_only_the_crates_that_it_may() {
    let (bundle, core) = (&["pvisor-bundle"][..], &["pvisor-bundle", "pvisor-core"][..]);
    let light = &["datafusion", "arrow", "rustls"][..];
    let graph = [
        ("pvisor-bundle", &[][..], &["tokio", "datafusion", "rustls", "toml"][..]),
        ("pvisor-core", bundle, &["datafusion", "arrow", "rustls", "toml"]),
        // It reads Codex's TOML settings, to flag the scripts that they start.
        ("pvisor-overlayfs", core, light),
        ("pvisor-overlaynet", core, &["datafusion", "arrow", "rustls", "toml"]),
        ("pvisor-gateway", core, &["datafusion", "arrow", "toml"]),
        ("pchronicle-core", bundle, &[]),
        ("pchronicle-formats", &["pchronicle-core", "pvisor-bundle"], light),
    ];
    for (package, ours, too_heavy) in graph {
        let used = dependencies(package);
        let found: Vec<_> =
            used.iter().filter(|name| name.starts_with("pvisor-") || name.starts_with("pchronicle-")).collect();
        assert_eq!(found, ours, "{package}");
        let governance =
            ["rusqlite", "tokio-postgres", "axum", "schemars"].iter().filter(|_| package.starts_with("pvisor-"));
        for heavy in too_heavy.iter().chain(governance) {
            assert!(!used.contains(*heavy), "{package} compiles {heavy}");
        }
    }
}

#[test]
fn finishing_review_apply_and_drop_need_no_pchronicle() {
    assert!(!dependencies("pvisor-overlayfs").iter().any(|name| name.starts_with("pchronicle")));
    let (folder, project) = workspace();
    let bundle = folder.path().join("bundle");
    exits(0, run(&project, &bundle).args(["--", "touch", "wanted", "unwanted"]));
    assert!(stdout(example("review").arg(&bundle)).contains("unwanted"));
    exits(0, example("review").arg(&bundle).args(["apply", "wanted"]));
    exits(0, example("review").arg(&bundle).arg("drop"));
    assert!(project.join("wanted").exists() && !project.join("unwanted").exists());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2, "only the project and the Bundle exist");
}

#[test]
fn capture_sends_only_canonical_events_until_the_bundle_is_ingested_on_purpose() {
    let (folder, project) = workspace();
    let (bundle, dataset) = (folder.path().join("bundle"), folder.path().join("dataset"));
    exits(0, run(&project, &bundle).arg("--capture").arg(&dataset).args(["--", "touch", "LOCAL-NAME"]));
    let kinds = query(&dataset, "SELECT kind FROM events ORDER BY seq");
    assert_eq!(kinds, ["attempt.created", "attempt.started", "attempt.finished"].map(|kind| json!({ "kind": kind })));
    assert!(!json!(query(&dataset, "SELECT * FROM events")).to_string().contains("LOCAL-NAME"));
    assert!(query(&dataset, "SELECT * FROM effects").is_empty());

    exits(0, example("ingest").arg(&dataset).arg(&bundle));
    let effects = query(&dataset, "SELECT target, state FROM effects WHERE dimension = 'file_write'");
    assert_eq!(effects, [json!({ "target": "LOCAL-NAME", "state": "staged" })]);
    assert_eq!(query(&dataset, "SELECT outcome FROM runs"), [json!({ "outcome": "succeeded" })]);
}

/// A Dataset of one ATIF file that says as little as it may.
fn sparse_dataset() -> (tempfile::TempDir, std::path::PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let (file, dataset) = (folder.path().join("run.json"), folder.path().join("dataset"));
    let steps = json!([{ "step_id": 1, "source": "agent", "message": "Hello" }]);
    let trajectory = json!({ "schema_version": "ATIF-v1.7", "agent": { "name": "a", "version": "1" }, "steps": steps });
    fs::write(&file, trajectory.to_string()).unwrap();
    exits(0, example("ingest").arg(&dataset).arg(&file));
    (folder, dataset)
}

#[test]
fn outside_sources_never_become_canonical_events() {
    let (_folder, dataset) = sparse_dataset();
    assert_eq!(query(&dataset, "SELECT message FROM steps"), [json!({ "message": "Hello" })]);
    assert!(query(&dataset, "SELECT * FROM events").is_empty());
}

#[test]
fn what_a_source_does_not_say_is_null() {
    let (_folder, dataset) = sparse_dataset();
    let runs = "SELECT run_id, outcome, reward, started_at, prompt_tokens, cached_tokens, cost_usd, evidence FROM runs";
    for sql in [runs, "SELECT timestamp, model_name, prompt_tokens, completion_tokens, cost_usd FROM steps"] {
        let row = query(&dataset, sql).pop().unwrap();
        assert!(
            row.as_object().unwrap().len() >= 5 && row.as_object().unwrap().values().all(|value| value.is_null()),
            "{row}"
        );
    }
}
