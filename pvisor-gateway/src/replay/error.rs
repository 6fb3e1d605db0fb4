//! What keeps a replay from starting, and what may make it differ.

use std::{fmt, path::PathBuf};

use bundle::Fault;

use crate::BoxError;

/// Why a replay could not be prepared or carried out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The Bundle cannot be read.
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
    /// The Bundle's journal or manifest is not what was sealed.
    #[error("the Bundle is damaged, so it cannot be replayed: {0}")]
    Damaged(Fault),
    /// The Gateway recorded metadata only.
    #[error("the Run's capture level kept no dialogue; record it with `Recording::Dialogue` or `Recording::Full`")]
    NoDialogue,
    /// No model said anything.
    #[error("the record holds no model reply to replay")]
    NoReplies,
    /// A subagent's conversation does not come after its parent's.
    #[error("conversation {conversation} is the subagent of one that does not come before it")]
    #[non_exhaustive]
    NoSuchParent {
        /// Its position, from 0.
        conversation: usize,
    },
    /// There are fewer steps.
    #[error("step {step} is out of range: the record has {}", counted(*steps, "model reply", "model replies"))]
    #[non_exhaustive]
    StepOutOfRange {
        /// The step that was asked for.
        step: u64,
        /// How many there are.
        steps: u64,
    },
    /// A provider would refuse the prefix, since a tool call in it has no result.
    #[error(
        "the prefix of step {step} has no complete batch of tool calls: the record holds no result of `{tool_call_id}`"
    )]
    #[non_exhaustive]
    IncompleteBatch {
        /// The step that was asked for.
        step: u64,
        /// The first call without a result.
        tool_call_id: String,
    },
    /// The files cannot be forked at this step.
    #[error("step {step} has no checkpoint to fork from: {cause}; re-execute the prefix instead")]
    #[non_exhaustive]
    NoCheckpoint {
        /// The step.
        step: u64,
        /// Why not.
        cause: String,
    },
    /// The Gateway was built without this replay.
    #[error("this Gateway does not serve the replay; give it to `GatewayBuilder::replay`")]
    OtherGateway,
    /// The replay was to stop at a divergence, and did.
    #[error("the replay diverged at step {step}")]
    #[non_exhaustive]
    Diverged {
        /// The step whose observation differs.
        step: u64,
    },
    /// One of the harness's tools could not be run.
    #[error("the tool call `{tool_call_id}` of step {step} could not be re-executed: {cause}")]
    #[non_exhaustive]
    Tool {
        /// The step.
        step: u64,
        /// The call's id.
        tool_call_id: String,
        /// The harness's error.
        #[source]
        cause: BoxError,
    },
    /// The Gateway refused a replayed call, as it does once its Attempt has ended.
    #[error(transparent)]
    Gateway(#[from] crate::Error),
}

/// Something about a record that does not keep it from being replayed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// A blob of the Bundle is missing or altered.
    Blob(Fault),
    /// This many records of the original could not be written.
    Unrecorded(u64),
    /// The bytes of this many replies were not kept.
    NotByteExact(u64),
    /// This many parts are in one provider's own shape, as images and signatures are.
    ProviderParts(u64),
    /// The original made this many connections, which a replay does not repeat.
    Connections(u64),
    /// The original changed this path of the host directly, which a replay does not.
    WrittenThrough(PathBuf),
    /// The original had a governor. A replay keeps its rules, and has a governor only if the host gives it one.
    Governed,
}

pub(super) fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blob(fault) => write!(f, "a blob of the Bundle is missing or damaged ({fault})"),
            Self::Unrecorded(count) => {
                write!(f, "the original failed to write {}", counted(*count, "record", "records"))
            }
            Self::NotByteExact(count) => {
                write!(
                    f,
                    "{} will be rebuilt from messages, as no bytes were kept",
                    counted(*count, "reply", "replies")
                )
            }
            Self::ProviderParts(count) => {
                let parts = counted(*count, "part", "parts");
                write!(
                    f,
                    "{parts} in one provider's shape, as images and signatures are, will be left out in other APIs"
                )
            }
            Self::Connections(count) => {
                let connections = counted(*count, "connection", "connections");
                write!(f, "the original made {connections}, which will fail while the network is closed")
            }
            Self::Governed => f.write_str(
                "the original had a governor; without one, nothing is audited and what needs approval is denied",
            ),
            Self::WrittenThrough(path) => {
                write!(f, "the original wrote through to {path:?}, which is closed unless the host opens it again")
            }
        }
    }
}
