//! The executor for machines that allow no namespaces.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bundle::{Claim, Dimension, Evidence, Level, internal::lock};
use cap_std::{ambient_authority, fs::Dir};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{
    landlock::{self, Rules},
    meter::Meter,
    privileges, protocol, root_files,
    running::{self, Running},
    script::{Script, call},
    seccomp::Filter,
    terminal,
};
use crate::{
    Error, Result,
    driver::{Abilities, Backing, HostLoopback, InnerNetwork, ProcessActivity},
    error::blocking,
    executor::{Access, Boundary, Executor, Launch, Plan, Process, ResourceUsage, Sealed, Terminal},
};

const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const USE_NAMESPACES: &str = "use the `Namespaces` executor";

/// Confines a Run with Landlock and seccomp alone, for default containers and stock Ubuntu 24.04.
///
/// It is weaker than [`Namespaces`](super::Namespaces), and a host opts into it. Commands work in a
/// copy of the workspace, at the copy's path. `/tmp` is closed, and `TMPDIR` names a private folder.
/// Paths inside the workspace cannot be hidden or made read-only. With no network driver and no
/// Gateway there is no network at all, and with either the network is only [`Level::Mediated`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Landlocked;

impl Landlocked {
    /// The executor.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl Executor for Landlocked {
    fn abilities(&self) -> Abilities {
        running::abilities()
    }

    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>> {
        Ok(Box::new(blocking(move || Shared::launch(plan)).await?))
    }
}

/// The host's loopback interface, with a note of the ports that drivers listen on.
#[derive(Debug, Default)]
struct OpenPorts(Mutex<Vec<u16>>);

#[async_trait]
impl InnerNetwork for OpenPorts {
    fn is_private(&self) -> bool {
        false
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let listener = HostLoopback.listen(address).await?;
        lock(&self.0).push(listener.local_addr()?.port());
        Ok(listener)
    }

    async fn bind_udp(&self, _: SocketAddr) -> io::Result<UdpSocket> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "commands under Landlock alone have no UDP"))
    }

    fn is_served(&self, port: u16) -> bool {
        lock(&self.0).contains(&port)
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        if self.is_served(address.port()) {
            return HostLoopback.connect(address).await;
        }
        Err(io::Error::new(io::ErrorKind::Unsupported, "commands under Landlock alone cannot run a server"))
    }
}

/// A boundary that shares the host's namespaces.
struct Shared {
    running: Running,
    folders: Arc<Folders>,
    ports: Arc<OpenPorts>,
    /// The first terminal. It is opened before the rules are made, so that commands can open it as `/dev/stderr`.
    terminal: Mutex<Option<Terminal>>,
}

/// The host's folders that commands get.
struct Folders {
    plan: Plan,
    /// Each staged root's real path, and the folder that stands in for it.
    copies: Vec<(PathBuf, PathBuf)>,
}

/// Refuses what Landlock cannot hold, and returns the staged roots with their copies.
fn admit(plan: &Plan) -> Result<Vec<(PathBuf, PathBuf)>> {
    if landlock::abi() < landlock::TRUNCATION {
        let cause = format!("this kernel offers Landlock version {}, and version 3 is needed", landlock::abi());
        return Err(Error::refused(cause, "use Linux 6.2 or later, with `landlock` among its security modules"));
    }
    if !Path::new("/proc/thread-self/children").exists() {
        return Err(Error::refused(
            "the kernel does not list a process's children",
            "build it with CONFIG_PROC_CHILDREN",
        ));
    }
    // A Landlock rule only grants, so nothing within a writable folder can be held to less.
    let refuse = |path: &Path, above: &Path| {
        let cause =
            format!("Landlock cannot treat {} differently from the rest of {}", path.display(), above.display());
        Err(Error::refused(cause, USE_NAMESPACES))
    };
    let with =
        |wanted: fn(Access) -> bool| plan.paths.iter().filter(move |(_, access)| wanted(*access)).map(|(path, _)| path);
    for root in plan.staged.iter().map(|root| &root.path) {
        if let Some(path) = with(|access| !access.only_shows()).find(|path| path.starts_with(root)) {
            return refuse(path, root);
        }
    }
    for through in with(|access| access == Access::WriteThrough) {
        let mut guarded = with(Access::guards).chain(plan.staged.iter().map(|root| &root.path));
        if let Some(path) = guarded.find(|path| path.starts_with(through)) {
            return refuse(path, through);
        }
    }
    let copies = plan.staged.iter().map(|root| match &root.backing {
        Backing::Folder(copy) => Ok((root.path.clone(), copy.clone())),
        Backing::Overlay { .. } => Err(Error::refused("an overlay needs a mount namespace", USE_NAMESPACES)),
    });
    copies.collect()
}

