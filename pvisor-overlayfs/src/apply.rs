//! Writing staged changes to the host, all of a batch or none.
//!
//! [`plan`] turns a selection into a [`batch`], [`ledger`] journals it, and [`writer`] carries it out.
//! After a failure, [`recovery`] has it finished, or taken back by [`rollback`].

mod batch;
mod diff3;
mod governed;
mod group;
mod ledger;
mod merge;
mod plan;
mod recovery;
mod rollback;
mod writer;

use std::{fmt, path::PathBuf};

use bundle::EffectState;
use pvisor_core::governance::{Action, ActionKind};

pub(crate) use ledger::Ledger;
pub(crate) use merge::merge;
pub use recovery::Recovery;

use self::{batch::Batch, ledger::Phase, writer::Writer};
use crate::{
    Error, Flag, Result, Selection, Stage, contents::Contents, effects, lock::Lock, path::Key, printable,
    stage::open_hosts, survey::Hosts,
};

/// What an apply or an undo did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// The files and links that were written or removed, and the folders that were changed for their own
    /// sake. A git folder stands for its files.
    pub paths: Vec<PathBuf>,
    /// Those of them that were merged with the host's changes.
    pub merged: Vec<PathBuf>,
    /// Selected changes that stay staged, because they have a flag and were not named, or are half of a move.
    pub held: Vec<Held>,
}

/// A change that an apply left staged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held {
    /// Relative in the workspace, and absolute in any other root.
    pub path: PathBuf,
    /// Why it was left.
    pub flag: Flag,
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.paths.len() {
            0 => writeln!(f, "nothing to write")?,
            1 => writeln!(f, "changed 1 path")?,
            count => writeln!(f, "changed {count} paths")?,
        }
        for path in &self.merged {
            writeln!(f, "merged {}", printable::path(path))?;
        }
        for Held { path, flag } in &self.held {
            let remedy = if matches!(flag, Flag::Protected | Flag::Moved) { "" } else { "; name it to apply it" };
            writeln!(f, "held back {}: {flag}{remedy}", printable::path(path))?;
        }
        Ok(())
    }
}

/// A point at which tests fill the disk or kill the process. It compiles to nothing in other builds.
fn step() -> std::io::Result<()> {
    fail::fail_point!("pvisor-overlayfs::step", |_| Err(rustix::io::Errno::NOSPC.into()));
    Ok(())
}

/// The locks of one batch, and what they guard.
struct Exclusive {
    ledger: Ledger,
    folders: Vec<Option<PathBuf>>,
    _locks: (Vec<Lock>, Lock),
}

impl Stage {
    /// Writes the selected changes to the workspace, durably: all of them, or none.
    ///
    /// Changes that were applied before are skipped. It waits for any other apply to the same workspace.
    ///
    /// # Errors
    /// After [`Error::Untidy`] the batch is in effect. After any other error it is not.
    ///
    /// - [`Error::Conflicts`] if the host has changed a selected path since the Attempt began.
    /// - [`Error::Denied`] if the Run's rules forbid it. If the Run had a governor, or a rule asks for
    ///   approval, use [`apply_governed`](Self::apply_governed).
    /// - [`Error::NoMatch`], [`Error::InvalidGlob`] or [`Error::Protected`], for the selection.
    /// - [`Error::WorkspaceMissing`], [`Error::WorkspaceUnnamed`] or [`Error::InterruptedApply`], for the workspace.
    /// - [`Error::Dropped`].
    pub fn apply(&self, selection: Selection) -> Result<Applied> {
        let gate = self.gate()?;
        let permit = gate.governs(ActionKind::Apply).then_some(|action| gate.check_now(&action));
        Ok(self.apply_if(&selection, permit)??)
    }

    /// Applies, unless there is a `permit` and that objects to the batch as it is planned under the locks.
    fn apply_if<E>(
        &self,
        selection: &Selection,
        permit: Option<impl FnOnce(Action) -> Result<(), E>>,
    ) -> Result<Result<Applied, E>> {
        let Exclusive { mut ledger, folders, _locks } = self.exclusive()?;
        let (survey, mut hosts) = self.survey(&ledger, &folders)?;
        let plan = plan::apply(self, ledger.next_id(), selection, survey, &folders, &mut hosts)?;
        if let Some(permit) = permit
            && let Some(action) =
                governed::action(&self.setup, folders[0].as_deref().unwrap_or(self.setup.root(0)), &plan.batch)?
            && let Err(objection) = permit(action)
        {
            return Ok(Err(objection));
        }
        self.carry_out(plan, &mut ledger, &mut hosts).map(Ok)
    }

