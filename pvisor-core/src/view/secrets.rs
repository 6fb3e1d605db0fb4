//! Finds the files that a Run sees only without their secrets, and refuses to hide what git would show.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use super::{Env, Mask, View, git::credentials, host::read};
use crate::{
    Error, Result,
    driver::{FsDriver, Survey},
    executor::Access,
    policy::{Policy, Secrets},
};

/// Where package managers read settings, within a toolchain, a home or a shown folder. `*` stands for any name.
const IN_FOLDER: &[&str] = &[
    ".bunfig.toml",
    ".cargo/config",
    ".cargo/config.toml",
    ".condarc",
    ".config/pip/pip.conf",
    ".config/uv/uv.toml",
    ".mambarc",
    ".npmrc",
    ".pip/pip.conf",
    "condarc",
    "condarc.d/*",
    "envs/*/.condarc",
    "envs/*/pip.conf",
    "etc/npmrc",
    "go.env",
    "installs/*/*/etc/npmrc",
    "installs/*/*/pip.conf",
    "lib/node_modules/npm/npmrc",
    "node-versions/*/installation/etc/npmrc",
    "pip.conf",
    "versions/*/etc/npmrc",
    "versions/*/pip.conf",
    "versions/node/*/etc/npmrc",
];

/// The same in the system's folders, from the root.
const IN_SYSTEM: &[&str] = &[
    "etc/apt/sources.list",
    "etc/apt/sources.list.d/*",
    "etc/conda/.condarc",
    "etc/conda/condarc",
    "etc/conda/condarc.d/*",
    "etc/environment",
    "etc/npmrc",
    "etc/pip.conf",
    "etc/uv/uv.toml",
    "etc/xdg/pip/pip.conf",
    "opt/*/.condarc",
    "opt/*/etc/npmrc",
    "opt/*/pip.conf",
    "usr/etc/npmrc",
    "usr/lib/node_modules/npm/npmrc",
    "usr/local/cargo/config.toml",
    "usr/local/etc/npmrc",
    "usr/local/lib/node_modules/npm/npmrc",
    "usr/local/pip.conf",
    "usr/pip.conf",
];

/// What a file of this name holds, if git ignores it.
fn ignored_kind(name: &OsStr) -> Option<(Secrets, Mask)> {
    const TEMPLATES: &[&str] = &["default", "defaults", "dist", "example", "sample", "template", "tpl"];
    let name = name.to_str()?;
    match name {
        ".npmrc" | ".yarnrc.yml" | ".pypirc" | ".condarc" | "pip.conf" => {
            Some((Secrets::ToolchainCredentials, Mask::Settings))
        }
        ".netrc" | "_netrc" | ".pgpass" => Some((Secrets::ToolchainCredentials, Mask::Empty)),
        ".mcp.json" | "mcp.json" | "settings.local.json" => Some((Secrets::ToolchainCredentials, Mask::Json)),
        ".git-credentials" => Some((Secrets::GitCredentials, Mask::Empty)),
        _ => {
            let is_env = matches!(name, ".envrc" | ".flaskenv" | ".dev.vars")
                || name.ends_with(".env")
                || [".env.", ".env-", ".env_", ".envrc."].iter().any(|start| name.starts_with(start));
            let is_template = || name.split(['.', '-', '_']).any(|word| TEMPLATES.contains(&word));
            (is_env && !is_template()).then_some((Secrets::EnvFiles, Mask::Empty))
        }
    }
}

/// The paths below `folder` that a pattern may stand for.
fn expand(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some((before, after)) = pattern.split_once('*') else {
        return vec![if pattern.is_empty() { folder.to_owned() } else { folder.join(pattern) }];
    };
    let entries = std::fs::read_dir(folder.join(before)).into_iter().flatten().flatten();
    entries.flat_map(|entry| expand(&entry.path(), after.trim_start_matches('/'))).collect()
}

impl View {
    /// Masks each kind of secret that the policy does not show.
    pub(crate) fn mask_secrets(&mut self, policy: &Policy, driver: Option<&dyn FsDriver>, env: &mut Env) {
        let hides = |kind| !policy.show.contains(&kind);
        let is_wanted = |name: &OsStr| ignored_kind(name).is_some_and(|(kind, _)| hides(kind));
        // The survey is the one part of a start that grows with the workspace.
        let is_needed =
            [Secrets::EnvFiles, Secrets::GitCredentials, Secrets::ToolchainCredentials].into_iter().any(hides);
        let survey = driver
            .filter(|_| is_needed)
            .and_then(|driver| driver.survey(&self.roots, &self.global_ignores, &is_wanted));
        let stage_masks = survey.is_some();
        let Survey { ignored, mut git_folders, skipped } = survey.unwrap_or_default();
        let unread = |folder: PathBuf| format!("no repository was looked for in {}, which is large", folder.display());
        self.notes.extend(skipped.into_iter().map(unread));

        let kind = |file: PathBuf| ignored_kind(file.file_name()?).map(|(_, mask)| (file, mask));
        let mut files: Vec<(PathBuf, Mask)> = ignored.into_iter().filter_map(kind).collect();
        let shown = self.paths.iter().filter(|(_, access)| matches!(access, Access::Toolchain | Access::Read));
        let staged_home = Some(&self.home).filter(|home| self.is_staged(home));
        let folders: Vec<&PathBuf> = shown.map(|(path, _)| path).chain(staged_home).collect();
        if hides(Secrets::ToolchainCredentials) {
            let within = folders.iter().flat_map(|folder| IN_FOLDER.iter().flat_map(|name| expand(folder, name)));
            let system = IN_SYSTEM.iter().flat_map(|name| expand(Path::new("/"), name));
            let named = env.get(OsStr::new("CARGO_HOME")).map(PathBuf::from).filter(|folder| folder.is_absolute());
            let cargo = named.into_iter().chain([self.home.join(".cargo")]);
            let cargo = cargo.flat_map(|folder| ["config", "config.toml"].map(|name| folder.join(name)));
            files.extend(within.chain(system).chain(cargo).map(|file| (file, Mask::Settings)));
        }
        if hides(Secrets::GitCredentials) {
            git_folders.extend(folders.iter().copied().chain(&self.roots).map(|folder| folder.join(".git")));
            git_folders.extend(self.roots.iter().filter(|root| root.join("HEAD").is_file()).cloned());
            let global = [self.home.join(".gitconfig"), self.home.join(".config/git/config"), "/etc/gitconfig".into()];
            let git_folders = BTreeSet::from_iter(git_folders);
            files.extend(credentials::files(git_folders, global.into(), |file| self.shows(file)));
        }
        for (file, mask) in files {
            self.mask(&file, mask, stage_masks);
        }
        if self.access(Path::new("/etc/gitconfig")) == Some(Access::KeyStore) {
            // Git stops at a settings file that it cannot open.
            env.entry("GIT_CONFIG_NOSYSTEM".into()).or_insert("1".into());
        }
    }

