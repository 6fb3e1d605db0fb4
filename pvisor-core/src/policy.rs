//! What a Run may do, as plain data.

mod limits;
mod network;
mod run;

pub use limits::Limits;
pub use network::{Decision, Host, NetworkLimits, NetworkPolicy, Rule, RuleError};
pub use run::Policy;
