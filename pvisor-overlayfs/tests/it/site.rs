//! A workspace in a scratch folder, and Runs on it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use bundle::{Bundle, Outcome};
use pvisor_core::{Attempt, Run, driver::CheckpointId};
use pvisor_overlayfs::{Applied, Backend, ConflictKind, Error, OverlayFs, Result, Stage};
use tokio::runtime::Runtime;

/// Gives git the same settings, and the same commits, inside the boundary and outside.
const GIT: [(&str, &str); 8] = [
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_AUTHOR_NAME", "Test"),
    ("GIT_AUTHOR_EMAIL", "test@example.com"),
    ("GIT_AUTHOR_DATE", "2020-01-01T00:00:00Z"),
    ("GIT_COMMITTER_NAME", "Test"),
    ("GIT_COMMITTER_EMAIL", "test@example.com"),
    ("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z"),
];

pub(crate) struct Site {
    pub(crate) top: PathBuf,
    pub(crate) workspace: PathBuf,
    pub(crate) backend: Backend,
    pub(crate) runtime: Runtime,
    bundles: Cell<usize>,
    _folder: tempfile::TempDir,
}

pub(crate) struct Live<'a> {
    pub(crate) attempt: Attempt,
    site: &'a Site,
}

impl Site {
    pub(crate) fn new(backend: Backend) -> Self {
        // Inside a container the usual scratch folder is on an overlay, which cannot hold an upper layer.
        const OVERLAYFS: u64 = 0x794c_7630;
        let usual = std::env::temp_dir();
        let nested = rustix::fs::statfs(&usual).unwrap().f_type as u64 == OVERLAYFS && backend == Backend::Overlay;
        let folder = tempfile::tempdir_in(if nested { "/dev/shm".into() } else { usual }).unwrap();
        let top = folder.path().canonicalize().unwrap();
        let workspace = top.join("workspace");
        fs::create_dir(&workspace).unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { top, workspace, backend, runtime, bundles: Cell::new(0), _folder: folder }
    }

    /// Runs a script on the real workspace, as a person would.
    pub(crate) fn host(&self, script: impl AsRef<OsStr>) -> String {
        shell(&self.workspace, script)
    }

    pub(crate) fn driver(&self) -> OverlayFs {
        OverlayFs::new(&self.workspace).backend(self.backend)
    }

    pub(crate) fn next_bundle(&self) -> PathBuf {
        self.top.join(format!("bundle-{}", self.bundles.replace(self.bundles.get() + 1)))
    }

    pub(crate) fn start_run(&self, run: Run) -> Live<'_> {
        let run = GIT.into_iter().fold(run, |run, (name, value)| run.env(name, value));
        Live { attempt: self.runtime.block_on(run.start()).unwrap(), site: self }
    }

    pub(crate) fn start_with(&self, driver: OverlayFs) -> Live<'_> {
        self.start_run(Run::builder(self.next_bundle()).filesystem(driver))
    }

    pub(crate) fn start(&self) -> Live<'_> {
        self.start_with(self.driver())
    }

    pub(crate) fn fork(&self, parent: &Bundle, at: Option<CheckpointId>) -> Live<'_> {
        let driver = at.map_or_else(|| OverlayFs::fork(parent), |at| OverlayFs::fork_at(parent, at));
        self.start_run(Run::fork(parent, self.next_bundle()).unwrap().filesystem(driver.backend(self.backend)))
    }

    pub(crate) fn run(&self, script: impl AsRef<OsStr>) -> Bundle {
        let live = self.start();
        live.sh(script);
        live.finish()
    }

    pub(crate) fn stage(&self, script: impl AsRef<OsStr>) -> Stage {
        Stage::open(&self.run(script)).unwrap()
    }

    pub(crate) fn tree(&self) -> Tree {
        tree(&self.workspace)
    }

    /// A copy of the workspace as it is now, on which `script` has run directly.
    pub(crate) fn direct(&self, script: impl AsRef<OsStr>) -> PathBuf {
        let copy = self.next_bundle().with_extension("direct");
        assert!(Command::new("cp").arg("-a").arg(&self.workspace).arg(&copy).status().unwrap().success());
        shell(&copy, script);
        copy
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.workspace.join(path)).unwrap()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = Command::new("chmod").args(["-Rf", "u+rwX"]).arg(&self.top).status();
    }
}

