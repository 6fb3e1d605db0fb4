//! Finds the paths that the host's own tools run, or take commands from, without being asked: the settings and hooks of
//! coding agents, editors and shells, and git's hooks wherever its settings or a link put them, and the scripts that
//! all of these start.

mod settings;
mod shell;

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use pvisor_core::driver::git_paths;

use self::shell::Runs;
use crate::{
    Flag,
    contents::{self, PACKED},
    git::worktree::{self, Checkout},
    node::Node,
    path::{Key, RelPath},
    survey::Item,
};

/// Files, and folders with all in them, at any depth and in any case.
const NAMES: &[&str] = &[
    // Coding agents: hooks, MCP servers, plugins, and skills and commands that run a shell.
    ".aider.conf.yml",
    ".amazonq",
    ".claude",
    ".clinerules/hooks",
    ".codex",
    ".continue",
    ".crush.json",
    ".cursor",
    ".factory",
    ".gemini",
    ".github/hooks",
    ".kilocode",
    ".kiro",
    ".mcp.json",
    ".opencode",
    ".qwen",
    ".roo",
    ".windsurf",
    "crush.json",
    "opencode.json",
    "opencode.jsonc",
    // Editors: tasks that start when the folder opens, and settings that name programs.
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals-2.el",
    ".dir-locals.el",
    ".exrc",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".nvim.lua",
    ".nvimrc",
    ".vscode",
    ".zed",
    // Shells, on entering the folder.
    ".config/mise",
    ".direnv",
    ".envrc",
    ".envrc.local",
    ".mise",
    "mise/conf.d",
    "mise/config.toml",
    // What the usual git hooks read their commands from.
    ".husky",
    ".lefthook",
    ".lefthook-local",
    ".pre-commit-config.yaml",
];

/// Whether a file is one of those that have many spellings: with or without a dot in front, a variant, and a format.
fn is_settings_file(name: &[u8]) -> bool {
    let mut parts = name.strip_prefix(b".").unwrap_or(name).split(|&byte| byte == b'.');
    matches!(
        (parts.next(), parts.next_back()),
        (Some(b"lefthook" | b"lefthook-local"), Some(b"yml" | b"yaml" | b"toml" | b"json" | b"jsonc"))
            | (Some(b"mise"), Some(b"toml"))
    ) || name.ends_with(b".code-workspace")
}

/// A script's paths are tried from no more folders than this.
const FOLDERS: usize = 16;

/// As many as the kernel follows.
const LINKS: usize = 40;

/// Whether a path has one of the [`NAMES`] in it, or is a link that could supply the rest of one.
fn has_name(path: &RelPath, node: &Node) -> bool {
    let path = path.bytes().to_ascii_lowercase();
    let (mut rest, is_link) = (&path[..], matches!(node, Node::Link { .. }));
    loop {
        let starts =
            |text: &[u8], start: &[u8]| text.strip_prefix(start).is_some_and(|it| matches!(it, [] | [b'/', ..]));
        let matches = |name: &&str| starts(rest, name.as_bytes()) || (is_link && starts(name.as_bytes(), rest));
        // Agents keep whole checkouts in these, whose files are the project's.
        let is_checkout = rest.starts_with(b".claude/worktrees/") || rest.starts_with(b".gemini/worktrees/");
        let slash = rest.iter().position(|&byte| byte == b'/');
        if (rest.starts_with(b".") || rest.starts_with(b"mise/") || slash.is_none())
            && !is_checkout
            && NAMES.iter().any(matches)
        {
            return true;
        }
        let Some(slash) = slash else { return is_settings_file(rest) };
        rest = &rest[slash + 1..];
    }
}

/// How much a path of the host's stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// A folder or a link on the way. Replacing it leads the tool elsewhere.
    Way,
    /// The top of a work tree that is also its folder of hooks.
    Hooks,
    /// It, and all below it.
    All,
}

/// Where the host's settings and links lead its tools, whether or not anything is there yet.
#[derive(Default)]
pub(crate) struct Autorun {
    /// By absolute path in lower case.
    places: BTreeMap<(Vec<u8>, Reach), Flag>,
    seen: HashSet<PathBuf>,
    /// The scripts that have been read, each with the folder in which it starts.
    followed: HashSet<(PathBuf, PathBuf)>,
    folders: Vec<Option<PathBuf>>,
}

fn lower(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().to_ascii_lowercase()
}

