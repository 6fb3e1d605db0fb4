//! What a Run makes of drivers and executors that are not ours.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bundle::Claim;
use pvisor_core::{
    Dimension, Error, Level, Outcome, Result, Run,
    driver::{
        Abilities, Ability, Attached, BoxError, Context, InnerNetwork, ModelDriver, NetDriver, Service, ServiceDriver,
        async_trait,
    },
    executor::{Access, Boundary, Executor, Launch, Namespaces, Plan, Process, ResourceUsage, Sealed},
    policy::{Limits, NetworkPolicy, Policy},
};

use crate::fixture::{Site, eventually, refused, works};

/// Makes one claim or none, and keeps the context that it was given.
#[derive(Default)]
struct Claiming(Option<(Dimension, Level)>, Mutex<Option<Context>>);

fn claiming(dimension: Dimension, level: Level) -> Claiming {
    Claiming(Some((dimension, level)), Mutex::default())
}

#[async_trait]
impl Service for Claiming {
    async fn stop(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[async_trait]
impl ServiceDriver for Claiming {
    fn name(&self) -> String {
        "secrets".to_owned()
    }

    async fn attach(&self, context: Context, _: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        *self.1.lock().unwrap() = Some(context);
        let attached = Attached::new(Self::default()).env("SECRETS", "served");
        Ok(self
            .0
            .into_iter()
            .fold(attached, |it, (dimension, level)| it.claim(dimension, Claim::new(level, "a vault"))))
    }
}

#[async_trait]
impl ModelDriver for Claiming {
    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        ServiceDriver::attach(self, context, network).await
    }
}

#[async_trait]
impl NetDriver for Claiming {
    fn policy(&self) -> NetworkPolicy {
        NetworkPolicy::deny_all()
    }

    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        ServiceDriver::attach(self, context, network).await
    }
}

#[tokio::test]
async fn further_drivers_add_up_and_can_only_weaken_the_evidence() {
    pvisor_core::conformance::service_driver(|| Box::new(Claiming::default()) as Box<dyn ServiceDriver>).await;
    let site = Site::new();
    let run = site.run().model(claiming(Dimension::Model, Level::Enforced));
    let run = run.service(claiming(Dimension::Credentials, Level::Mediated));
    let attempt = run.service(claiming(Dimension::Network, Level::Enforced)).start().await.unwrap();
    assert_eq!(works(&attempt, "echo $SECRETS").await, "served\n");
    let claim = attempt.evidence().get(Dimension::Credentials).unwrap();
    assert!(claim.level == Level::Mediated && claim.mechanism.ends_with("secrets: a vault"), "{claim:?}");
    assert_eq!(attempt.evidence().level(Dimension::Model), Some(Level::Mediated), "a route out leads round it");

    refused(site.run().service(claiming(Dimension::Model, Level::Enforced)), "nothing is installed").await;
    refused(site.run().model(Claiming::default()), "makes no claim on model").await;
    refused(site.run().model(Claiming::default()).model(Claiming::default()), "two model drivers").await;
}

#[tokio::test]
async fn a_later_policy_cannot_drop_what_the_host_has_forbidden() {
    let site = Site::new();
    refused(site.run().policy(Policy::new().hide("file")).policy(Policy::new()), "a second policy").await;
    refused(site.run().narrow(|policy| policy.hide("file")).policy(Policy::new()), "a second policy").await;
}

#[tokio::test]
async fn a_driver_learns_its_ceiling_and_the_end() {
    let (site, driver) = (Site::new(), Arc::new(Claiming::default()));
    let context = || driver.1.lock().unwrap().take().unwrap();
    let attempt = site.run().service(Arc::clone(&driver)).start().await.unwrap();
    let (first, ended) = (context(), attempt.ended());
    assert_eq!((first.get_network_ceiling(), first.outcome()), (None, None));
    let parent = attempt.finish(Outcome::Failed).await.unwrap();
    assert_eq!((ended.await, first.outcome()), (Outcome::Failed, Some(Outcome::Failed)));

    let _fork = Run::fork(&parent, site.bundle()).unwrap().service(Arc::clone(&driver)).start().await.unwrap();
    assert_eq!(context().get_network_ceiling(), Some(&NetworkPolicy::deny_all()));
}

#[tokio::test]
async fn model_calls_are_enforced_only_if_the_network_cannot_be_opened() {
    let (site, network) = (Site::new(), Arc::new(claiming(Dimension::Network, Level::Enforced)));
    let run =
        |policy| site.run().policy(policy).network(network.clone()).model(claiming(Dimension::Model, Level::Enforced));
    let open = Policy::new().network(NetworkPolicy::deny_all().allow("a.test").unwrap());
    let strict = |policy: Policy| policy.require(Dimension::Model, Level::Enforced);
    refused(run(strict(open.clone())), "model must be enforced").await;
    for (policy, level) in [
        (open, Level::Mediated),
        (Policy::new(), Level::Mediated),
        (Policy::new().network(NetworkPolicy::deny_all()), Level::Enforced),
        (strict(Policy::new()), Level::Enforced),
    ] {
        let attempt = run(policy).start().await.unwrap();
        let context = network.1.lock().unwrap().take().unwrap();
        assert_eq!(context.get_network_ceiling().is_some_and(NetworkPolicy::is_closed), level == Level::Enforced);
        assert_eq!(attempt.evidence().level(Dimension::Model), Some(level));
        let folder = attempt.bundle_dir().to_owned();
        drop((attempt, context));
        let mut recovered = None;
        eventually("the recovery", || {
            recovered = Run::recover(&folder).ok();
            recovered.is_some()
        })
        .await;
        assert_eq!(recovered.unwrap().evidence().level(Dimension::Model), Some(level));
    }
}

