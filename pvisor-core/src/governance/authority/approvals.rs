//! Requests for approval: durable, bound to one action, and decided once.

use std::fmt;

use bundle::{Digest, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    AuditEvent, Authority,
    audit::{self, GOVERNOR},
    check_label, check_remark,
};
use crate::governance::{
    Action, GovernanceError, Result,
    store::{Cell, Transaction},
};

/// How many requests of one Run may be open at once.
pub(super) const MOST_OPEN: usize = 100;

/// Where a request for approval stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalState {
    /// It waits for an approver.
    Pending,
    /// It is approved, and the requester has yet to hear.
    Approved,
    /// It was approved, and the action was let through.
    Used,
    /// An approver denied it.
    Denied,
    /// Its time ran out before it was decided, or before it was used.
    Expired,
}

impl fmt::Display for ApprovalState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A request for approval. It holds for this action, requester, Run and policy only.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// Its name.
    pub id: String,
    /// Where it stands.
    pub state: ApprovalState,
    /// The whole action. Its text comes from an agent.
    pub action: Action,
    /// The Run that waits for it.
    pub run_id: Option<RunId>,
    /// The actor that asked.
    pub requester: String,
    /// The rule that demands approval.
    pub rule: String,
    /// The digest of that rule's policy.
    pub policy: Digest,
    /// Whether the requester is barred from approving it.
    pub other_approver: bool,
    /// When it was made.
    pub requested_at: Timestamp,
    /// When it becomes a denial.
    pub expires_at: Timestamp,
    /// Who decided it.
    pub approver: Option<String>,
    /// What they said.
    pub note: String,
}

impl Approval {
    fn is_open(&self) -> bool {
        matches!(self.state, ApprovalState::Pending | ApprovalState::Approved)
    }
}

pub(super) fn insert(transaction: &mut Transaction<'_>, approval: &Approval, binding: Digest) -> Result<()> {
    let run_id = approval.run_id.map(|run_id| run_id.to_string()).unwrap_or_default();
    transaction.execute(
        "INSERT INTO governance_approvals (tenant, id, binding, run_id, expires, is_open, body)
            VALUES ($1, $2, $3, $4, $5, 1, $6)",
        &[
            Cell::text(&approval.id),
            Cell::text(binding),
            Cell::Text(run_id),
            Cell::time(approval.expires_at),
            Cell::json(approval)?,
        ],
    )
}

/// Whether a Run has as many open requests as it may. An agent in a loop would otherwise bury the others'.
pub(super) fn is_full(transaction: &mut Transaction<'_>, run_id: RunId) -> Result<bool> {
    let open = "SELECT id FROM governance_approvals WHERE tenant = $1 AND is_open = 1 AND run_id = $2 AND expires > $3";
    Ok(transaction.rows(open, &[Cell::text(run_id), Cell::time(transaction.now)])?.len() >= MOST_OPEN)
}

pub(super) fn update(transaction: &mut Transaction<'_>, approval: &Approval) -> Result<()> {
    transaction.execute(
        "UPDATE governance_approvals SET is_open = $3, body = $4 WHERE tenant = $1 AND id = $2",
        &[Cell::text(&approval.id), Cell::Integer(approval.is_open().into()), Cell::json(approval)?],
    )
}

fn settle(transaction: &mut Transaction<'_>, approval: &mut Approval, state: ApprovalState, actor: &str) -> Result<()> {
    approval.state = state;
    update(transaction, approval)?;
    let Approval { id, note, rule, policy, .. } = approval.clone();
    audit::append(transaction, actor, AuditEvent::Approval { approval_id: id, state, note, rule, policy })
}

/// Expires the request if its time has run out.
fn refresh(transaction: &mut Transaction<'_>, mut approval: Approval) -> Result<Approval> {
    if approval.is_open() && approval.expires_at <= transaction.now {
        settle(transaction, &mut approval, ApprovalState::Expired, GOVERNOR)?;
    }
    Ok(approval)
}

/// The request that the caller named, unless that is used up or is for something else. Otherwise an open
/// one for the same thing, as a host that has restarted finds it.
pub(super) fn find(
    transaction: &mut Transaction<'_>,
    named: Option<&str>,
    binding: Digest,
) -> Result<Option<Approval>> {
    if let Some(id) = named {
        let by_id = "SELECT body FROM governance_approvals WHERE tenant = $1 AND id = $2 AND binding = $3";
        let found: Option<Approval> = transaction.one(by_id, &[Cell::text(id), Cell::text(binding)])?;
        if let Some(approval) = found.filter(|approval| approval.state != ApprovalState::Used) {
            return refresh(transaction, approval).map(Some);
        }
    }
    let open = "SELECT body FROM governance_approvals WHERE tenant = $1 AND is_open = 1 AND binding = $2";
    let found = transaction.one(open, &[Cell::text(binding)])?;
    Ok(found.map(|approval| refresh(transaction, approval)).transpose()?.filter(Approval::is_open))
}

fn load(transaction: &mut Transaction<'_>, id: &str) -> Result<Approval> {
    let by_id = "SELECT body FROM governance_approvals WHERE tenant = $1 AND id = $2";
    let found = transaction.one(by_id, &[Cell::text(check_label("the approval's id", id)?)])?;
    refresh(transaction, found.ok_or_else(|| GovernanceError::NotFound { what: "request", name: id.to_owned() })?)
}

impl Authority {
    /// The requests that wait for an approver, oldest first.
    pub async fn pending_approvals(&self) -> Result<Vec<Approval>> {
        self.write(|transaction, _| {
            let open =
                transaction.all("SELECT body FROM governance_approvals WHERE tenant = $1 AND is_open = 1", &[])?;
            let mut open: Vec<_> = open.into_iter().map(|one| refresh(transaction, one)).collect::<Result<_>>()?;
            open.retain(|approval| approval.state == ApprovalState::Pending);
            open.sort_by_key(|approval| approval.requested_at);
            Ok(open)
        })
        .await
    }

    /// One request, in whatever state, or [`GovernanceError::NotFound`].
    pub async fn approval(&self, id: &str) -> Result<Approval> {
        let id = id.to_owned();
        self.write(move |transaction, _| load(transaction, &id)).await
    }

    /// Lets a pending request's action happen, once. Of two who decide at once, one gets
    /// [`GovernanceError::AlreadyDecided`]. A requester who may not approve gets [`GovernanceError::SameApprover`].
    pub async fn approve(&self, id: &str, note: &str) -> Result<Approval> {
        self.rule_on(id.to_owned(), check_remark("the note", note)?, ApprovalState::Approved).await
    }

    /// Denies a pending request. The note becomes part of the denial that the agent is told.
    pub async fn deny(&self, id: &str, note: &str) -> Result<Approval> {
        self.rule_on(id.to_owned(), check_remark("the note", note)?, ApprovalState::Denied).await
    }

    async fn rule_on(&self, id: String, note: String, state: ApprovalState) -> Result<Approval> {
        self.write(move |transaction, actor| {
            let mut approval = load(transaction, &id)?;
            if approval.state != ApprovalState::Pending {
                return Err(GovernanceError::AlreadyDecided { what: "request", state: approval.state.to_string() });
            }
            if state == ApprovalState::Approved && approval.other_approver && approval.requester == actor {
                return Err(GovernanceError::SameApprover { requester: approval.requester });
            }
            (approval.approver, approval.note) = (Some(actor.to_owned()), note);
            settle(transaction, &mut approval, state, actor).map(|()| approval)
        })
        .await
    }
}
