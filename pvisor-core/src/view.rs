//! Working out what of the host a Run sees.

mod certificates;
pub(crate) mod git;
mod host;
mod installation;
mod key_stores;
mod links;
mod mask;
mod pythons;
mod secrets;
mod toolchains;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    driver::StagedRoot,
    executor::{Access, Plan},
    policy::{Limits, Policy, Secrets, check_plain},
};
pub use certificates::host_certificates;
use host::User;
pub(crate) use installation::Program;
use links::Links;
pub use mask::Mask;
pub(crate) use toolchains::TOOLCHAIN_VARIABLES;

/// A Run's variables.
pub(crate) type Env = BTreeMap<OsString, OsString>;

const SYSTEM: &[&str] = &["/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// Those of the system's folders in which an administrator keeps private files.
const ADMINISTERED: &[&str] = &["/etc", "/opt", "/usr/local/etc"];

/// Folders that the boundary has its own of.
const OWN: &[&str] = &["/dev", "/proc", "/sys", "/tmp", "/run"];

/// A policy, resolved against the host's files.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) roots: Vec<PathBuf>,
    /// In order of path, then of rank, so the last that applies to a path governs it.
    paths: Vec<(PathBuf, Access)>,
    /// What the policy itself hides or makes read-only, whether or not the host shows it.
    exceptions: Vec<(PathBuf, Access)>,
    links: Links,
    files: Vec<(PathBuf, Vec<u8>)>,
    /// The files that the stage shows without their secrets.
    pub(crate) masked: Vec<(PathBuf, Mask)>,
    /// What the Evidence says of secrets.
    pub(crate) notes: Vec<String>,
    home: PathBuf,
    private: Vec<PathBuf>,
    public_only: Vec<PathBuf>,
    /// Whether the host's real home is known, and so where its key stores are.
    pub(crate) knows_home: bool,
    /// Whether the executor puts staged roots, and files outside the home, at their real paths.
    pub(crate) has_real_paths: bool,
    /// The contents of the user's global ignore file.
    pub(crate) global_ignores: Vec<u8>,
    /// Each `core.hooksPath` in the user's own settings.
    pub(crate) hook_folders: Vec<PathBuf>,
    /// What will not work inside as it does outside.
    pub(crate) warnings: Vec<String>,
    limits: Limits,
}

impl View {
    /// The default policy, with nothing staged.
    pub(crate) fn bare() -> Result<Self> {
        Self::resolve(&Policy::new(), &[], &Env::new(), None, None, None)
    }

