//! What is stored and what `to_json` prints, held against docs/stage-format.md and docs/staging.md.

use std::{fs, path::Path};

use bundle::{Bundle, Digest, Identity, Outcome, Recorder};
use pvisor_overlayfs::{Backend, Error, Selection, Stage};
use serde_json::{Value, json};

use crate::{
    archive::with_log,
    review::{bundle_with, connection},
    site::{Site, shell},
};

#[track_caller]
fn assert_keys(object: &Value, expected: &str) {
    let mut found: Vec<_> = object.as_object().unwrap().keys().collect();
    let mut expected: Vec<_> = expected.split(' ').collect();
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub(crate) fn record(bundle: &Bundle, kind: &str) -> Value {
    let event = bundle.events().unwrap().map(Result::unwrap).find(|event| event.kind == kind).unwrap();
    serde_json::from_str(event.payload.get()).unwrap()
}

#[test]
fn the_stored_fields_are_the_specified_ones() {
    let site = Site::new(Backend::Copy);
    site.host("echo a > f");
    let bundle = site.run("echo b > f");
    assert_keys(&record(&bundle, "stage.opened"), "version roots protected since parent");
    assert_eq!(record(&bundle, "stage.opened")["roots"], json!([{"path": site.workspace, "git": false}]));
    let choices = json!([{"backend": "copy", "reason": "the host asked for a copy"}]);
    assert_eq!(record(&bundle, "stage.layers"), json!({"generation": 0, "choices": choices}));
    assert_eq!(record(&bundle, "stage.sealed"), json!({}));

    let line = read(bundle.path().join("stage/changes.jsonl"));
    assert_keys(&line, "version occasion tool_call_id bases staged reverted");
    assert_eq!(line["staged"][0][0], json!({"root": 0, "path": "f"}));
    assert_keys(&line["staged"][0][1]["node"]["file"], "blob mode mtime");
    assert_eq!(line["staged"][0][1]["node"]["file"]["blob"], json!({"digest": Digest::of(b"b\n"), "size": 2}));
    assert_keys(&line["bases"][1][1]["known"]["stamp"], "inode size mtime ctime");
    let pack = format!("{{\"version\":1}}\n{} 2\na\n{} 2\nb\n", Digest::of(b"a\n"), Digest::of(b"b\n"));
    assert_eq!(fs::read_to_string(bundle.path().join("stage/contents.pack")).unwrap(), pack);

    Stage::open(&bundle).unwrap().apply(Selection::all()).unwrap();
    let batch = read(bundle.path().join("state/staging/applied-1.json"));
    assert_keys(&batch, "version id planned_at undoes roots moves modes");
    assert_keys(&batch["moves"][0], "key from to owner");
}

#[test]
fn the_keys_of_the_reviews_json_are_the_specified_ones() {
    let site = Site::new(Backend::Copy);
    let json = |bundle| serde_json::from_str::<Value>(&Stage::open(&bundle).unwrap().review().unwrap().to_json());
    site.host("git init -q; echo out > .gitignore");
    let review = json(site.run("echo a > f; mkdir out; echo o > out/o; git add f; git commit -qm f")).unwrap();
    assert_keys(
        &review,
        "version workspace outcome stop backend backend_reason checked dropped changes repositories ignored \
         connections external",
    );
    let change = json!({
        "path": "f", "kind": "added", "from": null, "conflict": false, "conflict_kind": null, "mergeable": false,
        "flag": null, "before": null, "after": {"kind": "file", "mode": 0o644, "bytes": 2, "target": null},
        "binary": false, "lines": {"added": 1, "removed": 0}, "tool_call_id": null, "turn": null,
    });
    assert_eq!((&review["version"], &review["changes"]), (&json!(1), &json!([change])));
    assert_keys(&review["repositories"][0], "path commits committed unread refs refs_unread index files deleted");
    assert_keys(&review["repositories"][0]["commits"][0], "id subject");
    assert_keys(&review["repositories"][0]["refs"][0], "name old new");
    assert_keys(&review["ignored"][0], "name added modified deleted conflicts bytes");

    let connect = |recorder: &Recorder| _ = recorder.record(&connection("a.test", true)).unwrap();
    let review = json(bundle_with(&site, Identity::new(), connect)).unwrap();
    assert_keys(&review["connections"][0], "host port allowed rule bytes_sent bytes_received duration_ms count");
}

#[test]
fn a_newer_stage_and_a_bundle_without_one_are_refused() {
    #[derive(serde::Serialize)]
    struct Newer {
        version: u64,
    }
    impl bundle::Record for Newer {
        const KIND: &'static str = "stage.opened";
    }
    let site = Site::new(Backend::Copy);
    let open = |newer: Option<Newer>| {
        let recorder = Recorder::create(site.next_bundle(), Identity::new()).unwrap();
        newer.inspect(|newer| _ = recorder.record(newer).unwrap());
        Stage::open(&recorder.seal(Outcome::Succeeded).unwrap()).unwrap_err()
    };
    assert!(matches!(open(Some(Newer { version: 3 })), Error::NewerVersion { found: 3, supported: 2, .. }));
    assert!(matches!(open(None), Error::NoStage { .. }));
}

#[test]
fn a_newer_log_pack_or_batch_is_refused() {
    let site = Site::new(Backend::Copy);
    assert!(matches!(Stage::open(&with_log(&site, json!({"version": 3}))), Err(Error::NewerVersion { found: 3, .. })));
    for file in ["stage/contents.pack", "state/staging/contents.pack", "state/staging/applied-1.json"] {
        site.host("printf 'a\\0' > binary");
        let bundle = site.run("echo b > binary");
        Stage::open(&bundle).unwrap().apply(Selection::all()).unwrap();
        shell(bundle.path(), format!("sed -i '1s/\"version\":1/\"version\":3/' {file}"));
        let undone = Stage::open(&bundle).and_then(|stage| stage.undo());
        assert!(matches!(undone, Err(Error::NewerVersion { found: 3, .. })), "{file}: {undone:?}");
    }
}

#[test]
fn a_pack_that_a_crash_cut_short_in_its_first_line_is_begun_again() {
    let site = Site::new(Backend::Copy);
    site.host("printf 'a\\0' > binary");
    let bundle = site.run("echo b > binary");
    shell(bundle.path(), "mkdir -p state/staging; printf '{\"version\":1}' > state/staging/contents.pack");
    let stage = Stage::open(&bundle).unwrap();
    stage.apply(Selection::all()).and_then(|_| stage.undo()).unwrap();
    assert_eq!(site.read("binary"), "a\0");
}

#[test]
fn undo_goes_by_the_order_of_the_applies_even_if_the_clock_went_back() {
    let site = Site::new(Backend::Copy);
    let bundle = site.run("echo 1 > first; echo 2 > second");
    let stage = Stage::open(&bundle).unwrap();
    stage.apply(Selection::paths(["first"])).unwrap();
    let file = bundle.path().join("state/staging/applied-1.json");
    let mut batch = read(&file);
    batch["planned_at"] = i64::MAX.into();
    fs::write(file, batch.to_string()).unwrap();
    stage.apply(Selection::all()).and_then(|_| stage.undo()).unwrap();
    assert_eq!(site.host("ls -A"), "first\n");
}

#[test]
fn contents_of_an_absurd_size_are_damage() {
    let site = Site::new(Backend::Copy);
    let (key, digest) = (json!({"root": 0, "path": "f"}), Digest::of(b"x"));
    let node = json!({"file": {"blob": {"digest": digest, "size": u64::MAX}, "mode": 0o644, "mtime": 0}});
    let (bases, staged) = (json!([[key, "absent"]]), json!([[key, {"node": node}]]));
    let bundle =
        with_log(&site, json!({"version": 1, "occasion": "end", "bases": bases, "staged": staged, "reverted": []}));
    fs::write(bundle.path().join(format!("stage/blob-{digest}")), "x").unwrap();
    assert!(matches!(Stage::open(&bundle).unwrap().apply(Selection::all()), Err(Error::Damaged { .. })));
    assert_eq!(site.host("ls -A"), "");
}
