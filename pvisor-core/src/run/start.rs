//! Starting an Attempt of a Run, and leaving nothing behind if that fails.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use bundle::Recorder;

use super::Run;
use crate::{
    Attempt, Error, Result, admission,
    agent::Setup,
    capture::Capture,
    driver::{Ability, Context, StageRequest},
    error::blocking,
    live::{DEFAULT_PATH, Parts},
    secrets,
    view::{View, git::folders},
};

impl Run {
    /// Builds the boundary and admits the Run. After an error no Bundle, process or mount is left.
    pub async fn start(self) -> Result<Attempt> {
        let (run, view, recorder, mut claim) = blocking(move || self.claim()).await?;
        let (sinks, grace) = (run.sinks.clone(), run.capture_grace);
        match run.assemble(view, recorder.clone(), claim.created.clone()).await {
            Ok(mut attempt) => {
                claim.recorder = None;
                attempt.captures =
                    sinks.into_iter().map(|sink| Capture::start(recorder.clone(), sink, grace)).collect();
                Ok(attempt)
            }
            Err(cause) => {
                let erased = blocking(move || {
                    drop(claim);
                    Ok(())
                });
                erased.await.and(Err(cause))
            }
        }
    }

    /// Refuses policies, drivers and sinks that do not go together.
    fn check_parts(&self) -> Result<()> {
        if self.has_lost_policy {
            let cause = "it was given a second policy, which would drop the restrictions of the first";
            return Err(Error::refused(cause, "call `Run::policy` once and first, and add to it with `Run::narrow`"));
        }
        if let Some(slot) = self.doubled {
            let remedy = "give it one; `Run::service` takes any number of further drivers";
            return Err(Error::refused(format!("it was given two {slot} drivers"), remedy));
        }
        if self.sinks.iter().map(|sink| sink.name()).collect::<BTreeSet<_>>().len() < self.sinks.len() {
            return Err(Error::refused("two of its capture sinks have the same name", "give each destination once"));
        }
        Ok(())
    }

    /// Holds a Run that starts from another Attempt's staged changes to that Attempt's policy and governor.
    fn inherit_stage(&mut self) -> Result<()> {
        let Some(parent) = self.filesystem.as_ref().and_then(|driver| driver.parent()) else { return Ok(()) };
        // A retry has inherited from its Run's parent too, through the earlier Attempt.
        let retried = self.earlier.as_ref().map(|earlier| earlier.manifest().attempt_id);
        if ![self.identity.parent.as_ref().map(|lineage| lineage.attempt_id), retried].contains(&Some(parent)) {
            return Err(Error::refused(
                format!("its files start from the changes of Attempt {parent}, whose policy it would not inherit"),
                "start it with `Run::fork` or `Run::retry` of that Bundle",
            ));
        }
        self.mandate.inherit_stage();
        if let Some(original) = &self.replayed {
            admission::check_replay(&self.policy, original)?;
            self.policy.inherit_rules(original);
        }
        Ok(())
    }

