//! The command line, and the Run that it describes.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Parser;
use examples::{Result, message};
use pvisor_core::{
    Dimension, Level, Run,
    agent::Profile,
    executor::Landlocked,
    policy::{Limits, ModelBudget, Policy, Secrets},
};
use pvisor_gateway::{
    Gateway, GatewayBuilder,
    replay::{Prefix, Replay},
};
use pvisor_overlayfs::{CheckpointId, OverlayFs, Stage};
use pvisor_overlaynet::NetworkPolicy;

use crate::replay;

/// Runs a command on a staged workspace, with no network unless it is allowed, and leaves a Run Bundle to review.
///
/// Exits with the command's status, 124 on timeout, 125 if the boundary fails, 126 if the command is denied, and 127 if
/// there is no such command.
#[derive(Parser)]
#[command(name = "run")]
pub(crate) struct Arguments {
    /// The folder to stage, where the command starts.
    #[arg(long, value_name = "DIR", required_unless_present_any = ["from", "prepare"])]
    pub(crate) workspace: Option<PathBuf>,
    /// A new folder for the Run Bundle, outside the workspace.
    #[arg(long, value_name = "NEW_DIR", required_unless_present = "prepare")]
    bundle: Option<PathBuf>,
    /// Fork this Run: start from its staged files, under its policy or a narrower one.
    #[arg(long, value_name = "BUNDLE")]
    from: Option<PathBuf>,
    /// Start from the files at this checkpoint of --from, which `review BUNDLE checkpoints` lists.
    #[arg(long, value_name = "ID", requires = "from")]
    checkpoint: Option<u64>,
    /// With --replay, take the files of --from without its policy and its governor.
    #[arg(long, requires_all = ["from", "replay"])]
    detached: bool,
    /// Start from this policy, in TOML. The other options add to it.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Put each action to the governor at this URL, with the token in PVISOR_GOVERNOR_TOKEN.
    #[arg(long, value_name = "URL")]
    governor: Option<String>,
    /// Set the boundary up for claude-code, codex, gemini-cli, opencode, aider or mini-swe-agent.
    #[arg(long, value_name = "PROFILE", group = "profile")]
    agent: Option<Profile>,
    /// Do so with a profile of your own, in JSON.
    #[arg(long, value_name = "FILE", group = "profile")]
    agent_file: Option<PathBuf>,
    /// Bring your own instructions and settings for the agent, without their credentials.
    #[arg(long, requires = "profile")]
    user_settings: bool,
    /// Say what the Run is for, to approvers and in its Bundle.
    #[arg(long, value_name = "TEXT")]
    task: Option<String>,
    /// End the Run after this long.
    #[arg(long, value_name = "SECS")]
    timeout: Option<f64>,
    /// End the Run if it uses more memory than this.
    #[arg(long, value_name = "BYTES")]
    memory: Option<u64>,
    /// Show a file or folder of the host, read-only.
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the command change a file or folder of the host directly.
    #[arg(long, value_name = "PATH")]
    write_through: Vec<PathBuf>,
    /// Hide a path. A relative one is in the workspace.
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Start although git's history shows a hidden file.
    #[arg(long)]
    accept_git_history: bool,
    /// Show secrets that are hidden by default: env-files, git-credentials, toolchain-credentials or root-files.
    #[arg(long, value_name = "KIND", value_parser = secrets)]
    show: Vec<Secrets>,
    /// Keep a path of the workspace from changing.
    #[arg(long, value_name = "PATH")]
    read_only: Vec<PathBuf>,
    /// Set a variable, or pass this program's own on. A secret in it is masked in the record and in model calls.
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Allow connections to a host, *.host, IP or CIDR, with an optional :port.
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Deny connections, whatever allows them.
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// Pin a name to an address, loopback included.
    #[arg(long, value_name = "NAME=IP")]
    resolve: Vec<String>,
    /// Make a port of the host's loopback interface reachable inside.
    #[arg(long, value_name = "PORT")]
    forward: Vec<u16>,
    /// Make a server inside reachable on the same port of the host's loopback interface.
    #[arg(long, value_name = "PORT")]
    expose: Vec<u16>,
    /// Serve model calls from this origin, with the key in PVISOR_UPSTREAM_KEY.
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Refuse model calls beyond this many tokens.
    #[arg(long, value_name = "N", requires = "upstream")]
    budget_tokens: Option<u64>,
    /// Let model calls use one of the provider's tools (web_search*, google_search, mcp*), links or stored_data.
    #[arg(long, value_name = "PATTERN", requires = "upstream")]
    allow_at_provider: Vec<String>,
    /// Send the Run's lifecycle and model calls to this Dataset: a folder, or s3://bucket/prefix.
    #[arg(long, value_name = "DATASET")]
    pub(crate) capture: Option<PathBuf>,
    /// Use the weaker executor, for machines that allow no namespaces.
    #[arg(long)]
    landlocked: bool,
    /// The command and its arguments.
    #[arg(last = true, required_unless_present = "prepare", value_name = "CMD")]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) replay: replay::Options,
}

