//! The boundary beside bubblewrap, a native spawn and pVisor 0.3.0, and what 1,000 Attempts leave behind.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use benches::{Result, Samples, Target, memory_mib, peer, report, selected};
use futures::{StreamExt, TryStreamExt};
use pvisor_core::{
    Outcome, Run,
    driver::{Backing, StagedRoot},
    executor::{Executor, Launch, Namespaces, Plan},
};
use pvisor_overlayfs::OverlayFs;
use tokio::process::Command;

struct Site {
    top: PathBuf,
    workspace: PathBuf,
}

async fn succeed(command: &mut Command) -> Result {
    let output = command.stdin(Stdio::null()).output().await?;
    if !output.status.success() {
        return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(())
}

/// The executor alone. It does more than the peer: an overlay, Landlock and seccomp.
async fn up_and_down(site: &Site, layers: &Path) -> Result {
    let backing = Backing::Overlay {
        lower: vec![site.workspace.clone()],
        upper: layers.join("upper"),
        work: layers.join("work"),
    };
    let plan = Plan::new(vec![StagedRoot::new(&site.workspace, backing)], layers.join("scratch"))?;
    let mut boundary = Namespaces::new().launch(plan).await?;
    let sealed = boundary.seal().await?;
    let status = boundary.spawn(Launch::new(vec!["/bin/true".into()], sealed.directory())).await?.wait().await?;
    drop(sealed);
    boundary.shut_down().await?;
    status.success().then_some(()).ok_or_else(|| "`true` failed".into())
}

async fn boundary(site: &Site, case: &str) -> Result {
    let mut bwrap = Command::new(peer("bwrap")?);
    bwrap.args("--unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc /bin/true".split(' '));
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for round in 0..300 {
        let layers = site.top.join(format!("{case}-{round}"));
        ["upper", "work"].iter().try_for_each(|layer| fs::create_dir_all(layers.join(layer)))?;
        ours.time(up_and_down(site, &layers)).await?;
        theirs.time(succeed(&mut bwrap)).await?;
    }
    report(case, "ms", ours.median_ms(), ("bwrap", theirs.median_ms()), Target::AtMost(1.0));
    Ok(())
}

async fn whole_run(site: &Site, bundle: PathBuf) -> Result {
    let attempt = Run::builder(bundle).filesystem(OverlayFs::new(&site.workspace)).start().await?;
    let status = attempt.command("true").status().await?;
    attempt.finish(Outcome::Succeeded).await?;
    status.success().then_some(()).ok_or_else(|| "`true` failed".into())
}

async fn run(site: &Site) -> Result {
    let pvisor = peer("pvisor")?;
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for round in 0..30 {
        ours.time(whole_run(site, site.top.join(format!("ours-{round}")))).await?;
        let mut command = Command::new(&pvisor);
        command.current_dir(&site.workspace).env("HOME", site.top.join("home")).args(["run", "--stage"]);
        command.arg(site.top.join(format!("theirs-{round}"))).args(["--overlaynet-deny-all", "--", "true"]);
        theirs.time(succeed(&mut command)).await?;
    }
    report("whole Run", "ms", ours.median_ms(), ("pVisor 0.3.0", theirs.median_ms()), Target::AtMost(0.1));
    Ok(())
}

async fn command(site: &Site) -> Result {
    let attempt = Run::builder(site.top.join("commands")).filesystem(OverlayFs::new(&site.workspace)).start().await?;
    let (mut ours, mut native) = (Samples::default(), Samples::default());
    for _ in 0..2000 {
        let output = ours.time(async { Ok(attempt.command("/bin/true").output().await?) }).await?;
        output.status.success().then_some(()).ok_or("`true` failed")?;
        native.time(succeed(Command::new("/bin/true").env_clear())).await?;
    }
    attempt.finish(Outcome::Succeeded).await?;
    report("further command", "ms", ours.median_ms(), ("native spawn", native.median_ms()), Target::AtMost(2.0));
    Ok(())
}

/// Descriptors, threads, mounts and child processes.
async fn held() -> Result<[usize; 4]> {
    // Tokio retires an idle blocking thread after the runtime's keep-alive.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    let mut children = 0;
    for task in fs::read_dir("/proc/self/task")? {
        children += fs::read_to_string(task?.path().join("children"))?.split_whitespace().count();
    }
    let count = |folder| fs::read_dir(folder).map(Iterator::count);
    Ok([
        count("/proc/self/fd")?,
        count("/proc/self/task")?,
        fs::read_to_string("/proc/self/mounts")?.lines().count(),
        children,
    ])
}

async fn churn(site: &Site) -> Result {
    let batch = async |name: &str, attempts: usize| {
        let runs = (0..attempts).map(|number| whole_run(site, site.top.join(format!("{name}-{number}"))));
        futures::stream::iter(runs).buffer_unordered(64).try_collect::<()>().await
    };
    let before = held().await?;
    batch("warm", 1000).await?;
    held().await?;
    let memory_before = memory_mib("VmRSS")?;
    let start = Instant::now();
    batch("churn", 1000).await?;
    let seconds = start.elapsed().as_secs_f64();
    let after = held().await?;
    println!("1,000 Attempts, 64 at a time: {seconds:.2} s");
    println!("descriptors, threads, mounts, children: {before:?} before, {after:?} after");
    report(
        "memory after 2,000 Attempts",
        "MiB",
        memory_mib("VmRSS")?,
        ("after 1,000", memory_before),
        Target::AtMost(1.1),
    );
    (before == after).then_some(()).ok_or_else(|| "something was left behind".into())
}

async fn cases() -> Result {
    let folder = tempfile::tempdir()?;
    let top = folder.path().canonicalize()?;
    let site = Site { workspace: top.join("workspace"), top };
    fs::create_dir(&site.workspace)?;
    fs::write(site.workspace.join("file"), "contents\n")?;
    if selected("boundary") {
        boundary(&site, "boundary up, true, down").await?;
    }
    if selected("run") {
        run(&site).await?;
    }
    if selected("command") {
        command(&site).await?;
    }
    if selected("churn") {
        churn(&site).await?;
    }
    if selected("large-host") {
        let resident = std::hint::black_box(vec![1u8; 2 << 30]);
        boundary(&site, &format!("the same with {:.0} MiB resident", memory_mib("VmRSS")?)).await?;
        drop(std::hint::black_box(resident));
    }
    // The kernel leaves each overlay's work folder with no permissions, even for its owner.
    succeed(Command::new("chmod").args(["-R", "u+rwX"]).arg(&site.top)).await?;
    Ok(folder.close()?)
}

fn main() -> Result {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.enable_all().thread_keep_alive(Duration::from_millis(500)).build()?.block_on(cases())
}
