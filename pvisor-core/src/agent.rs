//! Describes what a coding agent's program needs in order to work inside a boundary.
//!
//! Give a Run a [`Profile`], and start the agent with the command line that you would type outside:
//!
//! ```no_run
//! use pvisor_core::{Run, agent::Profile};
//!
//! # async fn fix(run: Run) -> pvisor_core::Result<()> {
//! let attempt = run.profile(Profile::codex()).start().await?;
//! attempt.command("codex").args(["exec", "Fix the failing test"]).status().await?;
//! # Ok(()) }
//! ```

mod built_in;
mod launcher;
mod profile;
mod setup;
mod template;
#[cfg(feature = "user-settings")]
mod user_files;
#[cfg(feature = "user-settings")]
mod user_settings;
#[cfg(feature = "user-settings")]
mod user_text;

pub use profile::{Profile, UnknownProfile};
pub(crate) use setup::Setup;
