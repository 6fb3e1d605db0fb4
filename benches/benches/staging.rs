//! The staged workspace beside the same work done directly.
//!
//! Cases: `start`, `checkpoint`, `tools`, `apply` and `large`. All but the last run at two sizes, such
//! as `apply/20k` and `apply/200k`. The workspaces are made once, and kept in Cargo's target folder.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use benches::{Result, Samples, Target, memory_mib, peer, report, selected};
use bundle::{Bundle, Outcome};
use pvisor_core::{Attempt, Run, policy::Policy};
use pvisor_overlayfs::{Backend, OverlayFs, Selection, Stage};

const SIZES: [(usize, &str); 2] = [(20_000, "20k"), (200_000, "200k")];
const PER_FOLDER: usize = 50;

#[tokio::main]
async fn main() -> Result {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("staging");
    fs::create_dir_all(&home)?;
    let scratch = tempfile::tempdir_in(&home)?;
    let mut bench = Bench { home, scratch: scratch.path().to_owned(), made: 0 };
    if selected("large") {
        bench.large().await?;
    }
    for (files, size) in SIZES {
        let case = |name: &str| Some(format!("{name}/{size}")).filter(|case| selected(case));
        if let Some(case) = case("start") {
            bench.start(&case, files).await?;
        }
        if let Some(case) = case("checkpoint") {
            bench.checkpoint(&case, files).await?;
        }
        if let Some(case) = case("tools") {
            bench.tools(&case, files).await?;
        }
        if let Some(case) = case("apply") {
            for (count, existing) in [(1_000, false), (10_000, false), (1_000, true), (10_000, true)] {
                bench.apply(&case, files, count, existing).await?;
            }
        }
    }
    Ok(())
}

fn run(folder: &Path, program: &str, arguments: &[&str]) -> Result {
    let mut command = Command::new(peer(program)?);
    command.args(arguments).current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null").env("LC_ALL", "C");
    let output = command.output()?;
    if output.status.success() { Ok(()) } else { Err(format!("{program} failed: {output:?}").into()) }
}

async fn run_inside(attempt: &Attempt, program: &str, arguments: &[&str]) -> Result {
    let output = attempt.command(program).args(arguments).env("LC_ALL", "C").output().await?;
    if output.status.success() { Ok(()) } else { Err(format!("{program} failed: {output:?}").into()) }
}

/// Writes source-like files of about 2 KB below `root/top`.
fn write_files(root: &Path, top: &str, count: usize, version: &str) -> Result {
    for number in 0..count {
        let folder = number / PER_FOLDER;
        let path = root.join(format!("{top}/{}/{folder}", folder / PER_FOLDER));
        if number % PER_FOLDER == 0 {
            fs::create_dir_all(&path)?;
        }
        // Contents repeat beyond the largest apply, which keeps `git add` short.
        let line = format!("pub fn item_{}() -> &'static str {{ \"{version}\" }}\n", number % 10_000);
        fs::write(path.join(format!("{number}.rs")), line.repeat(40))?;
    }
    Ok(())
}

struct Bench {
    home: PathBuf,
    scratch: PathBuf,
    made: usize,
}

impl Bench {
    fn fresh(&mut self) -> PathBuf {
        self.made += 1;
        self.scratch.join(self.made.to_string())
    }

    /// A clean repository of so many files.
    fn workspace(&self, files: usize) -> Result<PathBuf> {
        let (path, ready) = (self.home.join(files.to_string()), self.home.join(format!("{files}.ready")));
        if !ready.exists() {
            let _ = fs::remove_dir_all(&path);
            write_files(&path, "src", files, "base")?;
            let commit = "git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm base";
            run(&path, "sh", &["-ec", &format!("git init -q; git add .; {commit}; git gc -q; sync -f .")])?;
            fs::write(ready, "")?;
        }
        Ok(path)
    }

    async fn attempt(&mut self, workspace: &Path) -> Result<Attempt> {
        Ok(Run::builder(self.fresh()).filesystem(OverlayFs::new(workspace).backend(Backend::Overlay)).start().await?)
    }

    async fn start(&mut self, case: &str, files: usize) -> Result {
        let workspaces = [self.workspace(files)?, self.workspace(200)?];
        let mut samples = [Samples::default(), Samples::default()];
        for _ in 0..101 {
            for (workspace, samples) in workspaces.iter().zip(&mut samples) {
                let whole = async {
                    let attempt = self.attempt(workspace).await?;
                    run_inside(&attempt, "true", &[]).await?;
                    Ok(attempt.finish(Outcome::Succeeded).await?)
                };
                samples.time(whole).await?;
            }
        }
        let [ours, small] = samples.map(|samples| samples.median_ms());
        report(&format!("{case}, a whole Run of `true`"), "ms", ours, ("200 files", small), Target::AtMost(1.5));
        Ok(())
    }

