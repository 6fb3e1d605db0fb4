//! Cuts JavaScript into tokens, as far as is needed to tell code from comments and literals.

/// One token. White space and comments make none.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind<'a> {
    /// An identifier or a keyword.
    Word(&'a str),
    /// The name after `.` or `?.`.
    Property(&'a str),
    Number(&'a str),
    /// A string, or a template without substitutions, with its escapes undone.
    Text(String),
    /// A regular expression, or the end of a template with substitutions.
    Opaque,
    /// Any other character. `$` stands for a template up to a substitution, and `~` for `...` too.
    Mark(u8),
}

#[derive(Debug)]
pub(super) struct Token<'a> {
    pub(super) kind: Kind<'a>,
    /// The token as it is written.
    pub(super) source: &'a str,
    pub(super) starts_line: bool,
    /// How many brackets are open before it.
    pub(super) depth: usize,
}

/// The keywords after which an expression begins.
const OPERATORS: [&str; 15] = [
    "await",
    "case",
    "default",
    "delete",
    "do",
    "else",
    "extends",
    "in",
    "instanceof",
    "new",
    "return",
    "throw",
    "typeof",
    "void",
    "yield",
];
const LINE_ENDS: [char; 4] = ['\n', '\r', '\u{2028}', '\u{2029}'];
const MOST_TOKENS: usize = 200_000;

impl Kind<'_> {
    /// Whether an expression may end with it, so that a `[` after it picks a member.
    pub(super) fn may_end_value(&self) -> bool {
        match self {
            Self::Word(word) => !OPERATORS.contains(word),
            Self::Mark(mark) => b")]}".contains(mark),
            _ => true,
        }
    }
}

#[derive(PartialEq)]
enum Bracket {
    /// The parentheses of an `if`, a `for` or a `while`, after which a statement begins.
    Condition,
    Substitution,
    Other,
}

struct Lexer<'a> {
    rest: &'a str,
    tokens: Vec<Token<'a>>,
    open: Vec<Bracket>,
    closed: Option<Bracket>,
}

/// The tokens, and whether they are all. Reading stops at whatever an engine might read in another way.
pub(super) fn read(source: &str) -> (Vec<Token<'_>>, bool) {
    let mut lexer = Lexer { rest: source, tokens: Vec::new(), open: Vec::new(), closed: None };
    let is_whole = lexer.run().is_some();
    (lexer.tokens, is_whole)
}

impl<'a> Lexer<'a> {
    fn run(&mut self) -> Option<()> {
        loop {
            let starts_line = self.skip_space()?;
            let (start, depth) = (self.rest, self.open.len());
            let Some(first) = start.bytes().next() else { return self.open.is_empty().then_some(()) };
            let kind = self.token(first, starts_line).filter(|_| self.tokens.len() < MOST_TOKENS)?;
            self.tokens.push(Token { kind, source: &start[..start.len() - self.rest.len()], starts_line, depth });
        }
    }

