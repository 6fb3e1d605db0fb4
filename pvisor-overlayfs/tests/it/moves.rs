//! The old place of a moved file stays for as long as its new place is not written.

use pvisor_overlayfs::{Applied, Flag, Selection, Stage};

use crate::site::{conflicts, tree};

const FILES: &str =
    "mkdir -p docs/deep; seq 100 > docs/rules.md; seq 200 300 > docs/deep/more.md; printf '\\0a' > docs/logo
                     seq 400 500 > notes.md";

fn waiting(applied: &Applied) -> Vec<&str> {
    applied.held.iter().filter(|held| held.flag == Flag::Moved).map(|held| held.path.to_str().unwrap()).collect()
}

on_both_backends! {
    fn a_move_to_a_flagged_path_is_held_and_applied_whole(site) {
        site.host(format!("{FILES}; mkdir .claude; echo old > .claude/old.md"));
        let before = site.tree();
        for (script, old) in [
            ("mkdir -p .claude/commands; mv docs/rules.md .claude/commands/", "docs/rules.md"),
            ("mv docs/rules.md .claude/r.md; seq 1000 2000 >> .claude/r.md", "docs/rules.md"),
            ("mv docs/logo .claude; printf b >> .claude/logo", "docs/logo"),
            ("mv docs .claude; echo new > .claude/docs/rules.md", "docs/deep/more.md docs/logo docs/rules.md"),
            ("mv docs .claude; ln -s .claude/docs docs", "docs docs/deep/more.md docs/logo docs/rules.md"),
            ("mv notes.md .claude/old.md", "notes.md"),
            ("mv notes.md .claude; ln -s .claude/notes.md .", "notes.md"),
            ("mv notes.md .claude; mv docs/rules.md notes.md", "docs/rules.md notes.md"),
        ] {
            let (stage, expected) = (site.stage(script), tree(&site.direct(script)));
            let applied = stage.apply(Selection::all()).unwrap();
            assert_eq!((waiting(&applied).join(" "), site.tree()), (old.to_owned(), before.clone()), "{script}");
            stage.apply(Selection::all().include_flagged(true)).unwrap();
            assert_eq!(site.tree(), expected, "{script}");
            stage.undo().unwrap();
        }
    }

    fn only_the_name_of_the_flagged_end_applies_a_move(site) {
        site.host(FILES);
        let stage = site.stage("mkdir .claude; mv docs/rules.md .claude; rm notes.md");
        let mut patch = Vec::new();
        stage.write_patch(&mut patch).unwrap();
        assert!(!String::from_utf8(patch).unwrap().contains("diff --git a/docs/rules.md"));
        assert_eq!(waiting(&stage.apply(Selection::paths(["docs/rules.md"])).unwrap()), ["docs/rules.md"]);
        assert_eq!(stage.apply(Selection::all()).unwrap().paths, ["notes.md"].map(std::path::PathBuf::from));
        stage.apply(Selection::paths([".claude/rules.md"])).unwrap();
        site.host("seq 100 | cmp - .claude/rules.md; test ! -e docs/rules.md");
    }

    fn a_move_to_a_protected_path_is_never_applied(site) {
        site.host(FILES);
        let before = site.tree();
        let stage = Stage::open(&crate::roots::drive(&site, &["key"], "mv notes.md key")).unwrap();
        assert_eq!(waiting(&stage.apply(Selection::all().include_flagged(true)).unwrap()), ["notes.md"]);
        assert_eq!(site.tree(), before);
    }

    fn a_move_whose_new_end_is_left_out_keeps_its_old_end(site) {
        site.host(format!("{FILES}; git init -q; echo out > .gitignore"));
        let stage = site.stage("mv docs/rules.md notes.md; mkdir out; mv docs/logo out; printf b >> out/logo; echo x > new");
        site.host("echo mine >> notes.md");
        assert_eq!(conflicts(stage.apply(Selection::all())).len(), 1);
        let applied = stage.apply(Selection::all().except(["notes.md", "out"])).unwrap();
        assert_eq!(waiting(&applied), ["docs/logo", "docs/rules.md"]);
        stage.drop().unwrap();
        site.host("seq 100 | cmp - docs/rules.md; test -e docs/logo; test -e new");
    }
}
