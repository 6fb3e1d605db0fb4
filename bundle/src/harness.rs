//! What the programs of coding agents put into a conversation with a model, for whoever reads one back.
//!
//! ```
//! use bundle::harness::{self, Harness};
//!
//! assert_eq!(harness::prompt("<system-reminder>Be brief.</system-reminder>\nFix the test."), Some("Fix the test."));
//!
//! let status = Harness::Codex.tool_status("exec_command", "Wall time: 1.5 seconds\nProcess exited with code 3\nOutput:\n");
//! assert_eq!((status.is_error, status.duration_ms), (Some(true), Some(1500.0)));
//! ```

mod prompt;
mod script;
mod status;

use std::borrow::Cow;

pub use prompt::{is_side_prompt, mid_turn_prompts, prompt};
pub use script::{InnerCall, Script};
pub use status::ToolStatus;

/// A coding agent whose habits are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Harness {
    /// Anthropic's Claude Code.
    ClaudeCode,
    /// OpenAI's Codex.
    Codex,
    /// Google's Gemini CLI.
    GeminiCli,
    /// opencode.
    Opencode,
    /// aider.
    Aider,
    /// mini-swe-agent.
    MiniSweAgent,
}

impl Harness {
    const ALL: [Self; 6] =
        [Self::ClaudeCode, Self::Codex, Self::GeminiCli, Self::Opencode, Self::Aider, Self::MiniSweAgent];

    /// Its name in profiles and in the column `agent_name`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ClaudeCode => "claude-code",
            Self::Codex => "codex",
            Self::GeminiCli => "gemini-cli",
            Self::Opencode => "opencode",
            Self::Aider => "aider",
            Self::MiniSweAgent => "mini-swe-agent",
        }
    }

    /// The one with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|harness| harness.name() == name)
    }

    /// The one that sends this `User-Agent` header, and its version. aider and mini-swe-agent send only their SDK's.
    pub fn from_user_agent(header: &str) -> Option<(Self, &str)> {
        let (product, rest) = header.split_once('/')?;
        let harness = match &*product.to_ascii_lowercase() {
            "claude-cli" => Self::ClaudeCode,
            "opencode" => Self::Opencode,
            product => match product.split(['-', '_', ' ']).next()? {
                "codex" => Self::Codex,
                "geminicli" => Self::GeminiCli,
                _ => return None,
            },
        };
        Some((harness, rest.split([' ', '/']).next()?))
    }

    /// The one whose built-in system prompt this is, among those that no header names.
    pub fn from_system_prompt(text: &str) -> Option<Self> {
        const AIDER: [&str; 3] = ["software developer", "code analyst.", "architect engineer"];
        const MINI: [&str; 3] =
            ["with a computer.", "with a computer shell to solve", "multiple times with a computer shell"];
        let goes_on = |start, ways: [&str; 3]| {
            let mut lines = text.trim_start().lines().take(2);
            lines.any(|line| {
                line.split_once(start).is_some_and(|(_, rest)| ways.iter().any(|way| rest.starts_with(way)))
            })
        };
        match () {
            () if goes_on("Act as an expert ", AIDER) && AIDER_RULES.iter().any(|rule| text.contains(rule)) => {
                Some(Self::Aider)
            }
            () if goes_on("You are a helpful assistant that can interact ", MINI) => Some(Self::MiniSweAgent),
            () => None,
        }
    }

    /// A [`prompt`] as it was typed: `opencode run` puts quotes around an argument that has a space.
    pub fn unquote(self, prompt: &str) -> Cow<'_, str> {
        let inner = prompt.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let is_one = |inner: &&str| inner.contains(' ') && inner.matches('"').count() == inner.matches("\\\"").count();
        inner
            .filter(|_| self == Self::Opencode)
            .filter(is_one)
            .map_or(prompt.into(), |it| it.replace("\\\"", "\"").into())
    }

    /// What the text of a tool's result, as the model is sent it, says of how the call went.
    ///
    /// It is for a result that the API or the log does not flag as an error: such a flag outranks it.
    pub fn tool_status(self, function_name: &str, result: &str) -> ToolStatus {
        match self {
            Self::ClaudeCode => status::claude_code(function_name, result),
            Self::Codex => status::codex(result),
            Self::GeminiCli => status::gemini_cli(function_name, result),
            Self::Opencode => status::opencode(function_name, result),
            Self::MiniSweAgent => status::mini_swe_agent(result),
            Self::Aider => ToolStatus::default(),
        }
    }
}

/// Many prompts open as aider's do. Each of its modes has one of these phrases too.
const AIDER_RULES: [&str; 5] =
    ["the supplied code", "*SEARCH/REPLACE block*", "# File editing rules", "V4A", "your editor engineer"];
