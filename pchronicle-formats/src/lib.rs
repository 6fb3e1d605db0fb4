//! Readers and writers of agent trajectory formats for pChronicle.
//!
//! | Format | Name | Written |
//! |---|---|---|
//! | [`Atif`] | `atif` | yes |
//! | [`Actf`] | `actf` | yes |
//! | [`OpenAiMessages`], [`OpenAiRows`] | `openai-messages`, `openai-rows` | yes |
//! | [`Storyline`] | `storyline` | yes |
//! | [`ClaudeCode`] | `claude-code` | no |
//! | [`Codex`] | `codex` | no |
//! | [`GeminiCli`] | `gemini-cli` | no |
//! | [`Opencode`]; its database needs the feature `sqlite` | `opencode` | no |
//! | [`AgentEpisodic`] | `agent-episodic` | no |
//!
//! [`registry`] holds them all, and tells them apart by content:
//!
//! ```
//! use pchronicle_core::format::ReadOptions;
//!
//! let chat = r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}"#;
//! let formats = pchronicle_formats::registry();
//! let read = formats.read_all("chat.json", chat.as_bytes(), &ReadOptions::new())?;
//! assert_eq!(read.report.format, "openai-messages");
//! assert_eq!(read.trajectories[0].steps[1].message.text, "Hello");
//!
//! let mut atif = Vec::new();
//! let mut writer = formats.writer("atif", &mut atif)?;
//! writer.write(&read.trajectories)?;
//! for loss in writer.finish()? {
//!     eprintln!("not carried: {loss}");
//! }
//! assert!(formats.validate("chat.atif.json", &atif[..], &ReadOptions::new())?.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For a format of your own, implement [`SourceFormat`](pchronicle_core::format::SourceFormat) and add it with
//! [`Registry::with`]. [`pchronicle_core::format`](mod@pchronicle_core::format) has a whole example.

mod actf;
mod atif;
mod calls;
mod claude_code;
mod codex;
mod episodic;
mod facts;
mod family;
mod gemini_cli;
mod leftovers;
mod log;
mod media;
mod openai;
mod opencode;
mod schema;
mod state_folder;
mod storyline;
mod tool_definitions;
mod unread;

pub use actf::Actf;
pub use atif::Atif;
pub use claude_code::ClaudeCode;
pub use codex::Codex;
pub use episodic::AgentEpisodic;
pub use gemini_cli::GeminiCli;
pub use openai::{OpenAiMessages, OpenAiRows};
pub use opencode::Opencode;
pub use pchronicle_core;
#[doc(no_inline)]
pub use pchronicle_core::format::Registry;
pub use storyline::Storyline;

/// A registry of all the formats in this crate.
pub fn registry() -> Registry {
    // Detection starts from the last: formats that state a version, then logs, then the loosest shape.
    Registry::new()
        .with(OpenAiRows)
        .with(OpenAiMessages)
        .with(AgentEpisodic)
        .with(Opencode)
        .with(GeminiCli)
        .with(Codex)
        .with(ClaudeCode)
        .with(Atif)
        .with(Actf)
        .with(Storyline)
}
