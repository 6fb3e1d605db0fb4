//! What the audit chain is made of.

use bundle::{AttemptId, Digest, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{ApprovalState, ReceiptState, TokenRole};
use crate::{
    governance::{
        Action, Decision, RunState, TripMode, TripScope,
        decision::{is_once, once},
    },
    policy::Ruling,
};

/// One entry of the audit chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditEntry {
    /// The version of its format. Each entry has its own, since none can be rewritten when the schema changes.
    pub version: u64,
    /// Its number in the tenant's chain, from 1.
    pub seq: u64,
    /// When it happened.
    pub at: Timestamp,
    /// Who did it or asked for it. What time or a tripwire did has the actor `governor`.
    pub actor: String,
    /// What happened.
    pub event: AuditEvent,
}

/// What an audit entry records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "nearly every entry is a decision")]
pub enum AuditEvent {
    /// An action was decided.
    #[non_exhaustive]
    Decision {
        /// The action. Arguments over 8 KiB are left out.
        action: Action,
        /// The digest of the whole action.
        digest: Digest,
        /// The Run that it belongs to.
        run_id: Option<RunId>,
        /// The answer.
        decision: Decision,
        /// The rule: the governor's, unless the Run's own is stricter.
        rule: String,
        /// The digest of that rule's policy.
        policy: Digest,
        /// What the Run's own policy said.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        run_ruling: Option<Ruling>,
        /// How many attempts a driver's report stands for.
        #[serde(default = "once", skip_serializing_if = "is_once")]
        times: u64,
    },
    /// A request for approval was approved or denied, or expired.
    #[non_exhaustive]
    Approval {
        /// The request.
        approval_id: String,
        /// What became of it.
        state: ApprovalState,
        /// What the approver said.
        note: String,
        /// The rule that opened it.
        rule: String,
        /// The digest of that rule's policy.
        policy: Digest,
    },
    /// The breaker was tripped or reset.
    #[non_exhaustive]
    Breaker {
        /// What it covers.
        scope: TripScope,
        /// What it does, or `None` for a reset.
        mode: Option<TripMode>,
        /// Why.
        reason: String,
    },
    /// An Attempt began, was paused, went on or ended.
    #[non_exhaustive]
    Run {
        /// The Run.
        run_id: RunId,
        /// The Attempt.
        attempt_id: AttemptId,
        /// Where it now stands.
        state: RunState,
    },
    /// The receipt for an external action changed its state.
    #[non_exhaustive]
    Receipt {
        /// The idempotency key.
        key: String,
        /// The action's digest.
        digest: Digest,
        /// Where it now stands.
        state: ReceiptState,
    },
    /// A token was issued, or all of a holder's were revoked.
    #[non_exhaustive]
    Token {
        /// The holder's name.
        holder: String,
        /// What the token may do, or `None` for a revocation.
        role: Option<TokenRole>,
        /// The one Run that it speaks for.
        run_id: Option<RunId>,
        /// When it expires.
        expires_at: Option<Timestamp>,
    },
}
