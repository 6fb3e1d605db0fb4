//! Inputs that are cheap to make, and on which work out of proportion would never end.

use std::os::unix::fs::MetadataExt;

use pvisor_overlayfs::{Selection, Stage};

use crate::{archive::travel, site::changes};

fn poke(file: &str, text: &str, at: u64) -> String {
    format!("printf {text} | dd of={file} bs=1 seek={at} conv=notrunc 2>/dev/null\n")
}

fn peek(file: &str, at: u64) -> String {
    format!("dd if={file} bs=1 skip={at} count=4 2>/dev/null\n")
}

on_both_backends! {
    fn the_holes_of_a_sparse_file_are_never_read_or_filled(site) {
        const SIZE: u64 = 1 << 40;
        site.host(format!("truncate -s {SIZE} old gone\n{}", poke("old", "host", 4094)));
        let mut live = site.start();
        live.sh(poke("new", "last", SIZE - 1) + &poke("old", "more", SIZE / 2) + "rm gone");
        let checkpoint = live.checkpoint();
        live.sh("rm new old");
        live.rewind(checkpoint);
        let parent = live.finish();
        let bundle = site.fork(&parent, None).finish();
        assert!(bundle.verify().unwrap().is_intact());
        let stage = Stage::open_at(&travel(&site, &bundle).unwrap(), [&site.workspace]).unwrap();
        assert_eq!(changes(&stage), ["deleted gone", "added new", "modified old"]);
        let mut patch = Vec::new();
        stage.write_patch(&mut patch).unwrap();
        assert_eq!(String::from_utf8(patch).unwrap().matches("sparse file").count(), 3);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host(peek("new", SIZE - 1) + &peek("old", 4094) + &peek("old", SIZE / 2)), "lasthostmore");
        let found = |name| site.workspace.join(name).metadata().unwrap();
        assert_eq!([found("new").len(), found("old").len()], [SIZE + 3, SIZE]);
        assert!(found("new").blocks() < 100);
        stage.undo().unwrap();
        assert_eq!(site.host(peek("old", 4094) + &peek("old", SIZE / 2) + "ls"), "host\0\0\0\0gone\nold\n");
        assert_eq!(found("gone").len(), SIZE);
        stage.drop().unwrap();
    }

    fn filling_the_holes_of_a_file_is_no_change(site) {
        site.host(format!("truncate -s 65M image\n{}", poke("image", "data", 70_000)));
        assert!(site.stage("cp --sparse=never image full; mv full image").review().unwrap().is_empty());
    }

    fn a_deep_tree_is_applied_undone_and_deleted(site) {
        let deep = "d/".repeat(600);
        site.host("git init -q; echo '*.o' > .gitignore");
        let stage = site.stage(format!("mkdir -p {deep}; echo x > {deep}f; echo y > d/d/side"));
        assert_eq!(changes(&stage), [format!("added {deep}f"), "added d/d/side".to_owned()]);
        stage.apply(Selection::paths(["**/f"])).unwrap();
        assert_eq!(site.read(&format!("{deep}f")), "x\n");
        let removal = site.stage("rm -r d");
        removal.apply(Selection::all()).unwrap();
        assert_eq!(site.host("ls"), "");
        removal.undo().unwrap();
        stage.undo().unwrap();
        assert_eq!(site.host("ls"), "");
    }
}
