//! Where an action waits until it is decided.

use std::{fmt, sync::Arc, time::Duration};

use bundle::{BoxError, EffectState, RunId, Timestamp};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Action, ActionKind, ActionRequest, Answer, Cause, Decided, Decision, Denial, GovernanceError, Governor, TripMode,
    Tripwire,
    attendance::{Attendance, external},
    precedent::Drawn,
    refusals::Refusals,
};
use crate::policy::{Policy, Rulebook, Verdict};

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
    pub(super) run_id: Option<RunId>,
    /// The Runs that that one descends from.
    pub(super) parents: Vec<RunId>,
    /// The receipts of the Run that this one replays.
    pub(super) precedent: Option<Arc<Drawn>>,
    pub(super) timeout: Duration,
    pub(super) attempt: Option<Arc<Attendance>>,
    /// A driver knows more about what it was denied, and reports the Effect itself.
    pub(super) is_drivers: bool,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            rulebook: None,
            governor: None,
            refusals: None,
            needs_governor: false,
            run_id: None,
            parents: Vec::new(),
            precedent: None,
            timeout: Duration::from_secs(15),
            attempt: None,
            is_drivers: false,
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("run_id", &self.run_id)
            .field("governed", &self.governor.is_some())
            .finish_non_exhaustive()
    }
}

impl Gate {
    /// A gate outside any Run. Without a [`governor`](Self::governor), *ask* is a denial.
    ///
    /// It fails as [`Rulebook::new`] does.
    pub fn new(policy: &Policy) -> Result<Self, GovernanceError> {
        Ok(Self { rulebook: Some(Arc::new(Rulebook::new(policy)?)), ..Self::default() })
    }

    /// Puts every action to a governor.
    #[must_use]
    pub fn governor(self, governor: impl Governor) -> Self {
        Self { governor: Some(Arc::new(governor)), refusals: Some(Arc::default()), needs_governor: true, ..self }
    }

    /// Makes its actions those of a Run, so that the Run's breaker covers them.
    #[must_use]
    pub fn run_id(self, run_id: RunId) -> Self {
        Self { run_id: Some(run_id), ..self }
    }