impl Live<'_> {
    pub(crate) fn call(&self, id: Option<&str>, script: impl AsRef<OsStr>) -> String {
        let mut command = self.attempt.command("sh");
        command.arg("-ec").arg(with_umask(script));
        id.into_iter().for_each(|id| _ = command.tool_call(id));
        let output = self.site.runtime.block_on(command.output()).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub(crate) fn sh(&self, script: impl AsRef<OsStr>) -> String {
        self.call(None, script)
    }

    pub(crate) fn checkpoint(&self) -> CheckpointId {
        self.site.runtime.block_on(self.attempt.checkpoint()).unwrap()
    }

    pub(crate) fn rewind(&mut self, to: CheckpointId) {
        self.site.runtime.block_on(self.attempt.rewind(to)).unwrap();
    }

    pub(crate) fn finish(self) -> Bundle {
        self.site.runtime.block_on(self.attempt.finish(Outcome::Succeeded)).unwrap()
    }

    pub(crate) fn stage(self) -> Stage {
        Stage::open(&self.finish()).unwrap()
    }
}

fn with_umask(script: impl AsRef<OsStr>) -> std::ffi::OsString {
    [OsStr::new("umask 022\n"), script.as_ref()].into_iter().collect()
}

pub(crate) fn shell(folder: &Path, script: impl AsRef<OsStr>) -> String {
    let mut command = Command::new("sh");
    command.arg("-ec").arg(with_umask(script)).current_dir(folder).env_clear().envs(GIT);
    let output = command.env("PATH", std::env::var_os("PATH").unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub(crate) type Tree = BTreeMap<PathBuf, String>;

/// Every path with its type, mode and contents, read with none of the code under test.
pub(crate) fn tree(root: &Path) -> Tree {
    fn visit(root: &Path, path: &Path, tree: &mut Tree) {
        let found = path.symlink_metadata().unwrap();
        let (kind, mode) = (found.file_type(), found.permissions().mode() & 0o7777);
        let closed = !kind.is_symlink()
            && mode & if kind.is_dir() { 0o500 } else { 0o400 } != if kind.is_dir() { 0o500 } else { 0o400 };
        let chmod = |mode| closed.then(|| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap());
        chmod(mode | 0o500);
        let what = if kind.is_symlink() {
            format!("link {:?}", path.read_link().unwrap())
        } else if kind.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| visit(root, &entry.unwrap().path(), tree));
            format!("folder {mode:o}")
        } else if kind.is_fifo() {
            format!("fifo {mode:o}")
        } else {
            let bytes = fs::read(path).unwrap();
            let shown = if bytes.len() < 80 {
                bytes.escape_ascii().to_string()
            } else {
                bundle::Digest::of(&bytes).to_string()
            };
            format!("file {mode:o} {shown}")
        };
        chmod(mode);
        tree.insert(path.strip_prefix(root).unwrap().to_owned(), what);
    }
    let mut tree = Tree::new();
    visit(root, root, &mut tree);
    tree
}

/// The review's changes, each as `kind path`.
pub(crate) fn changes(stage: &Stage) -> Vec<String> {
    let line = |change: pvisor_overlayfs::Change| {
        let from = change.from.map(|from| format!("{} -> ", from.display())).unwrap_or_default();
        format!("{} {from}{}", change.kind, change.path.display())
    };
    stage.review().unwrap().changes.into_iter().map(line).collect()
}

#[track_caller]
pub(crate) fn conflicts(result: Result<Applied>) -> Vec<(String, ConflictKind)> {
    let Err(Error::Conflicts(conflicts)) = result else { panic!("no conflict: {result:?}") };
    conflicts.into_iter().map(|conflict| (conflict.path.display().to_string(), conflict.kind)).collect()
}

/// In a [`helper`] whose role is a backend and a site's folder: does `work` in a Run, prints `ready`, and waits to be killed.
pub(crate) fn host_until_killed(work: impl AsyncFnOnce(&Attempt)) {
    let Ok(role) = std::env::var("TEST_ROLE") else { return };
    let (backend, top) = role.split_once(' ').unwrap();
    let driver = OverlayFs::new(Path::new(top).join("workspace"));
    let driver = driver.backend(if backend == "copy" { Backend::Copy } else { Backend::Overlay });
    Runtime::new().unwrap().block_on(async {
        let attempt = Run::builder(Path::new(top).join("killed")).filesystem(driver).start().await.unwrap();
        work(&attempt).await;
        println!("\nready");
        std::future::pending::<()>().await;
    });
}

/// Runs one test of this binary in a process of its own, with `TEST_ROLE` set.
pub(crate) fn helper(test: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env("TEST_ROLE", role);
    command
}