    async fn checkpoint(&mut self, case: &str, files: usize) -> Result {
        let attempts = [self.attempt(&self.workspace(files)?).await?, self.attempt(&self.workspace(200)?).await?];
        let mut samples = [Samples::default(), Samples::default()];
        for number in 0..1000 {
            for (attempt, samples) in attempts.iter().zip(&mut samples) {
                attempt.files()?.write(format!("src/0/0/{}.rs", number % 20), number.to_string()).await?;
                samples.time(async { Ok(attempt.checkpoint().await?) }).await?;
            }
        }
        for attempt in attempts {
            attempt.finish(Outcome::Succeeded).await?;
        }
        let [ours, small] = samples.map(|samples| samples.median_ms());
        report(&format!("{case}, 20 changed files"), "ms", ours, ("200 files", small), Target::AtMost(1.5));
        Ok(())
    }

    async fn tools(&mut self, case: &str, files: usize) -> Result {
        let workspace = self.workspace(files)?;
        let tools: [(&str, &[&str]); 2] =
            [("git", &["status", "--porcelain"]), ("grep", &["-r", "-l", "--exclude-dir=.git", "item_9999()", "."])];
        for (program, arguments) in tools {
            // Twice, so that the host's index is fresh and its caches are warm.
            (0..2).try_for_each(|_| run(&workspace, program, arguments))?;
            let attempt = self.attempt(&workspace).await?;
            let (mut first, mut ours, mut native) = (Samples::default(), Samples::default(), Samples::default());
            first.time(run_inside(&attempt, program, arguments)).await?;
            for _ in 0..11 {
                ours.time(run_inside(&attempt, program, arguments)).await?;
                native.time(async { run(&workspace, program, arguments) }).await?;
            }
            attempt.finish(Outcome::Succeeded).await?;
            let (case, native) = (format!("{case}, {program} {}", arguments[0]), ("native", native.median_ms()));
            report(&format!("{case}, repeated"), "ms", ours.median_ms(), native, Target::AtMost(1.5));
            report(&format!("{case}, first"), "ms", first.median_ms(), native, Target::None);
        }
        Ok(())
    }

    /// Applies `count` files that are new, or that replace files of the workspace.
    async fn apply(&mut self, case: &str, files: usize, count: usize, existing: bool) -> Result {
        let (workspace, source) = (self.workspace(files)?, self.fresh());
        let top = if existing { "src" } else { "new" };
        write_files(&source, top, count, "changed")?;
        let (mut ours, mut copy, mut finish) = (Samples::default(), Samples::default(), Samples::default());
        // If this is cut short, the workspace is made again.
        let ready = self.home.join(format!("{files}.ready"));
        fs::remove_file(&ready)?;
        for _ in 0..5 {
            let target = self.fresh();
            fs::create_dir(&target)?;
            write_files(&target, top, if existing { count } else { 0 }, "base")?;
            let path = self.fresh();
            let policy = Policy::new().read(&source);
            let attempt = Run::builder(&path).policy(policy).filesystem(OverlayFs::new(&workspace)).start().await?;
            let from = source.join(top).display().to_string();
            run_inside(&attempt, "cp", &["-r", &from, "."]).await?;
            finish.time(async { Ok(attempt.finish(Outcome::Succeeded).await?) }).await?;

            run(&workspace, "sync", &["-f", "."])?;
            let apply = async { Ok(Stage::open(&Bundle::open(&path)?)?.apply(Selection::all())?) };
            assert_eq!(ours.time(apply).await?.paths.len(), count);
            run(&workspace, "sync", &["-f", "."])?;
            copy.time(async {
                run(&target, "cp", &["-a", &from, "."]).and_then(|()| run(&target, "sync", &["-f", "."]))
            })
            .await?;
            Stage::open(&Bundle::open(&path)?)?.undo()?;
        }
        fs::write(ready, "")?;
        let case = format!("{case}, {count} {} files", if existing { "changed" } else { "new" });
        let copy = ("cp -a and sync", copy.median_ms());
        report(&case, "ms", ours.median_ms(), copy, Target::AtMost(1.5));
        report(&format!("{case}, finishing the Attempt"), "ms", finish.median_ms(), copy, Target::None);
        Ok(())
    }

    /// It runs first, so that the process's peak memory is its own.
    async fn large(&mut self) -> Result {
        const MIB: usize = 2048;
        let (workspace, target) = (self.fresh(), self.fresh());
        fs::create_dir(&workspace)?;
        let attempt = self.attempt(&workspace).await?;
        let mut file = attempt.files()?.dir()?.create("large")?;
        let block: Vec<u8> = (0..1u32 << 18).flat_map(|word| word.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
        (0..MIB).try_for_each(|_| file.write_all(&block))?;
        drop(file);
        let stage = Stage::open(&attempt.finish(Outcome::Succeeded).await?)?;
        run(&workspace, "sync", &["-f", "."])?;

        let start = Instant::now();
        assert_eq!(stage.review()?.changes.len(), 1);
        stage.apply(Selection::all())?;
        let ours = start.elapsed().as_secs_f64();
        let start = Instant::now();
        run(&workspace, "sh", &["-ec", "cp -a large \"$0\"; sync -f .", &target.display().to_string()])?;
        report(
            "large, review and apply of 2 GiB",
            "s",
            ours,
            ("cp -a and sync", start.elapsed().as_secs_f64()),
            Target::None,
        );
        report("large, peak memory", "MiB", memory_mib("VmHWM")?, ("the file", MIB as f64), Target::AtMost(0.02));
        fs::remove_file(target)?;
        Ok(fs::remove_dir_all(workspace)?)
    }
}
