//! A conversation with a model, in no provider's shape.

use serde::{Deserialize, Serialize};

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Instructions from the harness.
    System,
    /// The person, or the harness in their place.
    User,
    /// The model.
    Assistant,
    /// Results of tool calls.
    Tool,
}

/// One piece of a message. Make one with the function of its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Plain text.
    #[non_exhaustive]
    Text {
        /// The text.
        text: String,
    },
    /// The model's thinking.
    #[non_exhaustive]
    Reasoning {
        /// The text.
        text: String,
    },
    /// A request to run a tool.
    #[non_exhaustive]
    ToolCall {
        /// The id by which its result refers to it.
        id: String,
        /// The tool.
        name: String,
        /// The arguments as the model wrote them, which need not be valid JSON.
        arguments: String,
        /// The group of tools that the name is in, where the API has groups.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
    },
    /// What a tool returned.
    #[non_exhaustive]
    ToolResult {
        /// The call that it answers.
        tool_call_id: String,
        /// The result, as text.
        content: String,
        /// Whether the tool failed, where the API says.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        is_error: Option<bool>,
    },
    /// An opaque value with which the provider vouches for the part before it. It must be sent back as it is.
    #[non_exhaustive]
    Signature {
        /// The value.
        value: String,
    },
    /// Anything else, such as an image, in the provider's own shape.
    #[non_exhaustive]
    Other {
        /// The provider's JSON.
        data: serde_json::Value,
    },
}

impl Part {
    /// A piece of plain text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    /// The model's thinking.
    pub fn reasoning(text: impl Into<String>) -> Self {
        Self::Reasoning { text: text.into() }
    }

    /// The provider's voucher for the part before it.
    pub fn signature(value: impl Into<String>) -> Self {
        Self::Signature { value: value.into() }
    }

    /// Anything else, in the provider's own shape.
    pub fn other(data: serde_json::Value) -> Self {
        Self::Other { data }
    }

    /// A request to run a tool. `arguments` is text, or a JSON value.
    pub fn tool_call(id: impl Into<String>, name: impl Into<String>, arguments: impl ToString) -> Self {
        Self::ToolCall { id: id.into(), name: name.into(), arguments: arguments.to_string(), namespace: None }
    }

    /// Puts a tool call into a group of tools. Any other part stays as it is.
    #[must_use]
    pub fn in_namespace(mut self, name: Option<String>) -> Self {
        if let Self::ToolCall { namespace, .. } = &mut self {
            *namespace = name;
        }
        self
    }

    /// The answer to a tool call.
    pub fn tool_result(tool_call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self::tool_result_with_status(tool_call_id, content, None)
    }

    /// The answer to a tool call, with whether the tool failed.
    pub fn tool_result_with_status(
        tool_call_id: impl Into<String>,
        content: impl Into<String>,
        is_error: impl Into<Option<bool>>,
    ) -> Self {
        Self::ToolResult { tool_call_id: tool_call_id.into(), content: content.into(), is_error: is_error.into() }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its pieces, in order.
    pub parts: Vec<Part>,
}

impl Message {
    /// A message of any parts.
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts }
    }

    /// A message of one piece of text.
    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self::new(role, vec![Part::text(text)])
    }

    /// The answer to one tool call.
    pub fn tool_result(tool_call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self::new(Role::Tool, vec![Part::tool_result(tool_call_id, content)])
    }

    /// Whether it asks for any tool to be run.
    pub fn has_tool_calls(&self) -> bool {
        self.tool_calls().next().is_some()
    }

    /// The text parts, joined with line breaks.
    pub fn plain_text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text { text } => Some(text.as_str()),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    /// The tool calls among the parts, in order.
    pub fn tool_calls(&self) -> impl Iterator<Item = ToolCall<'_>> {
        self.parts.iter().filter_map(|part| match part {
            Part::ToolCall { id, name, arguments, namespace } => {
                Some(ToolCall { id, name, arguments, namespace: namespace.as_deref() })
            }
            _ => None,
        })
    }
}

/// A [`Part::ToolCall`] of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall<'a> {
    /// The id by which its result refers to it.
    pub id: &'a str,
    /// The tool.
    pub name: &'a str,
    /// The arguments as the model wrote them, which need not be valid JSON.
    pub arguments: &'a str,
    /// The group of tools that the name is in, where the API has groups.
    pub namespace: Option<&'a str>,
}

impl<'a> ToolCall<'a> {
    /// The arguments as a type of yours, or as a JSON value. The error is worth showing to the model.
    pub fn parse_arguments<T: Deserialize<'a>>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.arguments)
    }
}

/// The tokens of one model call. Unknown is `None`, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// All input tokens, cached ones included.
    pub prompt_tokens: Option<u64>,
    /// All output tokens, reasoning included.
    pub completion_tokens: Option<u64>,
    /// The input tokens that were read from a cache.
    pub cached_tokens: Option<u64>,
    /// The input tokens that were written to a cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_write_tokens: Option<u64>,
    /// Those of them that are kept for the provider's longer time, at a higher price: Anthropic's hour, OpenAI's twelve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_cache_write_tokens: Option<u64>,
    /// The output tokens that went into reasoning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u64>,
}

impl Usage {
    /// A call of which the input and the output are known.
    pub fn new(prompt_tokens: u64, completion_tokens: u64) -> Self {
        Self { prompt_tokens: Some(prompt_tokens), completion_tokens: Some(completion_tokens), ..Self::default() }
    }
}
