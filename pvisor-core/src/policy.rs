//! What a Run may do, as plain data.

#[cfg(feature = "policy-file")]
mod file;
mod limits;
mod matcher;
mod network;
mod rulebook;
mod rules;
mod run;

#[cfg(feature = "policy-file")]
pub use file::PolicyFileError;
pub use limits::Limits;
pub use network::{Host, NetworkDecision, NetworkLimits, NetworkPolicy, NetworkRule, NetworkRuleError};
pub use rulebook::{Rulebook, Ruling};
pub use rules::{ActionRule, Verdict};
pub use run::Policy;