    fn mask(&mut self, file: &Path, mask: Mask, stage_masks: bool) {
        let contents = file.exists().then(|| read(file)).flatten();
        let Some(original) = contents.filter(|original| mask.changes(original)) else { return };
        let Ok(file) = file.canonicalize() else { return };
        let access = self.access(&file);
        let is_named = self.paths.iter().any(|(path, access)| *path == file && *access != Access::ReadOnly);
        let is_done = self.masked.iter().any(|(path, _)| *path == file) || self.files.iter().any(|(it, _)| *it == file);
        if is_named || is_done || !self.shows(&file) || access.is_some_and(Access::hides) {
            return;
        }
        let is_staged = self.is_staged(&file);
        let how = if mask == Mask::Empty { "reads as empty" } else { "is shown without its credentials" };
        if access == Some(Access::WriteThrough) || (is_staged && !stage_masks && !self.has_real_paths) {
            self.notes.push(format!("{} holds a credential, and can be read", file.display()));
        } else if is_staged && stage_masks {
            self.notes.push(format!("{} {how}", file.display()));
            self.masked.push((file, mask));
        } else if self.has_real_paths {
            self.notes.push(format!("{} {how}", file.display()));
            self.files.push((file, mask.apply(&original)));
        } else {
            self.notes.push(format!("{} holds a credential, and is hidden", file.display()));
            self.add(file, Access::KeyStore);
        }
    }

    /// The paths within staged roots that the Run does not see as they are, so that git must leave them alone.
    pub(crate) fn concealed(&self) -> Vec<PathBuf> {
        let hidden = self.paths.iter().filter(|(path, access)| access.hides() && self.is_staged(path));
        let masked = self.masked.iter().map(|(path, _)| path);
        let in_work_tree = |path: &&PathBuf| !path.iter().any(|name| name == ".git");
        hidden.map(|(path, _)| path).chain(masked).filter(in_work_tree).cloned().collect()
    }

    /// Refuses a Run whose git would show what a masked file holds now.
    pub(crate) fn check_masked_history(&mut self, policy: &Policy, driver: &dyn FsDriver) -> Result<()> {
        let masked = self.masked.iter().map(|(path, _)| path);
        let files: Vec<PathBuf> = masked.filter(|path| !path.iter().any(|name| name == ".git")).cloned().collect();
        let mut shown = driver.contents_in_git(&self.roots, &files);
        shown.retain(|(_, git_folder)| !self.policy_hides(&git_folder.join("objects")));
        if let Some((path, _)) = shown.first().filter(|_| !policy.accept_git_history) {
            return Err(Error::refused(
                format!("{} is masked, but git's history would show what it holds", path.display()),
                "replace the secrets in it, hide the git folder, or accept that with `Policy::accept_git_history`",
            ));
        }
        self.notes.extend(shown.into_iter().map(|(path, _)| format!("git's history shows {}", path.display())));
        Ok(())
    }

    /// Refuses a Run whose git would show a key store, or a path that the policy hides.
    pub(crate) fn check_history(&mut self, policy: &Policy, driver: &dyn FsDriver) -> Result<()> {
        let named = self.exceptions.iter().filter(|(_, access)| *access == Access::Hidden);
        let stores = self.paths.iter().filter(|(path, access)| *access == Access::KeyStore && self.is_staged(path));
        let hidden: Vec<PathBuf> = named.chain(stores).map(|(path, _)| path.clone()).collect();
        if hidden.is_empty() {
            return Ok(());
        }
        let mut shown = driver.in_git_history(&self.roots, &hidden);
        shown.retain(|(_, git_folder)| !self.policy_hides(&git_folder.join("objects")));
        if let Some((path, _)) = shown.first().filter(|_| !policy.accept_git_history) {
            let cause = format!("{} is hidden, but git's history would show it", path.display());
            return Err(Error::refused(
                cause,
                "accept that with `Policy::accept_git_history`, or hide the git folder too",
            ));
        }
        for (path, _) in shown {
            self.notes.push(format!("git's history shows {}", path.display()));
            // Should a command take the index's mark off a key store, git must fail, and not read it as empty.
            if self.access(&path) == Some(Access::KeyStore) {
                self.paths.retain(|(other, _)| *other != path);
                self.add(path, Access::Hidden);
            }
        }
        Ok(())
    }
}
