//! Ending a batch that an error or a crash cut short.

use std::{fmt, path::PathBuf};

use super::{Ledger, batch::Batch, ledger::Phase, writer::Writer};
use crate::{
    Result, Stage,
    lock::Lock,
    printable,
    stage::{open_hosts, still_there},
};

/// What became of an apply or an undo that was cut short.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// Whether all of its batch is in effect. Otherwise none is.
    pub completed: bool,
    /// Paths that were not taken back, because the host has changed them since. If something was there
    /// before the batch, it lies beside them, as `NAME.before-…`.
    pub kept: Vec<PathBuf>,
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an interrupted batch was {}", if self.completed { "finished" } else { "taken back" })?;
        self.kept.iter().try_for_each(|path| write!(f, "\n  kept {}, which has changed since", printable::path(path)))
    }
}

impl Stage {
    /// Ends a batch that was cut short. The caller holds the Bundle's lock.
    pub(crate) fn recover(&self) -> Result<Option<Recovery>> {
        let Some((_, batch)) = Ledger::unfinished_in(&self.bundle)? else { return Ok(None) };
        let _locks = Lock::all(self.folders_of(&batch).iter().flatten().flatten())?;
        self.recover_locked(&mut Ledger::open(&self.bundle)?, true)
    }

    /// Where a batch was writing, or `None` if some of that is not to be found.
    fn folders_of(&self, batch: &Batch) -> Option<Vec<Option<PathBuf>>> {
        let find = |(root, folder): (usize, Option<PathBuf>)| match folder {
            Some(folder) => still_there(&folder).ok().or_else(|| self.named_root(root).map(Into::into)).map(Some),
            None => Some(None),
        };
        batch.folders().into_iter().enumerate().map(find).collect()
    }

    /// `is_later` says that the scratch files have lain unattended.
    pub(super) fn recover_locked(&self, ledger: &mut Ledger, is_later: bool) -> Result<Option<Recovery>> {
        let Some((phase, batch)) = ledger.unfinished()? else { return Ok(None) };
        batch.validate(self.setup.roots.len(), self.bundle.path())?;
        // The journal waits for a workspace that is away, and a drop removes it.
        let Some(folders) = self.folders_of(&batch) else { return Ok(None) };
        let mut hosts = open_hosts(&folders)?;
        if phase == Phase::Committed {
            self.finish(&batch, &[], ledger, &mut hosts)?;
            return Ok(Some(Recovery { completed: true, kept: Vec::new() }));
        }
        let mut writer = Writer::new(&batch, &self.setup, &mut hosts);
        let mut kept = Vec::new();
        if phase == Phase::Swapping {
            let saved = ledger.contents()?.filter(|_| is_later);
            kept = writer.swap_back(saved.as_ref().map(|saved| [&*self.contents, saved]))?;
            ledger.advance(Phase::Swapping, Phase::Preparing)?;
        }
        writer.abandon()?;
        ledger.abandon()?;
        Ok(Some(Recovery { completed: false, kept }))
    }
}
