//! Reads the tool calls in the JavaScript that Codex's `exec` tool is given, without running it.

mod tokens;

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Map, Value};

use tokens::{Kind, Token};

/// How deeply a literal may nest.
const DEEPEST: usize = 64;

/// Names that lead to the global object, to making code from text, or to changing how arguments are serialized.
const REFLECTIVE: [&str; 13] = [
    "Function",
    "Proxy",
    "Reflect",
    "ShadowRealm",
    "constructor",
    "eval",
    "global",
    "globalThis",
    "import",
    "prepareStackTrace",
    "prototype",
    "this",
    "toJSON",
];

fn is_reflective(name: &str) -> bool {
    REFLECTIVE.contains(&name) || name.starts_with("__")
}

/// The calls in a script, such as `await tools.exec_command({cmd: "ls"})`.
///
/// They are the calls that are written: one in a loop may run many times, and one in a branch never.
///
/// ```
/// use bundle::harness::Script;
///
/// let script = Script::of("exec", r#"const r = await tools.exec_command({cmd: 'ls'}); text(r.output);"#).unwrap();
/// assert_eq!(script.calls[0].function_name, "exec_command");
/// assert_eq!(script.calls[0].arguments, Some(serde_json::json!({"cmd": "ls"})));
/// assert!(script.is_complete);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Script {
    /// The calls, in the order in which they are written.
    pub calls: Vec<InnerCall>,
    /// Whether it can make no other calls. That is not known of a script that uses `tools` in another way, picks a
    /// member by a computed name, or uses `eval`, `globalThis`, prototypes or the like.
    pub is_complete: bool,
}

/// One call in a [`Script`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct InnerCall {
    /// The tool.
    pub function_name: String,
    /// An object, or the text that a tool such as `apply_patch` takes. `None` if the script computes them.
    pub arguments: Option<Value>,
}

impl Script {
    /// The name of the tool that runs a script.
    pub const TOOL: &str = "exec";

    /// Reads a tool call's input, which is the script itself and not a JSON string.
    ///
    /// It is `None` for another tool, and for an `exec` that takes a JSON object.
    pub fn of(function_name: &str, input: &str) -> Option<Self> {
        let is_object = || input.trim_start().starts_with('{') && serde_json::from_str::<Value>(input).is_ok();
        if function_name != Self::TOOL || is_object() {
            return None;
        }
        let (tokens, is_whole) = tokens::read(input);
        let mut reader = Reader { tokens: &tokens, constants: HashMap::new(), allowance: 8 * input.len() };
        reader.find_constants();
        Some(reader.script(is_whole))
    }
}

struct Reader<'a> {
    tokens: &'a [Token<'a>],
    /// The names that are declared once, at the top, as a literal, and used only as arguments. With each its size.
    constants: HashMap<&'a str, (Value, usize)>,
    /// How many more bytes of constants may be copied into calls.
    allowance: usize,
}

/// What reading a literal came across.
#[derive(Default)]
struct Uses<'a> {
    /// Each name that stands for a value or a key. One that is no constant is read as null.
    names: Vec<&'a str>,
    has_unknown: bool,
}

impl<'a> Reader<'a> {
    fn kind(&self, at: usize) -> Option<&'a Kind<'a>> {
        self.tokens.get(at).map(|token| &token.kind)
    }

    fn is(&self, at: usize, mark: u8) -> bool {
        self.kind(at) == Some(&Kind::Mark(mark))
    }

    /// The tool's name and the place of its arguments, if a call starts here.
    fn call_at(&self, at: usize) -> Option<(&'a str, usize)> {
        if self.kind(at)? != &Kind::Word("tools") {
            return None;
        }
        let (name, open) = match (self.kind(at + 1)?, self.kind(at + 2)?) {
            (Kind::Mark(b'.'), Kind::Property(name)) => (*name, at + 3),
            (Kind::Mark(b'['), Kind::Text(name)) if self.is(at + 3, b']') => (name.as_str(), at + 4),
            _ => return None,
        };
        // `valueOf` is inherited, and gives the object itself.
        (self.is(open, b'(') && name != "valueOf" && !is_reflective(name)).then_some((name, open + 1))
    }

