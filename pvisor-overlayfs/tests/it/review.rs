use std::fs;

use bundle::{Connection, Dimension, Effect, EffectState, Identity, Outcome, Recorder};
use pvisor_core::driver::{Context, FsDriver, StageRequest};
use pvisor_overlayfs::{Backend, EntryKind, Error, Flag, Selection, Stage};

use crate::site::{Site, changes, shell, tree};

fn has_raw_control(text: &str) -> bool {
    text.contains(|character: char| (character.is_control() && !"\n\t".contains(character)) || character == '\u{202e}')
}

on_both_backends! {
    fn a_recreated_folder_loses_its_old_files(site) {
        site.host("mkdir d; touch d/old");
        let stage = site.stage("rm -r d; mkdir d; touch d/new");
        assert_eq!(changes(&stage), ["added d/new", "deleted d/old"]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("ls d"), "new\n");
    }

    fn renaming_a_folder_works_and_shows_as_renames(site) {
        site.host("git init -q; mkdir -p x/deep; echo one > x/f; touch x/empty; seq 50 > x/deep/g; git add .; git commit -qm base");
        let stage = site.stage("git mv x y; echo 51 >> y/deep/g");
        assert_eq!(changes(&stage), ["renamed x/deep/g -> y/deep/g", "renamed x/empty -> y/empty", "renamed x/f -> y/f"]);
        stage.apply(Selection::paths(["y"])).unwrap();
        assert_eq!(site.host("ls"), "y\n");
    }

    fn a_name_like_a_whiteout_is_an_ordinary_file(site) {
        site.host("echo kept > foo");
        let stage = site.stage("echo plain > .wh.foo; touch .wh..wh..opq");
        assert_eq!(changes(&stage), ["added .wh..wh..opq", "added .wh.foo"]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("cat foo .wh.foo"), "kept\nplain\n");
    }

    fn only_the_net_effect_is_shown(site) {
        site.host("echo a > touched; echo b > opened; echo c > restored; mkdir d; echo e > d/e");
        let bundle = site.run("touch touched; : >> opened; echo x > restored; echo c > restored; echo t > tmp; rm tmp; mv d z; mv z d");
        assert!(Stage::open(&bundle).unwrap().review().unwrap().is_empty());
        assert!(!bundle.path().join("stage").exists());
        assert!(bundle.verify().unwrap().is_intact());
    }

    fn modes_types_links_binaries_and_lines_are_described(site) {
        site.host("seq 5 > text; echo s > script; echo f > was-file; mkdir was-folder; echo i > was-folder/inner; ln -s text link");
        let stage = site.stage(
            "sed -i 's/2/two/; $a six' text; chmod +x script; rm was-file; mkdir was-file; rm -r was-folder; echo now > was-folder
             ln -sf script link; printf 'a\\0b' > binary; mkdir empty; mkfifo pipe",
        );
        let review = stage.review().unwrap();
        let expected = "9 changes, +3 -3
  added    binary            binary, 3 B
  added    empty/
  modified link              link to script
  added    pipe              fifo
  modified script            mode 644 -> 755
  modified text              +2 -1
  modified was-file/         +0 -1  file -> folder
  modified was-folder        +1 -0  folder -> file
  deleted  was-folder/inner  +0 -1
";
        assert_eq!(review.to_string(), format!("{}: {expected}", site.workspace.display()));
        assert_eq!(review.changes[6].after.as_ref().unwrap().kind, EntryKind::Folder);
        assert_eq!(review.backend, Some(site.backend));
        let json: serde_json::Value = serde_json::from_str(&review.to_json()).unwrap();
        let text = &json["changes"][5];
        assert_eq!((&text["path"], &text["kind"], &text["conflict"]), (&"text".into(), &"modified".into(), &false.into()));
    }

    fn ignored_output_is_one_line_and_hides_nothing_that_existed(site) {
        site.host("git init -q; printf 'target/\\n*.o\\n.env\\n' > .gitignore; mkdir src target; echo a > src/a; echo k > .env
                   echo t > target/tracked; git add .; git add -f target/tracked; git commit -qm base");
        let stage = site.stage(
            "mkdir target/debug; for n in 1 2 3; do echo $n > target/debug/$n; echo $n > src/$n.o; done
             echo more >> .env; echo more >> target/tracked; echo src/ >> .gitignore; echo more >> src/a",
        );
        assert_eq!(changes(&stage), ["modified .env", "modified .gitignore", "modified src/a", "modified target/tracked"]);
        let ignored: Vec<_> = stage.review().unwrap().ignored.iter().map(ToString::to_string).collect();
        assert_eq!(ignored, ["*.o: 3 added, 6 B", "target/: 3 added, 6 B"]);
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.read("target/debug/3"), "3\n");
    }

    fn an_agents_own_rules_fold_only_a_new_folder_under_its_name(site) {
        site.host("git init -q; mkdir tests; echo a > tests/a");
        let stage = site.stage("mkdir cache; for d in tests cache; do echo '*' > $d/.gitignore; echo $d > $d/new; done");
        assert_eq!(changes(&stage), ["added tests/.gitignore", "added tests/new"]);
        assert_eq!(stage.review().unwrap().ignored[0].to_string(), "cache/: 2 added, 8 B");
    }

    fn a_tracked_file_of_a_worktree_is_never_folded(site) {
        shell(&site.top, "git init -q main; cd main; mkdir dist; echo dist > .gitignore; echo a > dist/tracked; git add -f .
                          git commit -qm base; git worktree add -q ../workspace; echo b > ../workspace/dist/built");
        let stage = site.stage("echo more | tee -a dist/tracked dist/built");
        assert_eq!(changes(&stage), ["modified dist/tracked"]);
        assert_eq!(stage.review().unwrap().ignored[0].modified, 1);
    }

    fn a_deleted_hook_is_listed(site) {
        site.host("git init -q; mkdir -p .git/hooks; echo false > .git/hooks/pre-commit");
        assert_eq!(changes(&site.stage("rm .git/hooks/pre-commit")), ["deleted .git/hooks/pre-commit"]);
    }

    fn a_patch_never_takes_out_the_hosts_edit(site) {
        site.host("echo base > f; echo base > g");
        let live = site.start();
        site.host("echo mine >> f");
        live.sh("echo agent > f; echo agent > g");
        live.stage().write_patch(fs::File::create(site.top.join("patch")).unwrap()).unwrap();
        assert_eq!(site.host("git apply ../patch; cat f g; grep -c CONFLICT ../patch"), "base\nmine\nagent\n1\n");
    }

    fn what_would_run_on_the_host_is_applied_only_when_named(site) {
        site.host("git init -q; mkdir -p .git/hooks sub; ln -s /etc system");
        let stage = site.stage(
            "echo 'exit 0' > .git/hooks/pre-commit; git config core.fsmonitor ./x; echo s > suid; chmod 4755 suid
             ln -s /etc/passwd absolute; ln -s ../.. sub/up; ln -s . here; ln -s here/.. sneaky; ln -s system/passwd through
             echo 'gitdir: ../elsewhere' > sub/.git; ln -s ../suid sub/inside; ln -s \"$PWD/suid\" spelt-out",
        );
        let held = stage.apply(Selection::paths([".", "sub", "*"])).unwrap().held;
        let held: Vec<_> = held.iter().map(|held| (held.path.to_str().unwrap(), held.flag)).collect();
        assert_eq!(held, [
            (".git/config", Flag::GitConfig),
            (".git/hooks/pre-commit", Flag::GitHook),
            ("absolute", Flag::LinkOutside),
            ("sneaky", Flag::LinkOutside),
            ("sub/.git", Flag::GitConfig),
            ("sub/up", Flag::LinkOutside),
            ("suid", Flag::Setuid),
            ("through", Flag::LinkOutside),
        ]);
        assert!(held.iter().skip(1).all(|(path, _)| site.workspace.join(path).symlink_metadata().is_err()));
        assert!(!site.read(".git/config").contains("fsmonitor"));
        assert_eq!(stage.review().unwrap().changes.len(), held.len());

        stage.apply(Selection::paths([".git/hooks/pre-commit", "suid"])).unwrap();
        assert_eq!(site.host("cat .git/hooks/pre-commit; stat -c %a suid"), "exit 0\n4755\n");
        assert!(!site.read(".git/config").contains("fsmonitor"));
        stage.apply(Selection::all().include_flagged(true)).unwrap();
        assert!(stage.review().unwrap().is_empty());
    }

    fn git_apply_accepts_the_patch_and_no_view_has_a_raw_control_character(site) {
        site.host(
            "seq 40 > text; printf 'no end' > open; printf 'a\\0b' > binary; printf 'x\\0' > gone.bin; echo bye > gone; touch gone-empty
             seq 100 130 > 'old name'; echo m > mode; echo t > to-link; ln -s text to-file; printf 'a\\r\\nb\\r\\n' > dos
             echo plain > escape; mkdir folder; echo in > folder/in; echo file > to-folder; head -c 1500000 /dev/urandom > large",
        );
        let script = r#"sed -i 's/^3$/three/; s/^38$/x/' text; printf ' still' >> open; printf 'c\0d' >> binary; rm gone gone.bin gone-empty
            mv 'old name' 'new name'; echo 131 >> 'new name'; chmod +x mode; ln -sf text to-link; rm to-file; echo f > to-file
            printf 'c\r\n' >> dos; printf '\033[2Jwiped\rover \302\233 \342\200\256\n' >> escape; printf 'caf\351\n' > latin; touch empty
            echo n > "$(printf 'line\nbreak \033[31m \377 "q" \\ \302\233')"; echo s > ' spaced '; rm -r folder; echo now > folder
            rm to-folder; mkdir to-folder; echo in > to-folder/in; printf 'tail' >> large"#;
        let (expected, patched) = (site.direct(script), site.direct(":"));
        let live = site.start();
        live.call(Some("call\u{1b}[0m"), script);
        let stage = live.stage();
        let mut patch = Vec::new();
        stage.write_patch(&mut patch).unwrap();
        fs::write(site.top.join("patch"), &patch).unwrap();
        shell(&patched, "git apply ../patch");
        assert_eq!(tree(&patched), tree(&expected));

        let patch = String::from_utf8(patch).unwrap();
        assert!(patch.contains("# +\\x1b[2Jwiped\\rover \\u{9b} \\u{202e}\n"), "{patch}");
        let review = stage.review().unwrap();
        assert!(review.to_string().contains("line\\nbreak \\x1b[31m \\xff"));
        for view in [patch.replace("\r\n", "\n"), review.to_string(), review.to_json()] {
            assert!(!has_raw_control(&view), "{view}");
        }
    }

    fn each_change_names_its_tool_call(site) {
        let live = site.start();
        live.call(Some("first"), "echo 1 > one; echo 1 > both");
        live.checkpoint();
        live.call(Some("second"), "echo 2 >> both; touch one");
        live.checkpoint();
        live.call(Some("third"), "echo 3 > unclear");
        live.call(Some("fourth"), "true");
        let bundle = live.finish();
        let expected = [("both", Some("second")), ("one", Some("first")), ("unclear", None)];
        let review = Stage::open(&bundle).unwrap().review().unwrap();
        let calls = review.changes.iter().map(|change| (change.path.to_str().unwrap(), change.tool_call_id.as_deref()));
        assert_eq!(calls.collect::<Vec<_>>(), expected);
        let effects = bundle.effects().unwrap();
        let staged = effects.iter().filter(|effect| effect.state == EffectState::Staged);
        assert_eq!(staged.map(|effect| (&*effect.target, effect.tool_call_id.as_deref())).collect::<Vec<_>>(), expected);
    }

    fn a_stage_is_still_reviewed_when_its_workspace_has_moved(site) {
        site.host("echo a > f");
        let bundle = site.run("echo b > f");
        let moved = site.top.join("moved");
        fs::rename(&site.workspace, &moved).unwrap();
        let stage = Stage::open(&bundle).unwrap();
        assert_eq!(changes(&stage), ["modified f"]);
        assert!(!stage.review().unwrap().checked);
        assert!(matches!(stage.apply(Selection::all()), Err(Error::WorkspaceMissing { .. })));
        Stage::open_at(&bundle, [&moved]).unwrap().apply(Selection::all()).unwrap();
        assert_eq!(shell(&moved, "cat f"), "b\n");
    }
}

/// A Bundle that the driver made alone, with these further records.
pub(crate) fn bundle_with(site: &Site, identity: Identity, record: impl FnOnce(&Recorder)) -> bundle::Bundle {
    let recorder = Recorder::create(site.next_bundle(), identity).unwrap();
    site.runtime.block_on(async {
        let request = StageRequest::new(vec![site.workspace.clone()]);
        let staging = site.driver().prepare(Context::new(recorder.clone()), request).await.unwrap();
        record(&recorder);
        staging.finish(None).await.unwrap();
    });
    recorder.seal(Outcome::Succeeded).unwrap()
}

pub(crate) fn connection(host: &str, allowed: bool) -> Effect {
    let mut effect = Effect::new(Dimension::Network, "connect", host, EffectState::Performed);
    effect.connection = Some(Connection::new(host, Some(443), allowed, "a rule"));
    effect
}

/// A payment that ended, a mail that only began, and a tool that was denied.
pub(crate) fn with_external_actions(site: &Site) -> Stage {
    let effect = |name, key, state| Effect::new(Dimension::External, "perform", name, state).with("key", key);
    let arguments = serde_json::json!({"connection": "<b>"});
    let bundle = bundle_with(site, Identity::new(), |recorder| {
        for effect in [
            effect("pay", "a", EffectState::Unknown).with("ended", false),
            effect("mail\u{1b}", "b", EffectState::Unknown).with("ended", false),
            effect("pay", "a", EffectState::Performed).with("arguments", arguments.clone()),
            Effect::new(Dimension::External, "tool", "deploy", EffectState::Denied),
        ] {
            recorder.record(&effect).unwrap();
        }
    });
    Stage::open(&bundle).unwrap()
}

#[test]
fn external_actions_are_listed_once_each() {
    let site = Site::new(Backend::Copy);
    let review = with_external_actions(&site).review().unwrap();
    let listed = r#"external actions:
  performed  pay (a)  {"connection":"<b>"}
  unknown    mail\x1b (b)
  denied     deploy
"#;
    assert!(review.to_string().ends_with(listed), "{review}");
    let json: serde_json::Value = serde_json::from_str(&review.to_json()).unwrap();
    assert_eq!(json["external"][0]["state"], "performed");
}

#[test]
fn connections_are_listed() {
    let site = Site::new(Backend::Copy);
    let bundle = bundle_with(&site, Identity::new(), |recorder| {
        for effect in [connection("a.test", true), connection("b.test", false), connection("b.test", false)] {
            recorder.record(&effect).unwrap();
        }
    });
    let review = Stage::open(&bundle).unwrap().review().unwrap();
    assert!(review.to_string().ends_with("  denied   b.test:443 (2 times)\n  allowed  a.test:443\n"), "{review}");
    let json: serde_json::Value = serde_json::from_str(&review.to_json()).unwrap();
    let first = &json["connections"][0];
    assert_eq!((&first["host"], &first["port"], &first["allowed"]), (&"a.test".into(), &443.into(), &true.into()));
}

#[test]
fn a_destination_that_fails_is_told_from_a_stage_that_does() {
    let site = Site::new(Backend::Copy);
    let too_small = &mut [0; 8][..];
    assert!(matches!(site.stage("echo a > a").write_patch(too_small), Err(Error::Write { .. })));
}
