//! `--replay`: serving a record's replies to the command.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use bundle::Relation;
use examples::{Result, message, print_json};
use pchronicle_core::{format::ReadOptions, model::Trajectory};
use pvisor_core::{Bundle, Run};
use pvisor_gateway::{
    Api,
    replay::{Fidelity, Original, Prefix, Replay, ReplayBuilder},
};
use pvisor_overlayfs::{Drift, Error, Stage};
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};

/// How long a command has to end by itself, once the replay has refused it a reply.
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "Replay")]
pub(crate) struct Options {
    /// Serve the model replies of this Bundle or trajectory file. With --upstream, go on live after them.
    #[arg(long, value_name = "BUNDLE_OR_TRAJECTORY")]
    replay: Option<PathBuf>,
    /// Serve only the first N replies.
    #[arg(long, value_name = "N", requires = "replay")]
    after_step: Option<u64>,
    /// Which of the file's runs to replay, from 0.
    #[arg(long, value_name = "INDEX", requires = "replay")]
    replay_run: Option<usize>,
    /// Further files that hold the trajectory's subagents.
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "replay")]
    replay_with: Vec<PathBuf>,
    /// Run nothing, and print the prefix as messages for chat, responses, anthropic or gemini.
    #[arg(long, value_name = "API", value_parser = api, requires = "replay")]
    #[arg(conflicts_with_all = ["bundle", "command", "strict", "fidelity"])]
    prepare: Option<Api>,
    /// How long a conversation that has passed step N waits for a slower one.
    #[arg(long, value_name = "SECS", requires = "replay")]
    patience: Option<u64>,
    /// Stop at the first divergence, and exit with 3 unless the replay is verified, else with 0.
    #[arg(long, requires = "replay")]
    strict: bool,
    /// Open the network from the start, so that the replayed tool calls may repeat what they did there.
    #[arg(long, requires = "replay")]
    open_network: bool,
    /// Write the fidelity report to this file, as JSON.
    #[arg(long, value_name = "FILE", requires = "replay")]
    fidelity: Option<PathBuf>,
}

impl Options {
    /// Checks the record, and gives its warnings, before anything runs.
    pub(crate) fn prefix(&self, workspace: Option<&Path>, from: Option<&Bundle>) -> Result<Option<Prefix>> {
        let Some(path) = &self.replay else { return Ok(None) };
        let original = if path.is_dir() { self.bundle(path, workspace, from)? } else { self.trajectory(path)? };
        let prefix = original.prefix(self.after_step.unwrap_or(original.steps()))?;
        prefix.warnings().iter().for_each(|warning| message(format_args!("warning: {warning}")));
        if let Some(report) = &self.fidelity {
            // It may lie in the workspace, where the replay must not see it.
            let folder = std::path::absolute(report).map_err(at(report))?.with_file_name(".");
            tempfile::tempfile_in(folder).map_err(at(report))?;
        }
        Ok(Some(prefix))
    }

    /// Whether the Run to replay was forked from `parent`.
    pub(crate) fn is_of_fork_of(&self, parent: &Bundle) -> bool {
        self.replay.as_ref().is_some_and(|path| Bundle::open(path).is_ok_and(|bundle| is_fork_of(&bundle, parent)))
    }

    fn bundle(&self, path: &Path, workspace: Option<&Path>, from: Option<&Bundle>) -> Result<Original> {
        if self.replay_run.is_some() || !self.replay_with.is_empty() {
            return Err(
                "--replay-run and --replay-with are for trajectory files, and a Bundle holds one whole Run".into()
            );
        }
        let bundle = Run::recover(path)?;
        let original = Original::from_bundle(&bundle)?;
        workspace.inspect(|workspace| check_workspace(&bundle, workspace, from));
        Ok(original)
    }

    fn trajectory(&self, path: &Path) -> Result<Original> {
        let paths = [path].into_iter().chain(self.replay_with.iter().map(PathBuf::as_path));
        let files = paths.map(read).collect::<Result<Vec<_>>>()?;
        let (original, left_out) = examples::original(&files, self.replay_run.unwrap_or(0))?;
        if left_out > 0 && (self.replay_run.is_none() || files.len() > 1) {
            message(format_args!("warning: {left_out} further runs are no subagents of this one; see --replay-run"));
        }
        Ok(original)
    }

