use std::{fs, os::unix::fs::MetadataExt, process::Command};

use bundle::{Bundle, EffectState, Fault, FaultSite};
use pvisor_core::{Run, policy::Policy};
use pvisor_overlayfs::{ConflictKind, Error, Flag, Held, Selection, Stage};

use crate::site::{changes, conflicts, tree};

fn states(bundle: &Bundle) -> Vec<(String, EffectState)> {
    let effects = bundle.effects().unwrap().into_iter();
    let files = effects.filter(|effect| effect.dimension == bundle::Dimension::FileWrite);
    files.map(|effect| (effect.target, effect.state)).collect()
}

on_both_backends! {
    fn a_selection_brings_its_parents_and_review_shows_what_is_left(site) {
        site.host("mkdir gone; echo 1 > gone/a; echo 2 > gone/b; echo f > f");
        let script = "mkdir -p new/deep; chmod 750 new; echo a > new/deep/a.rs; echo b > new/b.rs; echo c > c.rs; echo g > f; rm -r gone; echo l > '[l]'";
        let expected = tree(&site.direct(script));
        let stage = site.stage(script);
        assert_eq!(stage.apply(Selection::paths(["./new/deep/", "gone/a", "[l]"])).unwrap().paths.len(), 3);
        assert_eq!(site.host("stat -c %a new; ls new gone"), "750\ngone:\nb\n\nnew:\ndeep\n");
        assert_eq!(changes(&stage), ["added c.rs", "modified f", "deleted gone/b", "added new/b.rs"]);
        stage.apply(Selection::paths(["*.rs"])).unwrap();
        assert_eq!(changes(&stage), ["modified f", "deleted gone/b", "added new/b.rs"]);
        stage.apply(Selection::paths(["**/*.rs".into(), "gone/b".into(), site.workspace.join("f")])).unwrap();
        assert_eq!(site.tree(), expected);
    }

    fn a_selection_that_matches_nothing_writes_nothing(site) {
        let stage = site.stage("echo a > a");
        for wrong in ["typo", "../a", "/etc", "*.rs", ""] {
            assert!(matches!(stage.apply(Selection::paths(["a", wrong])), Err(Error::NoMatch { .. })), "{wrong}");
        }
        assert!(matches!(stage.apply(Selection::paths(["a", "[z"])), Err(Error::InvalidGlob { .. })));
        assert!(stage.apply(Selection::paths([""; 0])).unwrap().paths.is_empty());
        assert_eq!(site.host("ls -A"), "");
    }

    fn applying_twice_changes_nothing(site) {
        site.host("echo a > f; echo g > gone");
        let bundle = site.run("echo b > f; rm gone");
        Stage::open(&bundle).unwrap().apply(Selection::all()).unwrap();
        site.host("echo a > f; echo g > gone");
        let before = site.tree();
        for selection in [Selection::all(), Selection::paths(["f"])] {
            assert!(Stage::open(&bundle).unwrap().apply(selection).unwrap().paths.is_empty());
        }
        assert_eq!(site.tree(), before);
    }

    fn undo_takes_back_one_apply_after_another(site) {
        site.host("echo a > f; mkdir d; printf 'b\\0' > d/binary; head -c 3000000 /dev/urandom > large; ln -s f link");
        let (base, bundle) = (site.tree(), site.run("echo b > f; rm -r d link; echo small > large; mkdir n; echo n > n/n"));
        let stage = Stage::open(&bundle).unwrap();
        assert!(matches!(stage.undo(), Err(Error::NothingToUndo)));
        stage.apply(Selection::paths(["f"])).unwrap();
        let half = site.tree();
        stage.apply(Selection::all()).unwrap();
        assert!(states(&bundle).iter().all(|(_, state)| *state == EffectState::Applied));
        assert!(bundle.verify().unwrap().is_intact());
        let whole = site.tree();
        stage.undo().unwrap();
        assert_eq!(site.tree(), half);
        stage.undo().unwrap();
        assert_eq!(site.tree(), base);
        assert!(states(&bundle).iter().all(|(_, state)| *state == EffectState::Staged));
        assert!(matches!(stage.undo(), Err(Error::NothingToUndo)));
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.tree(), whole);
    }

    fn undo_refuses_to_lose_later_work(site) {
        site.host("echo a > f; echo a > g");
        let stage = site.stage("echo b > f; echo b > g; mkdir new; echo n > new/n");
        stage.apply(Selection::all()).unwrap();
        site.host("echo mine >> f; echo mine > new/mine");
        let before = site.tree();
        assert_eq!(conflicts(stage.undo()), [("f".into(), ConflictKind::Modified), ("new".into(), ConflictKind::AddedBelow)]);
        assert_eq!(site.tree(), before);
    }

    fn drop_is_final_and_frees_the_space(site) {
        let bundle = site.run("head -c 3000000 /dev/urandom > large; echo kept > kept");
        let (stage, stale) = (Stage::open(&bundle).unwrap(), Stage::open(&bundle).unwrap());
        stage.apply(Selection::paths(["kept"])).unwrap();
        stage.drop().unwrap();
        let kilobytes = crate::site::shell(bundle.path(), "du -sk . | cut -f1");
        assert!(kilobytes.trim().parse::<u64>().unwrap() < 200, "{kilobytes}");
        for stage in [stale, Stage::open(&bundle).unwrap()] {
            assert!(matches!(stage.apply(Selection::all()), Err(Error::Dropped { .. })));
            assert!(matches!(stage.undo(), Err(Error::Dropped { .. })));
            assert!(stage.review().is_ok_and(|review| review.dropped && review.is_empty()));
            stage.drop().unwrap();
        }
        assert_eq!(site.host("ls -A"), "kept\n");
        assert_eq!(states(&bundle), [("kept".into(), EffectState::Applied), ("large".into(), EffectState::Dropped)]);
        assert!(bundle.verify().unwrap().is_intact());
    }

    fn altered_contents_fail_verification_and_are_never_applied(site) {
        for (script, prefix) in [("echo genuine > f", "contents"), ("seq 400000 > f", "blob"), ("echo genuine > f", "changes")] {
            let bundle = site.run(format!("echo first > a; {script}"));
            let names = fs::read_dir(bundle.path().join("stage")).unwrap().map(|entry| entry.unwrap().file_name());
            let name = names.map(|name| name.into_string().unwrap()).find(|name| name.starts_with(prefix)).unwrap();
            let (path, item) = (bundle.path().join("stage").join(&name), FaultSite::Attachment(format!("stage/{name}")));
            let mut bytes = fs::read(&path).unwrap();
            *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
            fs::write(&path, &bytes).unwrap();
            // What lies beside the record does not outvote it.
            let (digest, size) = (bundle::Digest::of(&bytes), bytes.len() as u64);
            bundle.attach(vec![bundle::Attachment::new(format!("stage/{name}"), digest, size)]).unwrap();
            let apply = || Stage::open(&bundle).and_then(|stage| stage.apply(Selection::all()));
            assert_eq!(bundle.verify().unwrap().faults(), [Fault::Altered(item.clone())]);
            assert!(matches!(apply(), Err(Error::Damaged { .. })));
            fs::remove_file(&path).unwrap();
            assert_eq!(bundle.verify().unwrap().faults(), [Fault::Removed(item)]);
            assert!(matches!(apply(), Err(Error::Damaged { .. })));
            assert_eq!(site.host("ls -A"), "");
        }
    }

    fn closed_modes_are_staged_applied_and_undone(site) {
        site.host("mkdir sealed doomed; echo a > sealed/a; echo d > doomed/d; echo r > readonly; chmod 555 sealed doomed; chmod 444 readonly");
        let script = "chmod u+w sealed doomed; echo b > sealed/b; chmod u-w sealed; rm -r doomed; rm -f readonly; echo s > readonly
            mkdir -p shut/in; echo x > shut/in/x; seq 300000 > shut/large; echo y > shut/y; chmod 000 shut/in/x shut/large shut/in shut; chmod 750 .";
        let (base, expected) = (site.tree(), tree(&site.direct(script)));
        let mut live = site.start();
        live.sh(script);
        let checkpoint = live.checkpoint();
        live.rewind(checkpoint);
        let bundle = live.finish();
        assert_eq!(site.tree(), base);
        assert!(bundle.verify().unwrap().is_intact());
        let stage = Stage::open(&bundle).unwrap();
        stage.apply(Selection::paths(["shut/in/x"])).unwrap();
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.tree(), expected);
        stage.undo().and_then(|_| stage.undo()).unwrap();
        assert_eq!(site.tree(), base);
        assert!(Command::new("rm").arg("-r").arg(bundle.path()).status().unwrap().success());
    }

    fn a_tree_deeper_than_a_path_can_be_long_is_applied(site) {
        let descend = |make: &str| format!("for n in $(seq 60); do {make} cd -P {}; done;", "d".repeat(100));
        let stage = site.stage(format!("{} echo deep > {}", descend(&format!("mkdir {};", "d".repeat(100))), "n".repeat(255)));
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("find . -type f -execdir cat {} +"), "deep\n");
        stage.undo().unwrap();
        assert_eq!(site.host("ls -A"), "");
    }

    fn written_files_are_newer_than_the_hosts_builds_and_keep_their_order(site) {
        site.host("echo a > source");
        let stage = site.stage("echo o > object; sleep 0.02; echo b > source; touch -d 2001-01-01 unpacked; truncate -s 20M sparse");
        site.host("echo built > program");
        stage.apply(Selection::all()).unwrap();
        let found = |name: &str| site.workspace.join(name).metadata().unwrap();
        let time = |name: &str| found(name).modified().unwrap();
        assert!(time("unpacked") < time("program") && time("program") < time("object") && time("object") < time("source"));
        assert_eq!((found("sparse").len(), found("sparse").blocks()), (20 << 20, 0));
    }

    fn files_that_are_hard_links_of_each_other_stay_so(site) {
        site.host("echo o > old");
        let mut live = site.start();
        live.sh("echo a > a; mkdir d; ln a d/b; ln old also-old; echo a > twin");
        let checkpoint = live.checkpoint();
        live.rewind(checkpoint);
        assert_eq!(live.sh("echo more >> a; cat d/b"), "a\nmore\n");
        live.stage().apply(Selection::all()).unwrap();
        assert_eq!(site.host("stat -c %h a d/b twin; cat also-old"), "2\n2\n1\no\n");
    }

    fn a_protected_path_is_never_applied_even_through_its_parent(site) {
        site.host("mkdir conf; echo secret > conf/key; echo plain > conf/plain");
        // The executor guards the path. A driver that is used alone shows what would happen if that failed.
        let bundle = crate::roots::drive(&site, &["conf/key"], "mv conf moved; mkdir conf; echo forged > conf/key");
        let stage = Stage::open(&bundle).unwrap();
        assert!(matches!(stage.apply(Selection::paths(["conf/key"])), Err(Error::Protected { .. })));
        let held = stage.apply(Selection::all().include_flagged(true)).unwrap().held;
        assert!(matches!(&held[..], [Held { path, flag: Flag::Protected, .. }] if path == "conf/key"), "{held:?}");
        assert_eq!(site.read("conf/key"), "secret\n");

        let policy = Policy::new().hide(site.workspace.join("conf/key"));
        let live = site.start_run(Run::builder(site.next_bundle()).policy(policy).filesystem(site.driver()));
        live.sh("echo new > conf/new");
        assert_eq!(changes(&live.stage()), ["added conf/new"]);
    }

    fn applies_to_one_workspace_exclude_each_other(site) {
        let stages = ["a", "b", "c"].map(|text| site.stage(format!("for n in $(seq 40); do echo {text} > $n; done")));
        let results = std::thread::scope(|scope| {
            stages.each_ref().map(|stage| scope.spawn(|| stage.apply(Selection::all()))).map(|thread| thread.join().unwrap())
        });
        let (won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        assert!(lost.into_iter().all(|result| conflicts(result).len() == 40));
        assert_eq!(site.host("cat * | uniq | wc -l; ls -A | wc -l"), "1\n40\n");
    }
}
