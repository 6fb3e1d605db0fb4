//! A resumable parser from text to a flat list of tokens.

use std::sync::atomic::AtomicU32;

use super::Kind;
use super::string::{Unicode, next_special, unicode_escape};

/// Why text is not JSON.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause} at byte {offset}")]
pub struct SyntaxError {
    pub(crate) offset: usize,
    pub(crate) cause: &'static str,
}

/// One value or key. Offsets count from the start of the record.
#[derive(Debug, Clone, Copy)]
pub(super) struct Token {
    pub(super) kind: Kind,
    /// The text is in `Tape::unescaped`.
    pub(super) escaped: bool,
    /// The spelling in the record is compact and canonical, so it can be copied as it is.
    pub(super) verbatim: bool,
    pub(super) start: u32,
    pub(super) end: u32,
    /// For a string, the start of its text. For a container, the number of its items.
    pub(super) first: u32,
    /// For a string, the end of its text. For a container, the token after its last descendant.
    pub(super) last: u32,
}

#[derive(Debug, Default)]
pub(super) struct Tape {
    pub(super) tokens: Vec<Token>,
    pub(super) unescaped: String,
    /// The offset of a value whose key was found twice, or 0. Lookups note it, as only they can do so for free.
    pub(super) repeated_key: AtomicU32,
}

pub(crate) enum Progress {
    /// A whole value, of this many bytes.
    Done(usize),
    /// The text ends in mid-value. Call again with more of it.
    More,
    /// The root object has a wrapper key, whose array opens just before this offset.
    Wrapper(&'static str, usize),
    TooDeep(usize),
    /// The value holds more values than [`Bounds::values`].
    TooDense,
    Broken(SyntaxError),
}

/// What a value may hold. Its length does not bound its memory, since two bytes of text can be a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) depth: usize,
    /// Keys count too, and an object as [`OBJECT_WEIGHT`].
    pub(crate) values: usize,
}

impl Bounds {
    pub(crate) const DEFAULT: Self = Self { depth: 128, values: 8 << 20 };
}

/// A reader may make a step or a call of each object, which takes far more than a token.
const OBJECT_WEIGHT: usize = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Value,
    ValueOrClose,
    KeyOrClose,
    Colon,
    CommaOrClose,
}

#[derive(Debug, Default)]
pub(crate) struct Parser {
    pub(super) tape: Tape,
    /// Each repair made so far, with its offset.
    pub(crate) repairs: Vec<(usize, &'static str)>,
    /// The line breaks passed so far.
    pub(crate) lines: u64,
    /// The open containers: each one's token, and `respelt` as it was at the opening.
    open: Vec<(u32, u32)>,
    /// How many places so far are not spelt canonically.
    respelt: u32,
    objects: usize,
    at: usize,
    expect: Expect,
}

const fn broken(offset: usize, cause: &'static str) -> Progress {
    Progress::Broken(SyntaxError { offset, cause })
}

impl Parser {
    pub(crate) fn reset(&mut self) {
        self.tape.tokens.clear();
        self.tape.unescaped.clear();
        self.repairs.clear();
        *self.tape.repeated_key.get_mut() = 0;
        self.open.clear();
        self.objects = 0;
        (self.respelt, self.lines, self.at, self.expect) = (0, 0, 0, Expect::Value);
    }

    /// After a reset: parses the rest of an object, from just after one of its values.
    pub(crate) fn resume_object(&mut self) {
        self.open.push((0, u32::MAX));
        self.push(Kind::Object, 0, 0);
        self.expect = Expect::CommaOrClose;
    }

    /// After [`Progress::Wrapper`]: makes an object of the members before the wrapper key.
    pub(crate) fn close_before_key(&mut self) {
        let end = self.tape.tokens.pop().map_or(0, |key| key.start);
        let next = self.tape.tokens.len() as u32;
        let root = &mut self.tape.tokens[0];
        (root.end, root.last, root.verbatim) = (end, next, false);
    }

