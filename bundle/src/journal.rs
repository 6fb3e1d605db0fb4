//! The hash-chained journal, `events.jsonl`.
//!
//! Each line ends in `,"prev":"<hash of the line before>","hash":"<hash>"}`. The hash covers the
//! line's stored bytes up to the comma before `"hash"`, so a line can be checked alone, and the
//! chain fixes the order.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
};

use serde::Deserialize;

use crate::{
    AttemptId, Digest, Event, Result, RunId, Timestamp,
    error::During,
    layout::{JOURNAL, Layout, VERSION},
};

/// What the first line has for `prev`.
pub(crate) const GENESIS: Digest = Digest::from_bytes([0; 32]);

const LARGE: usize = 1 << 20;

const PREV_KEY: &str = ",\"prev\":\"";
const HASH_KEY: &str = ",\"hash\":\"";
const HASH_FIELD: usize = HASH_KEY.len() + 64 + "\"}".len();
const PREV_FIELD: usize = PREV_KEY.len() + 64 + "\"".len();

/// The end of a journal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tip {
    pub(crate) events: u64,
    pub(crate) bytes: u64,
    pub(crate) head: Digest,
}

impl Tip {
    pub(crate) const EMPTY: Self = Self { events: 0, bytes: 0, head: GENESIS };
}

#[derive(Debug)]
pub(crate) struct Writer {
    pub(crate) file: File,
    pub(crate) tip: Tip,
    /// How every line starts.
    opening: String,
    line: Vec<u8>,
}

impl Writer {
    pub(crate) fn new(file: File, run: RunId, attempt: AttemptId, tip: Tip) -> Self {
        let opening = format!(r#"{{"version":{VERSION},"run_id":"{run}","attempt_id":"{attempt}","seq":"#);
        Self { file, tip, opening, line: Vec::new() }
    }

    /// Appends one event with no buffer left, so that it outlives this process from then on.
    pub(crate) fn append(&mut self, at: Timestamp, kind: &str, payload: &[u8]) -> io::Result<u64> {
        let seq = self.tip.events + 1;
        let line = &mut self.line;
        line.clear();
        let at = at.to_journal_text();
        write!(line, r#"{}{seq},"timestamp":"{at}","kind":"#, self.opening)?;
        serde_json::to_writer(&mut *line, kind)?;
        line.extend_from_slice(b",\"payload\":");
        // A large payload is written from where it lies, and not copied.
        let (opening, mut apart) = (line.len(), &[][..]);
        if memchr::memchr(b'\n', payload).is_some() {
            // Only embedded raw JSON has line breaks, and only as white space.
            line.extend(payload.iter().map(|&byte| if byte == b'\n' { b' ' } else { byte }));
        } else if payload.len() > LARGE {
            apart = payload;
        } else {
            line.extend_from_slice(payload);
        }
        write!(line, "{PREV_KEY}{}\"", self.tip.head)?;
        let split = if apart.is_empty() { 0 } else { opening };
        let head = blake3::Hasher::new().update(&line[..split]).update(apart).update(&line[split..]).finalize();
        let head = Digest::from_bytes(head.into());
        writeln!(line, "{HASH_KEY}{head}\"}}")?;
        if let Err(cause) =
            [&line[..split], apart, &line[split..]].iter().try_for_each(|part| self.file.write_all(part))
        {
            // Half a line would spoil the next one too.
            self.file.set_len(self.tip.bytes)?;
            return Err(cause);
        }
        self.tip = Tip { events: seq, bytes: self.tip.bytes + (line.len() + apart.len()) as u64, head };
        Ok(seq)
    }
}

/// A line's place in the chain.
pub(crate) struct Link {
    pub(crate) prev: Digest,
    pub(crate) hash: Digest,
}

/// The link of a line without its line break, or `None` if the line does not match its own hash.
pub(crate) fn link(line: &[u8]) -> Option<Link> {
    let digest = |field: &[u8], key: &str, end: &str| -> Option<Digest> {
        let hex = str::from_utf8(field).ok()?.strip_prefix(key)?.strip_suffix(end)?;
        // A capital would read as the same digit, and no hash covers the last field.
        hex.parse().ok().filter(|_| !hex.bytes().any(|digit| digit.is_ascii_uppercase()))
    };
    let (hashed, field) = line.split_at(line.len().checked_sub(HASH_FIELD)?);
    let hash = digest(field, HASH_KEY, "\"}")?;
    let prev = digest(&hashed[hashed.len().checked_sub(PREV_FIELD)?..], PREV_KEY, "\"")?;
    (Digest::of(hashed) == hash).then_some(Link { prev, hash })
}

/// Reads a journal's lines, from a line's start on.
pub(crate) struct Reader<'a> {
    layout: &'a Layout,
    file: BufReader<File>,
    line: Vec<u8>,
    /// Where the next line starts.
    pub(crate) offset: u64,
}

impl<'a> Reader<'a> {
    pub(crate) fn open(layout: &'a Layout, offset: u64) -> Result<Self> {
        let mut file = layout.read(JOURNAL)?;
        file.seek(SeekFrom::Start(offset)).during("reading", layout.at(JOURNAL))?;
        Ok(Self { layout, file: BufReader::with_capacity(1 << 16, file), line: Vec::new(), offset })
    }

    /// The next line, without its line break.
    pub(crate) fn next_line(&mut self) -> Result<Option<&[u8]>> {
        self.line.clear();
        let read = match self.file.read_until(b'\n', &mut self.line) {
            Ok(read) => read,
            failed => failed.during("reading", self.layout.at(JOURNAL))?,
        };
        self.offset += read as u64;
        Ok((read > 0).then(|| self.line.strip_suffix(b"\n").unwrap_or(&self.line)))
    }

    /// The next event, checked against its own hash.
    pub(crate) fn next_event(&mut self) -> Result<Option<(Event, Link)>> {
        let (layout, offset) = (self.layout, self.offset);
        let Some(line) = self.next_line()? else {
            return Ok(None);
        };
        check_version(layout, line)?;
        let damaged = |cause: &str| layout.damaged(JOURNAL, format!("the event at byte {offset} {cause}"));
        let link = link(line).ok_or_else(|| damaged("does not match its hash"))?;
        let event = serde_json::from_slice(line).map_err(|cause| damaged(&format!("is not valid: {cause}")))?;
        Ok(Some((event, link)))
    }

    /// Whether the line last read ended in a line break.
    pub(crate) fn line_was_whole(&self) -> bool {
        self.line.ends_with(b"\n")
    }
}

fn check_version(layout: &Layout, line: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    if line.starts_with(b"{\"version\":1,") {
        return Ok(());
    }
    serde_json::from_slice(line).map_or(Ok(()), |head: Head| layout.check_version(JOURNAL, head.version))
}
