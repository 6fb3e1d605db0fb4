use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Bounds, Node, SyntaxError, Tree};

/// Room for a record at the deepest limit that can be set, and for what a writer puts around it.
const STORED: Bounds = Bounds { depth: 1024, values: usize::MAX };

/// A JSON value, held as valid text on one line. The default is `null`.
///
/// It converts from a `serde_json::Value`, a number, a boolean or a string. A string becomes a JSON string:
/// [`parse`](Self::parse) reads JSON text. With serde, it works through `serde_json` only.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Json(pub(super) Cow<'static, str>);

impl Json {
    /// `null`.
    pub const NULL: Self = Self(Cow::Borrowed("null"));
    /// `{}`.
    #[doc(hidden)]
    pub const EMPTY_OBJECT: Self = Self(Cow::Borrowed("{}"));

    /// Checks and compacts JSON text.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        Ok(Tree::parse(text)?.root().to_json())
    }

    /// Encodes a value. One that JSON cannot express, such as a map with tuple keys, gives `null`.
    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_string(value) {
            // Only a foreign `RawValue` can bring line breaks in.
            Ok(text) if memchr::memchr(b'\n', text.as_bytes()).is_some() => Self::parse(&text).unwrap_or_default(),
            Ok(text) => Self(text.into()),
            Err(_) => Self::NULL,
        }
    }

    /// Decodes JSON that was sent inside a string, as tool arguments are. Other text stays a string.
    pub fn decode(text: &str) -> Self {
        Self::parse(text).unwrap_or_else(|_| Self::of(text))
    }

    /// An array of these values.
    #[doc(hidden)]
    pub fn array(items: impl IntoIterator<Item = impl std::borrow::Borrow<Self>>) -> Self {
        let mut text = String::from("[");
        for item in items {
            if text.len() > 1 {
                text.push(',');
            }
            text.push_str(item.borrow().as_json_text());
        }
        text.push(']');
        Self(text.into())
    }

    /// The JSON text: a string comes with its quotes and escapes.
    pub fn as_json_text(&self) -> &str {
        &self.0
    }

    /// Reads the value into a type of your own, or into a `serde_json::Value`.
    pub fn deserialize_as<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(&self.0)
    }

    /// Whether this is an object.
    #[doc(hidden)]
    pub fn is_object(&self) -> bool {
        self.0.starts_with('{')
    }

    /// Parses the text, to look inside.
    pub fn tree(&self) -> Tree<'_> {
        Tree::parse_within(&self.0, STORED).unwrap_or_else(|_| Tree::null())
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::NULL
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Tree::parse_within(raw.get(), STORED).map_err(serde::de::Error::custom)?.root().to_json())
    }
}

impl From<Node<'_>> for Json {
    fn from(node: Node<'_>) -> Self {
        node.to_json()
    }
}

macro_rules! from_values {
    ($($value:ty),*) => {$(
        impl From<$value> for Json {
            fn from(value: $value) -> Self {
                Self::of(&value)
            }
        }
    )*};
}

from_values!(serde_json::Value, &serde_json::Value, &str, String, &String, bool, i32, i64, u32, u64, usize, f64);