#[tokio::test]
async fn only_a_fork_or_a_retry_of_that_very_attempt_starts_from_its_changes() {
    let site = Site::new();
    let interrupt = async |run: Run| run.start().await.unwrap().finish(Outcome::Interrupted).await.unwrap();
    let first = interrupt(site.run()).await;
    let second = interrupt(Run::retry(&first, site.bundle()).unwrap().filesystem(site.forked(&first))).await;
    let fork = interrupt(Run::fork(&first, site.bundle()).unwrap().filesystem(site.forked(&first))).await;
    interrupt(Run::retry(&fork, site.bundle()).unwrap().filesystem(site.forked(&first))).await;
    for run in [Ok(Run::builder(site.bundle())), Run::fork(&first, site.bundle()), Run::retry(&first, site.bundle())] {
        refused(run.unwrap().filesystem(site.forked(&second)), "whose policy it would not inherit").await;
    }
}

/// Declares only this, and gives a boundary that has no files, no terminal, and cannot be measured.
struct Remote(Abilities);
struct Unmeasured(Box<dyn Boundary>);

#[async_trait]
impl Executor for Remote {
    fn abilities(&self) -> Abilities {
        self.0.clone()
    }

    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>> {
        let has_system = plan.paths.iter().any(|(path, access)| *access == Access::System || path.starts_with("/etc"));
        assert_ne!(has_system, self.0.has(Ability::OwnSystem));
        Ok(Box::new(Unmeasured(Namespaces::new().launch(Plan::new(plan.staged, plan.scratch)?).await?)))
    }
}

#[async_trait]
impl Boundary for Unmeasured {
    fn network(&self) -> Arc<dyn InnerNetwork> {
        self.0.network()
    }

    async fn seal(&mut self) -> Result<Sealed> {
        self.0.seal().await.map(|sealed| Sealed::new(sealed.evidence().clone(), sealed.directory()))
    }

    async fn spawn(&self, launch: Launch) -> Result<Box<dyn Process>> {
        self.0.spawn(launch).await
    }

    async fn usage(&self) -> Result<ResourceUsage> {
        Err(Error::boundary("asking the guest", std::io::ErrorKind::TimedOut, None))
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.0.set_paused(paused).await
    }

    async fn shut_down(&self) -> Result<()> {
        self.0.shut_down().await
    }
}

#[tokio::test]
async fn what_an_executor_does_not_declare_is_refused() {
    let site = Site::new();
    let limited = |limits| Policy::new().limits(limits);
    let needs = [
        (limited(Limits::new().memory(1 << 30)), Ability::MemoryLimit),
        (limited(Limits::new().processes(9)), Ability::ProcessLimit),
        (limited(Limits::new().cpu_time(Duration::from_secs(9))), Ability::CpuTimeLimit),
        (limited(Limits::new().cpus(1.0)), Ability::CpuShare),
        (Policy::new().read(site.write("shown", "")), Ability::ShowPaths),
        (Policy::new().write_through(site.write("through", "")), Ability::WriteThrough),
        (Policy::new().hide("file"), Ability::GuardPaths),
    ];
    for (policy, ability) in needs {
        let executor: Box<dyn Executor> = Box::new(Remote(Namespaces::new().abilities().without(ability)));
        refused(site.run().policy(policy).executor(executor), &format!("{ability:?}")).await;
    }
    assert!(!site.top.join("bundles").exists());
}

#[tokio::test]
async fn what_the_policy_guards_is_guarded_in_an_executors_own_system() {
    let site = Site::new();
    for policy in [Policy::new().hide("/etc/app.key"), Policy::new().hide("/usr"), Policy::new().read_only("/etc")] {
        refused(site.run().policy(policy).executor(Remote(Abilities::new().with(Ability::OwnSystem))), "GuardPaths")
            .await;
    }
}

#[tokio::test]
async fn a_lost_boundary_interrupts_the_attempt_and_blames_no_agent() {
    let site = Site::new();
    let attempt = site.run().executor(Remote(Abilities::new().with(Ability::OwnSystem))).start().await.unwrap();
    assert!(matches!(attempt.files(), Err(Error::Unsupported { .. })));
    assert!(matches!(attempt.command("true").terminal(24, 80).status().await, Err(Error::Unsupported { .. })));
    works(&attempt, "true").await;
    assert!(attempt.command("true").status().await.unwrap_err().ends_attempt());
    assert_eq!(attempt.finish(Outcome::Failed).await.unwrap().outcome(), Outcome::Interrupted);
}
