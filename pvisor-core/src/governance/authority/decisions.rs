//! Deciding one action: the breaker first, then the rules, then an approver.

use bundle::{Digest, RunId};
use serde_json::json;

use super::{
    Approval, ApprovalState, AuditEvent, approvals, audit, check_label, later, random, runs, trips, usage::Usage,
};
use crate::{
    governance::{
        Action, ActionRequest, Answer, Decision, GovernanceError, Result, Tripwire, canonical_digest,
        store::Transaction,
    },
    policy::{Rulebook, Ruling, Verdict},
};

/// A request with all that can be worked out before the database is locked.
pub(super) struct Case {
    /// Whole if an approver may have to see it.
    action: Action,
    digest: Digest,
    run_id: Option<RunId>,
    parents: Vec<RunId>,
    ruling: Ruling,
    run_ruling: Option<Ruling>,
    /// The digests of the governor's policy and the Run's.
    policies: (Digest, Option<Digest>),
    times: u64,
    tripwires: Vec<Tripwire>,
    approval_id: Option<String>,
}

/// A record holds arguments a few levels down, and serde_json reads no deeper than 128.
pub(super) fn check_depth(what: &'static str, value: &serde_json::Value) -> Result<()> {
    fn fits(value: &serde_json::Value, room: usize) -> bool {
        match value {
            serde_json::Value::Array(items) => room > 0 && items.iter().all(|item| fits(item, room - 1)),
            serde_json::Value::Object(fields) => room > 0 && fields.values().all(|field| fits(field, room - 1)),
            _ => true,
        }
    }
    if fits(value, 100) { Ok(()) } else { Err(GovernanceError::invalid(what, "it is nested more than 100 deep")) }
}

fn pending(approval: Approval) -> Decision {
    Decision::pending(approval.id, approval.rule).expires_at(approval.expires_at)
}

impl Case {
    pub(super) fn new(request: &ActionRequest, rulebook: &Rulebook) -> Result<Self> {
        check_depth("the action", &request.action.arguments)?;
        request.approval_id.as_deref().map(|id| check_label("the approval's id", id)).transpose()?;
        let ours = rulebook.decide(&request.action);
        let policies = (ours.policy, request.ruling.as_ref().map(|theirs| theirs.policy));
        let run_ruling =
            request.ruling.as_ref().map(|theirs| Ruling { rule: format!("{:.2000}", theirs.rule), ..*theirs });
        // Where both say the same, the record names the rule that the requester cannot have made up.
        let mut ruling = run_ruling.clone().map(|theirs| theirs.under(&ours)).into_iter().fold(ours, Ruling::and);
        let tripwires = trips::tripwires(rulebook, &request.tripwires)?;
        let is_unpriced =
            request.action.kind == crate::governance::ActionKind::Model && request.action.arguments["priced"] == false;
        if is_unpriced && ruling.verdict != Verdict::Never && tripwires.iter().any(Tripwire::counts_cost) {
            (ruling.verdict, ruling.rule) =
                (Verdict::Never, "the breaker counts cost, and the model has no price".to_owned());
        }
        if request.times != 1 && (request.times == 0 || ruling.verdict != Verdict::Never) {
            return Err(GovernanceError::invalid(
                "`times`",
                "it counts from 1, and only a refusal stands for more than one attempt",
            ));
        }
        Ok(Self {
            action: if ruling.verdict == Verdict::Ask { request.action.clone() } else { request.action.abridged() },
            digest: request.action.digest(),
            run_id: request.run_id,
            parents: trips::check_parents(&request.parents)?,
            ruling,
            run_ruling,
            policies,
            times: request.times,
            tripwires,
            approval_id: request.approval_id.clone(),
        })
    }

    /// The denial, if a trip covers the action.
    pub(super) fn stop(&self, transaction: &mut Transaction<'_>, actor: &str) -> Result<Option<Decision>> {
        let mut parents = self.run_id.map_or(Ok(Vec::new()), |run_id| runs::parents(transaction, run_id))?;
        parents.retain(|parent| !self.parents.contains(parent));
        parents.extend(&self.parents);
        let trip = trips::covering(transaction, self.run_id, &parents)?;
        trip.map(|trip| self.record(transaction, actor, Decision::from(&trip))).transpose()
    }

    pub(super) fn decide(self, transaction: &mut Transaction<'_>, actor: &str) -> Result<Decision> {
        if let Some(denial) = self.stop(transaction, actor)? {
            return Ok(denial);
        }
        let decision = match self.ruling.verdict {
            Verdict::Allow => self.record(transaction, actor, Decision::allow(&self.ruling.rule))?,
            Verdict::Never => self.record(transaction, actor, Decision::deny(&self.ruling.rule))?,
            Verdict::Ask => self.ask(transaction, actor)?,
        };
        if decision.answer == Answer::Deny {
            trips::count(transaction, self.run_id, Usage { denials: self.times, ..Usage::default() }, &self.tripwires)?;
        }
        Ok(decision)
    }

    fn record(&self, transaction: &mut Transaction<'_>, actor: &str, decision: Decision) -> Result<Decision> {
        let event = AuditEvent::Decision {
            action: if self.ruling.verdict == Verdict::Ask { self.action.abridged() } else { self.action.clone() },
            digest: self.digest,
            run_id: self.run_id,
            decision: decision.clone(),
            rule: self.ruling.rule.clone(),
            policy: self.ruling.policy,
            run_ruling: self.run_ruling.clone(),
            times: self.times,
        };
        audit::append(transaction, actor, event).map(|()| decision)
    }

    fn ask(&self, transaction: &mut Transaction<'_>, actor: &str) -> Result<Decision> {
        let binding =
            canonical_digest(&json!([actor, self.run_id, self.digest, self.policies, self.ruling.other_approver]));
        let Some(mut approval) = approvals::find(transaction, self.approval_id.as_deref(), binding)? else {
            if let Some(run_id) = self.run_id
                && approvals::is_full(transaction, run_id)?
            {
                let reason =
                    format!("{}, and its Run has {} open requests already", self.ruling.rule, approvals::MOST_OPEN);
                return self.record(transaction, actor, Decision::deny(reason));
            }
            let approval = self.open(transaction, actor)?;
            approvals::insert(transaction, &approval, binding)?;
            return self.record(transaction, actor, pending(approval));
        };
        let approver = approval.approver.clone().unwrap_or_default();
        let note = if approval.note.is_empty() { String::new() } else { format!(": {}", approval.note) };
        let decision = match approval.state {
            ApprovalState::Pending => return Ok(pending(approval)),
            ApprovalState::Approved => {
                approval.state = ApprovalState::Used;
                approvals::update(transaction, &approval)?;
                Decision::approved(format!("{approver} approved it{note}"))
            }
            ApprovalState::Denied => Decision::declined(format!("{approver} denied it{note}")),
            ApprovalState::Expired | ApprovalState::Used => Decision::expired(&approval.rule),
        };
        self.record(transaction, actor, decision.approval_id(approval.id))
    }

    fn open(&self, transaction: &Transaction<'_>, actor: &str) -> Result<Approval> {
        Ok(Approval {
            id: random()?[..32].to_owned(),
            state: ApprovalState::Pending,
            action: self.action.clone(),
            run_id: self.run_id,
            requester: actor.to_owned(),
            rule: self.ruling.rule.clone(),
            policy: self.ruling.policy,
            other_approver: self.ruling.other_approver,
            requested_at: transaction.now,
            expires_at: later(transaction.now, self.ruling.approval_timeout.unwrap_or(Ruling::APPROVAL_TIMEOUT)),
            approver: None,
            note: String::new(),
        })
    }
}
