//! A boundary with its drivers attached.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use bundle::Evidence;
use cap_std::fs::Dir;

use crate::{
    Error, Result,
    admission::{self, DriverClaims},
    driver::{Abilities, Attached, Context, ModelDriver, NetDriver, Service, Staging},
    executor::{Boundary, Executor},
    governance::Oversight,
    policy::Policy,
    view::{Env, View},
};

/// The folder of a Bundle that an executor may use while the boundary runs.
pub(crate) const SCRATCH: &str = "scratch";

const DEFAULT_ENV: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("LANG", "C.UTF-8")];

/// All that it takes to start an Attempt's boundary, and to start it again after a rewind.
pub(crate) struct Parts {
    pub(crate) context: Context,
    pub(crate) oversight: Oversight,
    pub(crate) executor: Box<dyn Executor>,
    pub(crate) staging: Option<Box<dyn Staging>>,
    pub(crate) network: Option<Box<dyn NetDriver>>,
    pub(crate) model: Option<Box<dyn ModelDriver>>,
    pub(crate) view: View,
    pub(crate) policy: Policy,
    pub(crate) env: Env,
    pub(crate) checkpoint_commands: bool,
}

pub(crate) struct Live {
    pub(crate) boundary: Box<dyn Boundary>,
    services: Vec<(&'static str, Box<dyn Service>)>,
    pub(crate) directory: PathBuf,
    /// The environment of a command that changes nothing in it.
    pub(crate) env: Env,
}

impl Parts {
    async fn launch(&self, abilities: Abilities, cpu_time_used: Duration) -> Result<Box<dyn Boundary>> {
        let staged = match &self.staging {
            Some(staging) => staging.layers(abilities).await.map_err(Error::driver("filesystem"))?,
            None => Vec::new(),
        };
        let mut plan = self.view.plan(staged, self.context.recorder().path().join(SCRATCH));
        plan.limits.cpu_time = plan.limits.cpu_time.map(|most| most.saturating_sub(cpu_time_used));
        self.executor.launch(plan).await
    }

    /// Starts a boundary and admits it. It also returns the workspace as commands see it, and the Evidence.
    pub(crate) async fn start(&self, cpu_time_used: Duration) -> Result<(Live, Dir, Evidence)> {
        let abilities = self.executor.abilities();
        let mut boundary = match self.launch(abilities, cpu_time_used).await {
            Err(refusal @ Error::Overlay { .. }) => {
                tracing::info!(%refusal, "staging without an overlay");
                self.launch(Abilities { overlay: false, ..abilities }, cpu_time_used).await?
            }
            launched => launched?,
        };

        let mut env: Env = DEFAULT_ENV.iter().map(|(name, value)| (name.into(), value.into())).collect();
        let (mut services, mut claims) = (Vec::new(), DriverClaims::default());
        let mut adopt = |name, attached: Attached| {
            env.extend(attached.env.into_iter().map(|(name, value)| (OsString::from(name), OsString::from(value))));
            services.push((name, attached.service));
            Some(attached.claim)
        };
        // The model driver goes first, so that its port is not one that a network driver intercepts.
        if let Some(driver) = &self.model {
            let attached = driver.attach(self.context.clone(), boundary.network()).await;
            claims.model = adopt("model", attached.map_err(Error::driver("model"))?);
        }
        if let Some(driver) = &self.network {
            let attached = driver.attach(self.context.clone(), boundary.network()).await;
            claims.network = adopt("network", attached.map_err(Error::driver("network"))?);
        }

        let sealed = boundary.seal().await?;
        let mut evidence = admission::compose(&sealed.evidence, claims, &self.policy, &self.env);
        self.oversight.attest(&mut evidence, &self.context, self.network.is_some(), self.model.is_some())?;
        admission::check_evidence(&self.policy, &evidence)?;
        env.extend(self.env.clone().into_iter().chain(sealed.env));
        Ok((Live { boundary, services, directory: sealed.directory, env }, sealed.files, evidence))
    }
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
