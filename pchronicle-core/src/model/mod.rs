//! The normalized model: what every format is read into and written from.
//!
//! These are plain records. Start from `Default` or a constructor and set fields; `None` always
//! means that the Source did not say.
//!
//! ```
//! use pchronicle_core::model::{Run, Speaker, Step, Trajectory};
//!
//! let mut reply = Step::new(Speaker::Agent, "Done.");
//! reply.usage.prompt_tokens = Some(12);
//! let mut trajectory = Trajectory::new(Run::default());
//! trajectory.push(Step::new(Speaker::User, "Fix the bug."));
//! trajectory.push(reply);
//! trajectory.summarize();
//! assert_eq!(trajectory.run.totals.usage.prompt_tokens, Some(12));
//! assert_eq!(trajectory.run.task.as_deref(), Some("Fix the bug."));
//! ```

mod calls;
mod content;
mod link;
mod model_name;
mod resolve;
mod run;
mod step;
mod transcript;
mod verdict;

pub use bundle::{Relation, Timestamp};
pub(crate) use calls::Gatherer;
#[cfg(feature = "dataset")]
pub(crate) use calls::{ModelCalls, mark_captured, mark_logged};
pub use content::Content;
pub use link::{CopyScope, Link, Links, StepIdentity, Target};
pub(crate) use model_name::answers_to;
#[cfg(feature = "dataset")]
pub(crate) use resolve::file_name;
pub use resolve::{LinkedRun, Parent, Resolution, resolve};
pub(crate) use run::Summary;
pub use run::{Agent, Run, Totals, Trajectory};
pub use step::{Speaker, Step, ToolCall, ToolResult, Usage};
pub use verdict::passed;
