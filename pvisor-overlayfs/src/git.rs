//! What staging must know of git. It reads git's files, and never runs git, which would obey the agent's config.

mod commits;
pub(crate) mod exposure;
pub(crate) mod index;
pub(crate) mod masks;
mod objects;
mod reftable;
pub(crate) mod sparse;
mod split;
pub(crate) mod stand_ins;
pub(crate) mod summary;
pub(crate) mod survey;
pub(crate) mod tracked;
pub(crate) mod upkeep;
pub(crate) mod worktree;

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use pvisor_core::driver::StageRequest;

pub(crate) use self::objects::hex;
use self::worktree::Checkout;
use crate::{
    Flag, Result,
    contents::PACKED,
    node::Node,
    path::{Key, RelPath},
    record::{OuterIgnores, Setup, StagedFolder, WorkTree},
    tree::Tree,
};

/// Where a path lies in a git folder.
pub(crate) struct Place<'a> {
    /// The git folder.
    pub(crate) repository: Key,
    /// The names below it.
    pub(crate) names: Vec<&'a [u8]>,
}

impl<'a> Place<'a> {
    pub(crate) fn of(setup: &Setup, key: &'a Key) -> Option<Self> {
        let depth = if setup.roots[key.root].git {
            0
        } else {
            key.path.names().position(|name| name.eq_ignore_ascii_case(b".git"))? + 1
        };
        let top = key.path.names().take(depth).fold(RelPath::default(), |top, name| top.join(OsStr::from_bytes(name)));
        Some(Self { repository: Key::new(key.root, top), names: key.path.names().skip(depth).collect() })
    }

    /// Whether the first names can be those of a submodule or a worktree, which have git folders of their own.
    fn is_nested(&self) -> bool {
        matches!(self.names.first(), Some(&(b"modules" | b"worktrees")))
    }

    /// The names without the `worktrees/NAME` of a linked worktree.
    fn own_names(&self) -> &[&'a [u8]] {
        if let [b"worktrees", _, own @ ..] = &self.names[..] { own } else { &self.names }
    }

    /// If this is a ref, the file that holds it when it has none of its own.
    pub(crate) fn packed_refs(&self) -> Option<Key> {
        matches!(self.names[..], [b"refs", _, ..]).then(|| self.repository.join("packed-refs"))
    }

    pub(crate) fn is_index(&self) -> bool {
        let in_refs = self.names.contains(&&b"refs"[..]);
        matches!(self.names[..], [b"index"]) || (self.is_nested() && !in_refs && self.names.ends_with(&[b"index"]))
    }

    /// Whether it is one of the binary files that hold refs.
    pub(crate) fn is_reftable(&self) -> bool {
        matches!(self.names[..], [.., b"reftable", name] if name != reftable::LIST.as_bytes())
    }

    /// Whether it is an object, a pack or a folder of them, whose name says what it holds.
    pub(crate) fn is_object(&self) -> bool {
        let Some(at) = self.names.iter().rposition(|&name| name == b"objects") else { return false };
        let is_hex = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
        (at == 0 || self.is_nested())
            && match self.names[at + 1..] {
                [b"pack", name] => name.starts_with(b"pack-"),
                [fan] => fan.len() == 2 && is_hex(fan),
                [fan, name] => fan.len() == 2 && is_hex(fan) && name.len() >= 38 && is_hex(name),
                _ => false,
            }
    }

    /// How putting `node` here could make git run something.
    pub(crate) fn flag(&self, node: &Node) -> Option<Flag> {
        const SETTINGS: [&[u8]; 8] = [
            b"config",
            b"config.worktree",
            b"commondir",
            b"gitdir",
            b"attributes",
            b"alternates",
            b"git-rebase-todo",
            b"strategy",
        ];
        if node.is_folder() {
            return None;
        }
        // A `.git` file, or a link, sends git to another folder's hooks and config.
        let Some((name, folders)) = self.names.split_last().filter(|_| !matches!(node, Node::Link { .. })) else {
            return Some(Flag::GitConfig);
        };
        if matches!(folders.first(), Some(&(b"refs" | b"logs"))) {
            None
        } else if folders.iter().any(|folder| folder.eq_ignore_ascii_case(b"hooks")) && !name.ends_with(b".sample") {
            Some(Flag::GitHook)
        } else {
            SETTINGS.iter().any(|setting| name.eq_ignore_ascii_case(setting)).then_some(Flag::GitConfig)
        }
    }
}

pub(crate) fn is_git_folder(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir() && path.join("refs").is_dir()
}

/// Opens the indexes and the packed refs that the Attempt's git will use. Git on the host replaces these
/// for mere upkeep, and the open files then still have what the Attempt began with.
pub(crate) fn pin(root: &StagedFolder, all_roots: &[PathBuf]) -> Result<Vec<(RelPath, File)>> {
    let folder = root.path.as_path();
    let top = RelPath::default().join(if root.git { "" } else { ".git" });
    let mut paths = vec![top.join("index"), top.join("packed-refs")];
    if root.git {
        let linked = all_roots.iter().filter_map(|root| Checkout::around(root)).map(|checkout| checkout.private);
        paths.extend(linked.filter_map(|private| Some(RelPath::below(folder, &private)?.join("index"))));
        paths.sort();
        paths.dedup();
    }
    let mut tree = Tree::observe(folder)?;
    Ok(paths.into_iter().filter_map(|path| tree.open_file(&path).ok().flatten().map(|file| (path, file))).collect())
}

/// What the stage must remember of the repository beyond the workspace.
pub(crate) fn surroundings(request: &StageRequest) -> (Option<WorkTree>, Vec<OuterIgnores>) {
    let Some(workspace) = request.roots.first() else { return Default::default() };
    let staged = Checkout::around(workspace).and_then(|checkout| {
        let mut roots = request.roots.iter().enumerate().skip(1);
        let private =
            roots.find_map(|(root, folder)| Some(Key::new(root, RelPath::below(folder, &checkout.private)?)))?;
        Some((WorkTree { top: checkout.top.as_path().into(), index: private.join("index") }, checkout))
    });
    let (mut files, mut top) = (Vec::new(), workspace.as_path());
    if let Some((_, checkout)) = &staged {
        top = &checkout.top;
        let above = workspace.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
        files.extend(above.map(|folder| (folder, worktree::read(folder, ".gitignore", PACKED))));
        files.push((top, worktree::read(&checkout.common, "info/exclude", PACKED)));
    }
    files.push((top, Some(request.global_ignores.clone())));
    let ignores = files.into_iter().filter_map(|(folder, file)| {
        let text = String::from_utf8_lossy(file.as_ref()?);
        let lines: Vec<&str> = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        let workspace = RelPath::below(folder, workspace).filter(|_| !lines.is_empty())?;
        Some(OuterIgnores { workspace, patterns: lines.join("\n") })
    });
    let ignores = ignores.collect();
    (staged.map(|(work_tree, _)| work_tree), ignores)
}
