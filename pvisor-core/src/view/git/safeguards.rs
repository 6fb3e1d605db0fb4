//! Keeps git inside from passing over the user's filters and hooks in silence.
//!
//! Either may need anything of the host's, so nobody can tell in advance whether it will work inside.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use super::repository::Repository;
use crate::{
    git_config::{self, Setting},
    view::{
        Env, View,
        host::{User, read},
    },
};

/// How many files a repository's own settings are followed into.
const MOST_INCLUDES: usize = 50;

/// The settings that make each filter among these fail the `git add` if it fails itself.
///
/// Git stores a file as it is if a filter fails, unless the filter is required. Then it must go both ways.
pub(super) fn required_filters<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Vec<Setting> {
    let mut filters = BTreeMap::<_, Vec<&str>>::new();
    for setting in settings.into_iter().filter(|it| it.section == "filter" && !it.text().is_empty()) {
        setting.subsection.iter().for_each(|name| filters.entry(name).or_default().push(&setting.key));
    }
    let mut added = Vec::new();
    for (name, keys) in filters {
        let filter =
            |key: &str, value: &str| Setting { subsection: Some(name.clone()), ..Setting::new("filter", key, value) };
        if keys.contains(&"clean") || keys.contains(&"process") {
            added.extend((!keys.contains(&"smudge") && !keys.contains(&"process")).then(|| filter("smudge", "cat")));
            added.push(filter("required", "true"));
        }
    }
    added
}

/// Only the variable behind `git -c` overrides the settings of a repository or of the system. `GIT_CONFIG_KEY_0` would
/// too, but agents keep variables with such names from their commands.
pub(super) fn impose(settings: impl IntoIterator<Item = Setting>, env: &mut Env) {
    for setting in settings {
        let subsection = setting.subsection.as_ref().map(|name| [name, &b"."[..]].concat()).unwrap_or_default();
        // A name ends at its first `=`.
        if subsection.contains(&b'=') || subsection.contains(&0) {
            continue;
        }
        let pair =
            [setting.section.as_bytes(), b".", &subsection, setting.key.as_bytes(), b"=", setting.text()].concat();
        let quoted = pair.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
        let parameters = env.entry("GIT_CONFIG_PARAMETERS".into()).or_default();
        parameters.push(if parameters.is_empty() { "'" } else { " '" });
        parameters.push(OsStr::from_bytes(&quoted));
        parameters.push("'");
    }
}

impl View {
    /// The repository's own settings, with those that they include. No value of theirs may enter the Run.
    pub(super) fn own_settings(&self, repository: &Repository, user: User<'_>) -> Vec<Setting> {
        let mut pending: Vec<_> =
            repository.settings.iter().rev().map(|it| (it.clone(), repository.common.clone())).collect();
        let (mut all, mut includes) = (Vec::new(), 0);
        while let Some((setting, folder)) = pending.pop() {
            let is_met = |condition: &Vec<u8>| setting.section == "includeif" && repository.meets(condition);
            let is_include = setting.is("include", "path") || setting.subsection.as_ref().is_some_and(is_met);
            if is_include && setting.key == "path" && includes < MOST_INCLUDES {
                includes += 1;
                let named = Path::new(OsStr::from_bytes(setting.text()));
                let file = user.expand(named).unwrap_or_else(|| folder.join(named));
                let included = self.source(&file).and_then(|real| git_config::parse(&read(&real)?).ok());
                pending.extend(included.into_iter().flatten().rev().map(|it| (it, file.with_file_name(""))));
            }
            all.push(setting);
        }
        all
    }

    /// For a Run that gets none of the user's settings.
    pub(crate) fn require_own_filters(&self, env: &mut Env) {
        let Some(repository) = self.roots.first().and_then(|workspace| Repository::around(workspace)) else { return };
        impose(required_filters(&self.own_settings(&repository, User(env))), env);
    }

    /// Warns of the hooks that git runs outside and will not find inside. `named` is the `core.hooksPath` that holds.
    pub(super) fn check_hooks(&mut self, repository: &Repository, named: Option<PathBuf>) {
        if !self.shows(&repository.git_folder) {
            return;
        }
        let folder = named.map_or_else(|| repository.common.join("hooks"), |named| repository.top.join(named));
        let is_program =
            |hook: &Path| hook.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
        let mut skipped: Vec<_> = (std::fs::read_dir(&folder).into_iter().flatten().flatten())
            .filter(|entry| !entry.file_name().as_bytes().contains(&b'.'))
            .filter(|entry| is_program(&entry.path()) && !self.shows_as_spelt(&entry.path()))
            .map(|entry| entry.file_name())
            .collect();
        skipped.sort();
        if !skipped.is_empty() {
            self.warnings.push(format!(
                "git inside will skip the hooks {skipped:?} in {folder:?}: the policy does not let the Run read them"
            ));
        }
    }
}
