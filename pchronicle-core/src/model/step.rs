use serde::{Deserialize, Serialize};

use super::{Content, StepIdentity, Timestamp};
use crate::json::{Fields, Json};

/// Who a step comes from: the `source` column, which has these three values and no other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    /// The harness: instructions, injected context, compaction.
    System,
    /// Whoever gave the agent its task.
    #[default]
    User,
    /// The model.
    Agent,
}

impl Speaker {
    /// `system`, `user` or `agent`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Agent => "agent",
        }
    }
}

/// Tokens and money.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u64>,
    /// The whole reply, reasoning included.
    pub completion_tokens: Option<u64>,
    /// The part of the prompt that was read from a cache.
    pub cached_tokens: Option<u64>,
    /// The price that the Source states.
    pub cost_usd: Option<f64>,
}

impl Usage {
    /// Adds figure by figure. One that neither side knows stays unknown.
    pub fn add(&mut self, other: &Self) {
        fn sum<T: Copy>(total: &mut Option<T>, part: Option<T>, add: fn(T, T) -> T) {
            if let Some(part) = part {
                *total = Some(total.map_or(part, |total| add(total, part)));
            }
        }
        sum(&mut self.prompt_tokens, other.prompt_tokens, u64::saturating_add);
        sum(&mut self.completion_tokens, other.completion_tokens, u64::saturating_add);
        sum(&mut self.cached_tokens, other.cached_tokens, u64::saturating_add);
        sum(&mut self.cost_usd, other.cost_usd, |a, b| a + b);
    }

    /// Whether no figure is known.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One message. An agent step holds a model reply, its tool calls and their results together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Step {
    /// Unique in its run. It may have gaps; the order of steps is the order in which they are given.
    pub step_id: i64,
    /// Who speaks.
    pub source: Speaker,
    /// When the step began.
    pub timestamp: Option<Timestamp>,
    /// When the step ended.
    pub finished_at: Option<Timestamp>,
    /// The model that answered. On an agent step with none, [`Output`](crate::format::Output) fills in the run's.
    pub model_name: Option<String>,
    /// What was said.
    pub message: Content,
    /// The model's thinking.
    pub reasoning: Option<String>,
    /// The effort that was asked for: a string or a number.
    pub reasoning_effort: Option<Json>,
    /// A system prompt that the Source attaches to this step instead of giving it a step of its own.
    /// A format leaves it out where it only repeats the one before.
    pub system_prompt: Option<Content>,
    /// A user prompt attached likewise.
    pub user_prompt: Option<Content>,
    /// The calls made, each with its results.
    pub tool_calls: Vec<ToolCall>,
    /// Results that belong to no known call.
    pub results: Vec<ToolResult>,
    /// Tokens and cost.
    pub usage: Usage,
    /// The model's latency.
    pub latency_ms: Option<f64>,
    /// The time to the first token.
    pub ttft_ms: Option<f64>,
    /// The Source's other metrics, under its own names.
    pub metrics: Fields,
    /// Model calls behind the step; 0 means that no model was used.
    pub llm_call_count: Option<u64>,
    /// The step repeats context from an earlier run, and is left out of totals.
    pub is_copied: bool,
    /// An id that copies of this step in other files share. See [`resolve`](super::resolve).
    pub identity: Option<StepIdentity>,
    /// The producer's own data, and keys that have no place above.
    pub extra: Fields,
}

impl Step {
    /// A step with no id yet. [`Trajectory::push`](super::Trajectory::push) numbers it.
    pub fn new(source: Speaker, message: impl Into<Content>) -> Self {
        Self { source, message: message.into(), ..Self::default() }
    }

    /// Whether a replay answered it from its record. It is then a copy, but its tools ran again.
    pub(crate) fn is_replayed(&self) -> bool {
        self.is_copied && self.extra.get("replayed_step").is_some()
    }

    /// The `extra` column: [`extra`](Self::extra), and all else that has no column in `steps`.
    #[doc(hidden)]
    pub fn extra_json(&self) -> Option<Json> {
        let mut all = self.extra.clone();
        all.keep_some("finished_at", self.finished_at);
        all.keep_some("reasoning_effort", self.reasoning_effort.as_ref());
        all.keep_some("system_prompt", self.system_prompt.as_ref().map(|p| &p.text));
        all.keep_some("user_prompt", self.user_prompt.as_ref().map(|p| &p.text));
        all.keep_some("latency_ms", self.latency_ms);
        all.keep_some("ttft_ms", self.ttft_ms);
        all.keep_some("llm_call_count", self.llm_call_count);
        all.keep_some("metrics", self.metrics.non_empty());
        let unlinked = self.results.iter().map(|result| {
            let mut fields = Fields::new();
            fields.keep_some("source_call_id", result.tool_call_id.as_ref());
            fields.keep("content", Json::of(&result.content.text));
            fields.keep_some("is_error", result.is_error);
            fields
        });
        let unlinked: Vec<_> = unlinked.collect();
        all.keep_some("unlinked_results", (!unlinked.is_empty()).then_some(unlinked));
        all.non_empty().map(Fields::to_json)
    }
}

/// A call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ToolCall {
    /// The Source's id, or `step-<step>-tool-<index>` where it gives none. Ids may recur in a run.
    pub tool_call_id: String,
    /// The tool's name.
    pub function_name: String,
    /// Usually an object. Arguments that are not JSON are a JSON string.
    pub arguments: Json,
    /// The answers: usually one, and none if the call was interrupted.
    pub results: Vec<ToolResult>,
    /// How long the call took.
    pub duration_ms: Option<f64>,
    /// The producer's own data, and keys that have no place above.
    pub extra: Fields,
}

impl ToolCall {
    /// A call with no result yet.
    pub fn new(tool_call_id: impl Into<String>, function_name: impl Into<String>, arguments: Json) -> Self {
        Self { tool_call_id: tool_call_id.into(), function_name: function_name.into(), arguments, ..Self::default() }
    }

    /// The `result` column: the text of all results, joined with newlines.
    pub fn result_text(&self) -> Option<std::borrow::Cow<'_, str>> {
        match self.results.as_slice() {
            [] => None,
            [only] => Some(only.content.text.as_str().into()),
            all => {
                let texts: Vec<_> = all.iter().map(|r| r.content.text.as_str()).collect();
                Some(texts.join("\n").into())
            }
        }
    }

    /// The `is_error` column: whether any result failed, if any of them says.
    pub fn is_error(&self) -> Option<bool> {
        self.results.iter().filter_map(|result| result.is_error).max()
    }
}

/// What a tool or the environment answered.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ToolResult {
    /// The call that the Source names. `None` on a linked result means that the link was inferred.
    pub tool_call_id: Option<String>,
    /// The output.
    pub content: Content,
    /// Whether the tool failed.
    pub is_error: Option<bool>,
    /// The producer's own data, and keys that have no place above.
    pub extra: Fields,
}

impl ToolResult {
    /// A result that names no call.
    pub fn new(content: impl Into<Content>) -> Self {
        Self { content: content.into(), ..Self::default() }
    }
}
