//! Finding the toolchains behind a `PATH`.
//!
//! A folder of programs is rarely enough: `bin/python` needs `lib/`, and a shim needs its version
//! manager. The folder above is shown whole only where it is plainly a toolchain, because it may just as
//! well be a project or a home.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use super::{Env, links::Links};

/// The variables with which toolchains are found, and find themselves.
pub(crate) const TOOLCHAIN_VARIABLES: &[&str] = &[
    "PATH",
    "HOME",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "GOROOT",
    "JAVA_HOME",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "UV_PYTHON_INSTALL_DIR",
    // Git reads these in place of its settings.
    "EMAIL",
    "GIT_AUTHOR_EMAIL",
    "GIT_AUTHOR_NAME",
    "GIT_COMMITTER_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_LFS_SKIP_SMUDGE",
];

const SYSTEM_PROGRAMS: &[&str] = &["/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];

/// Files that mark a folder as one toolchain: a virtual or conda environment, a JDK, Go, Rust, Node.
const MARKERS: &[&str] = &["pyvenv.cfg", "conda-meta", "lib/modules", "pkg/tool", "lib/rustlib", "lib/node_modules"];

/// Version managers and installers, which own their whole folder in the home.
const MANAGERS: &[&str] = &[
    ".asdf",
    ".bun",
    ".cargo",
    ".deno",
    ".dotnet",
    ".ghcup",
    ".goenv",
    ".jenv",
    ".local/share/fnm",
    ".local/share/mise",
    ".local/share/pnpm",
    ".nodenv",
    ".nvm",
    ".opam",
    ".pixi",
    ".pyenv",
    ".rbenv",
    ".rustup",
    ".rvm",
    ".sdkman",
    ".volta",
];

/// What the programs in `~/.local/bin` are links into.
const IN_LOCAL: &[&str] = &["pipx", "share/pipx", "share/uv", "share/mise", "share/claude"];

/// The real folders to show, outermost first.
pub(super) fn find(env: &Env, home: &Path, staged: &[PathBuf], links: &mut Links) -> Vec<PathBuf> {
    let variable = |name: &str| env.get(OsStr::new(name)).map(PathBuf::from);
    let path = variable("PATH").unwrap_or_default();
    let mut pending: Vec<PathBuf> = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect();
    let mut wanted: Vec<PathBuf> = ["PYENV_ROOT", "GOROOT", "JAVA_HOME"].into_iter().filter_map(variable).collect();
    let mut seen = Vec::new();
    while let Some(folder) = pending.pop() {
        let Some(programs) = links.follow_outside(&folder, staged) else { continue };
        if SYSTEM_PROGRAMS.iter().any(|system| programs == Path::new(system)) || seen.contains(&programs) {
            continue;
        }
        seen.push(programs.clone());
        wanted.push(programs.clone());
        if programs.join("rustup").exists() {
            wanted.push(variable("RUSTUP_HOME").unwrap_or_else(|| home.join(".rustup")));
            wanted.push(variable("CARGO_HOME").unwrap_or_else(|| home.join(".cargo")));
        }
        let mut managers = MANAGERS.iter().map(|manager| Links::default().follow_loosely(&home.join(manager)));
        wanted.extend(managers.find(|manager| programs.starts_with(manager)));
        let Some(prefix) = programs.parent().filter(|_| programs.ends_with("bin")) else { continue };
        if prefix == home.join(".local") {
            wanted.extend(IN_LOCAL.iter().chain(&["lib"]).map(|part| prefix.join(part)));
        } else if MARKERS.iter().any(|marker| prefix.join(marker).exists()) {
            wanted.push(prefix.to_owned());
            pending.extend(base_interpreter(prefix));
        } else if prefix != home {
            wanted.extend(["lib", "lib64", "libexec"].map(|part| prefix.join(part)));
        }
    }
    let too_wide = |folder: &Path| home.starts_with(folder) || super::OWN.iter().any(|own| folder == Path::new(own));
    let real =
        wanted.iter().filter(|folder| folder.is_absolute()).filter_map(|folder| links.follow_outside(folder, staged));
    let mut found: Vec<PathBuf> = real.filter(|folder| folder.is_dir() && !too_wide(folder)).collect();
    found.sort();
    found
}

/// The folder of the Python that a virtual environment was made from.
pub(super) fn base_interpreter(environment: &Path) -> Option<PathBuf> {
    let settings = String::from_utf8(super::host::read(&environment.join("pyvenv.cfg"))?).ok()?;
    let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim() == "home").map(|(_, folder)| PathBuf::from(folder.trim()))
}
