//! Copies the user's git settings into the private home, with the files that they name and without credentials.
//!
//! Conditional includes stay conditional, so git inside follows a change of branch as it does outside.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use super::{
    repository::{self, Repository},
    rules::{self, Kind},
    safeguards::{impose, required_filters},
};
use crate::{
    git_config::{self, Setting},
    view::{
        Env, View,
        host::{User, read},
    },
};

/// Git follows includes no deeper.
const DEEPEST: usize = 10;
/// Includes can multiply, so their number has a limit too.
const MOST_INCLUDES: usize = 500;

/// Where some settings stand.
#[derive(Clone, Copy)]
struct Origin<'a> {
    /// The file as it was named, which is where relative includes start.
    file: &'a Path,
    /// Whether an agent may have written them.
    is_writable: bool,
    /// Whether they hold for the workspace as it is now.
    holds: bool,
    depth: usize,
}

struct Lender<'a> {
    view: &'a mut View,
    user: User<'a>,
    repository: Repository,
    includes: usize,
    /// The name inside of each file that has a copy.
    copies: HashMap<PathBuf, Vec<u8>>,
    /// The patterns that git ignores everywhere, if a setting names their file.
    ignores: Option<Vec<u8>>,
    /// The settings that turn signing on and hold for the workspace.
    signing: Vec<Setting>,
    /// The settings of filters that hold for the workspace.
    filters: Vec<Setting>,
    /// The `core.hooksPath` that holds for it.
    hooks: Option<PathBuf>,
}

impl View {
    /// Lends the settings, and returns the patterns of the user's global ignore file.
    pub(in crate::view) fn lend_git_settings(&mut self, user: User<'_>, env: &mut Env) -> Vec<u8> {
        let has_agent = ["GNUPGHOME", "SSH_AUTH_SOCK"].iter().any(|name| env.contains_key(OsStr::new(name)));
        let has_keys =
            [".gnupg", ".ssh"].iter().any(|store| self.shows(&self.home.join(store)) && self.home.join(store).exists());
        let main = self.home.join(".gitconfig");
        // Where the real home is shown, git reads the user's own file.
        let slot = self.is_vacant(&main).then(|| {
            self.files.push((main, Vec::new()));
            self.files.len() - 1
        });
        let mut lender = Lender {
            repository: self.roots.first().and_then(|workspace| Repository::around(workspace)).unwrap_or_default(),
            view: self,
            user,
            includes: 0,
            copies: HashMap::new(),
            ignores: None,
            signing: Vec::new(),
            filters: Vec::new(),
            hooks: None,
        };
        let file = lender.global(slot.is_some());
        lender.local();
        let Lender { ignores, signing, filters, hooks, repository, .. } = lender;
        let own = self.own_settings(&repository, user);
        let required = required_filters(filters.iter().chain(&own));
        if let Some(slot) = slot {
            self.files[slot].1 = [file, git_config::write(&required)].concat();
        }
        impose(required, env);
        if !has_agent && !has_keys {
            impose(signing.iter().map(|it| Setting::new(&it.section, &it.key, "false")), env);
        }
        let own_hooks =
            own.iter().rfind(|it| it.is("core", "hookspath")).map(|it| Path::new(OsStr::from_bytes(it.text())));
        self.check_hooks(&repository, own_hooks.map(|path| user.expand(path).unwrap_or_else(|| path.into())).or(hooks));
        ignores.unwrap_or_default()
    }
}

