//! The default executor.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bundle::{Claim, Dimension, Evidence, Level};
use cap_std::fs::Dir;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{
    landlock::{self, Rules},
    meter::Meter,
    mounts::{self, Tree},
    network::{self, PrivateNetwork},
    privileges, renames, root_files,
    running::{self, Running},
    script::{Script, call},
    seccomp::Filter,
    terminal,
};
use crate::{
    Error, Result,
    driver::{Abilities, Ability, Backing, InnerNetwork, ProcessActivity},
    error::blocking,
    executor::{Access, Boundary, Executor, Launch, Plan, Process, ResourceUsage, Sealed, Terminal},
};

/// Confines a Run with user, mount, PID, network, IPC and UTS namespaces, and with Landlock and
/// seccomp as further layers. It needs no root and no helper program. This is the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Namespaces;

impl Namespaces {
    /// The executor.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl Executor for Namespaces {
    fn abilities(&self) -> Abilities {
        running::abilities().with(Ability::Overlay).with(Ability::RealPaths).with(Ability::PrivateNetwork)
    }

    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>> {
        Ok(Box::new(blocking(move || Namespaced::launch(plan)).await?))
    }
}

struct Namespaced {
    running: Running,
    plan: Plan,
    tree: Tree,
    /// The root of the boundary's file tree.
    root: Arc<OwnedFd>,
}

impl Namespaced {
    fn launch(plan: Plan) -> Result<Self> {
        let running = Running::start(&plan, true)?;
        let mut script = Script::new("naming the boundary", Some(super::clone::NO_NAMESPACES));
        // Programs look their own host name up, and this one always resolves.
        call!(script, SYS_sethostname, "localhost", 9);
        network::raise_loopback(&mut script);
        let built = mounts::build(&mut script, &plan);
        running.remains().meter = Some(Meter::install(&plan, running.init.pid, true, &mut script)?);
        let tree = built.into_tree(&running.init.run(script)?)?;

        let mut script = Script::new("hiding root's private files", None);
        mounts::enter(&mut script, &tree);
        let root = call!(script, SYS_openat, libc::AT_FDCWD, "/", libc::O_PATH | libc::O_DIRECTORY);
        script.send_back(root);
        // It hides the names of the host's cgroups, and the kernel may be built without it.
        let cgroups = call!(script, SYS_unshare, libc::CLONE_NEWCGROUP);
        script.optional(cgroups);

        let mut results = running.init.run(script)?;
        let root = Arc::new(results.take_fd(root).map_err(Error::during("opening the boundary's root"))?);
        let boundary = Self { running, tree, plan, root };
        if let Some(meter) = boundary.running.remains().meter.as_mut().filter(|meter| meter.samples_memory()) {
            meter.in_memory = vec![boundary.open(Path::new("/"))?];
        }
        Ok(boundary)
    }

