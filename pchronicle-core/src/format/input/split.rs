//! Finding where each JSON record starts and ends.

use super::{Input, Place, Position};
use crate::format::{Output, ReadErrorKind, Severity};
use crate::json::Progress;

#[derive(Clone, Copy)]
pub(super) enum Context {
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

impl Input<'_> {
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

    pub(super) fn advance(&mut self, out: &mut Output<'_>) -> Result<bool, ReadErrorKind> {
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
            match self.parser.advance(rest, self.window.ended, self.limits.bounds, wrappers) {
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
                    let (pending, longest) = (self.parser.pending(rest), self.limits.string_bytes);
                    if pending > longest {
                        return Err(ReadErrorKind::Limit { what: "bytes in one string", limit: longest as u64 });
                    }
                    let wanted = pending.min(longest - pending + 1).min(self.limits.record_bytes - rest.len() + 1);
                    if !self.window.extend(wanted)? {
                        break None;
                    }
                }
                Progress::TooDeep(offset) => {
                    self.window.consume(offset);
                    return Err(ReadErrorKind::Limit {
                        what: "levels of nesting",
                        limit: self.limits.bounds.depth as u64,
                    });
                }
                Progress::TooDense => {
                    let what = "values in one record, where an object counts as eight";
                    return Err(ReadErrorKind::Limit { what, limit: self.limits.bounds.values as u64 });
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
