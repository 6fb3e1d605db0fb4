use std::fmt;
use std::sync::atomic::Ordering;

use super::Json;
use super::parse::{Tape, Token};

/// The type of a JSON value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `null`, or a value that is not there.
    Null,
    /// `true` or `false`.
    Bool,
    /// A number.
    Number,
    /// A string.
    String,
    /// An array.
    Array,
    /// An object.
    Object,
}

/// A value inside a record. A key that is not there gives a node that reads as null.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    text: &'a str,
    tape: &'a Tape,
    at: usize,
}

impl<'a> Node<'a> {
    #[inline]
    pub(super) fn root(text: &'a str, tape: &'a Tape) -> Self {
        Self { text, tape, at: 0 }
    }

    #[inline]
    fn token(self) -> Option<&'a Token> {
        self.tape.tokens.get(self.at)
    }

    #[inline]
    fn moved(self, at: usize) -> Self {
        Self { at, ..self }
    }

    /// The token after this value.
    #[inline]
    fn after(self) -> usize {
        match self.token() {
            Some(token) if matches!(token.kind, Kind::Array | Kind::Object) => token.last as usize,
            _ => self.at + 1,
        }
    }

    /// The value's type.
    #[inline]
    pub fn kind(self) -> Kind {
        self.token().map_or(Kind::Null, |token| token.kind)
    }

    /// Whether the value is there, even as `null`.
    #[inline]
    pub fn exists(self) -> bool {
        self.token().is_some()
    }

    /// Whether the value is null or not there.
    #[inline]
    pub fn is_null(self) -> bool {
        self.kind() == Kind::Null
    }

    /// Whether the value is null, not there, `""`, `[]` or `{}`.
    pub fn is_blank(self) -> bool {
        match self.kind() {
            Kind::Bool | Kind::Number => false,
            Kind::String => self.as_str() == Some(""),
            _ => self.is_empty(),
        }
    }

    /// This value, or `other` if it is null.
    #[must_use]
    #[inline]
    pub fn or(self, other: Self) -> Self {
        if self.is_null() { other } else { self }
    }

    /// The number of items or members; 0 for any other value.
    #[inline]
    pub fn len(self) -> usize {
        self.token().filter(|token| matches!(token.kind, Kind::Array | Kind::Object)).map_or(0, |t| t.first as usize)
    }

    /// Whether there is no item or member.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// An object's member. Of a key that is given twice, the last value counts.
    #[inline]
    pub fn get(self, key: &str) -> Self {
        let [value] = self.pick([key]);
        value
    }

    /// Several members at once, which is faster than asking for each.
    #[inline]
    pub fn pick<const N: usize>(self, keys: [&str; N]) -> [Self; N] {
        self.split(keys, |_, _| {})
    }

    /// As [`pick`](Self::pick), handing every other member to `rest`.
    #[inline]
    pub fn split<const N: usize>(self, keys: [&str; N], mut rest: impl FnMut(&'a str, Self)) -> [Self; N] {
        let mut found = [usize::MAX; N];
        let mut at = self.at.wrapping_add(1);
        for _ in 0..if self.kind() == Kind::Object { self.len() } else { 0 } {
            let (key, value) = (self.moved(at), self.moved(at + 1));
            at = value.after();
            // Keys are compared as bytes, which spares the checks that a `str` needs.
            let token = &self.tape.tokens[key.at];
            let name = match token.escaped {
                true => key.as_str().unwrap_or_default().as_bytes(),
                false => &self.text.as_bytes()[token.start as usize + 1..token.end as usize - 1],
            };
            match keys.iter().position(|wanted| same_key(wanted.as_bytes(), name)) {
                Some(slot) => {
                    if std::mem::replace(&mut found[slot], value.at) != usize::MAX {
                        self.tape.repeated_key.store(value.token().map_or(0, |token| token.start), Ordering::Relaxed);
                    }
                }
                None => rest(key.as_str().unwrap_or_default(), value),
            }
        }
        found.map(|at| self.moved(at))
    }

    /// An object's members, in order; none for any other value.
    #[inline]
    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        let count = if self.kind() == Kind::Object { self.len() } else { 0 };
        let mut at = self.at.wrapping_add(1);
        (0..count).map(move |_| {
            let (key, value) = (self.moved(at), self.moved(at + 1));
            at = value.after();
            (key.as_str().unwrap_or_default(), value)
        })
    }

    /// An array's items; none for any other value.
    #[inline]
    pub fn items(self) -> impl Iterator<Item = Self> {
        let count = if self.kind() == Kind::Array { self.len() } else { 0 };
        let mut at = self.at.wrapping_add(1);
        (0..count).map(move |_| {
            let item = self.moved(at);
            at = item.after();
            item
        })
    }

    /// A string's text.
    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        let token = self.token().filter(|token| token.kind == Kind::String)?;
        match token.escaped {
            true => self.tape.unescaped.get(token.first as usize..token.last as usize),
            false => self.text.get(token.start as usize + 1..token.end as usize - 1),
        }
    }

    /// A string's text, or the spelling of a number or a boolean.
    #[inline]
    pub fn scalar(self) -> Option<&'a str> {
        match self.kind() {
            Kind::Number | Kind::Bool => Some(self.raw()),
            _ => self.as_str(),
        }
    }

    /// A boolean, also when spelt `"true"`, `"False"`, `"yes"`, `1` or `0`.
    pub fn as_bool(self) -> Option<bool> {
        let text = self.scalar()?.trim();
        let is = |words: [&str; 3]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        is(["true", "1", "yes"]).then_some(true).or_else(|| is(["false", "0", "no"]).then_some(false))
    }

    /// A finite number, also when it is inside a string.
    pub fn as_f64(self) -> Option<f64> {
        self.scalar()?.trim().parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// A whole number, also when it is inside a string or spelt `3.0` or `3e2`.
    #[inline]
    pub fn as_i64(self) -> Option<i64> {
        let text = self.scalar()?;
        text.parse().ok().or_else(|| {
            // In a string, "1.234" and "1.000" may as well be thousands.
            let grouped =
                self.kind() == Kind::String && text.trim().rsplit_once('.').is_some_and(|(_, tail)| tail.len() == 3);
            let exact = |number: &f64| !grouped && number.fract() == 0.0 && number.abs() <= (1u64 << 53) as f64;
            self.as_f64().filter(exact).map(|number| number as i64)
        })
    }

    /// Where the value starts in its record, in bytes.
    pub(crate) fn offset(self) -> Option<usize> {
        self.token().map(|token| token.start as usize)
    }

    /// The text that the value's record starts with.
    pub(crate) fn record_text(self) -> &'a str {
        self.text
    }

    /// The JSON path, below the record's root, of the innermost value that holds this offset.
    pub(crate) fn path_to(self, offset: usize) -> String {
        let holds = |node: &Self| {
            node.token().is_some_and(|token| (token.start as usize..token.end as usize).contains(&offset))
        };
        let (mut path, mut node) = (String::new(), self.moved(0));
        loop {
            if let Some((index, item)) = node.items().enumerate().find(|(_, item)| holds(item)) {
                path += &format!("[{index}]");
                node = item;
            } else if let Some((key, value)) = node.entries().find(|(_, value)| holds(value)) {
                path += &path_step(key);
                node = value;
            } else {
                return path;
            }
        }
    }

    /// How many bytes the value takes in its record.
    #[doc(hidden)]
    pub fn size(self) -> usize {
        self.raw().len()
    }

    #[inline]
    fn raw(self) -> &'a str {
        self.token().map_or("", |token| &self.text[token.start as usize..token.end as usize])
    }

    /// A copy of the value. Numbers keep their spelling, and members their order.
    pub fn to_json(self) -> Json {
        let mut text = String::with_capacity(self.size());
        self.write(&mut text);
        Json(text.into())
    }

    pub(crate) fn as_spelt(self) -> Json {
        Json(self.raw().to_owned().into())
    }

    pub(super) fn write(self, out: &mut String) {
        let Some(token) = self.token().filter(|token| token.kind != Kind::Null) else {
            return out.push_str("null");
        };
        if token.verbatim {
            return out.push_str(self.raw());
        }
        let object = match token.kind {
            Kind::String => return super::string::quote(self.as_str().unwrap_or_default(), out),
            kind => kind == Kind::Object,
        };
        out.push(if object { '{' } else { '[' });
        let mut child = self.moved(self.at + 1);
        for index in 0..self.len() {
            if index > 0 {
                out.push(',');
            }
            if object {
                child.write(out);
                out.push(':');
                child.at += 1;
            }
            child.write(out);
            child.at = child.after();
        }
        out.push(if object { '}' } else { ']' });
    }

    /// Whether two values are equal, whatever the order of members and the spelling of strings.
    /// Numbers must be spelt alike.
    #[doc(hidden)]
    pub fn same_as(self, other: Node<'_>) -> bool {
        fn sorted(object: Node<'_>) -> Vec<(&str, Node<'_>)> {
            let mut members: Vec<_> = object.entries().collect();
            members.sort_by_key(|member| member.0);
            members
        }
        let alike = self.kind() == other.kind() && self.len() == other.len();
        alike
            && match self.kind() {
                _ if self.raw() == other.raw() => true,
                Kind::Array => self.items().zip(other.items()).all(|(a, b)| a.same_as(b)),
                Kind::Object => {
                    sorted(self).into_iter().zip(sorted(other)).all(|(a, b)| a.0 == b.0 && a.1.same_as(b.1))
                }
                _ => self.scalar() == other.scalar(),
            }
    }
}

