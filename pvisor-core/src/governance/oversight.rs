//! Holding a live Attempt to its rules and to the breaker.

use std::{os::unix::ffi::OsStrExt, path::Path, sync::Arc, time::Duration};

use bundle::{Claim, Digest, Dimension, Evidence, Outcome, Record};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Action, ActionKind, Answer, Cause, Decision, Denial, Gate, RunState, TripMode, gate::BEAT};
use crate::{Error, Result, driver::Context, executor::Launch, session::Session};

/// An Attempt that cannot hear the breaker for this long is paused until it can.
const DEAFNESS: Duration = Duration::from_secs(5);

/// The governance of one Attempt.
pub(crate) struct Oversight {
    pub(crate) gate: Gate,
}

/// The journal's record of what the breaker did.
#[derive(Serialize)]
struct Breaker<'a> {
    state: RunState,
    reason: &'a str,
}

impl Record for Breaker<'_> {
    const KIND: &'static str = "breaker";
}

impl Oversight {
    pub(super) fn new(gate: Gate) -> Self {
        Self { gate }
    }

    pub(crate) fn has_governor(&self) -> bool {
        self.gate.governor.is_some()
    }

    /// Why the breaker ended the Run.
    pub(crate) fn stopped(&self) -> Option<&Denial> {
        self.gate.stopped()
    }

    /// Refuses a Run that the breaker covers, or whose governor is unreachable.
    pub(crate) async fn admit(&self) -> Result<()> {
        let refusal = match self.gate.pulse().await {
            Ok(None) => return Ok(()),
            Ok(Some(trip)) => Decision::from(&trip),
            Err(silence) => return Err(Denial::new("the Run", silence).into()),
        };
        self.sign_off().await;
        Err(Denial::new("the Run", refusal).into())
    }

    /// Says how far the rules reach, and refuses rules that a driver would pass over.
    pub(crate) fn attest(&self, evidence: &mut Evidence, context: &Context, network: bool, model: bool) -> Result<()> {
        let mut say = |dimension, words: &str| {
            if let Some(level) = evidence.level(dimension) {
                evidence.add(dimension, Claim::new(level, words));
            }
        };
        if self.gate.governs(ActionKind::Command) {
            say(
                Dimension::Process,
                "rules on commands match their text, which is mediation, not enforcement: \
                 a command can start any program unasked",
            );
        }
        if self.has_governor() {
            say(
                Dimension::Process,
                "the breaker ends processes for certain, and pauses them with signals, which is mediation",
            );
        }
        let drivers = [
            (
                network,
                ActionKind::Connection,
                Dimension::Network,
                "each connection is decided before it is dialled, by the name or address that its client gave",
            ),
            (model, ActionKind::Model, Dimension::Model, "each model call is decided before it is sent"),
            (
                model,
                ActionKind::Tool,
                Dimension::Model,
                "tool calls in replies are held until decided, which is mediation, not enforcement",
            ),
        ];
        for (_, kind, dimension, words) in drivers.into_iter().filter(|row| row.0 && self.gate.governs(row.1)) {
            if context.is_guarded(kind) {
                say(dimension, words);
            } else if self.gate.has_rules(kind) && kind != ActionKind::Tool {
                return Err(Error::refused(
                    format!("its policy has {kind} rules, which its {dimension} driver would pass over"),
                    "use a driver that asks `Context::gate`",
                ));
            } else {
                say(dimension, &format!("its driver puts no {kind} to the governor"));
            }
        }
        Ok(())
    }

