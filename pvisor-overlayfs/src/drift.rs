//! Whether a folder is still the workspace that an Attempt began with.

use std::{
    fmt,
    fs::File,
    path::{Path, PathBuf},
};

use crate::{
    Result, Stage,
    error::During,
    path::RelPath,
    printable,
    tree::{self, Tree},
};

/// Why a folder may not be what an Attempt began with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drift {
    /// The Attempt worked on another folder, or on another machine.
    #[non_exhaustive]
    Elsewhere {
        /// That folder.
        path: PathBuf,
    },
    /// The folder has changed since the Attempt began.
    #[non_exhaustive]
    Changed {
        /// What has changed, in order. A folder stands for entries that it gained or lost.
        paths: Vec<PathBuf>,
    },
    /// The Attempt was a fork, and began with staged changes that the folder does not hold.
    Forked,
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        f.write_str("the workspace is not the recorded one: ")?;
        match self {
            Self::Elsewhere { path } => write!(f, "that was {}", printable::path(path)),
            Self::Forked => f.write_str("the recorded Run was a fork, and began with its parent's staged changes"),
            Self::Changed { paths } => {
                let shown: Vec<_> = paths.iter().take(SHOWN).map(printable::path).collect();
                let more =
                    if paths.len() > SHOWN { format!(" and {} more", paths.len() - SHOWN) } else { String::new() };
                write!(f, "{}{more} changed after the recorded Run began", shown.join(", "))
            }
        }
    }
}

impl Stage {
    /// How `workspace` differs from the one that the Attempt began with, which matters to a replay.
    /// The list is empty if it does not.
    ///
    /// It goes by change times, so it also names a file that was changed and changed back. Of git's
    /// own files only the branches count, since a mere `git status` rewrites others.
    pub fn drift(&self, workspace: impl AsRef<Path>) -> Result<Vec<Drift>> {
        let workspace = workspace.as_ref().canonicalize().during("finding", || workspace.as_ref())?;
        let forked = self.setup.parent.filter(|parent| parent.changes > 0).map(|_| Drift::Forked);
        if self.bundle.is_imported() || workspace != self.setup.root(0) {
            return Ok(forked.into_iter().chain([Drift::Elsewhere { path: self.setup.root(0).to_owned() }]).collect());
        }
        let (mut tree, top, mut changed) = (Tree::observe(&workspace)?, RelPath::default(), Vec::new());
        let own = File::open(&workspace).and_then(|folder| tree::meta(&folder)).during("examining", || &workspace)?;
        if !own.stamp.predates(self.setup.since) {
            changed.push(PathBuf::from("."));
        }
        tree.walk(&top, |_, path, meta| {
            let path = path.as_path();
            let in_git = path.strip_prefix(".git");
            let counts = in_git.map_or(true, |rest| rest == Path::new("HEAD") || rest.starts_with("refs/heads"));
            changed.extend((counts && !meta.stamp.predates(self.setup.since)).then(|| path.to_owned()));
            Ok(())
        })?;
        changed.sort();
        Ok(forked.into_iter().chain((!changed.is_empty()).then_some(Drift::Changed { paths: changed })).collect())
    }
}