impl Autorun {
    /// Looks at the top of each root, and at each folder that has a change below it. `users` has the values of
    /// `core.hooksPath` in the user's own settings.
    pub(crate) fn find(folders: Vec<Option<PathBuf>>, items: &[Item], users: &[PathBuf]) -> Self {
        let mut found = Self::default();
        let mut above: HashSet<Key> = (0..folders.len()).map(|root| Key::new(root, RelPath::default())).collect();
        for item in items.iter().filter(|item| item.after.is_some()) {
            _ = item.key.ancestors().all(|folder| above.insert(folder));
        }
        // What the Attempt made holds nothing of the host's.
        for item in items.iter().filter(|item| item.creates_folder()) {
            above.remove(&item.key);
        }
        for key in above {
            let Some(folder) = folders[key.root].as_ref().map(|root| root.join(key.path.as_path())) else { continue };
            let folder: PathBuf = folder.components().collect();
            let checkout =
                if key.path.is_root() { Checkout::around(&folder) } else { Checkout::at(&folder).ok().flatten() };
            checkout.iter().for_each(|checkout| found.add_repository(checkout, users));
            found.add_project(&folder);
        }
        Self { folders, ..found }
    }

    fn add_project(&mut self, folder: &Path) {
        let present: HashSet<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.file_name()).collect();
        let is_present = |name: &&&str| name.split('/').next().is_some_and(|first| present.contains(OsStr::new(first)));
        for name in NAMES.iter().filter(is_present) {
            self.add_links(&folder.join(name), Flag::Autorun, 3);
        }
        for name in present.iter().filter(|name| is_settings_file(name.as_bytes())) {
            self.add_links(&folder.join(name), Flag::Autorun, 0);
        }
        for name in settings::FILES.iter().filter(is_present) {
            let text = read(&folder.join(name)).unwrap_or_default();
            for runs in settings::runs(name, &String::from_utf8_lossy(&text)) {
                self.add_runs(folder, runs);
            }
        }
        for name in [".envrc", ".envrc.local"].iter().filter(is_present) {
            self.add_called_by(folder, vec![(folder.join(name), true)]);
        }
        if is_present(&&".husky") {
            self.add_called_by(folder, hooks_in(&folder.join(".husky"), false));
        }
    }

    /// Adds the files that a command in `folder` runs, and those that they run in turn.
    fn add_runs(&mut self, folder: &Path, runs: Runs) {
        let scripts = self.add_files(&[folder], runs);
        self.add_called_by(folder, scripts);
    }

    /// Adds each file as seen from each of `starts`, and returns them with whether a shell reads them.
    fn add_files(&mut self, starts: &[&Path], runs: Runs) -> Vec<(PathBuf, bool)> {
        let entered = runs.folders.iter().flat_map(|folder| starts.iter().map(move |start| start.join(folder)));
        let folders: Vec<PathBuf> = starts.iter().map(PathBuf::from).chain(entered).take(FOLDERS).collect();
        let files =
            runs.files.iter().flat_map(|(file, is_shell)| folders.iter().map(move |at| (at.join(file), *is_shell)));
        let files = files.filter(|(file, _)| !file.is_dir());
        files.map(|(file, is_shell)| (self.add(&file, Flag::Autorun, Reach::All), is_shell)).collect()
    }

    /// Adds what the shell scripts among these run, when they start in `folder`.
    fn add_called_by(&mut self, folder: &Path, mut scripts: Vec<(PathBuf, bool)>) {
        while let Some((script, is_shell)) = scripts.pop() {
            let Ok(real) = script.canonicalize() else { continue };
            if !self.followed.insert((folder.to_owned(), real.clone())) {
                continue;
            }
            let text = read(&real).filter(|text| contents::is_text(text)).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let runs_in_shell = match text.lines().next().filter(|line| line.starts_with("#!")) {
                Some(line) => line.split_whitespace().any(|word| word.ends_with("sh")),
                None => real.extension().is_none_or(|extension| extension.as_bytes().ends_with(b"sh")),
            };
            if is_shell || runs_in_shell {
                // A variable in front of a path most often stands for the project's folder, or for the script's own.
                let mut starts = vec![folder];
                starts.extend(script.parent().into_iter().chain(real.parent()));
                starts.dedup();
                scripts.extend(self.add_files(&starts, Runs::of(&text)));
            }
        }
    }

    fn add_repository(&mut self, checkout: &Checkout, users: &[PathBuf]) {
        let mut files = vec![checkout.common.join("config"), checkout.private.join("config.worktree")];
        let (mut hooks, mut commands) = (users.to_vec(), Vec::new());
        while let Some(file) = files.pop() {
            let real = self.add(&file, Flag::GitConfig, Reach::All);
            // The same settings can serve several work trees.
            if !self.seen.insert(checkout.top.join(real.strip_prefix("/").unwrap_or(&real))) {
                continue;
            }
            let named = git_paths(&read(&real).unwrap_or_default());
            let beside = |path: PathBuf| match path.strip_prefix("~") {
                Ok(rest) => std::env::home_dir().unwrap_or_default().join(rest),
                Err(_) => path,
            };
            files.extend(named.includes.into_iter().map(|it| file.parent().unwrap_or(&file).join(beside(it))));
            hooks.extend(named.hooks.into_iter().map(beside));
            commands.extend(named.commands);
        }
        self.add_links(&checkout.common.join("hooks"), Flag::GitHook, 1);
        let mut scripts = hooks_in(&checkout.common.join("hooks"), false);
        for folder in hooks.iter().map(|folder| checkout.top.join(folder)) {
            let is_top = folder.canonicalize().is_ok_and(|real| real == checkout.top);
            self.add(&folder, Flag::GitHook, if is_top { Reach::Hooks } else { Reach::All });
            self.add_links(&folder, Flag::GitHook, u32::from(!is_top));
            scripts.extend(hooks_in(&folder, is_top));
        }
        self.add_called_by(&checkout.top, scripts);
        commands.iter().for_each(|command| self.add_runs(&checkout.top, Runs::of(command)));
    }

    /// Adds what `path` leads to if that is elsewhere, and the same for what lies up to `depth` folders below it.
    fn add_links(&mut self, path: &Path, flag: Flag, depth: u32) {
        if path.is_symlink() || path.parent().is_some_and(Path::is_symlink) {
            self.add(path, flag, Reach::All);
        }
        let entries = (depth > 0).then(|| fs::read_dir(path).ok()).flatten().into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file())) {
            if !["worktrees", "node_modules"].iter().any(|name| entry.file_name() == *name) {
                self.add_links(&entry.path(), flag, depth - 1);
            }
        }
    }

    /// Follows the links in `path`, whose end need not exist, and notes each step. Returns the end.
    fn add(&mut self, path: &Path, flag: Flag, reach: Reach) -> PathBuf {
        let steps =
            |path: &Path| path.components().rev().map(|step| PathBuf::from(step.as_os_str())).collect::<Vec<_>>();
        let (mut here, mut ahead, mut links) = (PathBuf::new(), steps(path), 0..LINKS);
        while let Some(step) = ahead.pop() {
            match step.components().next() {
                Some(Component::CurDir) => {}
                Some(Component::ParentDir) => _ = here.pop(),
                _ => here.push(step),
            }
            self.places.entry((lower(&here), Reach::Way)).or_insert(flag);
            if let Some(target) = fs::read_link(&here).ok().filter(|_| links.next().is_some()) {
                here.pop();
                ahead.extend(steps(&target));
            }
        }
        self.places.entry((lower(&here), reach)).or_insert(flag);
        here
    }

    /// How putting `node` at `key` could make one of the host's tools run something.
    pub(crate) fn flag(&self, key: &Key, node: &Node) -> Option<Flag> {
        self.flag_by_place(key, node)
            .or_else(|| (!node.is_folder() && has_name(&key.path, node)).then_some(Flag::Autorun))
    }

    /// The same by the host's settings and links alone, for git's own files: a branch may have any name.
    pub(crate) fn flag_by_place(&self, key: &Key, node: &Node) -> Option<Flag> {
        self.folders[key.root].as_ref().filter(|_| !node.is_folder()).and_then(|root| {
            let (path, top) = (lower(&root.join(key.path.as_path())), root.as_os_str().len());
            let at = |end: usize, reach| self.places.get(&(path[..end].to_vec(), reach)).copied();
            let mut ends = (top..path.len()).filter(|&end| path[end] == b'/');
            let is_hook = is_hook(key.path.name().as_bytes());
            (at(path.len(), Reach::All))
                .or_else(|| at(path.len(), Reach::Way).filter(|_| matches!(node, Node::Link { .. })))
                .or_else(|| at(ends.clone().next_back().filter(|_| is_hook)?, Reach::Hooks))
                .or_else(|| ends.find_map(|end| at(end, Reach::All)))
        })
    }
}

fn is_hook(name: &[u8]) -> bool {
    name == b"update" || (name.contains(&b'-') && !name.contains(&b'.'))
}

/// The hooks in a folder. Unless it is the top of the work tree, that is every file but git's samples.
fn hooks_in(folder: &Path, is_top: bool) -> Vec<(PathBuf, bool)> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let names =
        names.filter(|name| if is_top { is_hook(name.as_bytes()) } else { !name.as_bytes().ends_with(b".sample") });
    names.map(|name| (folder.join(name), false)).collect()
}

fn read(file: &Path) -> Option<Vec<u8>> {
    let real = file.canonicalize().ok()?;
    worktree::read(real.parent()?, real.file_name()?.to_str()?, PACKED)
}