    /// The offset of a value that was looked up and whose key is given twice, once.
    pub(crate) fn take_repeated_key(&mut self) -> Option<usize> {
        Some(std::mem::take(self.tape.repeated_key.get_mut()) as usize).filter(|offset| *offset > 0)
    }

    /// The bytes that the buffers take.
    pub(crate) fn capacity(&self) -> usize {
        self.tape.tokens.capacity() * size_of::<Token>() + self.tape.unescaped.capacity()
    }

    /// Whether the last value was an array.
    pub(crate) fn is_array(&self) -> bool {
        self.tape.tokens.first().is_some_and(|root| root.kind == Kind::Array)
    }

    /// How much of `text` the next call will parse again.
    pub(crate) fn pending(&self, text: &str) -> usize {
        text.len() - self.at
    }

    /// Goes on parsing the value that `text` starts with. `text` must be shorter than 4 GiB, and
    /// extend the text of earlier calls; `whole` says that no more will come.
    pub(crate) fn advance(&mut self, text: &str, whole: bool, bounds: Bounds, wrappers: &[&'static str]) -> Progress {
        let bytes = text.as_bytes();
        let mut at = self.at;
        let mut expect = self.expect;
        loop {
            let Some(&byte) = bytes.get(at) else {
                (self.at, self.expect) = (at, expect);
                return Progress::More;
            };
            let wants_value = matches!(expect, Expect::Value | Expect::ValueOrClose);
            let step = match byte {
                b' ' | b'\n' | b'\r' | b'\t' => {
                    self.respelt += 1;
                    self.lines += u64::from(byte == b'\n');
                    at += 1;
                    while bytes.get(at) == Some(&b' ') {
                        at += 1;
                    }
                    continue;
                }
                b'"' if expect == Expect::KeyOrClose => match self.string(text, at) {
                    Ok(end) if bytes.get(end) == Some(&b':') => {
                        (at, expect) = (end + 1, Expect::Value);
                        continue;
                    }
                    Ok(end) => {
                        (at, expect) = (end, Expect::Colon);
                        continue;
                    }
                    stop => stop,
                },
                b'"' if wants_value => self.string(text, at),
                b':' if expect == Expect::Colon => {
                    (at, expect) = (at + 1, Expect::Value);
                    continue;
                }
                b',' if expect == Expect::CommaOrClose => {
                    (at, expect) = (at + 1, self.after_comma());
                    continue;
                }
                b'{' | b'[' if wants_value => {
                    if self.open.len() >= bounds.depth {
                        return Progress::TooDeep(at);
                    }
                    if byte == b'['
                        && let Some(key) = self.wrapper(text, wrappers)
                    {
                        return Progress::Wrapper(key, at + 1);
                    }
                    self.objects += usize::from(byte == b'{');
                    self.open.push((self.tape.tokens.len() as u32, self.respelt));
                    self.push(if byte == b'{' { Kind::Object } else { Kind::Array }, at, at);
                    (at, expect) = (at + 1, self.after_comma());
                    continue;
                }
                b'}' | b']' if !matches!(expect, Expect::Value | Expect::Colon) => self.close(byte, at, expect),
                b'0'..=b'9' | b'-' if wants_value => self.number(bytes, at, whole),
                _ if wants_value => self.word(bytes, at),
                _ => Err(broken(
                    at,
                    match expect {
                        Expect::KeyOrClose => "expected a key in double quotes",
                        Expect::Colon => "expected `:`",
                        _ => "expected `,` or a closing bracket",
                    },
                )),
            };
            match step {
                Ok(end) => at = end,
                Err(stop) => {
                    (self.at, self.expect) = (at, expect);
                    return stop;
                }
            }
            let Some(&(container, _)) = self.open.last() else { return Progress::Done(at) };
            if self.tape.tokens.len() + self.objects * (OBJECT_WEIGHT - 1) > bounds.values {
                return Progress::TooDense;
            }
            self.tape.tokens[container as usize].first += 1;
            (at, expect) = match bytes.get(at) {
                Some(b',') => (at + 1, self.after_comma()),
                _ => (at, Expect::CommaOrClose),
            };
        }
    }

    #[inline]
    fn after_comma(&self) -> Expect {
        match self.open.last() {
            Some(&(token, _)) if self.tape.tokens[token as usize].kind == Kind::Object => Expect::KeyOrClose,
            _ => Expect::ValueOrClose,
        }
    }

    fn wrapper(&self, text: &str, wrappers: &[&'static str]) -> Option<&'static str> {
        if self.open.len() != 1 || self.tape.tokens[0].kind != Kind::Object {
            return None;
        }
        let key = self.tape.tokens.last()?;
        let key = &text[key.start as usize + 1..key.end as usize - 1];
        wrappers.iter().copied().find(|wrapper| *wrapper == key)
    }

    #[inline]
    fn push(&mut self, kind: Kind, start: usize, end: usize) {
        let (start, end) = (start as u32, end as u32);
        self.tape.tokens.push(Token { kind, escaped: false, verbatim: true, start, end, first: 0, last: 0 });
    }

    fn repair(&mut self, at: usize, what: &'static str) {
        self.respelt += 1;
        // One report of each kind is enough for a record, and keeps the list short.
        if self.repairs.iter().all(|known| known.1 != what) {
            self.repairs.push((at, what));
        }
    }

    fn close(&mut self, byte: u8, at: usize, expect: Expect) -> Result<usize, Progress> {
        let Some((index, respelt)) = self.open.pop() else { return Err(broken(at, "expected a value")) };
        let Token { kind, first, .. } = self.tape.tokens[index as usize];
        if (kind == Kind::Object) != (byte == b'}') {
            return Err(broken(at, "this bracket does not match the open one"));
        }
        if expect != Expect::CommaOrClose && first > 0 {
            self.repair(at, "ignored a comma before a closing bracket");
        }
        let next = self.tape.tokens.len() as u32;
        let token = &mut self.tape.tokens[index as usize];
        (token.end, token.last, token.verbatim) = (at as u32 + 1, next, respelt == self.respelt);
        Ok(at + 1)
    }

    #[inline(always)]
    fn string(&mut self, text: &str, start: usize) -> Result<usize, Progress> {
        let special = next_special(text.as_bytes(), start + 1);
        if text.as_bytes().get(special) == Some(&b'"') {
            self.push(Kind::String, start, special + 1);
            return Ok(special + 1);
        }
        self.escaped_string(text, start, special)
    }

    #[inline(never)]
    fn escaped_string(&mut self, text: &str, start: usize, special: usize) -> Result<usize, Progress> {
        let (first, respelt) = (self.tape.unescaped.len(), self.respelt);
        let end = self.unescape(text, start + 1, special).inspect_err(|_| self.tape.unescaped.truncate(first))?;
        self.tape.tokens.push(Token {
            kind: Kind::String,
            escaped: true,
            verbatim: respelt == self.respelt,
            start: start as u32,
            end: end as u32,
            first: first as u32,
            last: self.tape.unescaped.len() as u32,
        });
        Ok(end)
    }

    fn unescape(&mut self, text: &str, mut at: usize, mut special: usize) -> Result<usize, Progress> {
        let bytes = text.as_bytes();
        loop {
            self.tape.unescaped.push_str(&text[at..special]);
            at = special + 2;
            let ascii = match bytes.get(special) {
                None => return Err(Progress::More),
                Some(b'"') => return Ok(special + 1),
                Some(b'\\') => match bytes.get(special + 1) {
                    None => return Err(Progress::More),
                    Some(b'n') => b'\n',
                    Some(b'"') => b'"',
                    Some(b'\\') => b'\\',
                    Some(b't') => b'\t',
                    Some(b'r') => b'\r',
                    Some(b'b') => 0x08,
                    Some(b'f') => 0x0c,
                    Some(b'/') => {
                        self.respelt += 1;
                        b'/'
                    }
                    Some(b'u') => {
                        at = special + self.unicode(bytes, special)?;
                        special = next_special(bytes, at);
                        continue;
                    }
                    Some(_) => return Err(broken(special, "invalid escape in a string")),
                },
                Some(b'\n' | b'\r' | 0) => return Err(broken(special, "a string is not closed")),
                Some(&control) => {
                    self.repair(special, "kept a control character that was not escaped");
                    at = special + 1;
                    control
                }
            };
            self.tape.unescaped.push(char::from(ascii & 0x7f));
            special = next_special(bytes, at);
        }
    }

    fn unicode(&mut self, bytes: &[u8], at: usize) -> Result<usize, Progress> {
        let (char, length) = match unicode_escape(&bytes[at..]) {
            Unicode::Char(char, length) => (char, length),
            Unicode::HalfPair => {
                self.repair(at, "replaced half a surrogate pair with U+FFFD");
                (char::REPLACEMENT_CHARACTER, 6)
            }
            Unicode::Invalid => return Err(broken(at, "invalid \\u escape in a string")),
            Unicode::Cut => return Err(Progress::More),
        };
        // Only control characters with no short escape are spelt this way canonically.
        self.respelt += u32::from(char >= ' ' || matches!(char, '\u{8}' | '\t' | '\n' | '\u{c}' | '\r'));
        self.tape.unescaped.push(char);
        Ok(length)
    }

    fn number(&mut self, bytes: &[u8], start: usize, whole: bool) -> Result<usize, Progress> {
        let digits = |from: usize| {
            let end = from + bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            match (end == bytes.len(), end == from) {
                (true, empty) if empty || !whole => Err(Progress::More),
                (_, true) => Err(broken(from, "invalid number")),
                _ => Ok(end),
            }
        };
        let first = start + usize::from(bytes[start] == b'-');
        if bytes.get(first) == Some(&b'I') {
            return self.word(bytes, start);
        }
        let mut at = digits(first)?;
        if bytes[first] == b'0' && at > first + 1 {
            return Err(broken(first, "a number starts with 0"));
        }
        if bytes.get(at) == Some(&b'.') {
            at = digits(at + 1)?;
        }
        if let Some(b'e' | b'E') = bytes.get(at) {
            at = digits(at + 1 + usize::from(matches!(bytes.get(at + 1), Some(b'+' | b'-'))))?;
        }
        self.push(Kind::Number, start, at);
        Ok(at)
    }

    fn word(&mut self, bytes: &[u8], at: usize) -> Result<usize, Progress> {
        let (word, kind) = match bytes[at] {
            b't' => ("true", Kind::Bool),
            b'f' => ("false", Kind::Bool),
            b'n' => ("null", Kind::Null),
            b'N' => ("NaN", Kind::Null),
            b'I' => ("Infinity", Kind::Null),
            b'-' => ("-Infinity", Kind::Null),
            0 => return Err(broken(at, "NUL bytes")),
            b'`' => return Err(broken(at, "a Markdown fence is not JSON")),
            b'/' | b'#' => return Err(broken(at, "a comment is not JSON")),
            b'\'' => return Err(broken(at, "a string needs double quotes")),
            _ => return Err(broken(at, "expected a value")),
        };
        let rest = &bytes[at..];
        if !rest.starts_with(word.as_bytes()) {
            return Err(if word.as_bytes().starts_with(rest) {
                Progress::More
            } else {
                broken(at, "expected a value")
            });
        }
        if kind == Kind::Null && word != "null" {
            self.repair(at, "read NaN or Infinity as null");
        }
        self.push(kind, at, at + word.len());
        Ok(at + word.len())
    }
}