    /// How long the governor may take over one answer before it counts as unreachable, 15 seconds by default.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn for_driver(&self) -> Self {
        Self { is_drivers: true, ..self.clone() }
    }

    /// Whether a rule or a governor has a say in actions of this kind. If not, a driver need not check them.
    pub fn governs(&self, kind: ActionKind) -> bool {
        self.needs_governor || self.has_rules(kind)
    }

    pub(super) fn has_rules(&self, kind: ActionKind) -> bool {
        self.rulebook.as_ref().is_some_and(|rulebook| rulebook.covers(kind))
    }

    /// Returns when the action may happen, once, or with the reason why it must not.
    ///
    /// It waits while an approver has yet to decide, up to the policy's [`approval_timeout`](Policy::approval_timeout),
    /// and while the breaker has paused the gate's Attempt. Nothing else waits with it. If the future is dropped, the
    /// request stays open until it expires.
    ///
    /// An Attempt's gate records a denial as an Effect of the dimension `external`, unless a driver asks. Once the
    /// Attempt has ended it denies everything, governor or not: see [`Denial::ends_attempt`].
    pub async fn check(&self, action: Action) -> Result<(), Denial> {
        let Some(governor) = &self.governor else { return self.check_now(&action) };
        let mut request = self.request(action);
        let ended = async {
            match &self.attempt {
                Some(attempt) => attempt.ended().await,
                None => std::future::pending().await,
            }
        };
        let (Ok(decision) | Err(decision)) = tokio::select! {
            biased;
            end = ended => return Err(Denial::new(&request.action, end)),
            decision = self.consult(&**governor, &mut request) => decision,
        };
        // A governor can add to the Run's rules, and cannot take from them.
        let decision = match (request.verdict(), decision.answer) {
            (Verdict::Never, Answer::Allow | Answer::Pending) => Decision::deny(request.rule()),
            (Verdict::Ask, Answer::Allow) if decision.cause != Cause::Approval => {
                Decision::deny(format!("{}, and the governor allowed it without an approval", request.rule()))
            }
            _ => decision,
        };
        self.conclude(&request.action, decision)
    }

    /// Decides without waiting for anybody. So *ask* is a denial, and so is everything if the gate needs its governor.
    #[doc(hidden)]
    pub fn check_now(&self, action: &Action) -> Result<(), Denial> {
        if let Some(end) = self.attempt.as_ref().and_then(|attempt| attempt.end()) {
            return Err(Denial::new(action, end));
        }
        let unasked = |why: &str| {
            Decision::new(Answer::Deny, Cause::Unreachable, format!("{why}, and no governor is there to ask"))
        };
        let decision = match self.rulebook.as_ref().map(|rulebook| rulebook.decide(action)) {
            Some(ruling) if ruling.verdict == Verdict::Never => Decision::deny(ruling.rule),
            Some(ruling) if ruling.verdict == Verdict::Ask => unasked(&ruling.rule),
            _ if self.needs_governor => unasked("its Run is governed"),
            _ => return Ok(()),
        };
        self.conclude(action, decision)
    }

    pub(super) fn request(&self, action: Action) -> ActionRequest {
        ActionRequest {
            ruling: self.rulebook.as_ref().map(|rulebook| rulebook.decide(&action)),
            tripwires: self.tripwires(),
            parents: self.parents.clone(),
            run_id: self.run_id,
            ..ActionRequest::new(action)
        }
    }

    pub(super) fn tripwires(&self) -> Vec<Tripwire> {
        self.rulebook.as_ref().map(|rulebook| rulebook.tripwires().to_vec()).unwrap_or_default()
    }

    /// Asks until there is nothing to wait for. The error is the denial for a governor that did not answer.
    async fn consult(&self, governor: &dyn Governor, request: &mut ActionRequest) -> Result<Decision, Decision> {
        // Otherwise a quick loop could go on spending between two pulses.
        if self.attempt.as_ref().is_some_and(|attempt| attempt.has_unreported_spend()) {
            self.pulse().await?;
        }
        let (mut pause, mut pending_since) = (BEAT / 16, None::<Instant>);
        loop {
            // Read before asking, so that a governor which holds the same time has the last word, and records it.
            let (now, waited) = (Timestamp::now(), pending_since.map(|since| since.elapsed()));
            let decision = self.in_time(governor.decide(request)).await?;
            match (decision.answer, decision.cause) {
                (Answer::Pending, _) if request.verdict() != Verdict::Never => {
                    if waited.is_some_and(|waited| has_expired(request, &decision, waited, now)) {
                        return Ok(Decision {
                            approval_id: decision.approval_id,
                            ..Decision::expired(&decision.reason)
                        });
                    }
                    if waited.is_none() || request.approval_id != decision.approval_id {
                        request.approval_id.clone_from(&decision.approval_id);
                        self.record(&Decided { action: request.action.abridged(), decision });
                    }
                    pending_since.get_or_insert_with(Instant::now);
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

    /// The governor's answer, or the denial that stands for none.
    pub(super) async fn in_time<T>(&self, call: impl Future<Output = Result<T, BoxError>>) -> Result<T, Decision> {
        let silent = |_| Err(format!("it gave no answer for {:?}", self.timeout).into());
        let answer = timeout(self.timeout, call).await.unwrap_or_else(silent);
        answer.map_err(|cause| {
            Decision::new(Answer::Deny, Cause::Unreachable, format!("the governor is unreachable: {cause}"))
        })
    }

    fn conclude(&self, action: &Action, decision: Decision) -> Result<(), Denial> {
        if (decision.answer, decision.cause) != (Answer::Allow, Cause::Rule) {
            self.record(&Decided { action: action.abridged(), decision: decision.clone() });
        }
        if decision.answer == Answer::Allow {
            return Ok(());
        }
        if !self.is_drivers {
            self.report(
                external(&action.kind.to_string(), action, EffectState::Denied).with("rule", &*decision.reason),
            );
        }
        Err(Denial::new(action, decision))
    }
}

/// A time that the Run's policy states always holds. The default holds only where the governor names no end.
fn has_expired(request: &ActionRequest, pending: &Decision, waited: Duration, now: Timestamp) -> bool {
    let is_stated = request.ruling.as_ref().is_some_and(|ruling| ruling.approval_timeout.is_some());
    let is_bound = is_stated || pending.expires_at.is_none();
    (is_bound && waited >= request.approval_timeout()) || pending.expires_at.is_some_and(|end| end <= now)
}