impl Folders {
    fn ruleset(&self, ports: &[u16], terminal: Option<&Terminal>) -> Result<OwnedFd> {
        let mut rules = Rules::on_everything(ports)?;
        let hidden = self.plan.paths.iter().filter(|(_, access)| access.hides());
        let mut hidden: Vec<PathBuf> = hidden.map(|(path, _)| path.clone()).collect();
        let is_named = |path: &Path| {
            let is_whole = |access| access != Access::Toolchain || !root_files::is_public(path);
            self.plan.paths.iter().any(|(named, access)| named == path && is_whole(*access))
        };
        hidden.extend(self.plan.public_only.iter().flat_map(|folder| root_files::find(folder, is_named)));
        for (path, access) in self.plan.paths.iter().filter(|(_, access)| !access.guards()) {
            rules.allow_except(path, *access == Access::WriteThrough, &hidden)?;
        }
        for path in ["/proc", "/sys/devices/system/cpu"] {
            rules.allow_except(Path::new(path), false, &[])?;
        }
        let private = [self.plan.scratch.join("home"), self.plan.scratch.join("tmp")];
        let own = self.copies.iter().map(|(_, copy)| copy).chain(&private).map(PathBuf::as_path);
        for path in own.chain(DEVICES.iter().map(Path::new)) {
            rules.allow_except(path, true, &[])?;
        }
        rules.allow_host_terminal();
        if let Some(terminal) = terminal {
            rules.allow(&terminal.device, true)?;
        }
        rules.into_fd()
    }

    /// Toolchains find their files through `HOME`, so the private one gets a link to each.
    fn furnish(&self, home: &Path) -> io::Result<()> {
        for (path, contents) in &self.plan.files {
            if let Ok(within) = path.strip_prefix(&self.plan.home) {
                let file = home.join(within);
                std::fs::create_dir_all(file.parent().unwrap_or(home))?;
                std::fs::write(&file, contents)?;
                rustix::fs::chmod(file, Plan::mode_of(contents).into())?;
            }
        }
        for (path, _) in self.plan.paths.iter().filter(|(_, access)| *access == Access::Toolchain) {
            if *path == self.plan.home {
                // The whole home is shown. Its cache stays private, since tools must write there.
                for name in std::fs::read_dir(path)?.flatten().map(|entry| entry.file_name()) {
                    if name != ".cache" && home.join(&name).symlink_metadata().is_err() {
                        std::os::unix::fs::symlink(path.join(&name), home.join(name))?;
                    }
                }
            }
            let Some(link) = path.strip_prefix(&self.plan.home).ok().map(|within| home.join(within)) else { continue };
            if let Some(parent) = link.parent().filter(|_| !link.exists()) {
                std::fs::create_dir_all(parent)?;
                std::os::unix::fs::symlink(path, link)?;
            }
        }
        Ok(())
    }
}

impl Shared {
    fn launch(plan: Plan) -> Result<Self> {
        let copies = admit(&plan)?;
        let running = Running::start(&plan, false)?;
        running.remains().scratch = Some(plan.scratch.clone());
        for folder in ["home", "tmp"] {
            std::fs::create_dir_all(plan.scratch.join(folder))
                .map_err(Error::during("making a home and a temporary folder"))?;
        }
        let mut script = Script::new("leaving the host's directory", None);
        call!(script, SYS_chdir, "/");
        running.remains().meter = Some(Meter::install(&plan, running.init.pid, false, &mut script)?);
        running.init.run(script)?;
        // The watcher stays outside the Landlock domain, where commands cannot signal it.
        running.init.order(protocol::WATCH, &[]).map_err(Error::during("starting the boundary"))?;
        Ok(Self {
            running,
            folders: Arc::new(Folders { plan, copies }),
            ports: Arc::default(),
            terminal: Mutex::default(),
        })
    }