/// Equality for short keys, without a call to `memcmp`.
#[inline(always)]
pub(super) fn same_key(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            4..=8 => (a.first_chunk::<4>(), a.last_chunk::<4>()) == (b.first_chunk(), b.last_chunk()),
            9..=16 => (a.first_chunk::<8>(), a.last_chunk::<8>()) == (b.first_chunk(), b.last_chunk()),
            _ => a.first() == b.first() && a == b,
        }
}

/// A key as a step of a JSON path.
pub(crate) fn path_step(key: &str) -> String {
    match !key.is_empty()
        && key.chars().all(|char| char.is_alphanumeric() || char == '_')
        && !key.starts_with(char::is_numeric)
    {
        true => format!(".{key}"),
        false => format!("[{}]", Json::of(key)),
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_json().fmt(f)
    }
}

/// The value as a message shows it: on one line, and shortened.
impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let json = self.to_json();
        let end = json.as_json_text().floor_char_boundary(80);
        write!(f, "{}{}", &json.as_json_text()[..end], if end < json.as_json_text().len() { "…" } else { "" })
    }
}

impl<'a> bundle::usage::JsonView<'a> for Node<'a> {
    fn for_each_member(self, mut visit: impl FnMut(&str, Self)) {
        self.entries().for_each(|(key, value)| visit(key, value));
    }

    fn elements(self) -> Vec<Self> {
        self.items().collect()
    }

    fn as_count(self) -> Option<u64> {
        self.as_i64()?.try_into().ok()
    }

    fn as_text(self) -> Option<std::borrow::Cow<'a, str>> {
        self.scalar().or(self.as_bool().map(|it| if it { "true" } else { "false" })).map(Into::into)
    }
}
