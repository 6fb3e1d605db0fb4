//! Checks that a driver, an executor or a governor keeps its contract. Call them from your own tests.
//!
//! Each panics with a description of the first breach. All but [`governor`] start real boundaries in the system's
//! temporary folder, and run `sh` in them.

use std::{
    fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    time::Duration,
};

use bundle::{Bundle, Dimension, EffectState, Level, Outcome};
use tempfile::TempDir;

pub use crate::governance::conformance::{Operator, governor};
use crate::{
    Attempt, Error, Run,
    driver::{FsDriver, ModelDriver, NetDriver, ServiceDriver},
    executor::{Executor, Launch, Plan},
};

/// A temporary folder that is removed whatever modes were left in it.
struct Site(TempDir, PathBuf);

impl Site {
    fn new() -> Self {
        let folder = tempfile::tempdir().expect("making a temporary folder");
        let path = folder.path().canonicalize().expect("resolving the temporary folder");
        Self(folder, path)
    }

    fn at(&self, name: &str) -> PathBuf {
        self.1.join(name)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = crate::linux::remove_scratch(self.0.path());
    }
}

async fn sh(attempt: &Attempt, script: &str) -> String {
    let output = attempt.command("sh").args(["-c", script]).tool_call("call_1").output().await;
    let output = output.expect("running a command");
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

async fn finish(attempt: Attempt) -> Bundle {
    let bundle = attempt.finish(Outcome::Succeeded).await.expect("finishing the Attempt");
    let verification = bundle.verify().expect("verifying the Bundle");
    assert!(verification.is_intact(), "the Bundle is not intact: {verification}");
    bundle
}

fn listing(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let entries = fs::read_dir(folder).expect("listing the workspace").flatten();
    let mut files: Vec<_> = entries.map(|entry| (entry.path(), fs::read(entry.path()).unwrap_or_default())).collect();
    files.sort();
    files
}

/// Checks a filesystem driver, which `make` builds for the workspace that it is given.
///
/// Commands see the workspace, their changes last and stay off the host, a rewind restores a checkpoint,
/// and the final changes become staged Effects of their tool call.
pub async fn fs_driver<D: FsDriver>(make: impl Fn(&Path) -> D) {
    let site = Site::new();
    let workspace = site.at("workspace");
    let missing = Run::builder(site.at("unused")).filesystem(make(&workspace)).start().await;
    assert!(missing.is_err() && !workspace.exists(), "a missing workspace must be an error, and must not be created");

    fs::create_dir(&workspace).expect("making the workspace");
    for name in ["edited", "deleted", "untouched"] {
        fs::write(workspace.join(name), "base\n").expect("filling the workspace");
    }
    let before = listing(&workspace);
    let mut attempt = Run::builder(site.at("bundle")).filesystem(make(&workspace)).start().await.expect("starting");
    assert_eq!(sh(&attempt, "cat untouched").await, "base\n", "commands must see the workspace");
    sh(&attempt, "echo first >> edited; rm deleted; echo new > added").await;
    let checkpoint = attempt.checkpoint().await.expect("taking a checkpoint");
    sh(&attempt, "echo second >> edited; echo back > deleted; rm added; touch later").await;
    assert_eq!(listing(&workspace), before, "the host's workspace must not change while the Attempt runs");

    attempt.rewind(checkpoint).await.expect("rewinding");
    let restored = sh(&attempt, "ls; cat edited").await;
    assert_eq!(restored, "added\nedited\nuntouched\nbase\nfirst\n", "a rewind must restore the checkpoint");

    let effects = finish(attempt).await.effects().expect("reading the Effects");
    assert_eq!(listing(&workspace), before, "finishing must not change the host's workspace");
    let mut changes: Vec<_> = effects.iter().filter(|effect| effect.dimension == Dimension::FileWrite).collect();
    changes.sort_by_key(|effect| Path::new(&effect.target).file_name());
    let names: Vec<_> = changes.iter().filter_map(|effect| Path::new(&effect.target).file_name()).collect();
    assert_eq!(names, ["added", "deleted", "edited"], "each final change, and nothing else, must be an Effect");
    for change in changes {
        assert_eq!(change.state, EffectState::Staged, "{} must be staged", change.target);
        assert_eq!(change.tool_call_id.as_deref(), Some("call_1"), "{} must name its tool call", change.target);
    }
}

/// Checks what all drivers with a service have in common, and returns the environment that commands got.
async fn service(with_driver: impl Fn(Run) -> Run) -> String {
    let site = Site::new();
    let start = async |name| with_driver(Run::builder(site.at(name))).start().await.expect("starting an Attempt");
    // Two at once, so that a driver which takes a fixed port or file of the host's fails.
    let (first, second) = (start("first").await, start("second").await);
    for (dimension, claim) in first.evidence().iter() {
        let is_named = claim.mechanism.split("; ").all(|part| !part.is_empty() && !part.ends_with(": "));
        assert!(is_named, "a claim on {dimension} must name its mechanism");
    }
    let env = sh(&first, "env").await;

    let stopping = tokio::time::timeout(Duration::from_secs(60), finish(first));
    let bundle = stopping.await.expect("a service must stop once its boundary has ended");
    assert_eq!(bundle.manifest().unrecorded, 0, "every record must be written");
    sh(&second, "true").await;
    drop(second);
    let recovered = Run::recover(site.at("second"));
    // The driver's tasks let go of the Bundle when they are next polled.
    for _ in 0..6000 {
        if !matches!(Run::recover(site.at("second")), Err(Error::Bundle(bundle::Error::InUse { .. }))) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    recovered.or_else(|_| Run::recover(site.at("second"))).expect("a dropped service must end its tasks");
    env
}

/// Checks a network driver: it attaches to two boundaries at once, claims its dimension, leaves commands
/// working, has its policy recorded, stops, and lets go of the Bundle when it is dropped.
pub async fn net_driver<D: NetDriver>(make: impl Fn() -> D) {
    service(|run| run.network(make())).await;
    let policy = make().policy();
    assert!(policy.is_within(&policy), "a fork must be able to inherit the policy");
    for (path, _) in make().files() {
        assert!(path.is_absolute(), "{} must be an absolute path", path.display());
    }
}

/// Checks a model driver as [`net_driver`] does a network driver, and that its variables lead to a loopback address.
pub async fn model_driver<D: ModelDriver>(make: impl Fn() -> D) {
    let env = service(|run| run.model(make())).await;
    let local = ["127.0.0.1:", "localhost:", "[::1]:"].iter().any(|host| env.contains(host));
    assert!(local, "no variable tells commands where the driver listens:\n{env}");
}

/// Checks a further driver: it has a name, attaches to two boundaries at once, leaves commands working, stops, and
/// lets go of the Bundle when it is dropped.
pub async fn service_driver<D: ServiceDriver>(make: impl Fn() -> D) {
    assert!(!make().name().is_empty(), "a driver must have a name");
    service(|run| run.service(make())).await;
}

/// Checks an executor: it runs commands only once sealed, reports how they end, pauses and kills them, and holds
/// the host's files as strongly as its Evidence says.
pub async fn executor(executor: impl Executor) {
    let site = Site::new();
    let secret = site.at("secret");
    fs::write(&secret, "kept").expect("writing a file of the host's");
    let plan = Plan::new(Vec::new(), site.at("scratch")).expect("planning");
    let mut boundary = executor.launch(plan).await.expect("launching");
    let shell = |script: &str| Launch::new(["/bin/sh", "-c", script].map(Into::into).into(), "/");
    assert!(boundary.spawn(shell("true")).await.is_err(), "no command may start before the seal");
    let evidence = boundary.seal().await.expect("sealing").evidence;

    let run =
        async |script: &str| boundary.spawn(shell(script)).await.expect("spawning").wait().await.expect("waiting");
    assert_eq!(run("exit 7").await.code(), Some(7), "the exit status must be the command's");
    let missing = boundary.spawn(Launch::new(vec!["/no/such/program".into()], "/")).await;
    assert!(matches!(missing, Err(Error::CommandNotFound { .. })), "a missing program must be `CommandNotFound`");
    if evidence.level(Dimension::FileRead) == Some(Level::Enforced) {
        assert!(!run(&format!("cat '{}'", secret.display())).await.success(), "reads are claimed to be enforced");
    }
    if evidence.level(Dimension::FileWrite) == Some(Level::Enforced) {
        run(&format!("echo lost > '{}'", secret.display())).await;
        assert_eq!(fs::read(&secret).ok().as_deref(), Some(&b"kept"[..]), "writes are claimed to be enforced");
    }

    let (killed, survivor) = (boundary.spawn(shell("sleep 1000")).await, boundary.spawn(shell("sleep 1000")).await);
    let (killed, survivor) = (killed.expect("spawning"), survivor.expect("spawning"));
    let napping = boundary.spawn(shell("sleep 1 & wait")).await.expect("spawning");
    boundary.set_paused(true).await.expect("pausing");
    let woke = tokio::time::timeout(Duration::from_millis(1300), napping.wait()).await;
    assert!(woke.is_err(), "no command may go on during a pause");
    killed.kill();
    assert_eq!(
        killed.wait().await.expect("waiting").signal(),
        Some(libc::SIGKILL),
        "a kill must end the command, also in a pause"
    );
    boundary.set_paused(false).await.expect("resuming");
    assert!(napping.wait().await.expect("waiting").success(), "commands must go on after a pause");
    boundary.shut_down().await.expect("shutting down");
    assert!(!survivor.wait().await.expect("waiting").success(), "shutting down must end every command");
    boundary.shut_down().await.expect("shutting down again");
    boundary.usage().await.expect("measuring a boundary that has ended");
    assert!(!site.at("scratch").exists(), "the scratch folder must be gone");
}