    /// Puts back what the last apply to this workspace replaced, and stages its changes again. A further
    /// undo takes back the apply before that.
    ///
    /// # Errors
    /// [`Error::NothingToUndo`], or [`Error::Conflicts`] if the host has changed any of those paths since.
    /// The errors for the workspace, and what is in effect afterwards, are as for [`apply`](Self::apply).
    pub fn undo(&self) -> Result<Applied> {
        let Exclusive { mut ledger, folders, _locks } = self.exclusive()?;
        let mut hosts = open_hosts(&folders)?;
        let last = ledger.last(&folders).ok_or_else(|| self.workspace(0).err().unwrap_or(Error::NothingToUndo))?;
        let plan = plan::undo(self, ledger.next_id(), last, &mut hosts)?;
        self.carry_out(plan, &mut ledger, &mut hosts)
    }

    fn exclusive(&self) -> Result<Exclusive> {
        let bundle = Lock::exclusive(self.bundle.path())?;
        self.refuse_if_dropped()?;
        self.recover()?;
        let ledger = Ledger::open(&self.bundle)?;
        if let Some(root) = ledger.unfinished()?.and_then(|(_, batch)| batch.folders().into_iter().flatten().next()) {
            return Err(Error::WorkspaceMissing { path: root });
        }
        let folders = self.folders();
        let workspaces = Lock::all(folders.iter().flatten())?;
        folders.iter().flatten().try_for_each(|folder| writer::check_marker(folder))?;
        Ok(Exclusive { ledger, folders, _locks: (workspaces, bundle) })
    }

    fn carry_out(&self, plan: plan::Plan, ledger: &mut Ledger, hosts: &mut Hosts) -> Result<Applied> {
        let plan::Plan { batch, merged, done, report } = plan;
        if batch.moves.is_empty() && batch.undoes.is_none() {
            self.settle(EffectState::Applied, done.iter())?;
            return Ok(report);
        }
        let mut saved = ledger.create()?;
        let written = plan::save(&batch, &merged, hosts, &self.contents, &mut saved, &self.setup)
            .and_then(|()| self.write(&batch, &saved, ledger, hosts));
        if let Err(cause) = written {
            hosts.clear();
            // If this fails as well, the journal stays, and the next opening tries again.
            return match self.recover_locked(ledger, false) {
                Ok(Some(Recovery { completed: true, .. })) => Ok(report),
                Ok(_) => ledger.prune().and(Err(cause)),
                Err(_) if ledger.unfinished().is_ok_and(|found| matches!(found, Some((Phase::Committed, _)))) => {
                    Err(Error::Untidy { cause: Box::new(cause) })
                }
                Err(also) => {
                    tracing::warn!(%also, "the batch is taken back when the stage is next opened");
                    Err(cause)
                }
            };
        }
        self.finish(&batch, &done, ledger, hosts).map_err(|cause| Error::Untidy { cause: Box::new(cause) })?;
        Ok(report)
    }

    fn write(&self, batch: &Batch, saved: &Contents, ledger: &Ledger, hosts: &mut Hosts) -> Result<()> {
        let mut writer = Writer::new(batch, &self.setup, hosts);
        ledger.begin(batch)?;
        writer.prepare(self.bundle.path(), [&*self.contents, saved])?;
        ledger.advance(Phase::Preparing, Phase::Swapping)?;
        writer.swap()?;
        ledger.advance(Phase::Swapping, Phase::Committed)
    }

    fn finish(&self, batch: &Batch, done: &[Key], ledger: &mut Ledger, hosts: &mut Hosts) -> Result<()> {
        Writer::new(batch, &self.setup, hosts).tidy()?;
        let state = if batch.undoes.is_some() { EffectState::Staged } else { EffectState::Applied };
        self.settle(state, batch.moves.iter().map(|one| &one.key).chain(done))?;
        ledger.close(batch)
    }

    fn settle<'a>(&self, state: EffectState, keys: impl Iterator<Item = &'a Key>) -> Result<()> {
        let staged = keys.filter_map(|key| Some((key, self.state.changes.get(key)?.node.as_ref())));
        let targets: Vec<_> = staged.map(|(key, after)| effects::target(&self.setup, key, after)).collect();
        if targets.is_empty() { Ok(()) } else { Ok(self.bundle.settle(state, targets)?) }
    }
}
