//! Splitting a Source into records, one in memory at a time.

mod decode;
mod recover;
mod spare;
mod window;

use std::io::Read;
use std::sync::Arc;

use spare::Spare;
pub(super) use window::Position;
use window::Window;

use super::{Output, ReadError, ReadErrorKind, ReadLimits, Severity};
use crate::json::{Json, Node, Parser, Progress};

/// Where a record lies in its Source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// At the top: the whole document, a line of JSONL, or one of several concatenated documents.
    Root,
    /// In an array at the top.
    Item {
        /// Which of the Source's arrays, from 0.
        array: u64,
        /// The position in it, from 0.
        index: u64,
    },
    /// In the array under a [wrapper key](super::SourceFormat::wrapper_key).
    Wrapped {
        /// The key.
        key: &'static str,
        /// The position in the array, from 0.
        index: u64,
    },
    /// An object of the members beside a wrapper key: one comes before the array, and one after it.
    Envelope {
        /// The key.
        key: &'static str,
    },
}

/// One JSON value of a Source.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The value.
    pub value: Node<'a>,
    /// Where it lies.
    pub place: Place,
    /// The line that it starts on, from 1.
    pub line: u64,
    /// Its text is valid JSON on one line.
    is_plain: bool,
}

impl Record<'_> {
    /// A copy of the record to write back. Unlike [`Node::to_json`], it may keep the spaces and escapes
    /// that the Source has, which is quicker.
    pub fn to_json(&self) -> Json {
        if self.is_plain { self.value.as_spelt() } else { self.value.to_json() }
    }
}

#[derive(Clone, Copy)]
enum Context {
    Top,
    /// `separated` is false from the end of an item to the comma after it.
    Array {
        wrapper: Option<&'static str>,
        index: u64,
        separated: bool,
        opened: Position,
    },
    AfterWrapped(&'static str),
}

/// A Source's records, decompressed, decoded and repaired.
///
/// A root array is not a record: its items are. Broken JSON is reported and stepped over.
pub struct Input<'a> {
    name: Arc<str>,
    window: Window<'a>,
    parser: Parser,
    limits: ReadLimits,
    pub(super) wrappers: Vec<&'static str>,
    context: Context,
    arrays: u64,
    /// The last record, whose tokens are in the parser.
    current: (Position, Place),
    /// The next call gives the last record again.
    pub(super) repeat: bool,
    at_line_start: bool,
    growing: bool,
    pub(super) unfinished: bool,
}

impl<'a> Input<'a> {
    pub(super) fn open(name: Arc<str>, reader: impl Read + 'a, limits: ReadLimits) -> Result<Self, ReadError> {
        let spare = Spare::take();
        let text = decode::Text::open(reader, limits.decompressed_bytes, spare.raw)
            .map_err(|kind| ReadError::new(&name, kind))?;
        let mut input = Self {
            name,
            window: Window::new(text, spare.text),
            parser: spare.parser,
            limits,
            wrappers: Vec::new(),
            context: Context::Top,
            arrays: 0,
            current: (Position::START, Place::Root),
            repeat: false,
            at_line_start: true,
            growing: false,
            unfinished: false,
        };
        input.window.extend(0).map_err(|kind| input.fail(kind))?;
        Ok(input)
    }

    /// Says that this Source is a log that is appended to, so that a half-written last line is a
    /// warning and not an error.
    pub fn expect_growth(&mut self) {
        self.growing = true;
    }