    /// A name that occurs nowhere but in its declaration and in arguments can be neither shadowed nor changed.
    fn find_constants(&mut self) {
        let (mut declared, mut unexplained) = (HashMap::new(), HashMap::<_, isize>::new());
        for (at, token) in self.tokens.iter().enumerate() {
            let mut uses = Uses::default();
            if let Kind::Word(word) = token.kind {
                *unexplained.entry(word).or_default() += 1;
            }
            if let Some((_, start)) = self.call_at(at)
                && self.arguments(start, &mut uses).is_some()
            {
                uses.names.into_iter().for_each(|name| *unexplained.entry(name).or_default() -= 1);
            } else if let (Kind::Word("const" | "let"), 0, Some(Kind::Word(name))) =
                (&token.kind, token.depth, self.kind(at + 1))
                && self.is(at + 2, b'=')
                && let Some((value, end)) = self.literal(at + 3, DEEPEST, &mut Uses::default(), false)
                && self.ends_statement(end)
            {
                declared.insert(*name, (value, self.tokens[at..end].iter().map(|token| token.source.len()).sum()));
            }
        }
        declared.retain(|name, _| unexplained.get(name) == Some(&1));
        self.constants = declared;
    }

    fn ends_statement(&self, at: usize) -> bool {
        self.tokens.get(at).is_none_or(|next| match next.kind {
            Kind::Word(word) => next.starts_line && !matches!(word, "in" | "instanceof"),
            _ => next.kind == Kind::Mark(b';'),
        })
    }

    fn script(mut self, is_whole: bool) -> Script {
        let mut script = Script { calls: Vec::new(), is_complete: is_whole };
        // For each open `[`, whether it could be the key of an object or of a pattern.
        let mut lists = Vec::new();
        let mut at = 0;
        while let Some(kind) = self.kind(at) {
            if let Some((name, start)) = self.call_at(at) {
                let mut uses = Uses::default();
                let read = self.arguments(start, &mut uses);
                at = read.as_ref().map_or(start, |(_, end)| *end);
                let arguments = read.map(|(value, _)| value).filter(|_| !uses.has_unknown);
                script.calls.push(InnerCall { function_name: name.to_owned(), arguments });
                continue;
            }
            let before = at.checked_sub(1).and_then(|at| self.kind(at));
            script.is_complete &= match kind {
                Kind::Word("tools" | "with") => false,
                Kind::Word("Object") => {
                    matches!(self.kind(at + 2), Some(Kind::Property("keys" | "values" | "entries" | "fromEntries")))
                }
                // So that `String.raw` is the standard one.
                Kind::Word("String") => self.is(at + 1, b'(') || self.raw_at(at).is_some(),
                Kind::Word(name) | Kind::Property(name) => !is_reflective(name),
                Kind::Text(key) if self.is(at + 1, b':') || self.is(at + 1, b']') => !is_reflective(key),
                Kind::Mark(b'[') => {
                    lists.push(matches!(before, Some(Kind::Mark(b'{' | b','))));
                    !self.picks_member(at) || self.is_fixed_key(at + 1)
                }
                Kind::Mark(b']') => !(lists.pop() == Some(true) && self.is(at + 1, b':')),
                _ => true,
            };
            at += 1;
        }
        script
    }

    /// Whether a `[` follows a value, and does not open a list or a pattern.
    fn picks_member(&self, at: usize) -> bool {
        let back = |steps| at.checked_sub(steps).and_then(|at| self.kind(at));
        match back(1) {
            Some(Kind::Word("const" | "let" | "var")) | None => false,
            // `of` is a keyword only after the names that a loop declares.
            Some(Kind::Word("of")) => {
                !matches!(
                    (back(3), back(2)),
                    (Some(Kind::Word("const" | "let" | "var")), Some(Kind::Word(_))) | (_, Some(Kind::Mark(b']')))
                ) || self.tokens[at - 1].starts_line
            }
            Some(before) => before.may_end_value() || *before == Kind::Mark(b'.'),
        }
    }

    fn is_fixed_key(&self, at: usize) -> bool {
        matches!(self.kind(at), Some(Kind::Number(_) | Kind::Text(_))) && self.is(at + 1, b']')
    }