    fn open(&self, path: &Path) -> Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let opened = openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
        opened.map_err(|cause| Error::during(&format!("opening {} inside the boundary", path.display()))(cause))
    }

    fn ruleset(&self) -> Result<Option<OwnedFd>> {
        let Some(mut rules) = Rules::on_writes()? else { return Ok(None) };
        for path in &self.tree.writable {
            rules.allow(self.open(path)?, true)?;
        }
        rules.allow_host_terminal();
        rules.into_fd().map(Some)
    }

    fn overlays(&self) -> Vec<renames::Overlay> {
        let overlays = self.plan.staged.iter().filter_map(|root| match &root.backing {
            Backing::Overlay { lower, .. } => {
                let mounts = self.plan.paths.iter().map(|(path, _)| path).filter(|path| path.starts_with(&root.path));
                Some(renames::Overlay {
                    path: root.path.clone(),
                    lower: lower.clone(),
                    mounts: mounts.cloned().collect(),
                })
            }
            Backing::Folder(_) => None,
        });
        overlays.collect()
    }

    fn evidence(&self, landlock: bool, renames_fail: bool) -> Evidence {
        let mut read = Claim::new(Level::Enforced, "a mount namespace that holds only what the policy shows");
        let mut write = Claim::new(Level::Enforced, "read-only mounts; staged roots; private /tmp and home");
        let layers = if landlock { "seccomp, Landlock" } else { "seccomp" };
        let mut process =
            Claim::new(Level::Enforced, format!("user, PID and IPC namespaces; no capabilities; {layers}"));
        process.notes = self.running.limit_notes();
        read.notes.extend(root_files::note(&self.plan));
        write.notes.push("/tmp, the home and the other private folders together hold at most half the memory".into());
        for (path, access) in &self.tree.absent {
            let (claim, what) = if access.hides() { (&mut read, "hidden") } else { (&mut write, "read-only") };
            claim.notes.push(format!("{} did not exist, so it is not {what}", path.display()));
        }
        for path in &self.tree.unreplaced {
            read.notes.push(format!("{} did not exist, so it is not replaced", path.display()));
        }
        if renames_fail {
            write.notes.push("renaming an existing folder fails with EXDEV: seccomp gave no listener".to_owned());
        }
        let sockets_closed = landlock && landlock::abi() >= landlock::SOCKET_FILES;
        if !sockets_closed {
            process.notes.push("this kernel cannot close a Unix socket that lies in a system folder".to_owned());
        }
        for (path, access) in &self.tree.bound {
            // A Landlock rule covers all that is mounted beneath its folder.
            if !sockets_closed || self.tree.writable.iter().any(|writable| path.starts_with(writable)) {
                process
                    .notes
                    .push(format!("the host's sockets in {} can be reached: it took no overlay", path.display()));
                process.level = Level::Mediated;
            }
            if *access == Access::Toolchain {
                write.notes.push(format!("{} is read-only: it took no private layer", path.display()));
            }
        }
        let mut evidence = Evidence::default();
        evidence.add(Dimension::FileRead, read);
        evidence.add(Dimension::FileWrite, write);
        evidence.add(Dimension::Network, Claim::new(Level::Enforced, "a network namespace with no route out"));
        evidence.add(Dimension::Process, process);
        let credentials = "a clean environment; key stores not mounted; no access to the kernel's keyrings";
        evidence.add(Dimension::Credentials, Claim::new(Level::Enforced, credentials));
        evidence
    }
}

#[async_trait]
impl Boundary for Namespaced {
    fn network(&self) -> Arc<dyn InnerNetwork> {
        Arc::new(PrivateNetwork::new(Arc::clone(&self.running.init)))
    }

    async fn seal(&mut self) -> Result<Sealed> {
        let directory: PathBuf = self.plan.staged.first().map_or(&self.plan.home, |root| &root.path).clone();
        let files = Dir::from(self.open(&directory)?);
        let (ruleset, overlays) = (self.ruleset()?, self.overlays());
        let (landlock, has_overlay) = (ruleset.is_some(), !overlays.is_empty());
        let (init, root) = (Arc::clone(&self.running.init), Arc::clone(&self.root));
        let thread = blocking(move || {
            let mut script = Script::new("sealing the boundary", None);
            let listening = has_overlay.then(|| Filter::namespaced().notifying_renames().into());
            let ruleset = ruleset.as_ref().map(AsFd::as_fd);
            let listener = privileges::drop_all(&mut script, ruleset, Filter::namespaced().into(), listening);
            let mut results = init.run(script)?;
            let listener = listener.and_then(|listener| results.take_fd(listener).ok());
            let serve = |listener| {
                let thread = std::thread::Builder::new().name("pvisor-renames".to_owned());
                thread.spawn(move || renames::serve(&listener, &root, &overlays))
            };
            listener.map(serve).transpose().map_err(Error::during("starting the thread that serves renames"))
        })
        .await?;
        let evidence = self.evidence(landlock, has_overlay && thread.is_none());
        self.running.remains().thread = thread;
        self.running.sealed = true;
        Ok(Sealed::new(evidence, directory).files(files).env("HOME", &self.plan.home))
    }

    async fn spawn(&self, launch: Launch) -> Result<Box<dyn Process>> {
        self.running.spawn(launch, self.root.as_fd(), "dev/null").await
    }

    async fn open_terminal(&self) -> Result<Terminal> {
        terminal::open(&self.root, "dev/pts/ptmx").map_err(Error::during("opening a terminal"))
    }

    fn end_after(&self, time: Duration) {
        self.running.end_after(time);
    }

    async fn usage(&self) -> Result<ResourceUsage> {
        Ok(self.running.usage())
    }

    async fn processes(&self) -> Option<Vec<ProcessActivity>> {
        self.running.processes().await
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.running.set_paused(paused).await
    }

    async fn shut_down(&self) -> Result<()> {
        self.running.shut_down().await
    }
}
