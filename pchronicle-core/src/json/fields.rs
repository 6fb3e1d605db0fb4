use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Json, Node};

/// The members of a JSON object, in order, held as one piece of text.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields {
    /// The members, without the braces.
    text: String,
    members: Vec<Member>,
}

/// Where a member's quoted key and its value start. The value ends where the next member's comma is.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Member {
    key: usize,
    value: usize,
    /// The key has escapes in it.
    escaped: bool,
}

/// Past this many members, keys are no longer checked for clashes, which would take quadratic time.
const CLASH_CHECK_MEMBERS: usize = 256;

impl Fields {
    /// No members.
    pub fn new() -> Self {
        Self::default()
    }

    /// No members, and room for this many bytes of them.
    #[doc(hidden)]
    pub fn with_capacity(bytes: usize) -> Self {
        Self { text: String::with_capacity(bytes), members: Vec::new() }
    }

    /// Whether there is no member.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// `self`, unless it is empty.
    #[doc(hidden)]
    pub fn non_empty(&self) -> Option<&Self> {
        (!self.is_empty()).then_some(self)
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (Cow<'_, str>, Json)> {
        (0..self.members.len()).map(|at| (self.key(at), self.value(at)))
    }

    /// The value of a key.
    pub fn get(&self, key: &str) -> Option<Json> {
        self.position(key).map(|at| self.value(at))
    }

    /// Takes a member out.
    pub fn remove(&mut self, key: &str) -> Option<Json> {
        let at = self.position(key)?;
        let value = self.value(at);
        let start = self.members.remove(at).key;
        match self.members.get(at).map(|next| next.key) {
            Some(end) => {
                self.text.replace_range(start..end, "");
                for member in &mut self.members[at..] {
                    member.key -= end - start;
                    member.value -= end - start;
                }
            }
            None => self.text.truncate(start.saturating_sub(1)),
        }
        Some(value)
    }

    /// Adds a member and loses none: if the key already holds another value, the new one goes under
    /// the key with `_` appended. Past 256 members, keys are not compared and may repeat.
    pub fn keep(&mut self, key: &str, value: impl Into<Json>) {
        self.keep_with(key, |text| text.push_str(value.into().as_json_text()));
    }

    /// As [`keep`](Self::keep), for a value that may be absent.
    #[doc(hidden)]
    pub fn keep_some(&mut self, key: &str, value: Option<impl Serialize>) {
        if let Some(value) = value {
            self.keep(key, Json::of(&value));
        }
    }

    /// As [`keep`](Self::keep), straight from a record. Null means absent, and is not kept.
    pub fn keep_node(&mut self, key: &str, value: Node<'_>) {
        if !value.is_null() {
            self.keep_with(key, |text| value.write(text));
        }
    }

    /// Sets a member, in place of any with that key.
    pub fn set(&mut self, key: &str, value: impl Into<Json>) {
        self.remove(key);
        self.keep(key, value);
    }

    /// Keeps every member of another object.
    #[doc(hidden)]
    pub fn merge(&mut self, other: &Self) {
        for (key, value) in other.iter() {
            self.keep(&key, value);
        }
    }

    /// The object.
    pub fn to_json(&self) -> Json {
        Json(["{", &self.text, "}"].concat().into())
    }

    fn keep_with(&mut self, key: &str, write: impl FnOnce(&mut String)) {
        if self.is_empty() || self.members.len() >= CLASH_CHECK_MEMBERS || self.position(key).is_none() {
            return self.append(key, write);
        }
        let (mut key, mut value) = (key.to_owned(), String::new());
        write(&mut value);
        while let Some(held) = self.get(&key) {
            if held.as_json_text() == value {
                return;
            }
            key.push('_');
        }
        self.append(&key, |text| text.push_str(&value));
    }

    fn append(&mut self, key: &str, write: impl FnOnce(&mut String)) {
        if self.is_empty() {
            self.text.reserve(112);
            self.members.reserve(8);
        } else {
            self.text.push(',');
        }
        let start = self.text.len();
        let escaped = super::string::needs_escape(key);
        if escaped {
            super::string::quote(key, &mut self.text);
        } else {
            self.text.push('"');
            self.text.push_str(key);
            self.text.push('"');
        }
        self.text.push(':');
        self.members.push(Member { key: start, value: self.text.len(), escaped });
        write(&mut self.text);
    }

    fn position(&self, key: &str) -> Option<usize> {
        let text = self.text.as_bytes();
        self.members.iter().enumerate().position(|(at, member)| match member.escaped {
            true => self.key(at) == key,
            false => {
                member.value - member.key - 3 == key.len()
                    && super::node::same_key(&text[member.key + 1..member.value - 2], key.as_bytes())
            }
        })
    }

    fn key(&self, at: usize) -> Cow<'_, str> {
        let quoted = &self.text[self.members[at].key..self.members[at].value - 1];
        match self.members[at].escaped {
            true => serde_json::from_str::<String>(quoted).unwrap_or_default().into(),
            false => quoted[1..quoted.len() - 1].into(),
        }
    }

    fn value(&self, at: usize) -> Json {
        let end = self.members.get(at + 1).map_or(self.text.len(), |next| next.key - 1);
        Json(self.text[self.members[at].value..end].to_owned().into())
    }
}

/// The members of an object; none for any other value.
impl From<Node<'_>> for Fields {
    fn from(object: Node<'_>) -> Self {
        let mut fields = Self::new();
        for (key, value) in object.entries() {
            fields.keep_with(key, |text| value.write(text));
        }
        fields
    }
}

impl From<Fields> for Json {
    fn from(fields: Fields) -> Self {
        fields.to_json()
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.text)
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Json::deserialize(deserializer)? {
            json if json.is_object() => Ok(json.tree().root().into()),
            _ => Err(serde::de::Error::custom("expected an object")),
        }
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_json().serialize(serializer)
    }
}
