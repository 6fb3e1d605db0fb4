//! One live execution of a Run.

use std::{
    ffi::OsStr,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bundle::{
    Artifact, AttemptId, Bundle, Dimension, Evidence, Level, Outcome, Recorder, RunId,
    lifecycle::{Scored, Step, Stop, StopCause},
};
use tokio::task::JoinSet;

use crate::{
    Command, Error, Files, Result, admission,
    capture::Capture,
    driver::{CheckpointId, Context, Effects},
    error::blocking,
    files::Workspace,
    governance::Gate,
    live::Parts,
    run, secrets,
    session::Session,
};

/// A live boundary, which runs any number of commands and keeps files and processes between them.
///
/// [`finish`](Self::finish) seals its Bundle. Dropping it instead kills its processes and leaves the
/// Bundle for [`Run::recover`](crate::Run::recover).
pub struct Attempt {
    session: Arc<Session>,
    files: Option<Arc<Workspace>>,
    directory: PathBuf,
    evidence: Evidence,
    /// The folders that were created for the Bundle.
    created: Vec<PathBuf>,
    /// What the boundaries before a rewind used.
    cpu_time_used: Duration,
    watchdog: JoinSet<()>,
    pub(crate) captures: Vec<Capture>,
}

impl std::fmt::Debug for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Attempt").field("bundle", &self.recorder().path()).finish_non_exhaustive()
    }
}

impl Attempt {
    pub(crate) async fn begin(parts: Parts, created: Vec<PathBuf>) -> Result<Self> {
        let mut attempt = Self {
            session: Session::new(parts),
            files: None,
            directory: PathBuf::new(),
            evidence: Evidence::default(),
            created,
            cpu_time_used: Duration::ZERO,
            watchdog: JoinSet::new(),
            captures: Vec::new(),
        };
        attempt.start_boundary(None).await?;
        attempt.watchdog.spawn(Arc::clone(&attempt.session).watch_limits());
        if attempt.parts().oversight.has_governor() {
            attempt.parts().oversight.admit().await?;
            attempt.watchdog.spawn(Arc::clone(&attempt.session).watch_breaker());
        }
        Ok(attempt)
    }

    /// After a rewind, `earlier` is the Evidence so far.
    async fn start_boundary(&mut self, earlier: Option<Evidence>) -> Result<()> {
        let (live, files, mut evidence) = self.session.parts.start(self.cpu_time_used).await?;
        for (name, value) in &self.session.parts.env {
            let words = match secrets::register(self.recorder(), name, value) {
                Some(true) => "is masked in the Bundle's records and Artifacts, and in model calls",
                Some(false) => "is too short or too ordinary to be masked",
                None => continue,
            };
            let words = format!("the secret in {} {words}", name.display());
            admission::qualify(&mut evidence, bundle::Dimension::Credentials, &words);
        }
        if let Some(earlier) = earlier {
            evidence = admission::weaker(&earlier, &evidence);
        }
        if evidence != self.evidence {
            self.recorder().admit(&evidence)?;
        }
        (self.files, self.directory, self.evidence) = (files.map(Arc::new), live.directory.clone(), evidence);
        self.session.set_live(live);
        Ok(())
    }

    /// Masks a value from now on, as is done with the secrets in [variables](crate::Run::env). It is false for one of
    /// under 8 bytes, which occurs in honest text too.
    pub fn add_secret(&self, secret: &str) -> bool {
        secrets::register_value(self.recorder(), secret)
    }

    fn recorder(&self) -> &Recorder {
        self.session.parts.context.recorder()
    }

    pub(crate) fn parts(&self) -> &Parts {
        &self.session.parts
    }

    /// The Run's rules and governor, for the host to [`check`](Gate::check) its own tools with.
    ///
    /// A Gateway puts the tool calls in a model's reply to it by default. Check those again, and each approval is
    /// asked for twice.
    pub fn gate(&self) -> &Gate {
        &self.parts().oversight.gate
    }

    /// The Run.
    pub fn run_id(&self) -> RunId {
        self.recorder().run_id()
    }

    /// This Attempt.
    pub fn id(&self) -> AttemptId {
        self.recorder().attempt_id()
    }

    /// The Bundle's folder.
    pub fn bundle_dir(&self) -> &Path {
        self.recorder().path()
    }

