//! What the boundaries of both executors have in common: an init, and what must be cleaned up after it.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    thread::JoinHandle,
    time::Duration,
};

use bundle::internal::lock;
use rustix::{
    fs::{Mode, OFlags, openat},
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime},
};

use super::{init::Init, keeper, meter::Meter, pause::Pause, processes, protocol};
use crate::{
    Error, Result,
    driver::{Abilities, Ability, ProcessActivity},
    error::blocking,
    executor::{Launch, Plan, Process, ResourceUsage},
};

#[derive(Debug)]
pub(super) struct Running {
    pub(super) init: Arc<Init>,
    pub(super) sealed: bool,
    remains: Arc<Mutex<Remains>>,
    pause: Arc<Mutex<Pause>>,
    /// The init ends the boundary when this expires.
    timer: Option<OwnedFd>,
}

/// What can go only once the processes have.
#[derive(Debug, Default)]
pub(super) struct Remains {
    pub(super) meter: Option<Meter>,
    pub(super) thread: Option<JoinHandle<()>>,
    pub(super) scratch: Option<PathBuf>,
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
    pub(super) fn start(plan: &Plan, in_namespaces: bool) -> Result<Self> {
        let init = Arc::new(Init::start(in_namespaces, &plan.scratch)?);
        let timer = plan.limits.time.map(|_| {
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            init.order(protocol::TIMER, &[timer.as_fd()]).map(|()| timer)
        });
        let timer = timer.transpose().map_err(Error::during("setting the time limit"))?;
        Ok(Self { init, sealed: false, remains: Arc::default(), pause: Arc::default(), timer })
    }

    pub(super) fn end_after(&self, time: Duration) {
        // A time that does not fit is never reached.
        let (Some(timer), Ok(it_value)) = (&self.timer, time.saturating_add(keeper::HOST_FIRST).try_into()) else {
            return;
        };
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        if let Err(cause) = timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting) {
            tracing::warn!(%cause, "the time limit holds only while the host runs");
        }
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
        keeper::spawn(&self.init, &self.pause, launch, open_null).await
    }

    pub(super) fn usage(&self) -> ResourceUsage {
        self.remains().meter.as_ref().map(Meter::usage).unwrap_or_default()
    }

    pub(super) async fn processes(&self) -> Option<Vec<ProcessActivity>> {
        let (init, remains) = (Arc::clone(&self.init), Arc::clone(&self.remains));
        let listed = blocking(move || Ok((!lock(&remains).ending).then(|| processes::list(init.pid.cast_signed()))));
        listed.await.ok().flatten()
    }

    pub(super) async fn set_paused(&self, paused: bool) -> Result<()> {
        let (init, remains) = (Arc::clone(&self.init), Arc::clone(&self.remains));
        let pause = Arc::clone(&self.pause);
        blocking(move || match &*lock(&remains) {
            Remains { ending: true, .. } => Ok(()),
            _ if paused => {
                lock(&pause).hold(init.pid.cast_signed()).map_err(Error::during("pausing the boundary's processes"))
            }
            _ => lock(&pause).release().map_err(Error::during("resuming the boundary's processes")),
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
