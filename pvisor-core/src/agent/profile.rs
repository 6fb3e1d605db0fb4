//! Holds one agent's profile as plain data.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

/// The variables, arguments and files with which one agent program runs inside a boundary.
///
/// Start from a built-in profile, from [`new`](Self::new), or from any format that serde reads.
///
/// ```
/// use pvisor_core::agent::Profile;
///
/// let goose = Profile::new("goose", "goose").env("OPENAI_HOST", "${OPENAI_BASE_URL}").env("GOOSE_MODE", "auto");
/// let careful = Profile::codex().args(["-c", "model_reasoning_effort=high"]);
/// ```
///
/// In a variable's value and in an argument, `${NAME}` stands for a variable that a driver sets, such as the Gateway's
/// `OPENAI_BASE_URL`, or for one of these:
///
/// | Name | Value |
/// |---|---|
/// | `HOME` | The private home |
/// | `PVISOR_PROFILE` | The folder of the profile's [`file`](Self::file)s |
/// | `PVISOR_WORKSPACE_JSON` | The workspace's path as a JSON string, which TOML reads too |
///
/// A variable or a group of arguments that names one that is not set is left out, so a profile works without a Gateway too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Profile {
    pub(super) name: String,
    pub(super) program: PathBuf,
    #[serde(default)]
    pub(super) install_folders: Vec<PathBuf>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) env_remove: BTreeSet<String>,
    #[serde(default)]
    pub(super) args: Vec<Arguments>,
    #[serde(default)]
    pub(super) forced_options: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) files: BTreeMap<PathBuf, String>,
    #[serde(default)]
    pub(super) home_files: BTreeMap<PathBuf, String>,
    #[serde(default)]
    pub(super) user: UserFiles,
    /// What was read from the user's home. It is no part of the profile's description.
    #[serde(skip)]
    pub(super) copied: BTreeMap<PathBuf, Vec<u8>>,
}

/// Arguments that go before the caller's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Arguments {
    pub(super) add: Vec<String>,
    #[serde(default)]
    pub(super) unless: Vec<String>,
}

/// What of the user's home can come along.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct UserFiles {
    pub(super) instructions: Vec<PathBuf>,
    /// Each file, with the keys that come along.
    pub(super) settings: BTreeMap<PathBuf, Vec<String>>,
    /// Each folder that a variable of the host's can put elsewhere, with that variable.
    pub(super) moved_by: BTreeMap<PathBuf, String>,
}

/// No built-in profile has this name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no agent profile {name:?}; the built-in ones are {}", known.join(", "))]
#[non_exhaustive]
pub struct UnknownProfile {
    /// The name that was asked for.
    pub name: String,
    /// The names that there are.
    pub known: Vec<String>,
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

impl Profile {
    /// A profile that only shows the install folder of `program`, and names the agent in the record.
    pub fn new(name: impl Into<String>, program: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            program: program.into(),
            install_folders: Vec::new(),
            env: BTreeMap::new(),
            env_remove: BTreeSet::new(),
            args: Vec::new(),
            forced_options: BTreeMap::new(),
            files: BTreeMap::new(),
            home_files: BTreeMap::new(),
            user: UserFiles::default(),
            copied: BTreeMap::new(),
        }
    }

    /// The agent's name in the record.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The program's name, or its path.
    pub fn get_program(&self) -> &std::path::Path {
        &self.program
    }

    /// Replaces the program: a name to find on the Run's `PATH`, or a path of the host.
    pub fn program(self, program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), ..self }
    }

    /// Names a folder in the home where the agent installs itself or its tools. It is shown if it exists.
    ///
    /// The program's npm packages or Python environment are found without this.
    pub fn install_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.install_folders.push(folder.into());
        self
    }

    /// Sets a variable for every command. The Run's own [`env`](crate::Run::env) overrides it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Takes away a variable that a driver or this profile sets.
    pub fn env_remove(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.env.remove(&name);
        self.env_remove.insert(name);
        self
    }

    /// Adds a group of arguments before the caller's own, whenever the program is started by its name or as a command.
    pub fn args(self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args_unless(args, [""; 0])
    }

    /// Adds such a group, unless the caller gives one of these options, alone or with `=`.
    pub fn args_unless(
        mut self,
        args: impl IntoIterator<Item = impl Into<String>>,
        options: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.args.push(Arguments { add: strings(args), unless: strings(options) });
        self
    }

    /// Replaces the value that the caller gives to an option, where no other value can work inside.
    pub fn force_option(mut self, option: impl Into<String>, value: impl Into<String>) -> Self {
        self.forced_options.insert(option.into(), value.into());
        self
    }

    pub(super) fn changes_arguments(&self) -> bool {
        !self.args.is_empty() || !self.forced_options.is_empty()
    }

    /// Puts a file into `${PVISOR_PROFILE}`, for a variable or an argument to name.
    pub fn file(mut self, name: impl Into<PathBuf>, contents: impl Into<String>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    /// Puts a file into the private home, unless the policy shows the host's own folder there.
    pub fn home_file(mut self, path: impl Into<PathBuf>, contents: impl Into<String>) -> Self {
        self.home_files.insert(path.into(), contents.into());
        self
    }

    /// Names a file or folder of instructions in the user's home, for `with_user_settings` to copy. The last part of
    /// the path may be a pattern, such as `*.md`.
    pub fn user_instructions(mut self, path: impl Into<PathBuf>) -> Self {
        self.user.instructions.push(path.into());
        self
    }

    /// Names a settings file in the user's home, and adds to the keys that `with_user_settings` copies from it. The
    /// last part of the path may be a pattern.
    ///
    /// A key is a path with dots, in which `*` stands for any one name. The file's ending says whether it is JSON, TOML,
    /// YAML or `.env`.
    pub fn user_settings(
        mut self,
        path: impl Into<PathBuf>,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.user.settings.entry(path.into()).or_default().extend(strings(keys));
        self
    }

    /// Says that the user's `folder` in the home lies elsewhere if the host has this variable.
    pub fn user_folder_variable(mut self, folder: impl Into<PathBuf>, variable: impl Into<String>) -> Self {
        self.user.moved_by.insert(folder.into(), variable.into());
        self
    }
}