    /// Prints the prefix, and says whether that was all that was asked for.
    pub(crate) fn prepare(&self) -> Result<bool> {
        let Some(api) = self.prepare else { return Ok(false) };
        let prefix = self.prefix(None, None)?.ok_or("--prepare needs --replay")?;
        print_json(&prefix.messages(api)?)?;
        Ok(true)
    }

    /// The replay, and a network that stays closed until its prefix is over.
    pub(crate) fn start(&self, prefix: Option<&Prefix>, network: NetworkPolicy) -> (Option<Replay>, OverlayNet) {
        let Some(replay) = prefix.map(Replay::builder) else { return (None, OverlayNet::new(network)) };
        let replay = if self.strict { replay.stop_on_divergence() } else { replay };
        let replay = self.patience.map(Duration::from_secs).into_iter().fold(replay, ReplayBuilder::timeout);
        if self.open_network || network.is_closed() {
            return (Some(replay.build()), OverlayNet::new(network));
        }
        message("note: the network stays closed until the replay goes live, unless --open-network is given");
        let closed = OverlayNet::new(NetworkPolicy::deny_all());
        let control = closed.control();
        let open = move || {
            let (control, network) = (control.clone(), network.clone());
            async move { Ok(control.update(|_| Ok(network)).await?) }
        };
        (Some(replay.after_prefix(open).build()), closed)
    }

    /// Prints the fidelity report, and gives the exit status.
    pub(crate) fn conclude(&self, replay: Option<&Replay>, bundle: &Bundle, status: u8) -> Result<u8> {
        let Some(replay) = replay else { return Ok(status) };
        let fidelity = Fidelity::from_bundle(replay, bundle)?;
        message(fidelity.to_string().trim_end());
        if let Some(path) = &self.fidelity {
            fs::write(path, serde_json::to_vec_pretty(&fidelity)?).map_err(at(path))?;
        }
        Ok(if self.strict { 3 * u8::from(!fidelity.is_verified()) } else { status })
    }
}

/// Ends when the command should be ended. Agents may retry a refused call for minutes.
pub(crate) async fn overdue(replay: Option<&Replay>) {
    match replay {
        Some(replay) => replay.stopped().await,
        None => std::future::pending().await,
    }
    tokio::time::sleep(GRACE).await;
}

fn is_fork_of(bundle: &Bundle, parent: &Bundle) -> bool {
    let lineage = bundle.manifest().identity.parent.as_ref().filter(|lineage| lineage.relation == Relation::Fork);
    lineage.is_some_and(|lineage| lineage.attempt_id == parent.manifest().attempt_id)
}

/// Warns unless the Run is about to start on the files that the recorded one began with.
fn check_workspace(bundle: &Bundle, workspace: &Path, from: Option<&Bundle>) {
    let is_parent = from.map(|from| is_fork_of(bundle, from));
    if is_parent == Some(false) {
        message("warning: the workspace is not the recorded one: the recorded Run is no fork of the one in --from");
    }
    match Stage::open(bundle).and_then(|stage| stage.drift(workspace)) {
        Err(Error::NoStage { .. }) => message("warning: the recorded Run had no workspace"),
        Err(cause) => message(format_args!("warning: the workspace cannot be checked: {cause}")),
        Ok(drifts) => {
            let drifts = drifts.iter().filter(|drift| **drift != Drift::Forked || is_parent.is_none());
            drifts.for_each(|drift| message(format_args!("warning: {drift}")));
        }
    }
}

fn read(path: &Path) -> Result<(String, Vec<Trajectory>)> {
    let (name, file) = (path.canonicalize().map_err(at(path))?, File::open(path).map_err(at(path))?);
    let name = name.to_string_lossy().into_owned();
    let contents = pchronicle_formats::registry().read_all(&name, file, &ReadOptions::new().lossless(false))?;
    contents.diagnostics.iter().for_each(message);
    Ok((name, contents.trajectories))
}

fn at(path: &Path) -> impl Fn(io::Error) -> String {
    move |cause| format!("{}: {cause}", path.display())
}

fn api(name: &str) -> Result<Api> {
    Ok(serde_json::from_value(name.into())?)
}
