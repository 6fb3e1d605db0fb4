use serde::{Deserialize, Serialize};

use crate::json::{Json, Kind, Node};

/// A message or a tool's output.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Content {
    /// The plain text. Text parts are joined with newlines; data with no text in it is spelt as JSON.
    pub text: String,
    /// The value as the Source has it, when `text` does not say it all: media parts, or an object.
    /// Writers prefer it to `text`, so whoever edits one must edit or clear the other.
    pub structured: Option<Json>,
}

impl Content {
    /// Whether there is neither text nor structure.
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.structured.is_none()
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, structured: None }
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// Reads a string, an array of parts or of chat messages, or any other value.
impl From<Node<'_>> for Content {
    fn from(node: Node<'_>) -> Self {
        match node.kind() {
            Kind::Null => Self::default(),
            Kind::Array | Kind::Object => {
                let mut texts = Vec::new();
                let shape = gather(node, &mut texts);
                let structured = (shape != Shape::Text).then(|| node.to_json());
                let text = match &structured {
                    Some(json) if shape == Shape::Data => json.as_json_text().to_owned(),
                    _ => texts.join("\n"),
                };
                Self { text, structured }
            }
            _ => node.scalar().unwrap_or_default().into(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shape {
    /// Text parts and nothing else.
    Text,
    /// Parts or messages that hold more than their text.
    Parts,
    /// Neither parts nor messages.
    Data,
}

fn gather<'a>(node: Node<'a>, texts: &mut Vec<&'a str>) -> Shape {
    if node.kind() != Kind::Array {
        return match gather_part(node, texts) {
            Shape::Parts if texts.is_empty() && node.get("role").is_null() => Shape::Data,
            shape => shape,
        };
    }
    let (mut worst, mut any_part) = (Shape::Text, node.is_empty());
    for item in node.items() {
        let shape = gather_part(item, texts);
        any_part |= shape != Shape::Data && item.kind() == Kind::Object;
        worst = worst.max(shape);
    }
    if any_part { worst.min(Shape::Parts) } else { Shape::Data }
}

fn gather_part<'a>(part: Node<'a>, texts: &mut Vec<&'a str>) -> Shape {
    if let Some(text) = part.as_str() {
        texts.push(text);
        return Shape::Text;
    }
    let kind = part.get("type").as_str();
    if let (Some(kind), Some(text)) = (kind, part.get("text").as_str()) {
        texts.push(text);
        let filled = part.entries().filter(|(_, value)| !value.is_blank());
        let bare = filled.filter(|(key, _)| !matches!(*key, "type" | "text")).count() == 0;
        return if bare && kind.ends_with("text") { Shape::Text } else { Shape::Parts };
    }
    if part.get("role").as_str().is_some() && (part.get("content").exists() || part.get("tool_calls").exists()) {
        let content = part.get("content");
        texts.extend(content.as_str());
        texts.extend(content.items().filter_map(|part| part.get("text").as_str()));
        return Shape::Parts;
    }
    match kind {
        Some("refusal") => texts.extend(part.get("refusal").as_str()),
        // A folder's listing has entries of type `file` too, but with no payload.
        Some(kind)
            if MEDIA.iter().any(|media| kind.contains(media))
                && part
                    .pick([kind, "source", "image_url", "data", "file_id", "file_data"])
                    .iter()
                    .any(|payload| payload.exists()) => {}
        _ => return Shape::Data,
    }
    Shape::Parts
}

const MEDIA: [&str; 5] = ["image", "audio", "video", "document", "file"];