    /// Checks all that can be checked before anything is created. `roots` and `bundle` are as the host spelt them.
    /// `user` has the variables of the user whose tools the Run gets.
    pub(crate) fn resolve(
        policy: &Policy,
        roots: &[PathBuf],
        env: &Env,
        user: Option<&Env>,
        program: Option<Program<'_>>,
        bundle: Option<&Path>,
    ) -> Result<Self> {
        let mut links = Links::default();
        let roots = resolve_roots(roots, &mut links)?;
        let account_home = account_home();
        let named_home = env.get(std::ffi::OsStr::new("HOME")).map(PathBuf::from).filter(|home| home.is_absolute());
        let real_home = named_home.or_else(|| account_home.clone()).map(|home| links.follow_loosely(&home));
        let home = real_home.clone().filter(|home| can_be_home(home)).unwrap_or_else(|| "/home/agent".into());
        let mut view = Self {
            roots,
            paths: Vec::new(),
            exceptions: Vec::new(),
            links,
            files: Vec::new(),
            masked: Vec::new(),
            notes: Vec::new(),
            home,
            private: Vec::new(),
            public_only: Vec::new(),
            knows_home: real_home.is_some(),
            has_real_paths: true,
            global_ignores: Vec::new(),
            hook_folders: Vec::new(),
            warnings: Vec::new(),
            limits: policy.limits.clone(),
        };

        for folder in SYSTEM {
            if let Ok(real) = view.links.follow(Path::new(folder)) {
                view.add(real, Access::System);
            }
        }
        if rustix::process::geteuid().is_root() && !policy.show.contains(&Secrets::RootFiles) {
            view.public_only = ADMINISTERED.iter().filter_map(|folder| Path::new(folder).canonicalize().ok()).collect();
            view.public_only.retain(|folder| view.paths.iter().any(|(system, _)| folder.starts_with(system)));
            view.public_only.clone().into_iter().for_each(|folder| view.add(folder, Access::System));
        }
        // The host's own list would name its machines, and send their names past the network policy's DNS.
        view.replace_file(Path::new("/etc/hosts"), b"127.0.0.1 localhost\n::1 localhost ip6-localhost\n".to_vec());
        for path in &policy.read {
            view.add_read(path)?;
        }
        for path in &policy.write_through {
            let real = view.named(path)?;
            if view.roots.contains(&real) {
                let cause = io::Error::other("it is staged, and cannot be written through as well");
                return Err(Error::PolicyPath { path: path.clone(), cause });
            }
            view.add(real, Access::WriteThrough);
        }
        let mut installed = toolchains::find(env, &view.home, &view.roots, &mut view.links);
        if let Some(program) = program {
            installed.extend(installation::find(program, &view.home, &view.roots, &mut view.links));
        }
        for folder in installed {
            let wanted = match view.access(&folder) {
                None => true,
                // It is shown already, and needs a layer only if the host could write there.
                Some(Access::System | Access::Read) => {
                    rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK).is_ok()
                }
                Some(_) => false,
            };
            if wanted {
                view.add(folder, Access::Toolchain);
            }
        }
        user.into_iter().for_each(|user| view.add_pythons(User(user)));
        for store in key_stores::find(real_home.iter().chain(&account_home), env) {
            let named = view.paths.iter().any(|(path, _)| *path == store);
            // Settings without a credential are the Run's to edit, as in a repository of dotfiles.
            let is_harmless = || view.is_staged(&store) && key_stores::is_mere_settings(&store);
            if !named && view.shows(&store) && !is_harmless() {
                view.add(store, Access::KeyStore);
            }
        }
        view.add_exceptions(policy)?;
        let is_whole = |folder: &PathBuf| {
            view.is_staged(folder) || !matches!(view.access(folder), Some(Access::System | Access::ReadOnly))
        };
        view.public_only = view.public_only.iter().filter(|folder| !is_whole(folder)).cloned().collect();
        if let Some(bundle) = bundle {
            view.keep_out(bundle)?;
        }
        Ok(view)
    }

    fn add(&mut self, path: PathBuf, access: Access) {
        let place = self.paths.binary_search_by(|(other, its)| (other, its.rank()).cmp(&(&path, access.rank())));
        if let Err(at) = place {
            self.paths.insert(at, (path, access));
        }
    }

    fn named(&mut self, path: &Path) -> Result<PathBuf> {
        let refuse = |cause| Error::PolicyPath { path: path.to_owned(), cause };
        let real = self.links.follow(path).map_err(refuse)?;
        if real == Path::new("/") || real == Path::new("/dev") || real.starts_with("/proc") {
            return Err(refuse(io::Error::other("the boundary has its own")));
        }
        Ok(real)
    }

    fn add_read(&mut self, path: &Path) -> Result<()> {
        let refuse = |cause| Error::PolicyPath { path: path.to_owned(), cause };
        if path.canonicalize().map_err(refuse)? == Path::new("/") {
            for entry in std::fs::read_dir("/").map_err(refuse)? {
                let path = entry.map_err(refuse)?.path();
                let usable = rustix::fs::access(&path, rustix::fs::Access::READ_OK).is_ok();
                let is_there = OWN.iter().chain(ADMINISTERED).any(|own| path == Path::new(own));
                if usable && (path.is_dir() || path.is_file()) && !is_there {
                    self.add_read(&path)?;
                }
            }
            return Ok(());
        }
        let real = self.named(path)?;
        if !real.is_dir() && !real.is_file() {
            return Err(refuse(io::Error::other("a socket, FIFO or device cannot be read-only; use `write_through`")));
        }
        if real.starts_with("/sys") {
            return Ok(());
        }
        // Tools expect to write in their home and in /tmp, also when the real ones are shown.
        if self.home.starts_with(&real) && self.home.is_dir() {
            self.add(self.home.clone(), Access::Toolchain);
        }
        if real != self.home {
            let access = if real == Path::new("/tmp") { Access::Toolchain } else { Access::Read };
            self.add(real, access);
        }
        Ok(())
    }

    fn add_exceptions(&mut self, policy: &Policy) -> Result<()> {
        let exceptions = policy.read_only.iter().map(|path| (path, Access::ReadOnly));
        for (path, access) in exceptions.chain(policy.hide.iter().map(|path| (path, Access::Hidden))) {
            let refuse = |cause| Error::PolicyPath { path: path.clone(), cause };
            let full = match self.roots.first() {
                Some(workspace) => workspace.join(path),
                None if path.is_absolute() => path.clone(),
                None => return Err(refuse(io::Error::other("it is relative, and the Run has no workspace"))),
            };
            if full.symlink_metadata().is_err() {
                check_plain(path).map_err(|cause| refuse(io::Error::other(cause)))?;
            }
            let real = Links::default().follow_loosely(&full);
            if real.starts_with("/proc") || real.starts_with("/sys") || real == Path::new("/dev") {
                return Err(refuse(io::Error::other("the boundary has its own")));
            }
            if access == Access::Hidden {
                if real == Path::new("/") || self.roots.contains(&real) {
                    return Err(refuse(io::Error::other("hiding it would leave the Run nowhere to work")));
                }
                self.paths.retain(|(shown, _)| !shown.starts_with(&real));
            }
            // Only a stage can hold back what is made later.
            if access == Access::ReadOnly && !real.exists() && !self.is_staged(&real) {
                return Err(refuse(io::Error::new(io::ErrorKind::NotFound, "it does not exist, and is not staged")));
            }
            self.exceptions.push((real.clone(), access));
            if self.shows(&real) {
                self.add(real, access);
            } else if access == Access::ReadOnly {
                return Err(refuse(io::Error::other("the Run cannot see it; use `read` to show it")));
            }
        }
        Ok(())
    }

    /// The Bundle is the Run's record, so the Run neither sees nor changes it.
    fn keep_out(&mut self, bundle: &Path) -> Result<()> {
        let bundle = Links::default().follow_loosely(bundle);
        if let Some(root) = self.roots.iter().find(|root| bundle.starts_with(root)) {
            return Err(Error::BundleInsideWorkspace { bundle, root: root.clone() });
        }
        if self.shows(&bundle) {
            self.add(bundle, Access::Hidden);
        }
        Ok(())
    }

    /// The rule that governs a path, leaving staged roots aside.
    fn access(&self, path: &Path) -> Option<Access> {
        self.paths.iter().rev().find(|(above, _)| path.starts_with(above)).map(|(_, access)| *access)
    }

    fn is_staged(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }

    fn shows(&self, path: &Path) -> bool {
        self.is_staged(path) || self.access(path).is_some_and(|access| !access.hides())
    }

    /// The paths within staged roots that must not change.
    pub(crate) fn protected(&self) -> Vec<PathBuf> {
        let guarded = self.paths.iter().filter(|(path, access)| access.guards() && self.is_staged(path));
        // If one of these moved with its folder, the secret would not move along.
        let is_git_folder = |root: &PathBuf| root.join("HEAD").is_file();
        let stays = |path: &Path| {
            self.roots
                .iter()
                .any(|root| path.starts_with(if is_git_folder(root) { root.clone() } else { root.join(".git") }))
        };
        let masked = self.masked.iter().filter(|(path, mask)| match mask {
            Mask::Empty | Mask::Settings | Mask::Json => true,
            Mask::GitSettings => !stays(path),
            Mask::Logins => false,
        });
        guarded.map(|(path, _)| path).chain(masked.map(|(path, _)| path)).cloned().collect()
    }

    /// Where commands start: the workspace, or without one the home.
    pub(crate) fn directory(&self) -> &Path {
        self.roots.first().unwrap_or(&self.home)
    }

    /// The paths there that are written through or guarded, relative to it and in order.
    pub(crate) fn guards_in_directory(&self) -> Vec<(PathBuf, Access)> {
        let within = |(path, access): &(PathBuf, _)| Some((path.strip_prefix(self.directory()).ok()?.into(), *access));
        self.paths.iter().filter(|(_, access)| !access.only_shows()).filter_map(within).collect()
    }

    /// Leaves out the host's system folders, with the guards that only they needed. The policy's own stay, since the
    /// executor's system may have any of those paths.
    pub(crate) fn leave_out_system(&mut self) {
        self.links.forget(SYSTEM);
        self.public_only.clear();
        for (path, access) in std::mem::take(&mut self.paths) {
            if access != Access::System && (!access.guards() || self.shows(&path)) {
                self.add(path, access);
            }
        }
        self.exceptions.sort_by(|(one, _), (other, _)| one.cmp(other));
        for (path, access) in self.exceptions.clone() {
            if self.access(&path) != Some(Access::Hidden) {
                self.add(path, access);
            }
        }
    }

    /// Lends the user's certificate authorities and git settings, and adds the variables for them that `env` lacks.
    pub(crate) fn lend_settings(&mut self, user: &Env, env: &mut Env) {
        self.lend_authorities(User(user), env);
        self.global_ignores = self.lend_git_settings(User(user), env);
    }

    /// Writes a file at an absolute path or one within the home, and says whether it could: not where the host's own
    /// files are shown or staged.
    pub(crate) fn add_private_file(&mut self, path: &Path, contents: Vec<u8>) -> bool {
        let path = self.links.follow_known(&self.home.join(path));
        let is_private = !self.is_staged(&path) && self.access(&path).is_none_or(|access| access == Access::System);
        if is_private {
            self.files.push((path, contents));
        }
        is_private
    }

    /// Replaces a file, at the end of any links that lead to it.
    pub(crate) fn replace_file(&mut self, path: &Path, contents: Vec<u8>) {
        let real = self.links.follow_loosely(path);
        self.files.retain(|(replaced, _)| *replaced != real);
        self.files.push((real, contents));
    }

    pub(crate) fn plan(&self, staged: Vec<StagedRoot>, scratch: PathBuf) -> Plan {
        // What a staged root holds is shown already, and in its staged state.
        let shown_twice = |(path, access): &&(PathBuf, Access)| access.only_shows() && self.is_staged(path);
        Plan {
            staged,
            paths: self.paths.iter().filter(|entry| !shown_twice(entry)).cloned().collect(),
            links: self.links.clone().into_list(),
            files: self.files.clone(),
            home: self.home.clone(),
            private: self.private.clone(),
            public_only: self.public_only.clone(),
            scratch,
            limits: self.limits.clone(),
        }
    }
}

