//! Writing staged changes to the host, all of a batch or none.
//!
//! [`plan`] turns a selection into a [`batch`], [`ledger`] journals it, and [`writer`] carries it out or takes it back.

mod batch;
mod governed;
mod ledger;
mod merge;
mod plan;
mod writer;

use std::{fmt, path::PathBuf};

use bundle::EffectState;
use pvisor_core::governance::{Action, ActionKind};

pub(crate) use ledger::Ledger;
pub(crate) use merge::merge;

use self::{batch::Batch, ledger::Phase, writer::Writer};
use crate::{
    Error, Flag, Result, Selection, Stage,
    contents::Contents,
    effects,
    lock::Lock,
    path::Key,
    printable,
    stage::{open_hosts, still_there},
    survey::Hosts,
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
    /// Selected changes that stay staged, because they have a flag and were not named.
    pub held: Vec<(PathBuf, Flag)>,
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
        for (path, flag) in &self.held {
            let remedy = if *flag == Flag::Protected { "" } else { "; name it to apply it" };
            writeln!(f, "held back {}: {flag}{remedy}", printable::path(path))?;
        }
        Ok(())
    }
}

/// What became of an apply or an undo that was cut short.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// Whether all of its batch is in effect. Otherwise none is.
    pub completed: bool,
    /// Paths that were not taken back, because the host has changed them since. If something was there
    /// before the batch, it lies beside them, with `.before-` and the batch's id after its name.
    pub kept: Vec<PathBuf>,
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an interrupted batch was {}", if self.completed { "finished" } else { "taken back" })?;
        self.kept.iter().try_for_each(|path| write!(f, "\n  kept {}, which has changed since", printable::path(path)))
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
    /// If the host has changed any selected path since the Attempt began, the error is
    /// [`Error::Conflicts`]. Changes that were applied before are skipped. It waits for any other apply
    /// to the same workspace.
    ///
    /// The Run's rules on applies hold. If it had a governor, or a rule asks for approval, the error is
    /// [`Error::Denied`]: use [`apply_governed`](Self::apply_governed).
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
        let plan = plan::apply(self, selection, survey, &folders, &mut hosts)?;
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
    /// If the host has changed any of those paths since, the error is [`Error::Conflicts`], and nothing is written.
    pub fn undo(&self) -> Result<Applied> {
        let Exclusive { mut ledger, folders, _locks } = self.exclusive()?;
        let mut hosts = open_hosts(&folders)?;
        let last = ledger.last(&folders).ok_or_else(|| self.workspace(0).err().unwrap_or(Error::NothingToUndo))?;
        let plan = plan::undo(self, last, &mut hosts)?;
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
        writer.prepare(self.bundle.path(), [&self.contents, saved])?;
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
    fn recover_locked(&self, ledger: &mut Ledger, is_later: bool) -> Result<Option<Recovery>> {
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
            kept = writer.swap_back(saved.as_ref().map(|saved| [&self.contents, saved]))?;
            ledger.advance(Phase::Swapping, Phase::Preparing)?;
        }
        writer.abandon()?;
        ledger.abandon()?;
        Ok(Some(Recovery { completed: false, kept }))
    }
}
