//! Looks through the roots for repositories, and for ignored files with certain names.

use std::{
    collections::{HashMap, VecDeque},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use pvisor_core::driver::Survey;
use rustix::fs::{self, FileType, Mode, OFlags, RawDir};

use super::worktree::{Checkout, read};
use crate::contents::PACKED;

/// So many names are read wherever they are. From then on only folders that a repository does not ignore are entered.
const ANYWHERE: usize = 2000;
/// A folder that holds one of these is installed or built, and not written by the user.
const GENERATED: &[&str] = &["CACHEDIR.TAG", "conda-meta", "pyvenv.cfg"];

/// Git's ignore rules, each compiled when it is first needed.
struct Rules<'a> {
    global: &'a [u8],
    /// By the folder of each `.gitignore`, and by the git folder for those that hold for a whole work tree.
    compiled: HashMap<PathBuf, Option<Gitignore>>,
}

fn compile(text: &[u8]) -> Option<Gitignore> {
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text).lines() {
        // Like git, pass over a pattern that makes no sense.
        let _ = builder.add_line(None, line.trim_start_matches('\u{feff}'));
    }
    builder.build().ok()
}

impl Rules<'_> {
    /// Whether the rules name this very path, leaving the folders above it aside.
    fn name(&mut self, checkout: &Checkout, path: &Path, is_folder: bool) -> bool {
        let folders = path.ancestors().skip(1).take_while(|folder| folder.starts_with(&checkout.top));
        for source in folders.chain([&*checkout.common]) {
            let is_last = source == checkout.common;
            if !self.compiled.contains_key(source) {
                let own = read(source, if is_last { "info/exclude" } else { ".gitignore" }, PACKED);
                let text = if is_last { Some([self.global, b"\n", &own.unwrap_or_default()].concat()) } else { own };
                self.compiled.insert(source.to_owned(), text.and_then(|text| compile(&text)));
            }
            let below = path.strip_prefix(if is_last { &checkout.top } else { source }).unwrap_or(path);
            let matched = self.compiled[source].as_ref().map(|rules| rules.matched(below, is_folder));
            if let Some(matched) = matched.filter(|matched| !matched.is_none()) {
                return matched.is_ignore();
            }
        }
        false
    }

    fn ignore(&mut self, checkout: &Checkout, file: &Path) -> bool {
        let mut steps = file.ancestors().take_while(|step| step.starts_with(&checkout.top) && *step != checkout.top);
        steps.any(|step| self.name(checkout, step, step != file))
    }
}

pub(crate) fn survey(roots: &[PathBuf], global_ignores: &[u8], is_wanted: &dyn Fn(&OsStr) -> bool) -> Survey {
    let (mut survey, mut rules) = (Survey::default(), Rules { global: global_ignores, compiled: HashMap::new() });
    // Each work tree with the ignored files in it.
    let mut checkouts: Vec<(Checkout, Vec<PathBuf>)> = Vec::new();
    let mut buffer = vec![std::mem::MaybeUninit::uninit(); 32 << 10];
    for root in roots.iter().filter(|root| !super::is_git_folder(root)) {
        // A project that came as an archive has its rules, and no git folder yet.
        let unborn = || Checkout { top: root.clone(), private: root.join(".git"), common: root.join(".git") };
        let around =
            Checkout::around(root).or_else(|| root.join(".gitignore").is_file().then(unborn)).map(|checkout| {
                checkouts.push((checkout, Vec::new()));
                checkouts.len() - 1
            });
        let (mut pending, mut names, mut is_cut) = (VecDeque::from([(root.clone(), around)]), 0, false);
        while let Some((folder, mut within)) = pending.pop_front() {
            let is_far = names > ANYWHERE;
            let is_left_out = is_far
                && within.is_none_or(|at| rules.name(&checkouts[at].0, &folder, true))
                && folder.join(".git").symlink_metadata().is_err();
            is_cut |= is_left_out && within.is_none();
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let Some(Ok(opened)) = (!is_left_out).then(|| fs::open(&folder, flags, Mode::empty())) else { continue };
            let (mut entries, mut folders, mut wanted) = (RawDir::new(opened, &mut buffer), Vec::new(), Vec::new());
            let mut is_generated = false;
            while let Some(Ok(entry)) = entries.next() {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                let is_folder = match entry.file_type() {
                    FileType::Unknown => folder.join(name).symlink_metadata().is_ok_and(|found| found.is_dir()),
                    kind => kind == FileType::Directory,
                };
                names += 1;
                is_generated |= folder != *root && GENERATED.iter().any(|mark| name == *mark);
                if name == ".git" {
                    survey.git_folders.extend(is_folder.then(|| folder.join(name)));
                    if let Some(Ok(Some(checkout))) = (folder != *root).then(|| Checkout::at(&folder)) {
                        within = Some(checkouts.len());
                        checkouts.push((checkout, Vec::new()));
                    }
                } else if !is_folder {
                    wanted.extend(is_wanted(name).then(|| folder.join(name)));
                } else if !matches!(name.as_bytes(), b"." | b".." | b"node_modules") {
                    folders.push(folder.join(name));
                }
            }
            pending.extend(folders.into_iter().filter(|_| !is_generated).map(|folder| (folder, within)));
            if let Some((checkout, ignored)) = within.map(|at| &mut checkouts[at]) {
                // A link counts by the file that it leads to.
                let is_ignored = |file: &PathBuf| file.canonicalize().is_ok_and(|real| rules.ignore(checkout, &real));
                ignored.extend(wanted.into_iter().filter(is_ignored));
            }
        }
        survey.skipped.extend(is_cut.then(|| root.clone()));
    }
    for (checkout, files) in checkouts.into_iter().filter(|(_, files)| !files.is_empty()) {
        let real: Vec<PathBuf> = files.iter().map(|file| file.canonicalize().unwrap_or_default()).collect();
        let tracked = super::exposure::tracked(&checkout, &real);
        survey.ignored.extend(files.into_iter().zip(tracked).filter(|(_, tracked)| !tracked).map(|(file, _)| file));
    }
    survey
}
