use super::parse::Tape;
use super::{Bounds, Node, Parser, Progress, SyntaxError};

/// A parsed JSON text.
#[derive(Debug)]
pub struct Tree<'a> {
    text: &'a str,
    tape: Tape,
}

impl<'a> Tree<'a> {
    /// Parses one value, within the default [limits](crate::format::ReadLimits) on nesting and on the number
    /// of values. Unlike a reader, this makes no repairs.
    pub fn parse(text: &'a str) -> Result<Self, SyntaxError> {
        Self::parse_within(text, Bounds::DEFAULT)
    }

    pub(super) fn null() -> Self {
        Self { text: "", tape: Tape::default() }
    }

    pub(super) fn parse_within(text: &'a str, bounds: Bounds) -> Result<Self, SyntaxError> {
        let fail = |offset, cause| Err(SyntaxError { offset, cause });
        if u32::try_from(text.len()).is_err() {
            return fail(0, "the text is longer than 4 GiB");
        }
        let mut parser = Parser::default();
        parser.tape.tokens.reserve(16);
        let end = match parser.advance(text, true, bounds, &[]) {
            Progress::Done(end) => end,
            Progress::Broken(error) => return Err(error),
            Progress::TooDeep(offset) => return fail(offset, "nested too deeply"),
            Progress::TooDense => return fail(0, "too many values"),
            Progress::More | Progress::Wrapper(..) => return fail(text.len(), "the text ends in mid-value"),
        };
        match parser.repairs.first() {
            Some(&(offset, _)) => fail(offset, "not standard JSON"),
            None if !text[end..].trim_start_matches([' ', '\t', '\n', '\r']).is_empty() => {
                fail(end, "text follows the value")
            }
            None => Ok(Self { text, tape: parser.tape }),
        }
    }

    /// The value.
    pub fn root(&self) -> Node<'_> {
        Node::root(self.text, &self.tape)
    }
}

impl Parser {
    /// The value that `text` starts with, once `advance` has finished it.
    pub(crate) fn root<'a>(&'a self, text: &'a str) -> Node<'a> {
        Node::root(text, &self.tape)
    }
}
