//! Carries a profile out for one Run: what is shown, which files are written, and which variables commands get.

use std::{
    ffi::{OsStr, OsString},
    path::{Component, Path, PathBuf},
};

use super::{
    launcher::{self, LAUNCH},
    profile::Profile,
    template::{Piece, pieces},
};
use crate::{
    Error, Result,
    driver::{Abilities, Ability},
    view::{Env, Program, View},
};

/// Where the profile's files go in a boundary with a file tree of its own. No policy puts the host's files there, as
/// it can in the home.
const FOLDER: &str = "/run/pvisor/agent";
/// Where they go in any other, within the home.
const FOLDER_IN_HOME: &str = ".pvisor-agent";

/// A profile, with its program found on the host.
#[derive(Debug)]
pub(crate) struct Setup {
    profile: Profile,
    /// As the `PATH` or the host spells it. A profile whose program is not installed still sets its variables, for an
    /// SDK that brings its own copy.
    program: Option<PathBuf>,
    /// Absolute, or within the home.
    folder: &'static Path,
}

impl Setup {
    pub(crate) fn new(profile: Profile, path: &OsStr, abilities: &Abilities) -> Result<Self> {
        let mut files = profile.files.keys().chain(profile.home_files.keys());
        let is_within = |file: &Path| file.components().all(|part| matches!(part, Component::Normal(_)));
        if let Some(file) = files.find(|file| !is_within(file) || file.file_name().is_none()) {
            let cause = format!("the profile {} has a file at {}", profile.name, file.display());
            return Err(Error::refused(cause, "give a relative path without `..`"));
        }
        let can_run = |file: &PathBuf| file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok();
        let program = match profile.program.as_os_str().as_encoded_bytes().contains(&b'/') {
            true => std::path::absolute(&profile.program).ok().filter(can_run),
            false => std::env::split_paths(path)
                .filter(|folder| folder.is_absolute())
                .map(|folder| folder.join(&profile.program))
                .find(can_run),
        };
        let folder = Path::new(if abilities.has(Ability::RealPaths) { FOLDER } else { FOLDER_IN_HOME });
        Ok(Self { profile, program, folder })
    }

    /// The program, for the view to show where it is installed.
    pub(crate) fn program(&self) -> Option<Program<'_>> {
        Some(Program { path: self.program.as_deref()?, folders_in_home: &self.profile.install_folders })
    }

    /// Adds the profile's files to the view.
    pub(crate) fn add_files(&mut self, view: &mut View) -> Result<()> {
        let mut own: Vec<(PathBuf, Vec<u8>)> =
            self.profile.files.iter().map(|(name, contents)| (name.clone(), contents.clone().into())).collect();
        if self.profile.changes_arguments() {
            own.push((LAUNCH.into(), launcher::launch(&self.profile)));
        }
        if let Some((program, name)) = self.program.as_ref().zip(self.profile.program.file_name()) {
            own.extend(self.stands_in().then(|| (Path::new("bin").join(name), launcher::stand_in(program))));
        }
        for (name, contents) in own {
            if !view.add_private_file(&self.folder.join(name), contents) {
                let cause = format!("the agent's profile needs {}, where the host's files are", self.folder.display());
                return Err(Error::refused(cause, "show or stage only folders beside or below it"));
            }
        }
        let mut in_home = std::mem::take(&mut self.profile.copied);
        for (path, contents) in &self.profile.home_files {
            in_home.entry(path.clone()).or_insert_with(|| contents.clone().into());
        }
        for (path, contents) in in_home {
            view.add_private_file(&path, contents);
        }
        Ok(())
    }

    /// Whether it is for the same program as `other`.
    pub(crate) fn serves(&self, other: &Profile) -> bool {
        self.profile.program.ends_with(&other.program)
    }

    fn stands_in(&self) -> bool {
        self.program.is_some() && self.profile.changes_arguments()
    }

    /// Changes the drivers' variables as the profile says.
    pub(crate) fn set_variables(&self, env: &mut Env, home: &Path, workspace: &Path) {
        // TOML, unlike JSON, wants this one character escaped.
        let workspace = serde_json::Value::from(workspace.to_string_lossy()).to_string().replace('\x7f', r"\u007f");
        env.insert("HOME".into(), home.into());
        env.insert("PVISOR_PROFILE".into(), home.join(self.folder).into());
        env.insert("PVISOR_WORKSPACE_JSON".into(), workspace.into());
        let expand = |template: &str| -> Option<OsString> {
            let parts = pieces(template).into_iter().map(|piece| match piece {
                Piece::Text(text) => Some(OsStr::new(text)),
                Piece::Variable(name) => env.get(OsStr::new(name)).map(OsString::as_os_str),
            });
            parts.collect()
        };
        let set: Vec<_> = self.profile.env.iter().filter_map(|(name, it)| Some((name.into(), expand(it)?))).collect();
        env.retain(|name, _| name.to_str().is_none_or(|name| !self.profile.env_remove.contains(name)));
        env.extend(set);
    }

    /// Puts the program's stand-in first on the `PATH`.
    pub(crate) fn lead_path(&self, env: &mut Env, home: &Path) {
        if let Some(path) = env.get_mut(OsStr::new("PATH")).filter(|_| self.stands_in()) {
            *path = [home.join(self.folder).join("bin").as_os_str(), path].join(OsStr::new(":"));
        }
    }

    /// Sends a command that names the program by a path, and so misses the stand-in, through the launcher.
    pub(crate) fn adapt(&self, argv: &mut Vec<OsString>, home: &Path) {
        let Some(named) = argv.first().filter(|named| named.as_encoded_bytes().contains(&b'/')) else { return };
        if self.profile.changes_arguments() && Path::new(named).file_name() == self.profile.program.file_name() {
            argv.insert(0, home.join(self.folder).join(LAUNCH).into());
        }
    }
}