    fn evidence(&self, ports: &[u16]) -> Evidence {
        let abi = landlock::abi();
        let mut read = Claim::new(Level::Enforced, "Landlock, on contents and listings")
            .note("whether a path exists, and its size, mode and times, can be learnt anywhere")
            .note("of /sys only devices/system/cpu can be read, whatever the policy shows");
        read.notes.extend(root_files::note(&self.folders.plan));
        let write = Claim::new(
            Level::Enforced,
            "Landlock, on contents and names, but not on modes, times or extended attributes",
        )
        .note("commands work in a copy, not at the workspace's real path")
        .note("/tmp is closed, not private; TMPDIR and HOME name private folders");
        let network = match ports {
            [] => Claim::new(Level::Enforced, "seccomp allows no IP socket"),
            _ if abi >= landlock::TCP => {
                Claim::new(Level::Mediated, "Landlock allows TCP to the drivers' ports, on any host")
            }
            _ => Claim::new(Level::Mediated, "variables point clients at the drivers; any TCP connection can be made"),
        };
        let mut process = if abi >= landlock::SCOPES {
            Claim::new(
                Level::Enforced,
                "Landlock keeps signals, tracing and Unix sockets inside; no capabilities; seccomp",
            )
        } else {
            Claim::new(Level::Mediated, "Landlock keeps tracing inside, but not signals; no capabilities; seccomp")
        };
        process.notes = self.running.limit_notes();
        process.notes.push(
            "the host's processes and their command lines can be listed, and their priorities lowered".to_owned(),
        );
        let mut evidence = Evidence::default();
        evidence.add(Dimension::FileRead, read);
        evidence.add(Dimension::FileWrite, write);
        evidence.add(Dimension::Network, network);
        evidence.add(Dimension::Process, process);
        let credentials = "a clean environment; key stores unreadable; no access to the kernel's keyrings";
        evidence.add(Dimension::Credentials, Claim::new(Level::Enforced, credentials));
        evidence
    }
}

#[async_trait]
impl Boundary for Shared {
    fn network(&self) -> Arc<dyn InnerNetwork> {
        Arc::clone(&self.ports) as _
    }

    async fn seal(&mut self) -> Result<Sealed> {
        let ports = lock(&self.ports.0).clone();
        let [home, tmp] = ["home", "tmp"].map(|name| self.folders.plan.scratch.join(name));
        let filter = Filter::shared(landlock::abi() >= landlock::SOCKET_FILES, !ports.is_empty());
        let (init, folders, allowed) = (Arc::clone(&self.running.init), Arc::clone(&self.folders), ports.clone());
        let terminal = blocking(move || {
            folders
                .furnish(&folders.plan.scratch.join("home"))
                .map_err(Error::during("furnishing the private home"))?;
            let is_wanted = [rustix::stdio::stdout(), rustix::stdio::stderr()].into_iter().any(rustix::termios::isatty);
            let terminal = is_wanted.then(|| terminal::open(rustix::fs::CWD, "/dev/ptmx").ok()).flatten();
            let ruleset = folders.ruleset(&allowed, terminal.as_ref())?;
            let mut script = Script::new("sealing the boundary", None);
            privileges::drop_all(&mut script, Some(ruleset.as_fd()), filter.into(), None);
            init.run(script).map(|_| terminal)
        })
        .await?;
        self.terminal = Mutex::new(terminal);
        self.running.sealed = true;

        let directory = self.folders.copies.first().map_or(&home, |(_, copy)| copy).clone();
        let files =
            Dir::open_ambient_dir(&directory, ambient_authority()).map_err(Error::during("opening the workspace"))?;
        Ok(Sealed::new(self.evidence(&ports), directory).files(files).env("HOME", home).env("TMPDIR", tmp))
    }

    async fn spawn(&self, mut launch: Launch) -> Result<Box<dyn Process>> {
        let in_copy = |(real, copy): &(PathBuf, PathBuf)| Some(copy.join(launch.directory.strip_prefix(real).ok()?));
        if let Some(directory) = self.folders.copies.iter().find_map(in_copy) {
            launch.directory = directory;
        }
        self.running.spawn(launch, rustix::fs::CWD, "/dev/null").await
    }

    async fn open_terminal(&self) -> Result<Terminal> {
        let first = lock(&self.terminal).take();
        first
            .map_or_else(|| terminal::open(rustix::fs::CWD, "/dev/ptmx"), Ok)
            .map_err(Error::during("opening a terminal"))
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
