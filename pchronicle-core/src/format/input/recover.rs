//! Finding the next record after a broken one.

use super::window::Window;
use crate::format::ReadErrorKind;

impl Window<'_> {
    /// Consumes text up to the next line that opens a record and is indented at most `indent`, or
    /// that closes the surrounding array. Returns that line's indentation, if there is one.
    pub(super) fn skip_to_record(&mut self, indent: usize, in_array: bool) -> Result<Option<usize>, ReadErrorKind> {
        loop {
            if self.gives_up() {
                return Ok(None);
            }
            let Some(end) = memchr::memchr(b'\n', self.rest().as_bytes()) else {
                self.consume(self.rest().len());
                match self.extend(0)? {
                    true => continue,
                    false => return Ok(None),
                }
            };
            self.consume(end + 1);
            while self.rest().len() <= indent + 3 && self.extend(0)? {}
            let line = self.rest().trim_start_matches('\u{feff}').as_bytes();
            let blanks = line.iter().take(indent).take_while(|byte| matches!(byte, b' ' | b'\t')).count();
            match line.get(blanks) {
                Some(b'{' | b'[' | 0) => return Ok(Some(blanks)),
                Some(b']') if in_array && blanks < indent.max(1) => return Ok(Some(blanks)),
                _ => {}
            }
        }
    }

    /// Consumes a broken item of an array that is written on one line, by counting brackets.
    /// Returns false, stopping at the end of the line, if they never balance.
    pub(super) fn skip_item(&mut self) -> Result<bool, ReadErrorKind> {
        let (mut depth, mut in_string, mut escaped, mut first) = (0usize, false, false, true);
        loop {
            let stop = self.rest().bytes().position(|byte| {
                match byte {
                    b'\n' => return true,
                    _ if escaped => escaped = false,
                    b'\\' => escaped = in_string,
                    b'"' => in_string = !in_string,
                    _ if in_string => {}
                    b',' | b']' if depth == 0 && !first => return true,
                    b'{' | b'[' => depth += 1,
                    b'}' | b']' => depth = depth.saturating_sub(1),
                    _ => {}
                }
                first = false;
                false
            });
            self.consume(stop.unwrap_or(self.rest().len()));
            if stop.is_some() {
                return Ok(!self.rest().starts_with('\n'));
            }
            if self.gives_up() || !self.extend(0)? {
                return Ok(false);
            }
        }
    }
}
