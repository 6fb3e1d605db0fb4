use pvisor_core::{Run, policy::Policy};
use pvisor_overlayfs::{Backend, CheckpointId, OverlayFs, Selection, Stage};
use serde_json::json;

use crate::site::{Site, changes};

on_both_backends! {
    fn rewinding_goes_back_and_forth(site) {
        site.host("mkdir d; echo old > d/old; echo base > f");
        let look = "find . -type f | sort | xargs -r grep -H .";
        let mut live = site.start();
        let mut seen = vec![(live.checkpoint(), live.sh(look))];
        for script in ["echo one > f; rm -r d; mkdir d; echo new > d/new", "rm -r d f; echo file > d"] {
            live.sh(script);
            seen.push((live.checkpoint(), live.sh(look)));
        }
        for at in [0, 2, 1] {
            live.sh("echo unsaved > unsaved");
            live.rewind(seen[at].0);
            assert_eq!(live.sh(look), seen[at].1);
        }
        assert!(site.runtime.block_on(live.attempt.rewind(CheckpointId::new(99))).is_err());
        live.sh("echo after > after");
        assert_eq!(changes(&live.stage()), ["added after", "added d/new", "deleted d/old", "modified f"]);
    }

    fn a_checkpoint_that_passes_over_unchanged_folders_misses_nothing(site) {
        site.host("mkdir -p old/in; echo old > old/in/f; echo old > old/in/g");
        let look = "find . -printf '%p %y %m\\n' | sort; find . -type f -links 2 | sort; grep -r . . | sort";
        let scripts = [
            "mkdir -p a/x/deep b/x/deep c; echo a > a/x/deep/f; echo b > b/x/deep/f; rm old/in/f; echo c > c/f",
            "true",
            "echo top > top",
            "mv a t; mv b a; mv t b",
            "echo more >> a/x/deep/f; ln c/f link",
            "chmod 700 b/x; rm -r old; mkdir -p old/in; echo new > old/in/new",
            "echo again > old/beside",
            "rm b/x/deep/f",
        ];
        let mut live = site.start();
        let seen = scripts.map(|script| {
            live.sh(script);
            (live.checkpoint(), live.sh(look))
        });
        for (checkpoint, files) in seen {
            live.rewind(checkpoint);
            assert_eq!(live.sh(look), files, "checkpoint {checkpoint}");
        }
    }

    fn a_fork_starts_at_a_checkpoint_and_outlives_its_parent(site) {
        site.host("seq 20 > f");
        let live = site.start();
        live.call(Some("early"), "sed -i 's/^1$/one/' f; seq 400000 > large");
        let checkpoint = live.checkpoint();
        live.call(Some("late"), "echo late > late");
        let parent = live.finish();
        let missing = OverlayFs::fork_at(&parent, CheckpointId::new(9));
        let refusal = site.runtime.block_on(Run::fork(&parent, site.next_bundle()).unwrap().filesystem(missing).start());
        assert!(refusal.is_err_and(|refusal| refusal.to_string().contains("no checkpoint 9")));

        let fork = site.fork(&parent, Some(checkpoint));
        assert_eq!(fork.sh("ls; echo mine >> large; echo fork > fork"), "f\nlarge\n");
        let fork = fork.finish();
        assert_eq!(fork.manifest().identity.parent.as_ref().unwrap().run_id, parent.run_id());
        assert!(parent.verify().unwrap().is_intact());
        let stage = Stage::open(&fork).unwrap();
        assert!(stage.disk_usage().unwrap().shared_bytes > 2_000_000);
        std::fs::remove_dir_all(parent.path()).unwrap();
        assert_eq!(stage.disk_usage().unwrap().shared_bytes, 0);
        assert_eq!(stage.review().unwrap().changes[0].tool_call_id.as_deref(), Some("early"));
        site.host("sed -i 's/^20$/twenty/' f");
        stage.apply(Selection::all().merge(true)).unwrap();
        assert_eq!(site.host("ls; sed -n '1p; $p' f; tail -1 large"), "f\nfork\nlarge\none\ntwenty\nmine\n");
    }

    fn a_fork_of_an_applied_run_goes_on_from_there(site) {
        site.host("echo base > f; mkdir d; echo g > d/gone");
        let parent = site.run("echo parent > f; rm -r d; echo new > new");
        Stage::open(&parent).unwrap().apply(Selection::all()).unwrap();
        let fork = site.fork(&parent, None);
        fork.sh("echo fork >> f");
        let stage = fork.stage();
        assert_eq!(changes(&stage), ["modified f"]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("cat *"), "parent\nfork\nnew\n");
    }

    fn equal_contents_are_stored_once(site) {
        let live = site.start();
        live.sh("head -c 2000000 /dev/urandom > a; cp a b");
        (0..4).for_each(|_| _ = live.checkpoint());
        let stage = live.stage();
        let usage = stage.disk_usage().unwrap();
        assert_eq!((usage.logical_bytes, usage.shared_bytes), (5 * 4_000_000, 0));
        assert!((2_000_000..2_100_000).contains(&usage.allocated_bytes), "{usage:?}");
        assert!(stage.checkpoints().unwrap().iter().all(|one| (one.changes, one.bytes) == (2, 4_000_000)));
    }
}

