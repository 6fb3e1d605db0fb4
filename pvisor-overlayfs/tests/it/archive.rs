use std::io::Cursor;

use bundle::{
    Attachment, Bundle, BundleCodec, Digest, Identity,
    archive::{ArchiveError, TarZstd},
    conformance,
};
use pvisor_overlayfs::{Backend, ConflictKind, Error, Selection, Stage};
use serde_json::json;

use crate::site::{Site, changes, conflicts, shell, tree};

pub(crate) fn travel(site: &Site, bundle: &Bundle) -> Result<Bundle, ArchiveError> {
    let mut archive = Vec::new();
    TarZstd::new().export(bundle, &mut archive)?;
    TarZstd::new().import(Cursor::new(archive), site.next_bundle(), 1 << 30)
}

on_both_backends! {
    fn an_archive_is_applied_to_another_checkout_by_digest(site) {
        site.host("seq 20 > f; printf 'a\\0' > binary; echo g > gone");
        let script = "sed -i 's/^1$/one/' f; printf b >> binary; rm gone; seq 300000 > large";
        let (expected, clean, edited) = (tree(&site.direct(script)), site.direct(":"), site.direct("echo 21 >> f"));
        let bundle = site.run(script);
        Stage::open(&bundle).unwrap().apply(Selection::paths(["gone"])).unwrap();
        let (imported, before) = (travel(&site, &bundle).unwrap(), site.tree());

        let unnamed = Stage::open(&imported).unwrap();
        assert_eq!(changes(&unnamed), ["modified binary", "modified f", "deleted gone", "added large"]);
        assert!(matches!(unnamed.apply(Selection::all()), Err(Error::WorkspaceUnnamed { .. })));
        assert_eq!(site.tree(), before);

        Stage::open_at(&imported, [&clean]).unwrap().apply(Selection::all()).unwrap();
        assert_eq!(tree(&clean), expected);
        let stage = Stage::open_at(&imported, [&edited]).unwrap();
        assert_eq!(conflicts(stage.apply(Selection::all())), [("f".into(), ConflictKind::Modified)]);
        stage.apply(Selection::all().merge(true)).unwrap();
        assert_eq!(shell(&edited, "sed -n '1p; $p' f"), "one\n21\n");
    }

    fn a_checkout_with_another_umask_keeps_its_modes(site) {
        site.host("mkdir d; echo a > d/a; echo f > f");
        let other = site.direct("chmod -R g+w .");
        let imported = travel(&site, &site.run("rm -r d; echo more >> f")).unwrap();
        Stage::open_at(&imported, [&other]).unwrap().apply(Selection::all()).unwrap();
        assert_eq!(shell(&other, "stat -c '%n %a %s' *"), "f 664 7\n");
    }

    fn a_commit_is_applied_to_another_clone(site) {
        site.host("git init -qb main; echo a > a; git add a; git commit -qm base; git clone -q . ../clone");
        let imported = travel(&site, &site.run("echo b > a; git commit -qam work")).unwrap();
        let clone = site.top.join("clone");
        Stage::open_at(&imported, [&clone]).unwrap().apply(Selection::all()).unwrap();
        assert_eq!(shell(&clone, "git fsck --strict; git status --porcelain; git log --format=%s"), "work\nbase\n");
        assert!(shell(&clone, "git reflog --format=%gs").starts_with("commit: work\nclone: "));
    }
}

#[test]
fn the_standard_codec_conforms() {
    conformance::bundle_codec(&TarZstd::new(), tempfile::tempdir().unwrap().path());
}

#[test]
fn no_flipped_bit_gets_a_different_bundle_in() {
    let site = Site::new(Backend::Copy);
    let (bundle, mut archive) = (site.run("echo a > a"), Vec::new());
    TarZstd::new().export(&bundle, &mut archive).unwrap();
    for at in (0..archive.len()).step_by(7) {
        let (mut damaged, folder) = (archive.clone(), site.next_bundle());
        damaged[at] ^= 0x10;
        match TarZstd::new().import(Cursor::new(damaged), &folder, 1 << 20) {
            Ok(imported) => assert_eq!(tree(&imported.path().join("stage")).len(), 3, "byte {at}"),
            Err(_) => assert!(!folder.exists()),
        }
    }
}

#[test]
fn a_dropped_stage_stays_dropped_and_an_altered_one_does_not_leave() {
    let site = Site::new(Backend::Copy);
    let bundle = site.run("echo a > a");
    shell(bundle.path(), "echo more >> stage/contents.pack");
    assert!(matches!(travel(&site, &bundle), Err(ArchiveError::NotIntact(_))));
    Stage::open(&bundle).unwrap().drop().unwrap();
    assert!(Stage::open(&travel(&site, &bundle).unwrap()).unwrap().review().unwrap().dropped);
}

/// A Bundle whose seal is sound, and whose log is whatever its maker liked.
pub(crate) fn with_log(site: &Site, line: serde_json::Value) -> Bundle {
    let log = format!("{line}\n");
    let bundle = crate::review::bundle_with(site, Identity::new(), |recorder| {
        recorder.record(&Attachment::new("stage/changes.jsonl", Digest::of(log.as_bytes()), log.len() as u64)).unwrap();
    });
    bundle.dir().create_dir("stage").and_then(|()| bundle.dir().write("stage/changes.jsonl", log)).unwrap();
    bundle
}

fn forged(site: &Site, staged: serde_json::Value) -> Result<Stage, Error> {
    let bases: Vec<_> = staged.as_array().unwrap().iter().map(|pair| json!([pair[0], "absent"])).collect();
    let line = json!({"version": 1, "occasion": "end", "bases": bases, "staged": staged, "reverted": []});
    Stage::open_at(&travel(site, &with_log(site, line)).unwrap(), [&site.workspace])
}

#[test]
fn a_stage_that_names_something_outside_its_root_writes_nothing() {
    let site = Site::new(Backend::Copy);
    let fifo = |root: usize, path: &str| json!([{"root": root, "path": path}, {"node": {"fifo": {"mode": 0o644}}}]);
    for change in [fifo(0, "../outside"), fifo(0, "/outside"), fifo(0, ""), fifo(1, "f")] {
        assert!(matches!(forged(&site, json!([change])), Err(Error::Damaged { .. })));
    }
    let link = json!([{"root": 0, "path": "up"}, {"node": {"link": {"target": ".."}}}]);
    let stage = forged(&site, json!([link, fifo(0, "up/outside")])).unwrap();
    assert_eq!(
        conflicts(stage.apply(Selection::all().include_flagged(true))),
        [("up/outside".into(), ConflictKind::ParentGone)]
    );
    assert_eq!(site.host("ls -A; test ! -e ../outside"), "");
    forged(&site, json!([fifo(0, "inside")])).unwrap().apply(Selection::all()).unwrap();
    assert_eq!(site.host("ls -A"), "inside\n");
}
