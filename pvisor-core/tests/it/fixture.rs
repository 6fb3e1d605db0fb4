use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use pvisor_core::{
    Attempt, AttemptId, Error, Output, Run,
    driver::{
        Abilities, Ability, Backing, BoxError, CheckpointId, Context, FsDriver, StageRequest, StagedRoot, Staging,
        async_trait,
    },
};

/// A folder with a workspace in it, and room for Bundles and other files of the host.
pub(crate) struct Site {
    _folder: tempfile::TempDir,
    pub(crate) top: PathBuf,
    pub(crate) workspace: PathBuf,
    bundles: std::sync::atomic::AtomicU32,
}

impl Site {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        let site = Self { _folder: folder, workspace: top.join("workspace"), top, bundles: 0.into() };
        site.write("workspace/file", "base\n");
        site
    }

    pub(crate) fn write(&self, path: &str, contents: &str) -> PathBuf {
        let path = self.top.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub(crate) fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.top.join(path)).unwrap()
    }

    pub(crate) fn bundle(&self) -> PathBuf {
        self.top.join(format!("bundles/{}", self.bundles.fetch_add(1, std::sync::atomic::Ordering::Relaxed)))
    }

    pub(crate) fn run(&self) -> Run {
        Run::builder(self.bundle()).filesystem(Plain(vec![self.workspace.clone()]))
    }

    pub(crate) fn forked(&self, parent: &bundle::Bundle) -> Forked {
        Forked(Plain(vec![self.workspace.clone()]), parent.manifest().attempt_id)
    }

    pub(crate) async fn start(&self) -> Attempt {
        self.run().start().await.unwrap()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let top = pvisor_core::cap_std::fs::Dir::open_ambient_dir(&self.top, pvisor_core::cap_std::ambient_authority());
        let _ = bundle::internal::folder::clear(&top.unwrap());
    }
}

pub(crate) async fn refused(run: Run, cause: &str) {
    let error = run.start().await.unwrap_err();
    assert!(matches!(error, Error::Refused { .. }) && error.to_string().contains(cause), "{error}");
}

pub(crate) async fn sh(attempt: &Attempt, script: &str) -> Output {
    attempt.command("sh").args(["-c", script]).output().await.unwrap()
}

/// Runs a script that must succeed, and returns its output.
pub(crate) async fn works(attempt: &Attempt, script: &str) -> String {
    let output = sh(attempt, script).await;
    assert!(output.status.success(), "`{script}`: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a script that must fail, and not for want of a program.
pub(crate) async fn fails(attempt: &Attempt, script: &str) {
    let output = sh(attempt, script).await;
    assert!(!output.status.success(), "`{script}` worked: {}", String::from_utf8_lossy(&output.stdout));
    assert_ne!(output.status.code(), Some(127), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
}

/// A number of seconds to sleep that no other process has on its command line.
pub(crate) fn marker() -> String {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    format!("1000.{:07}{:04}", std::process::id(), NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
}

/// How many `sleep <marker>` processes the host can see.
pub(crate) fn sleepers(marker: &str) -> usize {
    let wanted = format!("sleep\0{marker}\0");
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    processes
        .filter(|entry| std::fs::read(entry.path().join("cmdline")).is_ok_and(|line| line == wanted.as_bytes()))
        .count()
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The least that a filesystem driver can do: an overlay where there is one, else a copy.
pub(crate) struct Plain(pub(crate) Vec<PathBuf>);

struct PlainStage {
    context: Context,
    roots: Vec<PathBuf>,
}

#[async_trait]
impl FsDriver for Plain {
    fn roots(&self) -> Result<Vec<PathBuf>, BoxError> {
        Ok(self.0.clone())
    }

    async fn prepare(&self, context: Context, request: StageRequest) -> Result<Box<dyn Staging>, BoxError> {
        Ok(Box::new(PlainStage { context, roots: request.roots }))
    }
}

/// It claims to start from this Attempt's staged changes.
pub(crate) struct Forked(Plain, AttemptId);

#[async_trait]
impl FsDriver for Forked {
    fn roots(&self) -> Result<Vec<PathBuf>, BoxError> {
        self.0.roots()
    }

    fn parent(&self) -> Option<AttemptId> {
        Some(self.1)
    }

    async fn prepare(&self, context: Context, request: StageRequest) -> Result<Box<dyn Staging>, BoxError> {
        self.0.prepare(context, request).await
    }
}

/// What a checkpoint or the finish was told about its tool call.
#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Credited(pub(crate) Option<String>);

impl bundle::Record for Credited {
    const KIND: &'static str = "credited";
}

fn size(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size(&entry.path())).sum(),
        Err(_) => path.symlink_metadata().map_or(0, |found| found.len()),
    }
}

impl PlainStage {
    fn folder(&self) -> PathBuf {
        self.context.recorder().path().join("stage")
    }
}

#[async_trait]
impl Staging for PlainStage {
    async fn layers(&self, abilities: Abilities) -> Result<Vec<StagedRoot>, BoxError> {
        let mut layers = Vec::new();
        for (index, root) in self.roots.iter().enumerate() {
            let (upper, work) =
                (self.folder().join(format!("upper{index}")), self.folder().join(format!("work{index}")));
            std::fs::create_dir_all(&upper)?;
            std::fs::create_dir_all(&work)?;
            layers.push(StagedRoot::new(
                root,
                if abilities.has(Ability::Overlay) {
                    Backing::Overlay { lower: vec![root.clone()], upper, work }
                } else {
                    assert!(
                        std::process::Command::new("cp").arg("-a").arg(root.join(".")).arg(&upper).status()?.success()
                    );
                    Backing::Folder(upper)
                },
            ));
        }
        Ok(layers)
    }

    async fn checkpoint(&self, tool_call_id: Option<&str>) -> Result<CheckpointId, BoxError> {
        Ok(CheckpointId::new(self.context.recorder().record(&Credited(tool_call_id.map(str::to_owned)))?))
    }

    /// Every checkpoint stands for the state at the start.
    async fn rewind(&self, _: CheckpointId) -> Result<(), BoxError> {
        Ok(bundle::internal::folder::clear(&self.context.recorder().dir().open_dir("stage")?)?)
    }

    async fn staged_bytes(&self) -> Result<u64, BoxError> {
        Ok(size(&self.folder()))
    }

    async fn finish(&self, tool_call_id: Option<&str>) -> Result<(), BoxError> {
        self.checkpoint(tool_call_id).await.map(drop)
    }
}