    /// Returns whether it passed the end of a line.
    fn skip_space(&mut self) -> Option<bool> {
        let start = self.rest;
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if self.rest.starts_with("//") {
                self.rest = self.rest.trim_start_matches(|c| !LINE_ENDS.contains(&c));
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                self.rest = comment.split_once("*/")?.1;
            } else {
                return Some(start[..start.len() - self.rest.len()].contains(LINE_ENDS));
            }
        }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, test: impl Fn(u8) -> bool) -> &'a str {
        self.take(self.rest.bytes().take_while(|&byte| test(byte)).count())
    }

    fn back(&self, steps: usize) -> Option<&Kind<'a>> {
        Some(&self.tokens.get(self.tokens.len().checked_sub(steps)?)?.kind)
    }

    fn token(&mut self, first: u8, starts_line: bool) -> Option<Kind<'a>> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$".contains(&byte);
        if first.is_ascii_digit() {
            let start = self.rest;
            let is_integer = self.take_while(in_word).bytes().all(|byte| byte.is_ascii_digit() || byte == b'_');
            if is_integer && self.rest.starts_with('.') {
                self.take(1);
                self.take_while(in_word);
            }
            return Some(Kind::Number(&start[..start.len() - self.rest.len()]));
        } else if in_word(first) {
            let is_property = self.back(1) == Some(&Kind::Mark(b'.'));
            let word = self.take_while(in_word);
            return Some(if is_property { Kind::Property(word) } else { Kind::Word(word) });
        } else if self.rest.starts_with("...") {
            self.take(3);
            return Some(Kind::Mark(b'~'));
        } else if !first.is_ascii_graphic() || b"\\#".contains(&first) || self.rest.starts_with("<!--") {
            return None;
        }
        self.take(1);
        match first {
            b'"' | b'\'' | b'`' => return self.quoted(first.into(), true),
            b'/' if self.starts_pattern(starts_line)? => return self.pattern(),
            b'(' => {
                let is_condition = matches!(
                    (self.back(2), self.back(1)),
                    (_, Some(Kind::Word("if" | "for" | "while")))
                        | (Some(Kind::Word("for")), Some(Kind::Word("await")))
                );
                self.open.push(if is_condition { Bracket::Condition } else { Bracket::Other });
            }
            b'[' | b'{' => self.open.push(Bracket::Other),
            b')' | b']' | b'}' => {
                self.closed = Some(self.open.pop()?);
                if self.closed == Some(Bracket::Substitution) {
                    return self.quoted('`', false);
                }
            }
            _ => {}
        }
        Some(Kind::Mark(first))
    }

    /// Whether a `/` opens a regular expression. `None` where only a parser could say.
    fn starts_pattern(&self, starts_line: bool) -> Option<bool> {
        match self.back(1) {
            Some(Kind::Mark(b'}') | Kind::Word("of")) => None,
            Some(sign @ Kind::Mark(b'+' | b'-')) if self.back(2) == Some(sign) => None,
            Some(Kind::Mark(b')')) if self.closed == Some(Bracket::Condition) => Some(true),
            Some(last) if last.may_end_value() => (!starts_line).then_some(false),
            _ => Some(true),
        }
    }

    fn pattern(&mut self) -> Option<Kind<'a>> {
        let (mut chars, mut in_class) = (self.rest.chars(), false);
        loop {
            match chars.next().filter(|c| !LINE_ENDS.contains(c))? {
                '\\' => drop(chars.next()?),
                '[' => in_class = true,
                ']' => in_class = false,
                '/' if !in_class => break,
                _ => {}
            }
        }
        self.rest = chars.as_str().trim_start_matches(|c: char| c.is_ascii_alphabetic());
        Some(Kind::Opaque)
    }

    /// Reads up to the closing quote, or in a template up to the next substitution.
    fn quoted(&mut self, quote: char, is_start: bool) -> Option<Kind<'a>> {
        let mut chars = self.rest.char_indices();
        loop {
            match chars.next()? {
                (_, '\\') => drop(chars.next()?),
                (at, '$') if quote == '`' && self.rest[at + 1..].starts_with('{') => {
                    self.take(at + 2);
                    self.open.push(Bracket::Substitution);
                    return Some(Kind::Mark(b'$'));
                }
                (at, end) if end == quote => {
                    let written = &self.take(at + 1)[..at];
                    return Some(unescape(written).filter(|_| is_start).map_or(Kind::Opaque, Kind::Text));
                }
                _ => {}
            }
        }
    }
}

/// A template's line ends are all `\n`, however they are written.
pub(super) fn with_plain_line_ends(written: &str) -> String {
    written.replace("\r\n", "\n").replace('\r', "\n")
}

fn unescape(written: &str) -> Option<String> {
    let written = with_plain_line_ends(written);
    let (mut units, mut rest) = (Vec::with_capacity(written.len()), written.as_str());
    while let Some((plain, escape)) = rest.split_once('\\') {
        units.extend(plain.encode_utf16());
        let letter = escape.chars().next()?;
        rest = &escape[letter.len_utf8()..];
        let code = match letter {
            'x' | 'u' => {
                let digits;
                (digits, rest) = match rest.strip_prefix('{') {
                    Some(braced) => braced.split_once('}')?,
                    None => rest.split_at_checked(if letter == 'x' { 2 } else { 4 })?,
                };
                u32::from_str_radix(digits, 16).ok()?
            }
            '0' if !rest.starts_with(|c: char| c.is_ascii_digit()) => 0,
            '0'..='9' => return None,
            'b' => 8,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            _ if LINE_ENDS.contains(&letter) => continue,
            _ => letter.into(),
        };
        match u16::try_from(code) {
            Ok(unit) => units.push(unit),
            Err(_) => units.extend_from_slice(char::from_u32(code)?.encode_utf16(&mut [0; 2])),
        }
    }
    units.extend(rest.encode_utf16());
    String::from_utf16(&units).ok()
}
