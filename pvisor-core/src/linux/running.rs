//! What the boundaries of both executors have in common: an init, and what must be cleaned up after it.

use std::{
    os::fd::BorrowedFd,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    thread::JoinHandle,
};

use bundle::internal::lock;
use rustix::fs::{Mode, OFlags, openat};

use super::{init::Init, keeper, meter::Meter, pause::Pause};
use crate::{
    Error, Result,
    driver::{Abilities, Ability},
    error::blocking,
    executor::{Launch, Process, ResourceUsage},
};

#[derive(Debug)]
pub(super) struct Running {
    pub(super) init: Arc<Init>,
    pub(super) sealed: bool,
    remains: Arc<Mutex<Remains>>,
}

/// What can go only once the processes have.
#[derive(Debug, Default)]
pub(super) struct Remains {
    pub(super) meter: Option<Meter>,
    pub(super) thread: Option<JoinHandle<()>>,
    pub(super) scratch: Option<PathBuf>,
    pause: Pause,
    /// The init is being collected, so its number may soon be another's.
    ending: bool,
    ended: bool,
}

/// What both executors can do.
pub(super) fn abilities() -> Abilities {
    use Ability::{CpuShare, CpuTimeLimit, GuardPaths, MemoryLimit, ProcessLimit, ShowPaths, WriteThrough};
    [ShowPaths, WriteThrough, GuardPaths, MemoryLimit, ProcessLimit, CpuTimeLimit, CpuShare].into_iter().collect()
}

fn end(init: &Init, remains: &Mutex<Remains>) -> Result<()> {
    lock(remains).ending = true;
    init.end();
    let mut remains = lock(remains);
    remains.ended = true;
    remains.meter = None;
    if remains.thread.take().is_some_and(|thread| thread.join().is_err()) {
        tracing::warn!("the thread that served a boundary's renames panicked");
    }
    remains.scratch.take().map_or(Ok(()), |scratch| remove_scratch(&scratch))
}

/// Removes a boundary's scratch folder, if it has one.
pub(crate) fn remove_scratch(scratch: &std::path::Path) -> Result<()> {
    match cap_std::fs::Dir::open_ambient_dir(scratch, cap_std::ambient_authority()) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        opened => {
            opened.and_then(|dir| bundle::internal::folder::clear(&dir)).and_then(|()| std::fs::remove_dir(scratch))
        }
    }
    .map_err(Error::during("removing the boundary's home and temporary files"))
}

impl Running {
    pub(super) fn new(init: Init) -> Self {
        Self { init: Arc::new(init), sealed: false, remains: Arc::default() }
    }

    pub(super) fn remains(&self) -> MutexGuard<'_, Remains> {
        lock(&self.remains)
    }

    pub(super) fn limit_notes(&self) -> Vec<String> {
        self.remains().meter.as_ref().map(|meter| meter.notes.clone()).unwrap_or_default()
    }

    /// `null` is the path of the null device, from `root`.
    pub(super) async fn spawn(&self, launch: Launch, root: BorrowedFd<'_>, null: &str) -> Result<Box<dyn Process>> {
        if !self.sealed {
            return Err(Error::refused("the boundary still has its privileges", "seal it before any command"));
        }
        let open_null = || Ok(openat(root, null, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
        keeper::spawn(&self.init, launch, open_null).await
    }

    pub(super) fn usage(&self) -> ResourceUsage {
        self.remains().meter.as_ref().map(Meter::usage).unwrap_or_default()
    }

    pub(super) async fn set_paused(&self, paused: bool) -> Result<()> {
        let (init, remains) = (Arc::clone(&self.init), Arc::clone(&self.remains));
        blocking(move || match &mut *lock(&remains) {
            Remains { ending: true, .. } => Ok(()),
            Remains { pause, .. } if paused => {
                pause.hold(init.pid.cast_signed()).map_err(Error::during("pausing the boundary's processes"))
            }
            Remains { pause, .. } => pause.release().map_err(Error::during("resuming the boundary's processes")),
        })
        .await
    }

    pub(super) async fn shut_down(&self) -> Result<()> {
        self.init.kill();
        let (init, remains) = (Arc::clone(&self.init), Arc::clone(&self.remains));
        blocking(move || end(&init, &remains)).await
    }
}

impl Drop for Running {
    /// It blocks for the few milliseconds that the kernel takes, so that nothing outlives the drop.
    fn drop(&mut self) {
        if !self.remains().ended
            && let Err(cause) = end(&self.init, &self.remains)
        {
            tracing::warn!(%cause, "a boundary was not cleaned up");
        }
    }
}
