//! Finding out what this machine can enforce, by building boundaries on it.

use std::{fmt, path::Path, time::Duration};

use bundle::Evidence;

use crate::{
    Error, Result,
    driver::{Backing, StagedRoot},
    executor::{Executor, Landlocked, Namespaces, Plan},
    linux,
    policy::Limits,
};

/// What this machine can enforce. Each error names the step that failed, its cause and a remedy.
#[derive(Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The Evidence of the default executor, with a note on how each limit would be held.
    pub namespaces: Result<Evidence>,
    /// Whether it can stage on a kernel overlay in the temporary folder. If not, a workspace is copied.
    pub overlay: Result<()>,
    /// The Evidence of the executor for machines without namespaces.
    pub landlocked: Result<Evidence>,
    /// The kernel's Landlock version, or 0 without Landlock.
    pub landlock_version: u32,
}

/// Builds one boundary of each kind in the system's temporary folder, and takes it down again.
pub async fn probe() -> Result<Probe> {
    let failed = || Error::during::<std::io::Error>("making a folder for the probe");
    let folder = tempfile::tempdir().map_err(failed())?;
    let top = folder.path().canonicalize().map_err(failed())?;
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| top.join(name));
    [&lower, &upper, &work].into_iter().try_for_each(std::fs::create_dir).map_err(failed())?;
    let root = StagedRoot::new(&lower, Backing::Overlay { lower: vec![lower.clone()], upper, work });
    let probe = Probe {
        namespaces: build(&Namespaces::new(), Vec::new(), &top).await,
        overlay: build(&Namespaces::new(), vec![root], &top).await.map(drop),
        landlocked: build(&Landlocked::new(), Vec::new(), &top).await,
        landlock_version: linux::landlock_abi(),
    };
    linux::remove_scratch(&top)?;
    Ok(probe)
}

async fn build(executor: &dyn Executor, staged: Vec<StagedRoot>, folder: &Path) -> Result<Evidence> {
    let mut plan = Plan::new(staged, folder.join("scratch"))?;
    plan.limits = Limits::new().memory(1 << 30).processes(100).cpu_time(Duration::from_secs(60));
    let mut boundary = executor.launch(plan).await?;
    let evidence = boundary.seal().await?.evidence;
    boundary.shut_down().await?;
    Ok(evidence)
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, found) in [("Namespaces (the default)", &self.namespaces), ("Landlocked (opt-in)", &self.landlocked)]
        {
            match found {
                Ok(evidence) => writeln!(f, "{name}: works\n{evidence}")?,
                Err(cause) => writeln!(f, "{name}: does not work\n{cause}\n")?,
            }
        }
        match (&self.overlay, &self.namespaces) {
            (Ok(()), _) => writeln!(f, "Kernel overlay: works")?,
            (Err(cause), Ok(_)) => {
                writeln!(f, "Kernel overlay: {cause}; workspaces are copied, unless Bundles lie on ext4, XFS or Btrfs")?
            }
            (Err(_), Err(_)) => writeln!(f, "Kernel overlay: needs namespaces; workspaces are copied")?,
        }
        writeln!(
            f,
            "Landlock version: {} (Linux 6.2 has 3, which `Landlocked` needs; 9 closes socket files)",
            self.landlock_version
        )?;
        writeln!(
            f,
            "A limit that is sampled can be held by a cgroup instead: delegate one, and name it with `Limits::cgroup`."
        )
    }
}