fn resolve_roots(spelt: &[PathBuf], links: &mut Links) -> Result<Vec<PathBuf>> {
    let mut roots: Vec<PathBuf> = Vec::new();
    for path in spelt {
        let refuse = |cause| Error::Workspace { path: path.clone(), cause };
        let real = links.follow(path).map_err(refuse)?;
        std::fs::read_dir(&real).map_err(refuse)?;
        if let Some(other) = roots.iter().find(|other| real.starts_with(other) || other.starts_with(&real)) {
            return Err(refuse(io::Error::other(format!("it overlaps {}, which is staged too", other.display()))));
        }
        roots.push(real);
    }
    Ok(roots)
}

/// The home of the host's account, from the password file, since the environment is not ours to read.
fn account_home() -> Option<PathBuf> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read("/etc/passwd").ok()?;
    let accounts = String::from_utf8_lossy(&accounts);
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
    account.split(':').nth(5).map(PathBuf::from).filter(|home| home.is_absolute())
}

/// Service accounts have homes such as `/` or `/usr/sbin`, which a private one must not cover.
fn can_be_home(home: &Path) -> bool {
    let mut reserved = SYSTEM.iter().chain(&["/dev", "/proc", "/sys"]).map(Path::new);
    let own_folder_in_opt = home.parent().is_some_and(|parent| parent.starts_with("/opt")) && home.is_dir();
    own_folder_in_opt || !reserved.any(|folder| folder.starts_with(home) || home.starts_with(folder))
}