    /// The next record, or `None` at the end.
    pub fn next(&mut self, out: &mut Output<'_>) -> Result<Option<Record<'_>>, ReadError> {
        if let Some(offset) = self.parser.take_repeated_key().filter(|_| !self.repeat && !self.window.pinned) {
            let last = self.parser.root(self.window.at(self.current.0));
            out.report_offset(Severity::Warning, last, offset, "this key is given twice; the last value is used");
        }
        let found = std::mem::take(&mut self.repeat) || self.advance(out).map_err(|kind| self.fail(kind))?;
        if !found {
            return Ok(None);
        }
        let (start, place) = self.current;
        let text = self.window.at(start);
        let value = self.parser.root(text);
        out.enter(start, place, text);
        let end = self.window.position.offset;
        let replaced = self.window.first_replaced(start.offset, end).map(|at| ((at - start.offset) as usize, NOT_TEXT));
        for (offset, repair) in self.parser.repairs.iter().copied().chain(replaced) {
            out.report_offset(Severity::Warning, value, offset, repair);
        }
        let is_plain = self.parser.repairs.is_empty()
            && start.line == self.window.position.line
            && !matches!(place, Place::Envelope { .. });
        Ok(Some(Record { value, place, line: start.line, is_plain }))
    }

    /// For a format that is not JSON: the next line without its ending, or `None` at the end.
    pub fn next_line(&mut self, out: &mut Output<'_>) -> Result<Option<&str>, ReadError> {
        let start = self.window.position;
        let length = self.line_length(out).map_err(|kind| self.fail(kind))?;
        self.window.consume(length);
        out.enter(start, Place::Root, "");
        if self.window.first_replaced(start.offset, self.window.position.offset).is_some() {
            out.report(Severity::Warning, Some(start), NOT_TEXT);
        }
        let line = &self.window.at(start)[..length];
        Ok((length > 0).then(|| line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r'])))
    }

    fn line_length(&mut self, out: &mut Output<'_>) -> Result<usize, ReadErrorKind> {
        out.check()?;
        let mut searched = 0;
        loop {
            let rest = self.window.rest().as_bytes();
            let end = memchr::memchr(b'\n', &rest[searched..]).map(|end| searched + end + 1);
            searched = rest.len();
            self.check_size(end.unwrap_or(searched))?;
            match end {
                Some(end) => return Ok(end),
                None if self.window.extend(0)? => {}
                None => {
                    self.report_cut_stream(out);
                    return Ok(searched);
                }
            }
        }
    }

    /// The start of the text, while detection is going on.
    pub(super) fn opening(&self) -> &str {
        let text = self.window.at(Position::START).trim_start_matches('\u{feff}');
        &text[..text.floor_char_boundary(16 << 10)]
    }

    /// Ends detection. Unless the last record is to be repeated, reading starts over.
    pub(super) fn begin_reading(&mut self) {
        self.window.pinned = false;
        if !self.repeat {
            (self.window.position, self.context, self.arrays, self.unfinished) =
                (Position::START, Context::Top, 0, false);
            self.at_line_start = true;
            self.parser.reset();
        }
    }

    fn fail(&self, kind: ReadErrorKind) -> ReadError {
        let Position { line, offset } = self.window.position;
        ReadError { name: self.name.clone(), line: Some(line), byte_offset: Some(offset), kind }
    }

    fn check_size(&self, bytes: usize) -> Result<(), ReadErrorKind> {
        match bytes > self.limits.record_bytes {
            true => Err(ReadErrorKind::Limit { what: "bytes in one record", limit: self.limits.record_bytes as u64 }),
            false => Ok(()),
        }
    }

    fn report_cut_stream(&mut self, out: &mut Output<'_>) {
        if self.window.text.cut_short {
            out.report(
                Severity::Error,
                Some(self.window.position),
                "the compressed data is truncated: the rest of the file is missing",
            );
            self.window.text.cut_short = self.window.pinned;
        }
    }

    /// Consumes what may stand between records. Returns the next byte, and its indentation if it is
    /// the first on its line.
    fn skip_blanks(&mut self, out: &mut Output<'_>) -> Result<Option<(u8, Option<usize>)>, ReadErrorKind> {
        let mut indent = std::mem::take(&mut self.at_line_start).then_some(0);
        if self.window.rest().starts_with("\n{") {
            self.window.consume(1);
            return Ok(Some((b'{', Some(0))));
        }
        let mut nul_reported = false;
        loop {
            let rest = self.window.rest();
            let blanks = rest.len() - rest.trim_start_matches([' ', '\t', '\r', '\n']).len();
            indent = match rest.as_bytes()[..blanks].iter().rposition(|&byte| byte == b'\n') {
                Some(newline) => Some(blanks - newline - 1),
                None => indent.map(|indent| indent + blanks),
            };
            self.window.consume(blanks);
            let rest = self.window.rest();
            // A byte order mark may open each of several concatenated files; U+001E opens RFC 7464 records.
            let marks = rest.len() - rest.trim_start_matches(['\u{feff}', '\u{1e}', '\u{1a}', '\0']).len();
            if rest[..marks].contains('\0') && !std::mem::replace(&mut nul_reported, true) {
                out.report(
                    Severity::Error,
                    Some(self.window.position),
                    "skipped a run of NUL bytes, where a record may have been lost",
                );
            }
            match rest.as_bytes().first().copied() {
                Some(byte) if marks == 0 => return Ok(Some((byte, indent))),
                Some(_) => self.window.consume(marks),
                None if self.window.gives_up() || !self.window.extend(0)? => return Ok(None),
                None => {}
            }
        }
    }

    fn advance(&mut self, out: &mut Output<'_>) -> Result<bool, ReadErrorKind> {
        loop {
            out.check()?;
            if self.window.gives_up() {
                return Ok(false);
            }
            let Some((byte, indent)) = self.skip_blanks(out)? else {
                if let Context::Array { opened, .. } = self.context {
                    out.report(Severity::Error, Some(opened), "the file is truncated: this array is never closed");
                } else if let Context::AfterWrapped(_) = self.context {
                    out.report(
                        Severity::Error,
                        Some(self.window.position),
                        "the file is truncated: the root object is never closed",
                    );
                }
                self.context = Context::Top;
                self.report_cut_stream(out);
                return Ok(false);
            };
            let here = self.window.position;
            match (&mut self.context, byte) {
                (Context::Top, b'[') => self.open_array(None, 1),
                (Context::Top, b',') => {
                    out.report(Severity::Info, Some(here), "ignored a comma between records");
                    self.window.consume(1);
                }
                (Context::Array { separated, .. }, b',') => {
                    if std::mem::replace(separated, true) {
                        out.report(Severity::Warning, Some(here), "ignored a comma with no item before it");
                    }
                    self.window.consume(1);
                }
                (&mut Context::Array { wrapper, index, separated, .. }, b']') => {
                    if separated && index > 0 {
                        out.report(Severity::Warning, Some(here), "ignored a comma before a closing bracket");
                    }
                    self.context = wrapper.map_or(Context::Top, Context::AfterWrapped);
                    self.window.consume(1);
                }
                // JSONL of arrays: the last item was on the opening line, and a new line opens another.
                (&mut Context::Array { opened, index: 1.., separated, .. }, b'[')
                    if indent == Some(0)
                        && opened.line == self.current.0.line
                        && !(separated && self.parser.is_array()) =>
                {
                    out.report(Severity::Error, Some(opened), "this array is never closed: its line is cut short");
                    self.context = Context::Top;
                }
                _ => {
                    if self.parse(indent, out)? {
                        return Ok(true);
                    }
                }
            }
        }
    }

    fn open_array(&mut self, wrapper: Option<&'static str>, length: usize) {
        self.window.consume(length);
        self.context = Context::Array { wrapper, index: 0, separated: true, opened: self.window.position };
        self.arrays += 1;
    }

    /// Parses the record that starts here, or steps over it and returns false.
    fn parse(&mut self, indent: Option<usize>, out: &mut Output<'_>) -> Result<bool, ReadErrorKind> {
        let start = self.window.position;
        self.parser.reset();
        let place = match &mut self.context {
            Context::Top => Place::Root,
            Context::Array { wrapper, index: next, separated, .. } => {
                if !std::mem::replace(separated, false) {
                    out.report(Severity::Warning, Some(start), "a comma is missing before this item");
                }
                let index = std::mem::replace(next, *next + 1);
                wrapper.map_or(Place::Item { array: self.arrays - 1, index }, |key| Place::Wrapped { key, index })
            }
            &mut Context::AfterWrapped(key) => {
                self.parser.resume_object();
                self.context = Context::Top;
                Place::Envelope { key }
            }
        };
        self.current = (start, place);
        let wrappers = if place == Place::Root { &self.wrappers[..] } else { &[] };
        let error = loop {
            let rest = self.window.rest();
            match self.parser.advance(rest, self.window.ended, self.limits.depth, wrappers) {
                Progress::Done(length) => {
                    self.check_size(length)?;
                    self.window.position =
                        Position { line: start.line + self.parser.lines, offset: start.offset + length as u64 };
                    return Ok(true);
                }
                Progress::Wrapper(key, length) => {
                    self.parser.close_before_key();
                    self.current.1 = Place::Envelope { key };
                    self.open_array(Some(key), length);
                    return Ok(true);
                }
                Progress::More => {
                    self.check_size(rest.len())?;
                    let wanted = self.parser.pending(rest).min(self.limits.record_bytes - rest.len() + 1);
                    if !self.window.extend(wanted)? {
                        break None;
                    }
                }
                Progress::TooDeep(offset) => {
                    self.window.consume(offset);
                    return Err(ReadErrorKind::Limit { what: "levels of nesting", limit: self.limits.depth as u64 });
                }
                Progress::Broken(error) => break Some(error),
            }
        };
        let stop = error.as_ref().map_or(self.window.rest().len(), |error| error.offset);
        let fault = start.after(&self.window.rest().as_bytes()[..stop]);
        let resumed = self.step_over(indent)?;
        let end = self.window.position;
        let cause = error.as_ref().map_or("the record is cut short", |error| error.cause);
        if error.is_none() && !resumed {
            self.unfinished = true;
            match self.growing && start.line == end.line {
                true => out.report(
                    Severity::Warning,
                    Some(start),
                    "the last line is half written; it will be read once it is complete",
                ),
                false => out.report(
                    Severity::Error,
                    Some(start),
                    format_args!("the file is truncated: it ends at line {} in the middle of this record", end.line),
                ),
            }
            return Ok(false);
        }
        // A line that is cut short fails only somewhere in the next one, which is not to blame.
        let fault = if resumed && fault.offset >= end.offset { start } else { fault };
        let skipped = match end.line > start.line + 1 {
            true => format!("lines {} to {}", start.line, end.line - u64::from(resumed)),
            false => "the record".to_owned(),
        };
        out.report(Severity::Error, Some(fault), format_args!("broken JSON: {cause}; skipped {skipped}"));
        Ok(false)
    }

    /// Consumes a broken record, and says whether anything follows it.
    fn step_over(&mut self, indent: Option<usize>) -> Result<bool, ReadErrorKind> {
        let in_array = matches!(self.context, Context::Array { .. });
        if in_array && indent.is_none() {
            if self.window.skip_item()? {
                return Ok(true);
            }
            self.context = Context::Top;
        }
        let next = self.window.skip_to_record(indent.unwrap_or(0), in_array && indent.is_some())?;
        match (&mut self.context, next) {
            (Context::Array { separated, .. }, Some(_)) => {
                *separated = !self.window.rest().trim_start().starts_with(']')
            }
            (context, _) => *context = Context::Top,
        }
        self.at_line_start = true;
        Ok(next.is_some())
    }
}

impl Drop for Input<'_> {
    fn drop(&mut self) {
        use std::mem::take;
        Spare {
            raw: take(&mut self.window.text.raw),
            text: take(&mut self.window.buffer),
            parser: take(&mut self.parser),
        }
        .put_back();
    }
}

const NOT_TEXT: &str =
    "replaced bytes that are not valid text with U+FFFD; if the file is in another encoding, save it as UTF-8";
