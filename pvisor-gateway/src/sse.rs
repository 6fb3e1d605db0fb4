//! Event-stream framing.

use std::borrow::Cow;

use memchr::memchr2;

/// An event went over the limit.
#[derive(Debug)]
pub(crate) struct TooLarge;

/// Cuts a stream into blocks that, joined, are the stream again. A block is one event with the empty
/// line that closes it, or a comment line outside any event.
#[derive(Debug)]
pub(crate) struct Framer {
    limit: usize,
    /// The start of a block whose end has not come.
    pending: Vec<u8>,
    in_line: bool,
    /// The last read ended in CR, so an LF that opens the next one ends no further line.
    after_cr: bool,
}

impl Framer {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, pending: Vec::new(), in_line: false, after_cr: false }
    }

    pub(crate) fn push(&mut self, read: &[u8], mut block: impl FnMut(&[u8])) -> Result<(), TooLarge> {
        let (mut start, mut at) = (0, 0);
        if !read.is_empty() && std::mem::take(&mut self.after_cr) && read[0] == b'\n' {
            at = 1;
            if self.pending.is_empty() {
                block(&read[..1]);
                start = 1;
            }
        }
        while let Some(length) = memchr2(b'\n', b'\r', &read[at..]) {
            let is_empty = length == 0 && !std::mem::take(&mut self.in_line);
            self.in_line = false;
            at += length + 1;
            if read[at - 1] == b'\r' {
                self.after_cr = at == read.len();
                at += usize::from(read.get(at) == Some(&b'\n'));
            }
            if is_empty || *self.pending.first().unwrap_or(&read[start]) == b':' {
                let tail = &read[std::mem::replace(&mut start, at)..at];
                self.admit(tail)?;
                if self.pending.is_empty() {
                    block(tail);
                } else {
                    self.pending.extend_from_slice(tail);
                    block(&self.pending);
                    self.pending.clear();
                }
            }
        }
        self.in_line |= at < read.len();
        self.admit(&read[start..])?;
        self.pending.extend_from_slice(&read[start..]);
        Ok(())
    }

    fn admit(&self, more: &[u8]) -> Result<(), TooLarge> {
        if self.pending.len() + more.len() > self.limit { Err(TooLarge) } else { Ok(()) }
    }

    /// The last block, whose empty line may be missing.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pending)
    }
}

/// A block's event name and data, unless it has no data.
pub(crate) fn fields(block: &[u8]) -> Option<(&[u8], Cow<'_, [u8]>)> {
    let mut rest = block.strip_prefix("\u{feff}".as_bytes()).unwrap_or(block);
    let (mut name, mut data) = (&[][..], None::<Cow<'_, [u8]>>);
    while !rest.is_empty() {
        let end = memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
        let line = &rest[..end];
        rest = rest.get(end + 1..).unwrap_or_default();
        if let Some(value) = line.strip_prefix(b"data:") {
            let value = value.strip_prefix(b" ").unwrap_or(value);
            match &mut data {
                Some(data) => data.to_mut().extend([b"\n", value].into_iter().flatten()),
                None => data = Some(value.into()),
            }
        } else if let Some(value) = line.strip_prefix(b"event:") {
            name = value.trim_ascii();
        }
    }
    Some((name, data?))
}

/// One event as every SDK reads it: with the space after each colon.
pub(crate) fn event(name: Option<&str>, data: impl std::fmt::Display) -> String {
    match name {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    }
}