#[test]
fn a_run_of_a_thousand_checkpoints_works() {
    let site = Site::new(Backend::Overlay);
    let mut live = site.start();
    let checkpoints: Vec<_> = (0..1000)
        .map(|number| {
            let files = live.attempt.files_for(format!("call_{number}")).unwrap();
            files.dir().unwrap().write(format!("f{}", number % 10), number.to_string()).unwrap();
            drop(files);
            live.checkpoint()
        })
        .collect();
    live.rewind(checkpoints[499]);
    assert_eq!(live.sh("cat f0 f9"), "490499");
    let bundle = live.finish();
    let stage = Stage::open(&bundle).unwrap();
    assert_eq!(stage.checkpoints().unwrap().len(), 1000);
    assert_eq!(stage.review().unwrap().changes[3].tool_call_id.as_deref(), Some("call_493"));
    assert!(stage.disk_usage().unwrap().allocated_bytes < 1 << 20);
    assert_eq!(site.fork(&bundle, Some(checkpoints[998])).sh("cat f8 f9"), "998989");
}

#[test]
fn a_parents_files_go_without_its_policy_only_if_the_fork_is_detached() {
    let site = Site::new(Backend::Copy);
    site.host("echo secret > .env");
    let policy = Policy::new().hide(site.workspace.join(".env"));
    let live = site.start_run(Run::builder(site.next_bundle()).policy(policy).filesystem(site.driver()));
    live.sh("echo parent > f");
    let checkpoint = live.checkpoint();
    let (parent, other) = (live.finish(), site.run(":"));
    let files = OverlayFs::fork_at(&parent, checkpoint);
    for stranger in [Run::builder(site.next_bundle()), Run::fork(&other, site.next_bundle()).unwrap()] {
        let refusal = site.runtime.block_on(stranger.filesystem(files.clone()).start()).unwrap_err();
        assert!(refusal.to_string().contains(&parent.manifest().attempt_id.to_string()), "{refusal}");
    }
    let fork = site.fork(&parent, None).finish();
    assert_eq!(crate::format::record(&fork, "stage.opened")["protected"], json!([{"root": 0, "path": ".env"}]));

    let detached = site.start_with(files.detached(true));
    assert_eq!(detached.sh("cat .env f; echo mine > .env"), "secret\nparent\n");
    let detached = detached.finish();
    let attempt_id = parent.manifest().attempt_id;
    let recorded = json!({"run_id": parent.run_id(), "attempt_id": attempt_id, "checkpoint": 1, "changes": 1});
    assert_eq!(crate::format::record(&detached, "stage.opened")["parent"], recorded);
    Stage::open(&detached).unwrap().apply(Selection::all().include_flagged(true)).unwrap();
    assert_eq!(site.host("cat .env f"), "secret\nparent\n");
}
