use std::path::Path;

use pvisor_overlayfs::{ConflictKind, Selection};

use crate::site::{Tree, changes, conflicts, shell, tree};

const BASE: &str = "git init -qb main; echo a > a; echo b > b; git add .; git commit -qm base";
const COMMIT: &str = "echo more >> a; git rm -q b; git commit -qam 'Do the work'";

/// An index holds inode numbers and times, so it is compared by its entries.
fn repository(root: &Path) -> Tree {
    let mut tree = tree(root);
    tree.insert(".git/index".into(), shell(root, "git ls-files --stage"));
    tree
}

on_both_backends! {
    fn a_commit_is_summed_up_and_applies_like_a_direct_run(site) {
        site.host(BASE);
        let (base, expected) = (repository(&site.workspace), repository(&site.direct(COMMIT)));
        let stage = site.stage(COMMIT);
        assert_eq!(repository(&site.workspace), base);
        assert_eq!(changes(&stage), ["modified a", "deleted b"]);
        let old = site.host("git rev-parse --short=7 HEAD");
        let summary = stage.review().unwrap().to_string();
        stage.apply(Selection::all()).unwrap();
        assert_eq!(repository(&site.workspace), expected);
        let (old, new) = (old.trim(), site.host("git fsck --strict; git status --porcelain; git rev-parse --short=7 HEAD"));
        let line = format!("  git      .git: 1 commit ({0} \"Do the work\"); main {old} -> {0}\n", new.trim());
        assert!(summary.ends_with(&line) && summary.lines().count() == 4, "{summary}");
        stage.undo().unwrap();
        assert_eq!(repository(&site.workspace), base);
    }

    fn a_refreshed_index_is_no_conflict(site) {
        for version in [2, 4] {
            site.host(format!("rm -rf .git; {BASE}; git update-index --index-version {version}; echo c > c; git add c"));
            let refresh = |year| {
                let before = site.tree();
                site.host(format!("touch -d {year}-01-01 c; git status"));
                assert_ne!(site.tree(), before);
            };
            let live = site.start();
            refresh(2001);
            live.sh(COMMIT);
            let stage = live.stage();
            refresh(2002);
            stage.apply(Selection::all()).unwrap();
            assert_eq!(site.host("git status --porcelain; git log -1 --format=%s; rm c"), "Do the work\n");
        }
    }

    fn a_run_that_only_looks_changes_nothing(site) {
        site.host(format!("{BASE}; touch -d 2001-01-01 a"));
        assert!(site.stage("git status; git diff; git log").review().unwrap().is_empty());
    }

    fn what_the_host_staged_or_committed_is_a_conflict(site) {
        site.host(BASE);
        let stage = site.stage(COMMIT);
        site.host("echo mine > mine; git add mine");
        assert_eq!(conflicts(stage.apply(Selection::all())), [(".git/index".into(), ConflictKind::Modified)]);
        site.host("git commit -qm mine");
        let found = conflicts(stage.apply(Selection::all().merge(true)));
        assert!(found.contains(&(".git/refs/heads/main".into(), ConflictKind::Modified)), "{found:?}");
        stage.apply(Selection::paths(["a", "b"])).unwrap();
        assert_eq!(site.host("git log -1 --format=%s; git status --porcelain"), "mine\n M a\n D b\n");
    }

    fn a_ref_is_never_applied_without_its_objects(site) {
        site.host(BASE);
        site.stage(COMMIT).apply(Selection::paths([".git/refs"])).unwrap();
        assert_eq!(site.host("git fsck --strict; git log -1 --format=%s; cat b"), "Do the work\nb\n");
    }

    fn undo_leaves_the_objects_that_a_new_branch_needs(site) {
        site.host(BASE);
        let stage = site.stage(COMMIT);
        stage.apply(Selection::all()).unwrap();
        site.host("git branch keep");
        stage.undo().unwrap();
        assert_eq!(site.host("git fsck --strict; git log -1 --format=%s main; git log -1 --format=%s keep"), "base\nDo the work\n");
    }

    fn a_host_gc_is_no_conflict_unless_the_ref_moved_too(site) {
        site.host(BASE);
        let stage = site.stage(COMMIT);
        site.host("git gc -q");
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("git fsck --strict; git log --format=%s; git gc -q"), "Do the work\nbase\n");

        let stage = site.stage("git commit -q --allow-empty -m agent");
        site.host("git commit -q --allow-empty -m mine; git gc -q");
        assert!(!conflicts(stage.apply(Selection::all())).is_empty());
    }

    fn packing_moves_no_ref(site) {
        site.host(format!("{BASE}; git branch doomed"));
        let stage = site.stage("git tag v1; git branch -qD doomed; git gc -q");
        let refs = stage.review().unwrap().repositories.remove(0).refs;
        let refs: Vec<_> = refs.iter().map(|one| (&*one.name, one.old.is_some(), one.new.is_some())).collect();
        assert_eq!(refs, [("refs/heads/doomed", true, false), ("refs/tags/v1", false, true)]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("git fsck --strict; git tag"), "v1\n");
        stage.undo().unwrap();
        assert_eq!(site.host("git fsck --strict; git for-each-ref --format='%(refname:short)'"), "doomed\nmain\n");
    }

    fn a_commit_in_a_submodule_is_summed_up(site) {
        site.host(format!("git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib; {BASE}
                           git -c protocol.file.allow=always submodule add -q \"$PWD/../lib\" deps/lib"));
        let review = site.stage("git -C deps/lib commit -q --allow-empty -m inner").review().unwrap();
        assert_eq!(review.repositories[0].commits[0].subject, "inner");
    }
}
