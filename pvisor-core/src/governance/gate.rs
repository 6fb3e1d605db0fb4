//! Where an action waits until it is decided.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use bundle::{Record, RunId};
use serde::Serialize;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Action, ActionKind, Answer, Cause, Decision, Denial, Error, Governor, Pulse, Request, Result, RunState, Trip,
    TripMode, Tripwire, lock, precedent::Drawn, refusals::Refusals,
};
use crate::{
    driver::Context,
    policy::{Policy, Rulebook, Verdict},
};

/// How often a live Attempt, or an action that waits, asks again.
pub(super) const BEAT: Duration = Duration::from_millis(200);

/// A policy's rules with the governor behind them. Clones are the same gate.
///
/// A Run has its own: see [`Attempt::gate`](crate::Attempt::gate). [`Default`] allows everything.
#[derive(Clone)]
pub struct Gate {
    pub(super) rulebook: Option<Arc<Rulebook>>,
    pub(super) governor: Option<Arc<dyn Governor>>,
    /// It is there if the governor is.
    pub(super) refusals: Option<Arc<Refusals>>,
    /// Without a governor, it denies everything.
    pub(super) needs_governor: bool,
    pub(super) run: Option<RunId>,
    /// The Runs that delegated to that one.
    pub(super) parents: Vec<RunId>,
    /// The receipts of the Run that this one replays.
    pub(super) precedent: Option<Arc<Drawn>>,
    pub(super) patience: Duration,
    pub(super) attempt: Option<Arc<Attendance>>,
}

/// The live Attempt that a gate belongs to.
pub(super) struct Attendance {
    /// It has no gate, or the two would keep each other alive.
    context: Context,
    pulse: Mutex<Pulse>,
    /// The tokens and the cost that the governor has heard of.
    reported: Mutex<(u64, f64)>,
    closed: watch::Sender<bool>,
}

/// The journal's record of anything but a plain allow.
#[derive(Serialize)]
struct Decided<'a> {
    action: Action,
    #[serde(flatten)]
    decision: &'a Decision,
}

impl Record for Decided<'_> {
    const KIND: &'static str = "decision";
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            rulebook: None,
            governor: None,
            refusals: None,
            needs_governor: false,
            run: None,
            parents: Vec::new(),
            precedent: None,
            patience: Duration::from_secs(15),
            attempt: None,
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("run", &self.run)
            .field("governed", &self.governor.is_some())
            .finish_non_exhaustive()
    }
}

impl Gate {
    /// A gate outside any Run. Without a [`governor`](Self::governor), *ask* is a denial.
    pub fn new(policy: &Policy) -> Result<Self> {
        Ok(Self { rulebook: Some(Arc::new(Rulebook::new(policy)?)), ..Self::default() })
    }

    /// Puts every action to a governor.
    #[must_use]
    pub fn governor(self, governor: impl Governor) -> Self {
        Self { governor: Some(Arc::new(governor)), refusals: Some(Arc::default()), needs_governor: true, ..self }
    }

    /// Makes its actions those of a Run, so that the Run's breaker covers them.
    #[must_use]
    pub fn run(self, run: RunId) -> Self {
        Self { run: Some(run), ..self }
    }

