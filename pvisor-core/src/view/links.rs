//! Resolving paths while remembering the links on the way, so that every spelling works inside.

use std::{
    collections::BTreeMap,
    io,
    path::{Component, Path, PathBuf},
};

use crate::executor::Link;

/// Symbolic links of the host, each with its target.
#[derive(Clone, Debug, Default)]
pub(super) struct Links(BTreeMap<PathBuf, PathBuf>);

impl Links {
    /// The real path of something that exists.
    pub(super) fn follow(&mut self, path: &Path) -> io::Result<PathBuf> {
        std::fs::metadata(path)?;
        Ok(self.follow_loosely(path))
    }

    /// The real path of something that exists, unless the way there leads through a staged root. An agent may
    /// have written what lies in one, so nothing there may widen the view.
    pub(super) fn follow_outside(&mut self, path: &Path, staged: &[PathBuf]) -> Option<PathBuf> {
        let mut met = Self::default();
        let real = met.follow(path).ok()?;
        if met.0.keys().chain([&real]).any(|step| staged.iter().any(|root| step.starts_with(root))) {
            return None;
        }
        self.0.append(&mut met.0);
        Some(real)
    }

    /// The real path as far as it exists, and the rest as it is spelt.
    pub(super) fn follow_loosely(&mut self, path: &Path) -> PathBuf {
        const MOST_LINKS: u32 = 40;
        let mut real = PathBuf::from("/");
        self.walk(&std::path::absolute(path).unwrap_or_else(|_| path.to_owned()), &mut real, &mut { MOST_LINKS });
        real
    }

    fn walk(&mut self, path: &Path, real: &mut PathBuf, budget: &mut u32) {
        for component in path.components() {
            match component {
                Component::CurDir | Component::Prefix(_) => {}
                Component::RootDir => *real = "/".into(),
                Component::ParentDir => drop(real.pop()),
                Component::Normal(name) => {
                    real.push(name);
                    if let Some(target) = real.read_link().ok().filter(|_| *budget > 0) {
                        *budget -= 1;
                        self.0.insert(real.clone(), target.clone());
                        real.pop();
                        self.walk(&target, real, budget);
                    }
                }
            }
        }
    }

    /// Where a path leads inside, which has only the links that were met so far.
    pub(super) fn follow_known(&self, path: &Path) -> PathBuf {
        match path.ancestors().filter(|folder| self.0.contains_key(*folder)).last() {
            Some(link) => Self::default().follow_loosely(link).join(path.strip_prefix(link).unwrap_or(path)),
            None => path.to_owned(),
        }
    }

    /// Where the links are.
    pub(super) fn places(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    /// Forgets the links that lie in these folders, or are one of them.
    pub(super) fn forget(&mut self, folders: &[&str]) {
        self.0.retain(|path, _| !folders.iter().any(|folder| path.starts_with(folder)));
    }

    pub(super) fn into_list(self) -> Vec<Link> {
        self.0.into_iter().map(|(path, target)| Link { path, target }).collect()
    }
}
