use pvisor_overlayfs::{ConflictKind::*, Error, Selection, Stage};

use crate::site::{changes, conflicts, shell};

on_both_backends! {
    fn a_fork_does_not_delete_what_the_host_moved_into_a_folder_that_its_parent_deleted(site) {
        site.host("mkdir d ../notes; echo a > d/a; echo mine > ../notes/mine");
        let parent = site.run("rm -r d");
        site.host("mv ../notes d");
        assert!(!conflicts(site.fork(&parent, None).stage().apply(Selection::all())).is_empty());
        assert_eq!(site.read("d/notes/mine"), "mine\n");
    }

    fn leaving_out_one_end_of_a_rename_leaves_out_both(site) {
        site.host("seq 20 > old");
        let stage = site.stage("mv old new; echo o > other");
        site.host("echo mine > new");
        stage.apply(Selection::all().except(["new"])).unwrap();
        assert_eq!(site.host("ls; cat new"), "new\nold\nother\nmine\n");
    }

    fn a_folder_keeps_its_files_while_the_link_in_its_place_is_held_back(site) {
        site.host("mkdir data; echo d > data/d");
        let stage = site.stage("rm -r data; ln -s /tmp/data data");
        assert_eq!(stage.apply(Selection::all()).unwrap().held.len(), 1);
        assert_eq!(site.read("data/d"), "d\n");
        stage.apply(Selection::paths(["data"])).unwrap();
        assert_eq!(site.host("readlink data"), "/tmp/data\n");
    }

    fn the_second_of_two_stages_conflicts_and_writes_nothing(site) {
        site.host("echo base > f");
        let (a, b) = (site.stage("echo a > f; echo a > only-a"), site.stage("echo b > f; echo b > only-b"));
        a.apply(Selection::all()).unwrap();
        assert_eq!(changes(&b), ["modified f", "added only-b"]);
        assert_eq!(b.review().unwrap().changes[0].conflict, Some(Modified));
        let before = site.tree();
        assert_eq!(conflicts(b.apply(Selection::all())), [("f".into(), Modified)]);
        assert_eq!(site.tree(), before);
        b.apply(Selection::paths(["only-b"])).unwrap();
    }

    fn an_edit_between_the_agents_read_and_write_is_never_lost(site) {
        site.host("echo base > f");
        let live = site.start();
        live.sh("cat f");
        site.host("echo mine > f; touch -d 2001-01-01 f");
        live.sh("echo agent > f");
        let stage = live.stage();
        assert_eq!(conflicts(stage.apply(Selection::all().merge(true))), [("f".into(), BaseLost)]);
        assert_eq!(site.read("f"), "mine\n");
    }

    fn a_fork_keeps_its_parents_baseline(site) {
        site.host("echo base > f; echo base > g");
        let parent = site.run("echo parent > f");
        site.host("echo mine > f; echo mine > g");
        let fork = site.fork(&parent, None);
        fork.sh("echo fork > g");
        assert_eq!(conflicts(fork.stage().apply(Selection::all())), [("f".into(), Modified), ("g".into(), BaseLost)]);
        assert_eq!(site.host("cat f g"), "mine\nmine\n");
    }

    fn every_kind_of_host_change_conflicts_during_the_attempt_and_after_it(site) {
        for during in [true, false] {
            site.host("rm -rf ./*; mkdir doomed parent swapped other; for f in edited chmodded deleted erased doomed/a swapped/f other/f; do echo $f > $f; done");
            let live = site.start();
            live.sh("for f in edited chmodded deleted created parent/new swapped/f; do echo agent > $f.tmp; mv $f.tmp $f; done; rm -r doomed erased");
            let person = "echo mine > edited; chmod 600 chmodded; rm deleted; echo mine > created; echo mine > erased
                echo mine > doomed/mine; rmdir parent; mv swapped aside; mv other swapped";
            during.then(|| site.host(person));
            let stage = live.stage();
            (!during).then(|| site.host(person));
            let before = site.tree();
            let found = conflicts(stage.apply(Selection::all()));
            for path in ["edited", "chmodded", "deleted", "created", "erased", "doomed", "parent", "swapped"] {
                assert!(found.iter().any(|(found, _)| found.starts_with(path)), "{path}, {during}: {found:?}");
            }
            assert_eq!(site.tree(), before);
        }
    }

    fn unrelated_host_edits_do_not_block(site) {
        site.host("mkdir d; echo a > d/agents; echo h > d/hosts; echo x > d/x");
        let live = site.start();
        live.sh("echo b > d/agents; echo n > d/new; mkdir both; echo a > both/a; echo same > same");
        site.host("echo i > d/hosts; echo m > d/mine; rm d/x; chmod 700 d; mkdir both; echo h > both/h; echo same > same");
        let stage = live.stage();
        site.host("touch d/agents; echo j > d/hosts");
        assert_eq!(changes(&stage), ["added both/a", "modified d/agents", "added d/new"]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("cat d/* both/*; stat -c %a d"), "b\nj\nm\nn\na\nh\n700\n");
    }

    fn build_output_that_both_sides_made_is_one_line_and_can_be_left_out(site) {
        site.host("echo target > .gitignore; mkdir old; echo k > old/keep; echo g > old/go");
        let build = |text| format!("mkdir target; for n in $(seq 20); do echo {text} > target/$n; done");
        let stage = site.stage(format!("echo a > source; rm -r old; {}", build("agent")));
        site.host(build("host"));
        let review = stage.review().unwrap();
        assert_eq!((review.changes.len(), review.ignored[0].conflicts, review.has_conflicts()), (3, 20, true));
        assert_eq!(conflicts(stage.apply(Selection::all())).len(), 20);
        stage.apply(Selection::all().except(["target", "*/keep"])).unwrap();
        assert_eq!(site.host("cat source target/1 old/*"), "a\nhost\nk\n");
    }

    fn merge_joins_edits_to_different_lines(site) {
        site.host("seq 20 > f; seq 20 > clash; printf 'a\\0' > binary");
        let live = site.start();
        live.sh("sed -i 's/^2$/agent/' f clash; chmod +x f; printf b >> binary");
        live.checkpoint();
        site.host("sed -i 's/^19$/mine/' f; sed -i 's/^2$/mine/' clash; printf c >> binary");
        let (stage, before) = (live.stage(), site.tree());
        let mergeable: Vec<_> = stage.review().unwrap().changes.iter().map(|change| change.mergeable).collect();
        assert_eq!(mergeable, [false, false, true]);
        assert_eq!(conflicts(stage.apply(Selection::paths(["f"]))), [("f".into(), Modified)]);
        assert_eq!(conflicts(stage.apply(Selection::all().merge(true))), [("binary".into(), Modified), ("clash".into(), Overlapping)]);
        assert_eq!(site.tree(), before);
        assert_eq!(stage.apply(Selection::paths(["f"]).merge(true)).unwrap().merged.len(), 1);
        assert_eq!(site.host("sed -n '2p; 19p' f; stat -c %a f"), "agent\nmine\n755\n");
        assert_eq!(changes(&stage), ["modified binary", "modified clash"]);
        stage.undo().unwrap();
        assert_eq!(site.tree(), before);
    }

    fn a_link_swapped_in_after_review_is_not_followed(site) {
        shell(&site.top, "mkdir outside; echo base > outside/f; echo base > outside/gone");
        site.host("mkdir d; echo base > d/f; echo base > d/gone; echo base > leaf");
        let bundle = site.run("echo agent > d/f; echo agent > d/new; rm d/gone; echo agent > leaf");
        let (stage, outside) = (Stage::open(&bundle).unwrap(), crate::site::tree(&site.top.join("outside")));
        assert!(!stage.review().unwrap().has_conflicts());
        site.host("rm -r d leaf; ln -s ../outside d; ln -s ../outside/f leaf");
        let found = conflicts(stage.apply(Selection::all().merge(true)));
        assert_eq!(found, [("d/f".into(), Deleted), ("d/new".into(), ParentGone), ("leaf".into(), Modified)]);
        stage.apply(Selection::paths(["d/gone"])).unwrap();
        shell(&site.top, "mv workspace away; ln -s outside workspace");
        assert!(matches!(stage.apply(Selection::all()), Err(Error::WorkspaceMissing { .. })));
        assert_eq!(crate::site::tree(&site.top.join("outside")), outside);
    }
}