    /// How long the governor may take over one answer before it counts as unreachable, 15 seconds by default.
    #[must_use]
    pub fn timeout(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub(super) fn attend(self, context: Context, pulse: Pulse) -> Self {
        let run = Some(pulse.run);
        let attendance =
            Attendance { context, pulse: pulse.into(), reported: Mutex::default(), closed: watch::Sender::new(false) };
        Self { run, attempt: Some(Arc::new(attendance)), ..self }
    }

    /// Whether an action of this kind can get any answer but allow. If not, it need not be checked.
    pub fn governs(&self, kind: ActionKind) -> bool {
        self.needs_governor || self.has_rules(kind)
    }

    pub(super) fn has_rules(&self, kind: ActionKind) -> bool {
        self.rulebook.as_ref().is_some_and(|rulebook| rulebook.covers(kind))
    }

    /// Returns when the action may happen, once, or with the reason why it must not.
    ///
    /// It waits while an approver has yet to decide, and while the breaker has paused the gate's Attempt.
    /// Nothing else waits with it. If the future is dropped, the request stays open until it expires.
    pub async fn check(&self, action: Action) -> Result<(), Denial> {
        let Some(governor) = &self.governor else { return self.check_now(&action) };
        let mut request = self.request(action);
        let abandoned = async {
            match &self.attempt {
                Some(attempt) => drop(attempt.closed.subscribe().wait_for(|closed| *closed).await),
                None => std::future::pending().await,
            }
        };
        let decision = tokio::select! {
            biased;
            () = abandoned => {
                return Err(Denial::new(&request.action, Decision::new(Answer::Deny, Cause::Abandoned, "the Attempt has ended")));
            }
            decision = self.consult(&**governor, &mut request) => decision.unwrap_or_else(unreachable),
        };
        // A governor can add to the Run's rules, and cannot take from them.
        let overruled = request.ruling.filter(|own| match own.verdict {
            Verdict::Allow => false,
            Verdict::Ask => decision.answer == Answer::Allow && decision.cause != Cause::Approval,
            Verdict::Never => decision.answer == Answer::Allow,
        });
        self.conclude(
            &request.action,
            overruled.map_or(decision, |own| Decision::new(Answer::Deny, Cause::Rule, own.rule)),
        )
    }

    /// Decides without waiting for anybody. So *ask* is a denial, and so is everything if the gate needs its governor.
    pub fn check_now(&self, action: &Action) -> Result<(), Denial> {
        let unasked = |why: &str| {
            Decision::new(Answer::Deny, Cause::Unreachable, format!("{why}, and no governor is there to ask"))
        };
        let decision = match self.rulebook.as_ref().map(|rulebook| rulebook.decide(action)) {
            Some(ruling) if ruling.verdict == Verdict::Never => Decision::new(Answer::Deny, Cause::Rule, ruling.rule),
            Some(ruling) if ruling.verdict == Verdict::Ask => unasked(&ruling.rule),
            _ if self.needs_governor => unasked("its Run is governed"),
            _ => return Ok(()),
        };
        self.conclude(action, decision)
    }

    /// Counts what the gate's Attempt has spent towards the breaker's tripwires. A Gateway does this for its calls.
    pub fn spend(&self, tokens: u64, cost_usd: f64) {
        if let Some(attempt) = &self.attempt {
            let mut pulse = lock(&attempt.pulse);
            pulse.tokens = pulse.tokens.saturating_add(tokens);
            pulse.cost_usd += if cost_usd > 0.0 { cost_usd.min(1e12) } else { 0.0 };
        }
    }

    pub(super) fn request(&self, action: Action) -> Request {
        Request {
            ruling: self.rulebook.as_ref().map(|rulebook| rulebook.decide(&action)),
            tripwires: self.tripwires(),
            parents: self.parents.clone(),
            run: self.run,
            ..Request::new(action)
        }
    }

    pub(super) fn tripwires(&self) -> Vec<Tripwire> {
        self.rulebook.as_ref().map(|rulebook| rulebook.tripwires().to_vec()).unwrap_or_default()
    }

    async fn consult(&self, governor: &dyn Governor, request: &mut Request) -> Result<Decision> {
        // Otherwise a quick loop could go on spending between two pulses.
        if self.attempt.as_ref().is_some_and(|attempt| attempt.has_unreported_spend()) {
            self.pulse().await?;
        }
        let mut pause = BEAT / 16;
        loop {
            let decision = self.patiently(governor.decide(request)).await?;
            match (decision.answer, decision.cause) {
                (Answer::Pending, _) => {
                    if request.approval != decision.approval {
                        self.record(&Decided { action: request.action.abridged(), decision: &decision });
                        request.approval = decision.approval;
                    }
                    pause = BEAT.min(pause * 2);
                    sleep(pause).await;
                }
                (Answer::Deny, Cause::Paused) if self.attempt.is_some() => loop {
                    sleep(BEAT).await;
                    if self.pulse().await?.is_none_or(|trip| trip.mode != TripMode::Pause) {
                        break;
                    }
                },
                _ => return Ok(decision),
            }
            // A grant may have expired meanwhile.
            request.ruling = self.rulebook.as_ref().map(|rulebook| rulebook.decide(&request.action));
        }
    }

    pub(super) async fn patiently<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| Err(Error::unreachable(format!("it gave no answer for {:?}", self.patience)));
        timeout(self.patience, call).await.unwrap_or_else(silent)
    }

    fn conclude(&self, action: &Action, decision: Decision) -> Result<(), Denial> {
        if (decision.answer, decision.cause) != (Answer::Allow, Cause::Rule) {
            self.record(&Decided { action: action.abridged(), decision: &decision });
        }
        if decision.answer == Answer::Allow { Ok(()) } else { Err(Denial::new(action, decision)) }
    }

    pub(super) fn record(&self, record: &(impl Record + Serialize)) {
        self.journal(|context| context.recorder().record(record).map(drop));
    }

    /// Writes until the seal, since an external action can end after the breaker has ended its Run.
    /// A record that cannot be written is counted in the Bundle's manifest.
    pub(super) fn journal(&self, write: impl FnOnce(&Context) -> bundle::Result<()>) {
        if let Some(Err(cause)) = self.attempt.as_ref().map(|attempt| write(&attempt.context)) {
            tracing::warn!(%cause, "a record of governance is missing from the journal");
        }
    }

    /// Tells the governor where the Attempt stands, and returns the trip that covers it.
    pub(super) async fn pulse(&self) -> Result<Option<Trip>> {
        let (Some(governor), Some(attempt)) = (&self.governor, &self.attempt) else { return Ok(None) };
        let pulse = lock(&attempt.pulse).clone();
        let trip = self.patiently(governor.pulse(&pulse)).await?;
        *lock(&attempt.reported) = (pulse.tokens, pulse.cost_usd);
        Ok(trip)
    }

    pub(super) fn state(&self) -> RunState {
        self.attempt.as_ref().map_or(RunState::Ended, |attempt| lock(&attempt.pulse).state)
    }

    pub(super) fn set_state(&self, state: RunState) {
        if let Some(attempt) = &self.attempt {
            lock(&attempt.pulse).state = state;
        }
    }

    /// Denies what waits, and all that a governor would be asked later.
    pub(super) fn close(&self) {
        if let Some(attempt) = &self.attempt {
            attempt.closed.send_replace(true);
        }
    }
}

impl Attendance {
    fn has_unreported_spend(&self) -> bool {
        let reported = *lock(&self.reported);
        let pulse = lock(&self.pulse);
        (pulse.tokens, pulse.cost_usd) != reported
    }
}

pub(super) fn unreachable(cause: Error) -> Decision {
    Decision::new(Answer::Deny, Cause::Unreachable, cause.to_string())
}
