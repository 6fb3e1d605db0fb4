//! Kills and full disks. Fail points are global, so whatever sets one runs in a process of its own.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
};

use bundle::{Bundle, EffectState, Outcome, archive::ArchiveError};
use pvisor_overlayfs::{Backend, Error, Selection, Stage};

use crate::site::{Site, Tree, changes, helper, host_until_killed, shell, tree};

const STEP: &str = "pvisor-overlayfs::step";

const BASE: &str =
    "echo a > edit; printf 'b\\0' > binary; echo g > gone; mkdir -p doomed/in to-file sealed mode; echo d > doomed/in/d
    echo t > to-file/t; echo f > to-folder; chmod 555 sealed doomed/in";
const WORK: &str = "echo b > edit; printf c >> binary; chmod u+w sealed doomed/in; rm -r gone doomed to-file to-folder; echo f > to-file
    mkdir -p to-folder new/shut; echo n > new/shut/n; ln -s edit link; echo s > sealed/s; chmod 555 sealed new/shut; chmod 700 mode";

/// What the helper process does: `ACTION FAULT STEP BUNDLE`. It exits with 9 if it never got to that step.
fn play(role: &str) -> ! {
    static STEPS: AtomicUsize = AtomicUsize::new(0);
    let [action, fault, step, bundle] = role.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
    let (step, bundle): (usize, _) = (step.parse().unwrap(), Bundle::open(bundle).unwrap());
    let at_step = |act: Box<dyn Fn() + Send + Sync>| {
        fail::cfg_callback(STEP, move || (STEPS.fetch_add(1, Ordering::Relaxed) == step).then(&act).unwrap_or(()))
    };
    let edit = bundle.path().with_file_name("workspace/edit");
    match fault {
        "kill" => at_step(Box::new(|| {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap()
        })),
        "race" => at_step(Box::new(move || std::fs::write(&edit, "mine").unwrap())),
        "error" => fail::cfg(STEP, &format!("{step}*off->1*return->off")),
        _ => fail::cfg(STEP, &format!("{step}*off->return")),
    }
    .unwrap();
    let result = Stage::open(&bundle).and_then(|stage| match action {
        "apply" => stage.apply(Selection::all()).map(drop),
        "undo" => stage.undo().map(drop),
        _ => Ok(()),
    });
    std::process::exit(match result {
        Ok(()) if fault == "race" && STEPS.load(Ordering::Relaxed) > step => 0,
        Ok(()) => 9,
        Err(Error::Untidy { .. }) => 2,
        Err(Error::Io { .. } | Error::Conflicts(_)) => 1,
        Err(other) => panic!("{other}"),
    })
}

/// The exit code, or `None` if the process was killed.
fn attempt(bundle: &Bundle, action: &str, fault: &str, step: usize) -> Option<i32> {
    let role = format!("{action} {fault} {step} {}", bundle.path().display());
    let output = helper("crashes::a_kill_at_any_step_leaves_all_or_nothing", &role).output().unwrap();
    assert!(output.status.code() != Some(101) && output.status.signal().is_none_or(|signal| signal == 9), "{output:?}");
    output.status.code()
}

struct Scene {
    site: Site,
    bundle: Bundle,
    none: Tree,
    all: Tree,
}

impl Scene {
    fn new() -> Self {
        let site = Site::new(Backend::Copy);
        site.host(BASE);
        Self { none: site.tree(), all: tree(&site.direct(WORK)), bundle: site.run(WORK), site }
    }

    /// Recovers, and checks that the tree, the review and the Effects tell one story. Returns whether it is "all".
    fn recover(&self, context: &str) -> bool {
        let (stage, tree) = (Stage::open(&self.bundle).unwrap(), self.site.tree());
        let applied = tree == self.all;
        assert!(applied || tree == self.none, "{context}: {tree:#?}");
        assert_eq!(stage.review().unwrap().is_empty(), applied, "{context}");
        let other = if applied { EffectState::Staged } else { EffectState::Applied };
        assert!(self.bundle.effects().unwrap().iter().all(|effect| effect.state != other), "{context}");
        applied
    }

    fn reset(&self, applied: bool, wanted: bool) {
        let stage = Stage::open(&self.bundle).unwrap();
        match (applied, wanted) {
            (true, false) => drop(stage.undo().unwrap()),
            (false, true) => drop(stage.apply(Selection::all()).unwrap()),
            _ => {}
        }
    }

    /// Returns how many steps there are.
    fn fail_every_step(&self, action: &str, fault: &str) -> usize {
        let start = action == "undo";
        self.reset(self.recover("at first"), start);
        let mut outcomes = Vec::new();
        for step in 0.. {
            let code = attempt(&self.bundle, action, fault, step);
            if fault == "error" && code == Some(1) {
                assert_eq!(
                    self.site.tree(),
                    *if start { &self.all } else { &self.none },
                    "a failed {action} cleans up"
                );
            }
            let applied = self.recover(&format!("{action}, {fault} at step {step}"));
            assert!(code.is_none_or(|code| (code == 1) == (applied == start)), "{action} reports truly at step {step}");
            outcomes.push(applied != start);
            self.reset(applied, start);
            // One error just after the commit is overcome, and looks like none.
            if code == Some(9) && attempt(&self.bundle, action, "kill", step).is_some() {
                break;
            }
            self.reset(self.recover("between steps"), start);
        }
        assert!(outcomes.len() > 40 && !outcomes[0] && outcomes.is_sorted(), "{outcomes:?}");
        outcomes.iter().position(|done| *done).unwrap()
    }
}

