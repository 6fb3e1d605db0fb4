//! An Attempt whose boundary is lost or replaced.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bundle::Claim;
use pvisor_core::{
    Attempt, Dimension, Error, Level, Outcome, Result,
    driver::{Abilities, Attached, BoxError, Context, InnerNetwork, ModelDriver, Service, async_trait},
    executor::{Boundary, Executor, Launch, Namespaces, Plan, Process, ResourceUsage, Sealed},
    policy::{Limits, Policy},
};
use tokio::sync::Notify;

use crate::fixture::{Site, eventually};

/// Claims the next of these levels each time that it attaches, and fails when none is left.
pub(crate) struct Fickle(Mutex<std::vec::IntoIter<Level>>);

pub(crate) fn fickle(levels: Vec<Level>) -> Fickle {
    Fickle(levels.into_iter().into())
}

#[async_trait]
impl Service for Fickle {
    async fn stop(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[async_trait]
impl ModelDriver for Fickle {
    async fn attach(&self, _: Context, _: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        let level = self.0.lock().unwrap().next().ok_or("it has had enough")?;
        Ok(Attached::new(fickle(Vec::new())).claim(Dimension::Model, Claim::new(level, "a whim")))
    }
}

/// Its boundary never starts a command, and is lost as soon as it is asked to sync.
struct Hanging;

struct Hung {
    boundary: Box<dyn Boundary>,
    lost: AtomicBool,
    ended: Notify,
}

#[async_trait]
impl Executor for Hanging {
    fn abilities(&self) -> Abilities {
        Namespaces::new().abilities()
    }

    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>> {
        let boundary = Namespaces::new().launch(plan).await?;
        Ok(Box::new(Hung { boundary, lost: false.into(), ended: Notify::new() }))
    }
}

#[async_trait]
impl Boundary for Hung {
    fn network(&self) -> Arc<dyn InnerNetwork> {
        self.boundary.network()
    }

    async fn seal(&mut self) -> Result<Sealed> {
        self.boundary.seal().await
    }

    async fn spawn(&self, _: Launch) -> Result<Box<dyn Process>> {
        std::future::pending().await
    }

    async fn usage(&self) -> Result<ResourceUsage> {
        if self.lost.load(Ordering::Relaxed) { Err(Error::Ended) } else { Ok(ResourceUsage::default()) }
    }

    async fn sync(&self) -> Result<()> {
        self.lost.store(true, Ordering::Relaxed);
        self.ended.notified().await;
        Ok(())
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.boundary.set_paused(paused).await
    }

    async fn shut_down(&self) -> Result<()> {
        self.ended.notify_one();
        self.boundary.shut_down().await
    }
}

async fn assert_interrupted(attempt: Attempt) {
    assert_eq!(attempt.outcome(), Some(Outcome::Interrupted));
    assert_eq!(attempt.finish(Outcome::Succeeded).await.unwrap().outcome(), Outcome::Interrupted);
}

#[tokio::test]
async fn a_command_that_cannot_be_killed_or_started_interrupts_the_attempt() {
    let site = Site::new();
    let unkillable = async {
        let attempt = site.start().await;
        // Stopped any sooner, the keeper might never report the start.
        let script = "until [ -e started ]; do sleep 0.01; done; kill -STOP $PPID; touch stopped; sleep 999";
        let child = attempt.command("sh").args(["-c", script]).spawn().await.unwrap();
        attempt.files().unwrap().write("started", "").await.unwrap();
        eventually("the stop", || attempt.files().unwrap().dir().unwrap().exists("stopped")).await;
        child.kill().await;
        assert_interrupted(attempt).await;
    };
    let unstartable = async {
        let attempt = site.run().executor(Hanging).start().await.unwrap();
        assert!(matches!(attempt.command("true").timeout(Duration::ZERO).status().await, Err(Error::Ended)));
        assert_interrupted(attempt).await;
    };
    tokio::join!(unkillable, unstartable);
}

#[tokio::test]
async fn a_rewind_never_raises_the_evidence_and_without_a_boundary_interrupts_the_attempt() {
    let site = Site::new();
    let mut attempt = site.run().model(fickle(vec![Level::Mediated, Level::Enforced])).start().await.unwrap();
    let start = attempt.checkpoint().await.unwrap();
    attempt.rewind(start).await.unwrap();
    assert_eq!((attempt.evidence().level(Dimension::Model), attempt.outcome()), (Some(Level::Mediated), None));
    assert!(matches!(attempt.rewind(start).await, Err(Error::Driver { .. })));
    assert_interrupted(attempt).await;
}

#[tokio::test]
async fn a_write_that_waited_for_a_checkpoint_is_refused_after_the_end() {
    let site = Site::new();
    let watched = Policy::new().limits(Limits::new().time(Duration::from_secs(3600)));
    let through = site.write("workspace/through", "before");
    let attempt = site.run().policy(watched.write_through(through)).executor(Hanging).start().await.unwrap();
    let files = attempt.files().unwrap();
    let (_, written) = tokio::join!(attempt.checkpoint(), files.write("through", "after"));
    assert!(matches!(written, Err(Error::Ended)), "{written:?}");
    assert_eq!(site.read("workspace/through"), "before");
}
