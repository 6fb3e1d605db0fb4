//! The other forms in which git keeps refs, objects and the index.

use pvisor_overlayfs::{Backend, Selection, Stage};

use crate::site::{Site, changes, conflicts};

const BASE: &str =
    "mkdir -p in out; echo a > in/a; echo b > out/b; git add .; git commit -qm base; git branch precious";
const WORK: &str = "echo more >> in/a; git commit -qam work; git branch -qD precious; git tag -am tag v1";
/// The commits are dated long ago, so their reflog entries would expire.
const GC: &str = "git -c gc.reflogExpire=never -c gc.reflogExpireUnreachable=never gc -q";
const STATE: &str = "git fsck --strict --no-dangling; git status --porcelain; git for-each-ref; git ls-files -s";

fn refs(stage: &Stage) -> Vec<(String, bool, bool)> {
    let repository = stage.review().unwrap().repositories.remove(0);
    assert!(!repository.refs_unread && repository.unread.is_empty(), "{repository}");
    repository.refs.into_iter().map(|one| (one.name, one.old.is_some(), one.new.is_some())).collect()
}

fn is_read_applied_and_undone(site: &Site, init: &str, setup: &str, then: &str) {
    site.host(format!("rm -rf .git *; git init -qb main {init}; {BASE}; {setup}"));
    let (script, before) = (format!("{WORK}; {then}"), site.host(STATE));
    let expected = crate::site::shell(&site.direct(&script), STATE);
    let stage = site.stage(&script);
    let moved = [("refs/heads/main", true, true), ("refs/heads/precious", true, false), ("refs/tags/v1", false, true)];
    assert_eq!(refs(&stage), moved.map(|(name, old, new)| (name.to_owned(), old, new)), "{init} {setup}");
    let commits = stage.review().unwrap().repositories.remove(0).commits;
    assert_eq!(commits.iter().map(|commit| &*commit.subject).collect::<Vec<_>>(), ["work"], "{init} {setup}");
    stage.apply(Selection::all()).unwrap();
    assert_eq!(site.host("git rev-parse HEAD").trim(), commits[0].id);
    assert_eq!(site.host(format!("export GIT_OPTIONAL_LOCKS=0; {STATE}")), expected);
    stage.undo().unwrap();
    assert_eq!(site.host(STATE), before);
}

on_both_backends! {
    fn every_index_and_hash_is_read_applied_and_undone(site) {
        is_read_applied_and_undone(&site, "--object-format=sha256", "git update-index --index-version 4", GC);
        is_read_applied_and_undone(&site, "", "git config core.splitIndex true; git update-index --split-index", "");
        is_read_applied_and_undone(&site, "", "git sparse-checkout set --sparse-index in", "");
    }

    fn a_binary_patch_applies_in_a_sha256_repository(site) {
        site.host("git init -q --object-format=sha256; printf 'a\\0' > old");
        let stage = site.stage("printf 'b\\0' > old; printf 'c\\0' > new");
        stage.write_patch(std::fs::File::create(site.top.join("patch")).unwrap()).unwrap();
        assert_eq!(site.host("git apply ../patch; cat old new"), "b\0c\0");
    }

    fn a_file_that_only_the_shared_index_has_is_not_folded_as_ignored(site) {
        site.host(format!("git init -q; {BASE}; echo out/ > .gitignore; git update-index --split-index"));
        assert_eq!(changes(&site.stage("echo edit >> out/b")), ["modified out/b"]);
    }

    fn a_split_index_that_was_only_refreshed_is_no_change_and_no_conflict(site) {
        site.host(format!("git init -q; {BASE}; git config core.splitIndex true; git update-index --split-index; touch -d 2001-01-01 in/a"));
        assert!(site.stage("git status").review().unwrap().is_empty());
        let stage = site.stage(WORK);
        site.host("git status");
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("git fsck --strict; git status --porcelain; git log -1 --format=%s"), "work\n");
    }
}

#[test]
#[ignore = "needs git 2.45"]
fn reftables_are_read_applied_and_undone() {
    // Enough refs and reflog entries for many blocks, with an index after each kind.
    let many = "seq 1500 | sed 's|.*|create refs/heads/many/& HEAD|' | git update-ref --stdin";
    for backend in [Backend::Overlay, Backend::Copy] {
        let site = Site::new(backend);
        is_read_applied_and_undone(&site, "--ref-format=reftable", "", "");
        is_read_applied_and_undone(&site, "--ref-format=reftable", many, "git pack-refs --all");
        is_read_applied_and_undone(&site, "--ref-format=reftable --object-format=sha256", many, GC);
    }
}

#[test]
#[ignore = "needs git 2.45"]
fn two_writers_of_one_reftable_conflict_and_a_damaged_one_is_named() {
    let site = Site::new(Backend::Copy);
    site.host(format!("git init -qb main --ref-format=reftable; {BASE}"));
    let stage = site.stage(WORK);
    site.host("git branch mine");
    let found = conflicts(stage.apply(Selection::all().merge(true)));
    assert!(found.iter().any(|(path, _)| path == ".git/reftable/tables.list"), "{found:?}");

    let review = site.stage("cd .git/reftable; echo junk > junk.ref; echo junk.ref >> tables.list").review().unwrap();
    assert!(review.repositories[0].refs_unread && review.to_string().contains("could NOT all be read"), "{review}");
}

#[test]
fn refs_in_a_form_that_is_not_known_are_said_to_be_unread() {
    let site = Site::new(Backend::Copy);
    site.host("git init -q; git config extensions.refStorage future");
    let review = site.stage("echo x > .git/future").review().unwrap().to_string();
    assert!(review.contains("could NOT all be read") && !review.contains("no ref moved"), "{review}");
}