#[test]
fn a_kill_at_any_step_leaves_all_or_nothing() {
    if let Ok(role) = std::env::var("TEST_ROLE") {
        play(&role);
    }
    let scene = Scene::new();
    scene.fail_every_step("undo", "kill");
    let commit = scene.fail_every_step("apply", "kill");
    // And so does a kill at any step of the recovery that has the most to take back.
    for step in 0.. {
        scene.reset(scene.recover("before"), false);
        assert_eq!(attempt(&scene.bundle, "apply", "kill", commit - 1), None);
        let recovered = attempt(&scene.bundle, "open", "kill", step).is_some();
        assert!(!scene.recover(&format!("recovery killed at step {step}")));
        if recovered {
            return assert!(step > 10);
        }
    }
}

#[test]
fn a_disk_that_fills_at_any_step_leaves_all_or_nothing() {
    Scene::new().fail_every_step("apply", "full");
}

#[test]
fn an_error_at_any_step_is_taken_back_at_once() {
    Scene::new().fail_every_step("apply", "error");
}

#[test]
fn a_host_edit_at_any_step_of_an_apply_survives() {
    for step in 0.. {
        let site = Site::new(Backend::Copy);
        site.host("echo a > edit; echo a > before");
        let bundle = site.run("echo b > edit; echo b > before");
        match attempt(&bundle, "apply", "race", step) {
            Some(9) => return assert!(step > 10),
            Some(1) => assert_eq!(site.host("ls -A; cat before edit"), "before\nedit\na\nmine", "step {step}"),
            _ => assert_eq!(site.host("ls -A; cat before edit"), "before\nedit\nb\nmine", "step {step}"),
        }
    }
}

#[test]
fn recovery_keeps_what_the_host_wrote_after_the_kill_and_other_bundles_wait_for_it() {
    let site = Site::new(Backend::Copy);
    site.host("echo a > edit; echo a > z");
    let (bundle, other) = (site.run("echo b > edit; echo b > z"), site.stage("echo o > other"));
    for step in 0.. {
        assert_eq!(attempt(&bundle, "apply", "kill", step), None);
        if site.read("edit") == "b\n" {
            break;
        }
        Stage::open(&bundle).unwrap();
    }
    assert!(matches!(other.apply(Selection::all()), Err(Error::InterruptedApply { .. })));
    site.host("echo mine >> edit");
    let stage = Stage::open(&bundle).unwrap();
    assert_eq!(stage.recovery().map(|found| (found.completed, &found.kept[..])), Some((false, &["edit".into()][..])));
    assert_eq!(site.host("cat edit edit.before-* z"), "b\nmine\na\na\n");
    other.apply(Selection::all()).unwrap();
}

#[test]
fn recovery_needs_no_scratch_file() {
    let scene = Scene::new();
    for step in 0.. {
        assert_eq!(attempt(&scene.bundle, "apply", "kill", step), None);
        scene.site.host("find . -name '.pvisor-*' -prune -exec rm -rf {} +");
        if scene.recover(&format!("cleaned after step {step}")) {
            return assert!(step > 20);
        }
    }
}

#[test]
fn the_stage_of_a_killed_host_is_reviewed_and_applied() {
    host_until_killed(async |attempt| {
        attempt.command("sh").args(["-c", "echo early > early"]).tool_call("call_1").output().await.unwrap();
        attempt.checkpoint().await.unwrap();
        attempt.command("sh").args(["-c", "echo b > f; rm -r d; seq 300000 > large"]).output().await.unwrap();
    });
    for backend in [Backend::Overlay, Backend::Copy] {
        let site = Site::new(backend);
        site.host("echo a > f; mkdir d; echo g > d/g");
        let (base, role) = (site.tree(), format!("{backend} {}", site.top.display()));
        let mut command = helper("crashes::the_stage_of_a_killed_host_is_reviewed_and_applied", &role);
        let mut host = command.stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(host.stdout.take().unwrap()).lines().any(|line| line.unwrap() == "ready");
        assert_eq!(site.tree(), base);
        host.kill().and_then(|()| host.wait()).unwrap();
        assert!(ready);
        assert_eq!(site.tree(), base);

        let bundle = Bundle::recover(site.top.join("killed")).unwrap();
        assert_eq!(bundle.outcome(), Outcome::Interrupted);
        assert!(matches!(crate::archive::travel(&site, &bundle), Err(ArchiveError::UngatheredStage { .. })));
        shell(
            bundle.path(),
            "sed -i s/early/EARLY/ stage/contents.pack; printf '\\0\\0\\n{\"version\":1,\"half' >> stage/changes.jsonl; printf 'half a frame' >> stage/contents.pack",
        );
        let expected = ["deleted d/g", "added early", "modified f", "added large"];
        shell(&site.top, "mv workspace moved");
        Stage::open_at(&bundle, [site.top.join("moved")]).unwrap();
        shell(&site.top, "mv moved workspace");
        let stage = Stage::open(&bundle).unwrap();
        assert_eq!(changes(&stage), expected);
        assert_eq!(stage.review().unwrap().changes[1].tool_call_id.as_deref(), Some("call_1"));
        assert_eq!(changes(&Stage::open(&crate::archive::travel(&site, &bundle).unwrap()).unwrap()), expected);
        Stage::open(&bundle).unwrap().apply(Selection::all()).unwrap();
        assert_eq!(site.host("ls; cat f"), "early\nf\nlarge\nb\n");
        assert!(bundle.verify().unwrap().is_intact());
        shell(bundle.path(), "echo more >> stage/contents.pack");
        assert!(!bundle.verify().unwrap().is_intact());
    }
}
