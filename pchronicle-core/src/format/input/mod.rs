//! Splitting a Source into records, one in memory at a time.

mod decode;
mod record;
mod recover;
mod spare;
mod split;
mod window;

use std::io::Read;
use std::sync::Arc;

pub use record::{Place, Record};
use spare::Spare;
use split::Context;
pub(super) use window::Position;
use window::Window;

use super::{Output, ReadError, ReadErrorKind, ReadLimits, Severity};
use crate::json::Parser;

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
        ReadError { source_name: self.name.clone(), line: Some(line), byte_offset: Some(offset), kind }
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
