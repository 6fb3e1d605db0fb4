//! Running an agent again on its recorded replies, from any step.
//!
//! An [`Original`] is the record: a Bundle, or any conversation as a transcript. Its [`Prefix`] is the
//! first N replies, checked, and can be had as messages. A [`Replay`] serves them through a Gateway,
//! which then stops or goes live, and reports the [`Fidelity`].
//!
//! ```
//! use pvisor_gateway::replay::{Original, Replay};
//! use pvisor_gateway::{Api, Gateway, Message, Role, Scripted};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let said = [(Role::User, "Name a colour."), (Role::Assistant, "Red."), (Role::User, "And another?")];
//! let said = said.map(|(role, text)| Message::text(role, text));
//! let prefix = Original::from_transcript(said.clone())?.prefix(1)?;
//! assert_eq!(prefix.messages(Api::Gemini)?["contents"][1]["role"], "model");
//!
//! let replay = Replay::new(&prefix);
//! let live = Scripted::new([Message::text(Role::Assistant, "Blue.")]);
//! let gateway = Gateway::builder().replay(&replay).upstream(live).build()?;
//! assert_eq!(gateway.chat("any-model", &said[..1], &[]).await?.message.plain_text(), "Red.");
//! assert_eq!(gateway.chat("any-model", &said, &[]).await?.message.plain_text(), "Blue.");
//! assert_eq!(gateway.spent().calls, 1);
//! assert!(replay.fidelity().is_verified());
//! # Ok(()) }
//! ```
//!
//! To replay a Run, read it with [`Original::from_bundle`], and give [`Prefix::run`] the workspace and that Gateway.
//! Then run the agent again, or let [`Replay::re_execute`] take a loop outside through the recorded calls. After
//! `finish`, [`Fidelity::from_bundle`] compares the files too.

mod comparison;
mod conversation;
mod delegation;
mod error;
mod fidelity;
mod handle;
mod journal;
mod leftovers;
mod original;
pub(crate) mod place;
mod prefix;
mod progress;
mod serving;
mod tools;
mod volatile;
mod withheld;

pub use conversation::Conversation;
pub use error::{ReplayError, Warning};
pub use fidelity::{Fidelity, FileDifference, LiveReply, Observation, ReplayVerdict, StepFidelity};
pub use handle::{Replay, ReplayBuilder};
pub use original::Original;
pub use prefix::Prefix;
pub use tools::{ToolOutput, Tools};

type Result<T> = std::result::Result<T, ReplayError>;

/// Messages in the order of a conversation. An original's histories share them.
type Said = Vec<std::sync::Arc<bundle::transcript::Message>>;
