//! What a Run may do, as plain data.
//!
//! A [`Policy`] states a Run's files, its [`NetworkPolicy`] and its [`Limits`], and has [`ActionRule`]s on single
//! actions, which [`governance`](crate::governance) acts on. With the feature `policy-file`, `Policy::from_file`
//! reads one from TOML.
//!
//! ```
//! use pvisor_core::{
//!     Error, Run,
//!     governance::ActionKind,
//!     policy::{ActionRule, Limits, Policy},
//! };
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! let policy = Policy::new()
//!     .limits(Limits::new().time(std::time::Duration::from_secs(900)))
//!     .rule(ActionRule::never(ActionKind::Command, "git push*"));
//! let attempt = Run::builder(bundle_dir).policy(policy).start().await?;
//! assert!(matches!(attempt.command("git").arg("push").status().await, Err(Error::Denied(_))));
//! # Ok(()) }
//! ```

mod budget;
#[cfg(feature = "policy-file")]
mod file;
mod limits;
mod matcher;
mod network;
mod rulebook;
mod rules;
mod run;

pub use budget::{ModelBudget, Spent};
#[cfg(feature = "policy-file")]
pub use file::PolicyFileError;
pub use limits::Limits;
pub use network::{ExposedPort, Host, NetworkDecision, NetworkLimits, NetworkPolicy, NetworkRule, NetworkRuleError};
pub use rulebook::{Rulebook, Ruling};
pub use rules::{ActionRule, Verdict};
pub(crate) use run::check_plain;
pub use run::{Policy, Secrets};
