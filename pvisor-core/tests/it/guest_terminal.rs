//! An executor whose commands have a terminal of their own, as in a guest.

use std::{process::ExitStatus, sync::Arc};

use pvisor_core::{
    Result, Signal,
    driver::{Abilities, InnerNetwork, async_trait},
    executor::{Boundary, Executor, Launch, Namespaces, Plan, Process, ResourceUsage, Sealed, Terminal},
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::fixture::Site;

/// An executor, a boundary or a process, that sends on each size that it is told.
struct Telling<T>(T, UnboundedSender<(u16, u16)>);

#[async_trait]
impl Executor for Telling<Namespaces> {
    fn abilities(&self) -> Abilities {
        self.0.abilities()
    }

    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>> {
        Ok(Box::new(Telling(self.0.launch(plan).await?, self.1.clone())))
    }
}

#[async_trait]
impl Boundary for Telling<Box<dyn Boundary>> {
    fn network(&self) -> Arc<dyn InnerNetwork> {
        self.0.network()
    }

    async fn seal(&mut self) -> Result<Sealed> {
        self.0.seal().await
    }

    async fn spawn(&self, launch: Launch) -> Result<Box<dyn Process>> {
        Ok(Box::new(Telling(self.0.spawn(launch).await?, self.1.clone())))
    }

    async fn open_terminal(&self) -> Result<Terminal> {
        self.0.open_terminal().await
    }

    async fn usage(&self) -> Result<ResourceUsage> {
        self.0.usage().await
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.0.set_paused(paused).await
    }

    async fn shut_down(&self) -> Result<()> {
        self.0.shut_down().await
    }
}

#[async_trait]
impl Process for Telling<Box<dyn Process>> {
    async fn wait(&self) -> Result<ExitStatus> {
        self.0.wait().await
    }

    fn lingers(&self) -> bool {
        self.0.lingers()
    }

    async fn gone(&self) {
        self.0.gone().await;
    }

    fn signal(&self, signal: Signal) {
        self.0.signal(signal);
    }

    fn resize(&self, rows: u16, columns: u16) {
        self.1.send((rows, columns)).unwrap();
    }

    fn kill(&self) {
        self.0.kill();
    }
}

#[tokio::test]
async fn an_executor_is_told_of_each_resize() {
    let (site, (sender, mut sizes)) = (Site::new(), unbounded_channel());
    let attempt = site.run().executor(Telling(Namespaces::new(), sender)).start().await.unwrap();
    let child = attempt.command("sleep").arg("999").terminal(24, 80).spawn().await.unwrap();
    child.resize(40, 100).unwrap();
    child.resize(10, 20).unwrap();
    child.kill().await;
    assert_eq!([sizes.try_recv(), sizes.try_recv()], [Ok((40, 100)), Ok((10, 20))]);
}