    /// How the Attempt has ended, if it has ended by itself: [`Outcome::LimitExceeded`], [`Outcome::Cancelled`] by
    /// the breaker, or [`Outcome::Interrupted`] if its boundary was lost.
    ///
    /// From then on commands, files, the gate and model calls are refused, and [`finish`](Self::finish) records this.
    pub fn outcome(&self) -> Option<Outcome> {
        self.parts().context.outcome()
    }

    /// Waits until the Attempt ends, by itself or by the host's [`finish`](Self::finish), `discard` or drop.
    ///
    /// The future does not borrow the Attempt. Race it against the host's own tools.
    pub fn ended(&self) -> impl Future<Output = Outcome> + Send + use<> {
        self.parts().context.ended()
    }

    /// What is installed. After a rewind it is the weakest that any of the Attempt's boundaries had.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// What works for the user outside and will not inside, such as git in a repository that is left out. Show them.
    pub fn warnings(&self) -> &[String] {
        &self.parts().view.warnings
    }

    /// Where commands start: the workspace's path inside the boundary, or without a workspace the home.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// A command to run inside the boundary.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(Arc::clone(&self.session), program.as_ref())
    }

    /// The workspace, for the host's own reading and writing.
    pub fn files(&self) -> Result<Files<'_>> {
        self.open_files(None)
    }

    /// The workspace, for a file tool that serves this tool call.
    pub fn files_for(&self, tool_call_id: impl Into<String>) -> Result<Files<'_>> {
        self.open_files(Some(tool_call_id.into()))
    }

    fn open_files(&self, tool_call_id: Option<String>) -> Result<Files<'_>> {
        self.session.live()?;
        let workspace = self.files.as_ref().ok_or_else(|| Error::unsupported("the workspace to the host"))?;
        Ok(Files::new(&self.session, workspace, tool_call_id))
    }

    /// Every Effect from now on, as it is reported: commands, connections, model calls and file changes.
    pub fn effects(&self) -> Effects {
        self.session.parts.context.effects()
    }

    /// Records a step that did not pass through the Gateway. It is captured like one that did.
    pub fn record_step(&self, step: impl Into<Step>) -> Result<()> {
        Ok(self.recorder().record(&step.into()).map(drop)?)
    }

    /// Records the host's score for the Run.
    pub fn record_reward(&self, reward: f64) -> Result<()> {
        let invalid = || bundle::Error::Unparsable { expected: "a finite reward", text: reward.to_string() };
        Ok(self.recorder().record(&Scored::new(reward).ok_or_else(invalid)?).map(drop)?)
    }

    /// Stores an Artifact of the host's in the Bundle. It blocks while it reads.
    pub fn add_artifact(&self, name: &str, tool_call_id: Option<&str>, contents: impl Read) -> Result<Artifact> {
        Ok(self.recorder().add_artifact(name, tool_call_id, contents)?)
    }

    /// Saves the staged files, to rewind to or to fork from. The changes since the last checkpoint are
    /// attributed to a tool call, if only one can have made them.
    pub async fn checkpoint(&self) -> Result<CheckpointId> {
        self.session.checkpoint().await
    }

    /// Ends every process, puts the staged files back as they were at a checkpoint, and starts a fresh
    /// boundary, with an empty `/tmp` and home.
    ///
    /// If that boundary does not start, or the future is dropped before it has, the Attempt ends as
    /// [`Outcome::Interrupted`].
    pub async fn rewind(&mut self, checkpoint: CheckpointId) -> Result<()> {
        let session = Arc::clone(&self.session);
        let staging = session.staging()?;
        session.enforce_limits().await;
        session.check_running()?;
        if let (Some(_), Ok(live)) = (session.parts.policy.limits.cpu_time, session.live()) {
            let used = live.boundary.usage().await?.cpu_time;
            self.cpu_time_used += used.ok_or_else(|| Error::unsupported("the processor time used"))?;
        }
        self.files = None;
        let mut gap = Gap(Some(&session.parts.context));
        let stopped = session.stop().await;
        let rewound = staging.rewind(checkpoint).await.map_err(Error::driver("filesystem"));
        if rewound.is_ok() {
            session.parts.context.forget_attributions();
        }
        let noted = session.stand_at(|| rewound.is_ok().then_some(checkpoint));
        self.start_boundary(Some(self.evidence.clone())).await?;
        gap.0.take();
        rewound.and(stopped).and(noted)
    }

    /// Ends every process, records the staged changes, and seals the Bundle.
    ///
    /// If the Attempt has an [`outcome`](Self::outcome) of its own, that stands, whatever is given here.
    /// If a budget, a denial or a cut reply stopped the agent, [`Manifest::stop`](bundle::Manifest::stop) says so.
    /// Where that agent was a command, the Attempt has failed, even if `Succeeded` is given.
    ///
    /// # Errors
    ///
    /// [`Error::Finish`] holds the Bundle, which was sealed all the same: as interrupted if a driver failed, and
    /// without deciding the Run if another Attempt has. After any other error, use [`Run::recover`](crate::Run::recover).
    pub async fn finish(mut self, outcome: Outcome) -> Result<Bundle> {
        let session = Arc::clone(&self.session);
        self.watchdog.shutdown().await;
        session.enforce_limits().await;
        let (outcome, stop) = self.end(outcome);
        self.files = None;
        let mut ended = session.stop().await;
        if let Ok(staging) = session.staging() {
            let finished = staging.finish_with(session.parts.context.take_attributions().0).await;
            ended = ended.and(finished.map_err(Error::driver("filesystem")));
        }
        // A driver may have let out more than its ceiling or its claims gave away.
        if session.parts.context.has_connected() && self.evidence.level(Dimension::Model) == Some(Level::Enforced) {
            self.evidence.add(Dimension::Model, admission::way_round_the_gateway());
            ended = ended.and(self.recorder().admit(&self.evidence).map_err(Error::from));
        }
        if let Some(Err(cause)) = stop.map(|stop| self.recorder().stop(&stop)) {
            tracing::warn!(%cause, "what stopped the agent is missing from the journal");
        }
        let outcome = if ended.is_ok() { outcome } else { Outcome::Interrupted };
        let recorder = self.recorder().clone();
        let bundle = blocking(move || Ok(recorder.seal(outcome)?)).await?;
        session.parts.oversight.sign_off().await;
        futures::future::join_all(self.captures.drain(..).map(|capture| capture.finish(&bundle))).await;
        let decided = ended.and_then(|()| match bundle.run_result()? {
            Some(result) if outcome.is_terminal() && !bundle.manifest().terminal => {
                Err(bundle::Error::AlreadyDecided { outcome: result }.into())
            }
            _ => Ok(()),
        });
        match decided {
            Ok(()) => Ok(bundle),
            Err(cause) => Err(Error::Finish { bundle: Box::new(bundle), cause: Box::new(cause) }),
        }
    }

    /// Ends the Attempt, and gives the outcome that stands, with what stopped the agent.
    fn end(&self, given: Outcome) -> (Outcome, Option<Stop>) {
        let Parts { context, oversight, .. } = self.parts();
        let (wanted, stop) = match (oversight.stopped(), context.stop_behind(given)) {
            (Some(trip), _) => (Outcome::Cancelled, Some(Stop::new(StopCause::Breaker, trip.reason()))),
            (None, Some(stop)) => (Outcome::Failed, Some(stop)),
            (None, None) => (given, None),
        };
        let outcome = context.end(wanted);
        (outcome, stop.filter(|_| outcome == wanted))
    }

    /// Ends every process and removes the Bundle with all that was staged, as if the Attempt had never started.
    pub async fn discard(mut self) -> Result<()> {
        self.watchdog.shutdown().await;
        self.parts().context.end(Outcome::Cancelled);
        (self.files, self.captures) = (None, Vec::new());
        let stopped = self.session.stop().await;
        self.parts().oversight.sign_off().await;
        let (recorder, created) = (self.recorder().clone(), std::mem::take(&mut self.created));
        drop(self);
        blocking(move || run::erase(recorder, &created)).await.and(stopped)
    }
}

/// The time in which a rewind has no boundary. If it ends without one, so does the Attempt.
struct Gap<'a>(Option<&'a Context>);

impl Drop for Gap<'_> {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            context.end(Outcome::Interrupted);
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.session.parts.context.end(Outcome::Interrupted);
        self.session.abandon();
        self.session.parts.context.close();
    }
}
