//! Runs an agent inside a Linux boundary and leaves a Run Bundle.
//!
//! A [`Run`] starts an [`Attempt`], in which the host runs any number of [`Command`]s. By default they
//! see the system's folders read-only, a private `/tmp` and home, a clean environment and no network.
//! Drivers from other crates add a staged workspace, a network policy and a model gateway.
//!
//! ```
//! use pvisor_core::{Outcome, Run};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! let attempt = Run::builder(bundle_dir).start().await?;
//! let output = attempt.command("sh").args(["-c", "echo hi; touch /usr/mine"]).tool_call("call_1").output().await?;
//! assert_eq!(output.stdout, b"hi\n");
//! assert!(!output.status.success());
//!
//! let bundle = attempt.finish(Outcome::Succeeded).await?;
//! println!("{}", bundle.evidence());
//! # Ok(()) }
//! ```
//!
//! A host may run a whole agent program as one command, or keep its loop outside and send in each tool call:
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let attempt = pvisor_core::Run::builder(folder.path().join("bundle")).start().await?;
//! // A model would ask for these, and be told each result.
//! for (id, tool, argument) in [("call_1", "shell", "echo hi > notes"), ("call_2", "read", "notes")] {
//!     let result = match tool {
//!         "read" => async { attempt.files_for(id)?.read(argument).await }.await,
//!         _ => attempt.command("sh").args(["-c", argument]).tool_call(id).output().await.map(|it| it.stdout),
//!     };
//!     match result {
//!         Ok(bytes) => println!("{id}: {}", String::from_utf8_lossy(&bytes)),
//!         Err(error) if error.ends_attempt() => break,
//!         Err(error) => println!("{id} failed: {error}"),
//!     }
//! }
//! attempt.finish(pvisor_core::Outcome::Succeeded).await?;
//! # Ok(()) }
//! ```
//!
//! - [`agent`]: profiles with which Claude Code, Codex and other agent programs run inside.
//! - [`policy`]: what a Run may see, change and consume.
//! - [`governance`]: rules on single actions, approvals, the breaker and the audit chain.
//! - [`driver`] and [`executor`]: the traits to implement, which [`conformance`] checks.
//! - [`probe`]: what this machine can enforce. [`Run::recover`]: finishing after a crash.

mod admission;
pub mod agent;
mod attempt;
mod capture;
mod command;
pub mod conformance;
pub mod driver;
mod error;
pub mod executor;
mod files;
mod git_config;
pub mod governance;
mod linux;
mod live;
pub mod policy;
mod probe;
mod run;
mod secrets;
mod session;
mod view;

pub use bundle::{self, AttemptId, Bundle, Dimension, Effect, EffectState, Evidence, Level, Limit, Outcome, RunId};
pub use cap_std;
#[doc(no_inline)]
pub use futures::Stream;
pub use serde_json;
pub use tokio;

pub use attempt::Attempt;
pub use command::{Child, ChildInput, ChildOutput, Command, Exit, Output, Signal, Stdio};
pub use error::{Error, Result};
pub use files::{FileInfo, FileKind, Files};
pub use probe::{Probe, probe};
pub use run::Run;
pub use view::host_certificates;