fn secrets(kind: &str) -> serde_json::Result<Secrets> {
    serde_json::from_value(kind.replace('-', "_").into())
}

impl Arguments {
    fn policy(&self, mut policy: Policy) -> Result<Policy> {
        let timeout = self.timeout.map(Duration::try_from_secs_f64).transpose();
        let timeout = timeout.map_err(|cause| format!("--timeout: {cause}"))?;
        let limits = timeout.into_iter().fold(Limits::new(), Limits::time);
        let limits = self.memory.into_iter().fold(limits, Limits::memory);
        policy = self.read.iter().fold(policy, Policy::read);
        policy = self.write_through.iter().fold(policy, Policy::write_through);
        policy = self.hide.iter().fold(policy, Policy::hide);
        policy = self.read_only.iter().fold(policy, Policy::read_only);
        policy = self.show.iter().copied().fold(policy, Policy::show);
        if self.accept_git_history {
            policy = policy.accept_git_history();
        }
        if self.landlocked {
            policy = policy.require(Dimension::Network, Level::Mediated).require(Dimension::Process, Level::Mediated);
        }
        Ok(policy.limits(limits).budget(self.budget_tokens.into_iter().fold(ModelBudget::new(), ModelBudget::tokens)))
    }

    fn network(&self, mut policy: NetworkPolicy) -> Result<NetworkPolicy> {
        policy = self.allow.iter().try_fold(policy, |policy, rule| policy.allow(rule))?;
        policy = self.deny.iter().try_fold(policy, |policy, rule| policy.deny(rule))?;
        for pin in &self.resolve {
            let (name, address) = pin.split_once('=').ok_or_else(|| format!("--resolve {pin}: expected NAME=IP"))?;
            let address =
                address.trim_matches(['[', ']']).parse().map_err(|cause| format!("--resolve {pin}: {cause}"))?;
            policy = policy.resolve(name, address)?;
        }
        policy = self.expose.iter().try_fold(policy, |policy, &port| policy.expose(port, port))?;
        Ok(self.forward.iter().try_fold(policy, |policy, &port| policy.forward(port))?)
    }

    fn gateway(&self, replay: Option<&Replay>) -> Result<Gateway> {
        let mut gateway = Gateway::builder();
        if let Some(url) = &self.upstream {
            gateway = gateway.upstream(examples::upstream(url)?).allow_at_provider(&self.allow_at_provider);
        }
        Ok(replay.into_iter().fold(gateway, GatewayBuilder::replay).build()?)
    }

    pub(crate) fn starts_an_agent(&self) -> bool {
        self.agent.is_some() || self.agent_file.is_some() || Profile::for_command(&self.command).is_some()
    }

