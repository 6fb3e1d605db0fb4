//! A boundary with its drivers attached.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    time::Duration,
};

use bundle::{BoxError, Claim, Dimension, Evidence};

use crate::{
    Error, Result,
    admission::{self, DriverClaims},
    agent::{Profile, Setup},
    driver::{Abilities, Ability, Attached, Context, ModelDriver, NetDriver, Service, ServiceDriver, Staging},
    executor::{Boundary, Executor},
    files::Workspace,
    governance::{ActionKind, Oversight},
    policy::Policy,
    view::{Env, View},
};

/// The folder of a Bundle that an executor may use while the boundary runs.
pub(crate) const SCRATCH: &str = "scratch";

pub(crate) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_ENV: [(&str, &str); 2] = [("PATH", DEFAULT_PATH), ("LANG", "C.UTF-8")];

/// All that it takes to start an Attempt's boundary, and to start it again after a rewind.
pub(crate) struct Parts {
    pub(crate) context: Context,
    pub(crate) oversight: Oversight,
    pub(crate) executor: Box<dyn Executor>,
    pub(crate) staging: Option<Box<dyn Staging>>,
    pub(crate) network: Option<Box<dyn NetDriver>>,
    pub(crate) model: Option<Box<dyn ModelDriver>>,
    pub(crate) services: Vec<Box<dyn ServiceDriver>>,
    pub(crate) view: View,
    pub(crate) policy: Policy,
    pub(crate) env: Env,
    pub(crate) agent_setup: Option<Setup>,
    pub(crate) checkpoint_tool_calls: bool,
}

pub(crate) struct Live {
    pub(crate) boundary: Box<dyn Boundary>,
    services: Vec<(String, Box<dyn Service>)>,
    pub(crate) directory: PathBuf,
    /// The environment of a command that changes nothing in it.
    pub(crate) env: Env,
}

impl Parts {
    async fn launch(&self, abilities: &Abilities, cpu_time_used: Duration) -> Result<Box<dyn Boundary>> {
        let staged = match &self.staging {
            Some(staging) => staging.layers(abilities.clone()).await.map_err(Error::driver("filesystem"))?,
            None => Vec::new(),
        };
        let mut plan = self.view.plan(staged, self.context.recorder().path().join(SCRATCH));
        plan.limits.cpu_time = plan.limits.cpu_time.map(|most| most.saturating_sub(cpu_time_used));
        admission::check_plan(&plan, abilities)?;
        self.executor.launch(plan).await
    }

    /// Starts a boundary and admits it. It also returns the workspace as commands see it, and the Evidence.
    pub(crate) async fn start(&self, cpu_time_used: Duration) -> Result<(Live, Option<Workspace>, Evidence)> {
        let abilities = self.executor.abilities();
        let mut boundary = match self.launch(&abilities, cpu_time_used).await {
            Err(refusal @ Error::Overlay { .. }) => {
                tracing::info!(%refusal, "staging without an overlay");
                self.launch(&abilities.without(Ability::Overlay), cpu_time_used).await?
            }
            launched => launched?,
        };

        let mut env: Env = DEFAULT_ENV.iter().map(|(name, value)| (name.into(), value.into())).collect();
        let (mut services, mut claims) = (Vec::new(), Vec::new());
        let mut adopt = |driver: &str, serves, attached: Result<Attached, BoxError>| {
            let attached = attached.map_err(Error::driver(driver))?;
            env.extend(attached.env.into_iter().map(|(name, value)| (OsString::from(name), OsString::from(value))));
            services.push((driver.to_owned(), attached.service));
            claims.push(DriverClaims { driver: driver.to_owned(), serves, claims: attached.claims });
            Ok::<_, Error>(())
        };
        if let Some(driver) = &self.model {
            let context = self.context.with_duties(&[ActionKind::Model, ActionKind::Tool]);
            adopt("model", Some(Dimension::Model), driver.attach(context, boundary.network()).await)?;
        }
        for driver in &self.services {
            adopt(&driver.name(), None, driver.attach(self.context.clone(), boundary.network()).await)?;
        }
        // The network driver goes last, so that the others' ports are not ones that it intercepts.
        if let Some(driver) = &self.network {
            let context = self.context.with_duties(&[ActionKind::Connection]);
            adopt("network", Some(Dimension::Network), driver.attach(context, boundary.network()).await)?;
        }

        let sealed = boundary.seal().await?;
        let ceiling = self.context.get_network_ceiling();
        let mut evidence = admission::compose(&sealed.evidence, &claims, &self.policy, ceiling, &self.env)?;
        if self.network.is_none() && ceiling.is_some_and(|stated| !stated.is_closed()) {
            let words = "no driver serves the network that the policy states, so a failed connection leaves no Effect";
            admission::qualify(&mut evidence, Dimension::Network, words);
        }
        let names_paths = !self.policy.read.is_empty() || !self.policy.write_through.is_empty();
        if names_paths && !self.view.knows_home {
            let words = "the Run has no HOME and /etc/passwd names none, so key stores in a shown home are not hidden";
            admission::qualify(&mut evidence, Dimension::Credentials, words);
        }
        if let Some(level) = evidence.level(Dimension::Credentials).filter(|_| !self.view.notes.is_empty()) {
            let claim = Claim::new(level, "masks on the secrets in known files");
            evidence.add(Dimension::Credentials, self.view.notes.iter().fold(claim, Claim::note));
        }
        self.oversight.attest(&mut evidence, &self.context, self.network.is_some(), self.model.is_some())?;
        admission::check_evidence(&self.policy, &evidence)?;
        let own: Env = self.env.clone().into_iter().chain(sealed.env).collect();
        let home = home_in(&own).to_owned();
        self.agent_setup.iter().for_each(|setup| setup.set_variables(&mut env, &home, &sealed.directory));
        env.extend(own);
        self.view.relocate(&mut env, &home);
        self.agent_setup.iter().for_each(|setup| setup.lead_path(&mut env, &home));
        let names = vec![sealed.directory.clone(), self.view.directory().to_owned()];
        let workspace = sealed.files.map(|dir| Workspace::new(dir, names, self.view.guards_in_directory()));
        Ok((Live { boundary, services, directory: sealed.directory, env }, workspace, evidence))
    }

    /// Gives a command what the agent's profile has for it, and logs that it starts a known agent without one.
    pub(crate) fn adapt_to_agent(&self, argv: &mut Vec<OsString>, live: &Live) {
        let wanted = Profile::for_command(argv.get(..1).unwrap_or_default());
        if let Some(wanted) = wanted.filter(|wanted| !self.agent_setup.as_ref().is_some_and(|it| it.serves(wanted))) {
            tracing::warn!(agent = wanted.name(), "an agent starts without its `Run::profile`, and may fail");
        }
        self.agent_setup.iter().for_each(|setup| setup.adapt(argv, home_in(&live.env)));
    }
}

fn home_in(env: &Env) -> &Path {
    env.get(OsStr::new("HOME")).map_or(Path::new("/"), Path::new)
}

impl Live {
    pub(crate) async fn flush(&self) {
        for (_, service) in &self.services {
            service.flush().await;
        }
    }

    /// Stops every service, also after one has failed.
    pub(crate) async fn stop_services(&self) -> Result<()> {
        let mut stopped = Ok(());
        for (name, service) in &self.services {
            stopped = stopped.and(service.stop().await.map_err(Error::driver(name)));
        }
        stopped
    }
}
