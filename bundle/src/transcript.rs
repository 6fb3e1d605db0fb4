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

/// One piece of a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Plain text.
    Text {
        /// The text.
        text: String,
    },
    /// The model's thinking.
    Reasoning {
        /// The text.
        text: String,
    },
    /// A request to run a tool.
    ToolCall {
        /// The id by which its result refers to it.
        id: String,
        /// The tool.
        name: String,
        /// The arguments as the model wrote them, which need not be valid JSON.
        arguments: String,
    },
    /// What a tool returned.
    ToolResult {
        /// The call that it answers.
        call_id: String,
        /// The result, as text.
        content: String,
        /// Whether the tool failed, where the API says.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        is_error: Option<bool>,
    },
    /// Anything else, such as an image, in the provider's own shape.
    Other {
        /// The provider's JSON.
        data: serde_json::Value,
    },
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
        Self::new(role, vec![Part::Text { text: text.into() }])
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
}
