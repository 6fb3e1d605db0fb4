//! A borrowed view of JSON text, which answers any question without failing.
//!
//! A tree of values would not do: edits need positions, tool arguments must keep their spelling, and
//! half a surrogate pair in one string must not hide the rest of a message.

use std::{borrow::Cow, fmt, ops::Range};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

/// One value, without white space around it. The default is a value that is absent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    /// The text is checked only when [`members`](Self::members) walks it.
    pub(crate) fn new(text: &'a str) -> Self {
        Self(text.trim_ascii())
    }

    pub(crate) fn raw(self) -> &'a str {
        self.0
    }

    /// Whether the value is there and is not null.
    pub(crate) fn exists(self) -> bool {
        !matches!(self.0, "" | "null")
    }

    pub(crate) fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    pub(crate) fn is_true(self) -> bool {
        self.0 == "true"
    }

    pub(crate) fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub(crate) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    /// Where the value lies in `whole`, of which it is a part.
    pub(crate) fn span(self, whole: &str) -> Range<usize> {
        let start = self.0.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
        start..start.wrapping_add(self.0.len())
    }

    /// Visits an object's members in order.
    pub(crate) fn members(self, visit: impl FnMut(Cow<'a, [u8]>, Self)) -> serde_json::Result<()> {
        let mut reader = serde_json::Deserializer::from_str(self.0);
        reader.deserialize_map(Members(visit))?;
        reader.end()
    }

    pub(crate) fn try_pick<const N: usize>(self, keys: [&str; N]) -> serde_json::Result<[Self; N]> {
        let mut found = [Self::default(); N];
        self.members(|key, value| {
            if let Some(at) = keys.iter().position(|wanted| wanted.as_bytes() == &*key) {
                found[at] = value;
            }
        })?;
        Ok(found)
    }

    /// Several members in one pass.
    pub(crate) fn pick<const N: usize>(self, keys: [&str; N]) -> [Self; N] {
        let found = self.is_object().then(|| self.try_pick(keys).ok());
        found.flatten().unwrap_or([Self::default(); N])
    }

    pub(crate) fn get(self, key: &str) -> Self {
        self.pick([key])[0]
    }

    /// An array's items, as far as they are valid.
    pub(crate) fn items(self) -> Vec<Self> {
        let mut items = Vec::new();
        if self.is_array() {
            let _ = serde_json::Deserializer::from_str(self.0).deserialize_seq(Items(&mut items));
        }
        items
    }

    /// A string's text, with U+FFFD for half a surrogate pair.
    pub(crate) fn str(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if !inner.contains('\\') {
            return Some(inner.into());
        }
        let bytes = Text.deserialize(&mut serde_json::Deserializer::from_str(self.0)).ok()?;
        let text = String::from_utf8(bytes.into_owned()).unwrap_or_else(|invalid| {
            let chunks = invalid.as_bytes().utf8_chunks();
            chunks.flat_map(|chunk| [chunk.valid(), if chunk.invalid() == [0xed] { "\u{fffd}" } else { "" }]).collect()
        });
        Some(text.into())
    }

    /// A string's text, or nothing for any other value.
    pub(crate) fn text(self) -> Cow<'a, str> {
        self.str().unwrap_or_default()
    }

    /// A string that is not empty.
    pub(crate) fn name(self) -> Option<String> {
        self.str().filter(|text| !text.is_empty()).map(Cow::into_owned)
    }

    /// A string's text, or any other value's spelling.
    pub(crate) fn spelling(self) -> Cow<'a, str> {
        self.str().unwrap_or(if self.exists() { self.0.into() } else { "".into() })
    }

    /// A count. Servers also accept `8.0` and `"8"`, so those are counts too.
    pub(crate) fn count(self) -> Option<u64> {
        let digits = self.0.trim_matches('"');
        let whole = || digits.parse::<f64>().ok().filter(|number| *number >= 0.0).map(|number| number.ceil() as u64);
        digits.parse().ok().or_else(whole)
    }

    /// The value as a tree, or as its spelling if a tree of it could not be read back from a journal.
    pub(crate) fn value(self) -> Value {
        fn fits(value: &Value, levels: usize) -> bool {
            match value {
                Value::Array(items) => levels > 0 && items.iter().all(|item| fits(item, levels - 1)),
                Value::Object(members) => levels > 0 && members.values().all(|item| fits(item, levels - 1)),
                _ => true,
            }
        }
        serde_json::from_str(self.0).ok().filter(|value| fits(value, 64)).unwrap_or_else(|| self.0.into())
    }
}

impl<'a> bundle::usage::JsonView<'a> for Json<'a> {
    fn for_each_member(self, mut visit: impl FnMut(&str, Self)) {
        if self.is_object() {
            let _ = self.members(|key, value| visit(&String::from_utf8_lossy(&key), value));
        }
    }

    fn elements(self) -> Vec<Self> {
        self.items()
    }

    fn as_count(self) -> Option<u64> {
        self.count()
    }

    fn as_text(self) -> Option<Cow<'a, str>> {
        (self.exists() && !self.is_object() && !self.is_array()).then(|| self.spelling())
    }
}

/// Whether `text` has more than `most` values, told without building any.
pub(crate) fn has_more_values(text: &[u8], most: usize) -> bool {
    let (mut values, mut rest) = (0, text);
    while values <= most && values + rest.len() > most {
        let end = memchr::memchr(b'"', rest).unwrap_or(rest.len());
        values += rest[..end].iter().filter(|byte| b",[{".contains(byte)).count();
        rest = rest.get(end + 1..).unwrap_or_default();
        while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
            let is_end = rest[at] == b'"';
            rest = rest.get(at + if is_end { 1 } else { 2 }..).unwrap_or_default();
            if is_end {
                break;
            }
        }
    }
    values > most
}

struct Members<F>(F);

impl<'a, F: FnMut(Cow<'a, [u8]>, Json<'a>)> Visitor<'a> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key_seed(Text)? {
            (self.0)(key, Json(map.next_value::<&RawValue>()?.get()));
        }
        Ok(())
    }
}

struct Items<'v, 'a>(&'v mut Vec<Json<'a>>);

impl<'a> Visitor<'a> for Items<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            self.0.push(Json(item.get()));
        }
        Ok(())
    }
}

/// Reads a string as bytes, which is how `serde_json` lets a lone surrogate through.
struct Text;

impl<'a> DeserializeSeed<'a> for Text {
    type Value = Cow<'a, [u8]>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<'a> Visitor<'a> for Text {
    type Value = Cow<'a, [u8]>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Self::Value, E> {
        Ok(bytes.into())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(bytes.to_vec().into())
    }
}