impl Lender<'_> {
    /// The contents of `~/.gitconfig` inside.
    fn global(&mut self, is_used: bool) -> Vec<u8> {
        let folder = self.user.folder("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("git"));
        let files = match self.user.0.get(OsStr::new("GIT_CONFIG_GLOBAL")) {
            Some(file) => vec![std::path::absolute(file).ok()],
            None => vec![folder.as_ref().map(|it| it.join("config")), self.user.home().map(|it| it.join(".gitconfig"))],
        };
        let top = Origin { file: Path::new("/"), is_writable: false, holds: true, depth: 0 };
        // Git inside reads the system's file itself, which may name files in the home.
        let system = self.user.variable("GIT_CONFIG_NOSYSTEM").is_none().then(|| {
            let named = self.user.variable("GIT_CONFIG_SYSTEM").map(Path::new);
            let settings = self.file(named.unwrap_or(Path::new("/etc/gitconfig")), top);
            let is_needed = |setting: &Setting| named.is_some() || rules::kind(setting) != Some(Kind::Plain);
            settings.into_iter().flatten().flatten().filter(is_needed).collect::<Vec<_>>()
        });
        let (mut settings, beyond_reach) = (system.unwrap_or_default(), self.signing.clone());
        for file in files.into_iter().flatten() {
            match self.file(&file, top) {
                Some(Ok(more)) => settings.extend(more),
                Some(Err(broken)) => return broken,
                None => {}
            }
        }
        let numbered = |name: &str, at: usize| self.user.0.get(OsStr::new(&format!("GIT_CONFIG_{name}_{at}")));
        let count = self.user.variable("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.parse().ok());
        let pairs = (0..count.unwrap_or(0)).map_while(|at| numbered("KEY", at).zip(numbered("VALUE", at)));
        let from_variables = pairs.filter_map(|(key, value)| Setting::named(key.as_bytes(), value.as_bytes()));
        settings.extend(self.translate(from_variables.collect(), top));
        if is_used {
            self.signing = beyond_reach;
        }

        for (key, name) in [("excludesfile", "ignore"), ("attributesfile", "attributes")] {
            let is_set = settings.iter().any(|setting| setting.is("core", key));
            let Some(usual) = folder.as_ref().map(|folder| folder.join(name)).filter(|_| !is_set) else { continue };
            let Some(contents) = self.contents(&usual) else { continue };
            if name == "ignore" {
                self.ignores.get_or_insert_with(|| contents.clone());
            }
            let inside = self.view.home.join(".config/git").join(name);
            if self.view.is_vacant(&inside) {
                self.view.files.push((inside, contents));
            } else if let Some(copy) = self.copy(&usual, contents) {
                settings.insert(0, Setting::new("core", key, copy));
            }
        }
        git_config::write(&settings)
    }

    /// Git inside reads the repository's own settings, which may name the user's dotfiles or ask for signatures.
    fn local(&mut self) {
        let origin = Origin { file: Path::new(""), is_writable: true, holds: true, depth: 0 };
        let mut settings = self.repository.settings.clone();
        settings.retain(|it| matches!(rules::kind(it), Some(Kind::Include | Kind::File(_) | Kind::Signing)));
        self.translate(settings, origin);
    }

    /// What may enter of a file. If git would reject it, the error is a file that git rejects inside too, so that no
    /// commit is made there without the user's filters.
    fn file(&mut self, file: &Path, from: Origin<'_>) -> Option<Result<Vec<Setting>, Vec<u8>>> {
        let real = self.view.source(file)?;
        let origin = Origin { file, is_writable: self.view.is_writable(&real), depth: from.depth + 1, ..from };
        Some(match git_config::parse(&read(&real)?) {
            Ok(settings) => Ok(self.translate(settings, origin)),
            Err(line) => Err(format!("{}[ # This line of {file:?} is not valid.\n", "\n".repeat(line - 1)).into()),
        })
    }

    fn translate(&mut self, settings: Vec<Setting>, origin: Origin<'_>) -> Vec<Setting> {
        let mut kept = Vec::new();
        for mut setting in settings {
            let Some(kind) = rules::kind(&setting) else { continue };
            let is_filter = setting.section == "filter" && kind == Kind::Command;
            if kind != Kind::Include && rules::is_credential(&setting) {
                if !is_filter || setting.subsection.is_none() {
                    continue;
                }
                setting.value = Some(b"echo 'This filter holds a credential, so it stays outside.' >&2; false".into());
            }
            let path = self.user.expand(Path::new(OsStr::from_bytes(setting.text())));
            if setting.is("core", "hookspath") {
                let folder = path.clone().unwrap_or_else(|| OsStr::from_bytes(setting.text()).into());
                if origin.holds {
                    self.hooks = Some(folder.clone());
                }
                self.view.hook_folders.push(folder);
            }
            match (kind, path) {
                (Kind::Include, _) => {
                    kept.extend(self.include(setting, origin));
                    continue;
                }
                (Kind::Signing, _) => {
                    if origin.holds && matches!(&*setting.key, "gpgsign" | "forcesignannotated") {
                        self.signing.retain(|earlier| !earlier.is(&setting.section, &setting.key));
                        self.signing.extend(setting.is_true().then_some(setting));
                    }
                    continue;
                }
                (Kind::File(word), path) => {
                    let lendable = path.clone().filter(|path| self.may_name(origin, path, word));
                    let contents = lendable.as_ref().and_then(|path| self.contents(path));
                    if origin.holds && setting.is("core", "excludesfile") {
                        self.ignores = Some(contents.clone().unwrap_or_default());
                    }
                    if let Some(copy) = lendable.zip(contents).and_then(|(path, contents)| self.copy(&path, contents)) {
                        setting.value = Some(self.spelt(&setting, copy));
                    }
                }
                (Kind::Certificates, Some(path)) if !origin.is_writable => {
                    let Some(inside) = self.view.lend_certificates(&path) else { continue };
                    let is_copy = inside != path;
                    setting.value =
                        Some(if is_copy { self.name_inside(&inside) } else { path.into_os_string().into_vec() });
                }
                (Kind::Certificates | Kind::Folder, Some(path)) if !self.view.shows_as_spelt(&path) => continue,
                (Kind::Command, _) if !origin.is_writable => self.show_program(setting.text()),
                _ => {}
            }
            kept.push(setting);
        }
        if origin.holds {
            self.filters.extend(kept.iter().filter(|it| it.section == "filter").cloned());
        } else {
            // Its condition may come to hold, as on another branch.
            kept.extend(required_filters(&kept));
        }
        kept
    }

    fn include(&mut self, mut setting: Setting, origin: Origin<'_>) -> Option<Setting> {
        let named = Path::new(OsStr::from_bytes(setting.text()));
        let file = self.user.expand(named).or_else(|| Some(origin.file.parent()?.join(named)))?;
        self.includes += 1;
        if origin.depth > DEEPEST || self.includes > MOST_INCLUDES || !self.may_name(origin, &file, "config") {
            return None;
        }
        let mut holds = origin.holds;
        if setting.section == "includeif" {
            let condition = setting.subsection.take().filter(|condition| !rules::has_password(condition))?;
            let condition = repository::absolute(&condition, origin.file, self.user).unwrap_or(condition);
            let is_met = self.repository.meets(&condition);
            holds &= is_met;
            // In a copy of the workspace, the git folder is not where the condition looks for it.
            if is_met && !self.view.has_real_paths && condition.starts_with(b"gitdir") {
                setting.section = "include".into();
            } else {
                setting.subsection = Some(condition);
            }
        } else if setting.subsection.is_some() {
            return None;
        }
        let contents =
            self.file(&file, Origin { holds, ..origin })?.map_or_else(|broken| broken, |it| git_config::write(&it));
        let copy = self.copy(&file, contents)?;
        setting.value = Some(self.spelt(&setting, copy));
        Some(setting)
    }

    /// Settings that an agent may have written bring in nothing new but git's own dotfiles, such as `~/.gitignore`.
    fn may_name(&self, origin: Origin<'_>, path: &Path, word: &str) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let own_folder = self.user.folder("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("git"));
        let in_home = path.parent() == self.user.home() && name.starts_with(".git");
        !origin.is_writable
            || ((in_home || path.parent() == own_folder.as_deref()) && name.contains(word))
            || self.view.source(path).is_some_and(|real| self.view.is_writable(&real))
    }

    fn contents(&self, path: &Path) -> Option<Vec<u8>> {
        read(&self.view.whole_source(path)?)
    }

    /// Puts a copy where its original lies if that is in the home, and returns its name for a settings file.
    fn copy(&mut self, original: &Path, contents: Vec<u8>) -> Option<Vec<u8>> {
        if let Some(name) = self.copies.get(original) {
            return Some(name.clone());
        }
        let in_home = self.user.home().and_then(|home| original.strip_prefix(home).ok());
        let place = in_home.map(|name| self.view.home.join(name)).filter(|place| self.view.is_vacant(place));
        let place = place.or_else(|| Some(self.view.home.join(self.view.spare_name(original)?)))?;
        let name = self.name_inside(&place);
        self.view.files.push((place, contents));
        self.copies.insert(original.to_owned(), name.clone());
        Some(name)
    }

    /// An executor may put the private home anywhere, so a file there is named by `~`.
    fn name_inside(&self, place: &Path) -> Vec<u8> {
        let name =
            place.strip_prefix(&self.view.home).map_or_else(|_| place.to_owned(), |name| Path::new("~").join(name));
        name.into_os_string().into_vec()
    }

    /// The user's own spelling, if that leads to the copy.
    fn spelt(&self, setting: &Setting, copy: Vec<u8>) -> Vec<u8> {
        let absolute = copy.strip_prefix(b"~").map(|rest| [self.view.home.as_os_str().as_bytes(), rest].concat());
        absolute.filter(|absolute| self.view.has_real_paths && absolute == setting.text()).unwrap_or(copy)
    }

    /// Shows a command's program, if that is named by a path of the host.
    fn show_program(&mut self, command: &[u8]) {
        let command = String::from_utf8_lossy(command).replace("${HOME}", "~").replace("$HOME", "~");
        // Every second piece is in quotes, where a space does not end a word.
        let pieces = command.split(['"', '\'']).enumerate();
        let mut words = pieces.flat_map(|(at, piece)| piece.split(move |letter| letter == ' ' && at % 2 == 0));
        let program = words.find(|word| !word.is_empty()).and_then(|word| self.user.expand(Path::new(word)));
        if let Some(program) = program.filter(|path| path.is_file() && !self.view.shows_as_spelt(path)) {
            self.view.show_file(&program);
        }
    }
}
