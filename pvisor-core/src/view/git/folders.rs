//! Decides what a Run sees of a repository beyond its workspace.

use std::path::{Path, PathBuf};

use super::repository::Repository;
use crate::{
    driver::{EnclosingRepository, FsDriver},
    policy::Policy,
    view::{
        Env, View, account_home,
        host::{User, read},
        links::Links,
    },
};

/// The files above the workspace that change what git does in it.
const RULE_FILES: &[&str] = &[".git", ".gitattributes", ".gitignore", ".gitmodules", ".lfsconfig", ".mailmap"];

/// The files in which coding agents look for a project's instructions, in each folder up to the top of the work tree.
const INSTRUCTION_FILES: &[&str] = &["AGENTS.md", "AGENTS.override.md", "CLAUDE.md", ".claude/CLAUDE.md", "GEMINI.md"];

/// The real paths that the policy hides.
pub(crate) fn hidden(policy: &Policy, workspace: &Path) -> Vec<PathBuf> {
    policy.hide.iter().map(|path| Links::default().follow_loosely(&workspace.join(path))).collect()
}

/// Why the repository around the workspace is not to be staged. Through its history, a Run can read all that it tracks.
pub(crate) fn objection(
    repository: &EnclosingRepository,
    workspace: &Path,
    policy: &Policy,
    user: &Env,
    bundle: &Path,
) -> Option<&'static str> {
    let EnclosingRepository { work_tree, git_folder } = repository;
    let real = |path: &Path| Links::default().follow_loosely(path);
    let workspace = real(workspace);
    let overlaps = |path: &Path, folder: &Path| path.starts_with(folder) || folder.starts_with(path);
    let mut homes = User(user).home().map(PathBuf::from).into_iter().chain(account_home());
    let ceilings = User(user).variable("GIT_CEILING_DIRECTORIES").unwrap_or_default();
    let mut ceilings = std::env::split_paths(ceilings).filter(|it| it.is_absolute()).map(|it| real(&it));
    if homes.any(|home| real(&home).starts_with(work_tree)) {
        Some("it holds the whole home")
    } else if hidden(policy, &workspace).iter().any(|path| work_tree.starts_with(path) || overlaps(path, git_folder)) {
        Some("the policy hides it")
    } else if policy.write_through.iter().any(|path| overlaps(&real(path), git_folder)) {
        Some("the policy writes through to it")
    } else if real(bundle).starts_with(git_folder) {
        Some("the Bundle lies in its git folder")
    } else if ceilings.any(|it| it.starts_with(work_tree) && workspace.starts_with(&it) && it != workspace) {
        Some("GIT_CEILING_DIRECTORIES rules it out")
    } else {
        None
    }
}

impl View {
    /// Warns if git finds a repository from the workspace outside, and will not inside.
    pub(crate) fn check_git_folder(&mut self, objection: Option<&str>) {
        let workspace = self.roots.first().filter(|workspace| !workspace.join(".git").is_dir());
        let Some(Repository { git_folder, .. }) = workspace.and_then(|workspace| Repository::around(workspace)) else {
            return;
        };
        let cause = match objection {
            _ if self.has_real_paths && self.shows(&git_folder) => return,
            _ if !self.has_real_paths => "commands work in a copy of the workspace",
            Some(objection) => objection,
            None => "it is not staged, as when it tracks a hidden file or none in the workspace, or has a split index",
        };
        self.warnings.push(format!("git inside will not find the repository {git_folder:?}: {cause}"));
    }

    /// Copies the agents' tracked instructions from the folders between the top of the work tree and the workspace.
    pub(crate) fn lend_instructions_above(&mut self, work_tree: &Path, driver: &dyn FsDriver) {
        let folders = self.directory().ancestors().skip(1).take_while(|folder| folder.starts_with(work_tree));
        // One is often a link to another, and both ends must be tracked.
        let found: Vec<_> = (folders.flat_map(|folder| INSTRUCTION_FILES.iter().map(|name| folder.join(name))))
            .filter(|file| file.is_file() && self.is_vacant(file) && !self.policy_hides(file))
            .filter_map(|file| Some([self.whole_source(&file).filter(|real| real.starts_with(work_tree))?, file]))
            .collect();
        let tracked = driver.tracked(found.as_flattened());
        for [real, file] in found.into_iter().filter(|ends| ends.iter().all(|end| tracked.contains(end))) {
            self.files.extend(read(&real).map(|contents| (file, contents)));
        }
    }

    /// Copies git's own files from the folders between the top of the work tree and the workspace.
    pub(crate) fn lend_rules_above(&mut self, work_tree: &Path) {
        // A merge or a change of branch writes to the rest of the work tree, and fails halfway if it cannot.
        if self.access(work_tree).is_none() && !self.home.starts_with(work_tree) && work_tree != Path::new("/tmp") {
            self.private.push(work_tree.to_owned());
        }
        let workspace = self.directory().to_owned();
        let folders = workspace.ancestors().skip(1).take_while(|folder| folder.starts_with(work_tree));
        for file in folders.flat_map(|folder| RULE_FILES.iter().map(|name| folder.join(name))) {
            // Git follows no link to one of them either.
            let is_file = file.symlink_metadata().is_ok_and(|found| found.is_file());
            if is_file && self.is_vacant(&file) && !self.policy_hides(&file) {
                self.files.extend(read(&file).map(|contents| (file, contents)));
            }
        }
    }
}