    /// Adds the git folder of the repository around the workspace to `roots`, and returns the top of its work tree or
    /// the reason for leaving it out.
    fn take_on_repository(&self, roots: &mut Vec<PathBuf>) -> Option<Result<PathBuf, &'static str>> {
        let driver = self.filesystem.as_ref().filter(|_| self.executor.abilities().has(Ability::RealPaths))?;
        let mut hidden = folders::hidden(&self.policy, roots.first()?);
        hidden.retain(|_| !self.policy.accept_git_history);
        let repository = driver.enclosing_repository(roots, &hidden)?;
        if !roots.iter().any(|root| root.canonicalize().is_ok_and(|root| root == repository.git_folder)) {
            let user = self.user.as_ref().unwrap_or(&self.env);
            if let Some(cause) = folders::objection(&repository, roots.first()?, &self.policy, user, &self.folder) {
                return Some(Err(cause));
            }
            roots.push(repository.git_folder);
        }
        Some(Ok(repository.work_tree))
    }

    /// Adds the model driver's limits to the policy's, so that forks and retries inherit both.
    fn settle_budget(&mut self) -> Result<()> {
        if let Some(cost) = self.policy.budget.get_cost_usd().filter(|cost| cost.is_nan() || *cost < 0.0) {
            return Err(Error::refused(format!("{cost} is no budget of dollars"), "give a number from 0 up"));
        }
        match self.model.as_ref().map(|driver| driver.budget()) {
            Some(None) if !self.policy.budget.is_unlimited() => Err(Error::refused(
                "its policy has a budget, which its model driver would pass over",
                "use a driver that holds `Context::model_budget`",
            )),
            own => {
                self.policy.budget = self.policy.budget.min(own.flatten().unwrap_or_default());
                Ok(())
            }
        }
    }

    /// Checks the request, then takes the Bundle's folder.
    fn claim(mut self) -> Result<(Self, View, Recorder, FolderClaim)> {
        self.check_parts()?;
        self.inherit_stage()?;
        let (abilities, network) = (self.executor.abilities(), self.network.as_ref().map(|driver| driver.policy()));
        self.network_ceiling = admission::settle_network(&mut self.policy, self.inherited.as_ref(), network)?;
        admission::check_request(&self.policy, &abilities)?;
        if let Some(parent) = &self.inherited {
            self.policy.inherit_rules(parent);
        }
        self.settle_budget()?;
        if self.checkpoint_tool_calls && self.filesystem.is_none() {
            return Err(Error::NoStage);
        }
        let roots = self.filesystem.as_ref().map(|driver| driver.roots()).transpose();
        let mut roots = roots.map_err(Error::driver("filesystem"))?.unwrap_or_default();
        let work_tree = self.take_on_repository(&mut roots);
        let path = self.env.get(OsStr::new("PATH")).map_or(OsStr::new(DEFAULT_PATH), |path| path);
        self.agent_setup = self.profile.take().map(|profile| Setup::new(profile, path, &abilities)).transpose()?;
        let program = self.agent_setup.as_ref().and_then(Setup::program);
        let mut view = View::resolve(&self.policy, &roots, &self.env, self.user.as_ref(), program, Some(&self.folder))?;
        view.has_real_paths = abilities.has(Ability::RealPaths);
        if let Some(setup) = &mut self.agent_setup {
            setup.add_files(&mut view)?;
        }
        if let Some(Ok(top)) = &work_tree {
            view.lend_rules_above(top);
            self.filesystem.iter().for_each(|driver| view.lend_instructions_above(top, &**driver));
            // The workspace is a mount of its own, at which git would stop looking.
            self.env.entry("GIT_DISCOVERY_ACROSS_FILESYSTEM".into()).or_insert("1".into());
        }
        view.check_git_folder(work_tree.and_then(Result::err));
        if let Some(user) = self.user.take() {
            view.lend_settings(&user, &mut self.env);
        } else {
            view.require_own_filters(&mut self.env);
        }
        if let Some(driver) = &self.filesystem {
            view.check_history(&self.policy, &**driver)?;
        }
        view.mask_secrets(&self.policy, self.filesystem.as_deref(), &mut self.env);
        if let Some(driver) = &self.filesystem {
            view.check_masked_history(&self.policy, &**driver)?;
        }
        if abilities.has(Ability::OwnSystem) {
            view.leave_out_system();
        }
        if abilities.has(Ability::PrivateNetwork) {
            let mut files = self.network.as_ref().map(|driver| driver.files()).unwrap_or_default();
            files.drain(..).for_each(|(path, contents)| view.replace_file(&path, contents));
        }
        let missing = self.folder.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists());
        let created = missing.map(Path::to_owned).collect();
        self.identity.task.iter_mut().for_each(|task| secrets::mask_task(task, &self.env));
        let recorder = match &self.earlier {
            Some(earlier) => Recorder::retry(&self.folder, earlier)?,
            None => Recorder::create(&self.folder, self.identity.clone())?,
        };
        Ok((self, view, recorder.clone(), FolderClaim { recorder: Some(recorder), created }))
    }

    async fn assemble(self, view: View, recorder: Recorder, created: Vec<PathBuf>) -> Result<Attempt> {
        recorder.record(&self.policy)?;
        let context = self.network_ceiling.into_iter().fold(Context::new(recorder), Context::network_ceiling);
        if self.spent != Default::default() {
            context.recorder().record(&self.spent)?;
        }
        let context = context.budgeted(self.policy.budget, self.spent);
        let oversight = self.mandate.oversee(&self.policy, &context, &self.identity)?;
        let context = context.governed(oversight.gate.clone());
        let staging = match &self.filesystem {
            Some(driver) => {
                let (protected, global_ignores) = (view.protected(), view.global_ignores.clone());
                let (masked, concealed) = (view.masked.clone(), view.concealed());
                let request = StageRequest {
                    roots: view.roots.clone(),
                    hook_folders: view.hook_folders.clone(),
                    protected,
                    masked,
                    concealed,
                    global_ignores,
                };
                Some(driver.prepare(context.clone(), request).await.map_err(Error::driver("filesystem"))?)
            }
            None => None,
        };
        let Self { executor, network, model, services, policy, env, agent_setup, checkpoint_tool_calls, .. } = self;
        Attempt::begin(
            Parts {
                context,
                oversight,
                executor,
                staging,
                network,
                model,
                services,
                view,
                policy,
                env,
                agent_setup,
                checkpoint_tool_calls,
            },
            created,
        )
        .await
    }
}

/// Erases the Bundle of a Run that fails to start, or whose start is cancelled.
struct FolderClaim {
    recorder: Option<Recorder>,
    /// The folders that were created for it.
    created: Vec<PathBuf>,
}

impl Drop for FolderClaim {
    fn drop(&mut self) {
        if let Some(Err(cause)) = self.recorder.take().map(|recorder| erase(recorder, &self.created)) {
            tracing::warn!(%cause, "the folder of a Run that never started was left behind");
        }
    }
}

/// Removes the Bundle of an Attempt that is not to be kept, with the folders that were created for it.
pub(crate) fn erase(recorder: Recorder, created: &[PathBuf]) -> Result<()> {
    recorder.discard()?;
    // A parent that another Run has moved into meanwhile stays.
    created.iter().take_while(|folder| std::fs::remove_dir(folder).is_ok()).for_each(drop);
    Ok(())
}