    /// Decides a command. An approval holds for these very words, variables and directory.
    pub(crate) async fn check_command(
        &self,
        line: &str,
        launch: &Launch,
        tool_call_id: Option<&str>,
    ) -> Result<(), Denial> {
        if !self.gate.governs(ActionKind::Command) {
            return Ok(());
        }
        let variables = launch.env.iter().flat_map(|(name, value)| [name, value]);
        let words: Vec<_> = launch.argv.iter().chain(variables).map(|word| word.as_bytes()).collect();
        let program = launch.argv.first().and_then(|program| Path::new(program).file_name()).unwrap_or_default();
        let arguments = json!({
            "program": program.to_string_lossy(),
            "directory": launch.directory.to_string_lossy(),
            "launch": Digest::of(&words.join(&0)),
        });
        let tool_call_id = tool_call_id.map(str::to_owned);
        // A governor keeps the line, and shows it to approvers.
        let line = self.gate.attempt.as_ref().map_or_else(|| line.to_owned(), |attempt| attempt.without_secrets(line));
        let action = Action { tool_call_id, ..Action::new(ActionKind::Command, line, arguments) };
        Box::pin(self.gate.for_driver().check(action)).await
    }

    /// Tells the governor that the Attempt is over. If it does not hear, it drops the Attempt when the pulses stay out.
    pub(crate) async fn sign_off(&self) {
        self.gate.set_state(RunState::Ended);
        let told = async {
            self.gate.send_refusals().await;
            self.gate.pulse().await
        };
        if self.has_governor() && !matches!(timeout(DEAFNESS, Box::pin(told)).await, Ok(Ok(_))) {
            tracing::warn!("the governor did not hear that an Attempt has ended");
        }
    }
}

impl Session {
    /// Follows the breaker until the Attempt has ended.
    pub(crate) async fn watch_breaker(self: Arc<Self>) {
        let oversight = &self.parts.oversight;
        let mut heard = Instant::now();
        while self.parts.context.outcome().is_none() {
            sleep(BEAT).await;
            // A host that was itself suspended gives the governor time to answer.
            let mut deaf = (heard + DEAFNESS).max(Instant::now() + DEAFNESS / 2);
            let mut pulse = std::pin::pin!(oversight.gate.pulse());
            let answer = loop {
                tokio::select! {
                    biased;
                    answer = &mut pulse => break answer,
                    () = sleep_until(deaf) => {
                        self.pause(Some("the governor does not answer")).await;
                        deaf = Instant::now() + BEAT;
                    }
                }
            };
            match &answer {
                Ok(Some(trip)) if trip.mode == TripMode::End => self.end(Decision::from(trip)).await,
                Ok(trip) => self.pause(trip.as_ref().map(ToString::to_string).as_deref()).await,
                Err(silence) if heard.elapsed() >= DEAFNESS => self.pause(Some(&silence.reason)).await,
                Err(_) => {}
            }
            if answer.is_ok() {
                heard = Instant::now();
            }
        }
        oversight.sign_off().await;
    }

    /// Waits while the breaker has paused the Attempt.
    pub(crate) async fn wait_out_pause(&self) {
        while self.parts.oversight.gate.state() == RunState::Paused && self.parts.context.outcome().is_none() {
            sleep(BEAT).await;
        }
    }

    /// Pauses the Run for this reason, or without one lets it go on.
    async fn pause(&self, reason: Option<&str>) {
        let gate = &self.parts.oversight.gate;
        let state = if reason.is_some() { RunState::Paused } else { RunState::Running };
        // A pause is renewed, since a command that was allowed just before it may have started since.
        if let Ok(live) = self.live()
            && (reason.is_some() || gate.state() != state)
            && let Err(cause) = live.boundary.set_paused(reason.is_some()).await
        {
            let reason = format!("{}, and {cause}", reason.unwrap_or("its pause was over"));
            return self.end(Decision::new(Answer::Deny, Cause::Stopped, reason)).await;
        }
        // Only now, so that whoever sees a Run as paused can rely on it.
        if gate.state() != state && gate.state() != RunState::Ended {
            gate.record(&Breaker { state, reason: reason.unwrap_or("no trip covers the Run") });
            gate.set_state(state);
        }
    }

    async fn end(&self, why: Decision) {
        let gate = &self.parts.oversight.gate;
        gate.record(&Breaker { state: RunState::Ended, reason: &why.reason });
        gate.set_stopped(why);
        self.cut_short(Outcome::Cancelled).await;
        gate.set_state(RunState::Ended);
    }
}