    /// The agent's profile, or else a hint if the command seems to want one.
    fn profile(&self) -> Result<Option<Profile>> {
        let read = |path: &PathBuf| -> Result<Profile> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        let own = self.agent_file.as_ref().map(|path| read(path).map_err(|it| format!("{}: {it}", path.display())));
        let profile = own.transpose()?.or(self.agent.clone());
        let is_given =
            |wanted: &Profile| profile.as_ref().is_some_and(|it| it.get_program().ends_with(wanted.get_program()));
        if let Some(wanted) = Profile::for_command(&self.command).filter(|wanted| !is_given(wanted)) {
            message(format_args!("hint: without `--agent {}`, this agent may fail or do nothing", wanted.name()));
        }
        let Some(mut profile) = profile else { return Ok(None) };
        let program = Path::new(&self.command[0]);
        if program.is_absolute() && program.file_name() == profile.get_program().file_name() {
            profile = profile.program(program);
        }
        Ok(Some(if self.user_settings { profile.with_user_settings()? } else { profile }))
    }

    /// A new Run, a fork or a replay, with its workspace and the policy that it starts from.
    fn origin(&self) -> Result<(Run, Policy, Option<Prefix>)> {
        let parent = self.from.as_ref().map(Run::recover).transpose()?;
        let mut workspace = self.workspace.clone();
        if let Some(parent) = &parent {
            workspace = Stage::open(parent)?.roots().first().map(|root| root.path.clone());
            if self.workspace.as_ref().is_some_and(|named| named.canonicalize().ok() != workspace) {
                let staged = workspace.unwrap_or_default();
                return Err(format!("a fork works on its parent's workspace, {}", staged.display()).into());
            }
        }
        let workspace = workspace.ok_or("--workspace is required")?;
        let bundle = self.bundle.as_ref().ok_or("--bundle is required")?;
        let prefix = self.replay.prefix(Some(&workspace), parent.as_ref())?;
        let (run, policy) = match (&prefix, &parent) {
            (Some(prefix), _) => (prefix.run(bundle), prefix.policy()),
            (None, Some(parent)) => (Run::fork(parent, bundle)?, Policy::from_bundle(parent)?),
            (None, None) => (Run::builder(bundle), Policy::new()),
        };
        // The replay of a fork descends from the fork, whose restrictions include those of its parent.
        let fork = |parent| {
            let at = |id| OverlayFs::fork_at(parent, CheckpointId::new(id));
            let files = self.checkpoint.map_or_else(|| OverlayFs::fork(parent), at);
            files.detached(self.detached || self.replay.is_of_fork_of(parent))
        };
        Ok((run.filesystem(parent.as_ref().map_or(OverlayFs::new(workspace), fork)), policy, prefix))
    }

    pub(crate) fn describe(&self) -> Result<(Run, Option<Replay>)> {
        let (mut run, inherited, prefix) = self.origin()?;
        let policy = self.policy.as_ref().map(Policy::from_file).transpose()?.unwrap_or(inherited);
        let network = self.network(policy.get_network().cloned().unwrap_or_default())?;
        run = run.policy(self.policy(policy)?.network(network.clone())).host_toolchains().inherit_env("TERM");
        run = self.task.iter().fold(run, Run::task);
        if let Some(url) = &self.governor {
            run = run.governor(examples::governor(url)?);
        }
        for variable in &self.env {
            run = match variable.split_once('=') {
                Some((name, value)) => run.env(name, value),
                None => run.inherit_env(variable),
            };
        }
        if let Some(profile) = self.profile()? {
            if self.upstream.is_none() && prefix.is_none() && network.is_closed() {
                message("warning: the agent has no model to call; give it one with --upstream");
            }
            run = run.profile(profile);
        }
        // Also when nothing is allowed, since it is the driver that records what was denied.
        let has_driver = !(self.landlocked && network.is_closed());
        let (replay, network) = self.replay.start(prefix.as_ref(), network);
        if has_driver {
            run = run.network(network);
        }
        if self.upstream.is_some() || replay.is_some() {
            run = run.model(self.gateway(replay.as_ref())?);
        }
        Ok((if self.landlocked { run.executor(Landlocked::new()) } else { run }, replay))
    }
}
