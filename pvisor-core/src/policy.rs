//! What a Run may do, as plain data.

mod network;

pub use network::{Decision, Host, NetworkLimits, NetworkPolicy, Rule, RuleError};