    /// A call's one argument, and the place after the call.
    fn arguments(&mut self, at: usize, uses: &mut Uses<'a>) -> Option<(Value, usize)> {
        let (value, mut end) =
            if self.is(at, b')') { (Value::Null, at) } else { self.literal(at, DEEPEST, uses, true)? };
        end += usize::from(self.is(end, b','));
        self.is(end, b')').then_some((value, end + 1))
    }

    /// The text of a `String.raw` template that starts here.
    fn raw_at(&self, at: usize) -> Option<&'a str> {
        let is_raw = self.kind(at) == Some(&Kind::Word("String")) && self.kind(at + 2) == Some(&Kind::Property("raw"));
        self.tokens.get(at + 3).filter(|_| is_raw)?.source.strip_prefix('`')?.strip_suffix('`')
    }

    /// A value that is written out, and the place after it. Strings may be joined with `+`.
    fn literal(&mut self, at: usize, depth: usize, uses: &mut Uses<'a>, has_names: bool) -> Option<(Value, usize)> {
        let (mut value, mut end) = self.operand(at, depth.checked_sub(1)?, uses, has_names)?;
        while self.is(end, b'+') {
            let more;
            (more, end) = self.operand(end + 1, depth - 1, uses, has_names)?;
            match (&mut value, more) {
                (Value::String(text), Value::String(more)) => text.push_str(&more),
                _ if has_names => uses.has_unknown = true,
                _ => return None,
            }
        }
        Some((value, end))
    }

    fn operand(&mut self, at: usize, depth: usize, uses: &mut Uses<'a>, has_names: bool) -> Option<(Value, usize)> {
        if let Some(raw) = self.raw_at(at) {
            return Some((tokens::with_plain_line_ends(raw).into(), at + 4));
        }
        let number =
            |sign: &str, digits: &str| serde_json::from_str(&format!("{sign}{}", digits.replace('_', ""))).ok();
        let mut end = at + 1;
        let value = match self.kind(at)? {
            Kind::Text(text) => text.as_str().into(),
            Kind::Number(digits) => Value::Number(number("", digits)?),
            Kind::Mark(b'-') => {
                let Kind::Number(digits) = self.kind(end)? else { return None };
                end += 1;
                Value::Number(number("-", digits)?)
            }
            Kind::Word("true") => true.into(),
            Kind::Word("false") => false.into(),
            Kind::Word("null") => Value::Null,
            Kind::Word(name) if has_names => self.constant(name, uses),
            Kind::Mark(open @ (b'[' | b'{')) => {
                let (close, mut items, mut members) = (if *open == b'[' { b']' } else { b'}' }, Vec::new(), Map::new());
                while !self.is(end, close) {
                    if *open == b'[' {
                        let item;
                        (item, end) = self.literal(end, depth, uses, has_names)?;
                        items.push(item);
                    } else {
                        end = self.member(end, depth, uses, has_names, &mut members)?;
                    }
                    if !self.is(end, close) {
                        end = self.is(end, b',').then_some(end + 1)?;
                    }
                }
                end += 1;
                if *open == b'[' { items.into() } else { members.into() }
            }
            _ => return None,
        };
        Some((value, end))
    }

    fn member(
        &mut self,
        at: usize,
        depth: usize,
        uses: &mut Uses<'a>,
        has_names: bool,
        members: &mut Map<String, Value>,
    ) -> Option<usize> {
        let (key, (value, end)) = match (self.kind(at)?, self.is(at + 1, b':')) {
            (Kind::Word(key), true) => {
                uses.names.push(key);
                (*key, self.literal(at + 2, depth, uses, has_names)?)
            }
            (Kind::Text(key), true) => (key.as_str(), self.literal(at + 2, depth, uses, has_names)?),
            (Kind::Word(key), false) if has_names => (*key, (self.constant(key, uses), at + 1)),
            _ => return None,
        };
        members.insert(key.to_owned(), value);
        (key != "__proto__").then_some(end)
    }

    fn constant(&mut self, name: &'a str, uses: &mut Uses<'a>) -> Value {
        uses.names.push(name);
        match self.constants.get(name).filter(|(_, bytes)| *bytes <= self.allowance) {
            Some((value, bytes)) => {
                self.allowance -= bytes;
                value.clone()
            }
            None => {
                uses.has_unknown = true;
                Value::Null
            }
        }
    }
}
