use std::io::{self, Write};
use std::sync::Arc;

use bundle::BoxError;

use super::original::{Kept, intact};
use super::{Encoder, Loss, SourceFormat, UniqueIds};
use crate::json::{Fields, Json};
use crate::model::Trajectory;

/// How records are put together in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// One record a line, so one record alone is a plain document.
    Lines,
    /// One array.
    Array,
    /// One record alone, or an array of several.
    OneOrArray,
    /// One object, with the array under this key.
    Wrapped(&'static str),
}

/// Why runs could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The format is unknown, or is only read.
    #[error("`{format}` cannot be written; the formats that can are {}", writable.join(", "))]
    #[non_exhaustive]
    NotWritable {
        /// The name that was asked for.
        format: String,
        /// The names that would do.
        writable: Vec<&'static str>,
    },
    /// The format's [`write`](SourceFormat::write) failed.
    #[error("`{format}` could not encode the runs: {cause}")]
    #[non_exhaustive]
    Format {
        /// The format's name.
        format: &'static str,
        /// Its error.
        cause: BoxError,
    },
    /// The underlying writer failed.
    #[error("writing failed: {0}")]
    Io(#[from] io::Error),
}

const SHARED_FILE: &str =
    "a Source's own records, which hold only in a file of their own: its runs were encoded afresh";

/// Streams runs into one file. It is complete only after [`finish`](Self::finish).
///
/// Runs that were read from this format and are unchanged are written as they came. All others are
/// encoded in the format's strict form. So are runs that were spread over a Source's records, as in a log,
/// unless they open a file whose [layout](Self::layout) is not fixed: a [`Loss`] then says so.
#[must_use = "the file is complete only after `finish`"]
pub struct Writer<W: Write> {
    format: Arc<dyn SourceFormat>,
    losses: Vec<Loss>,
    ids: UniqueIds,
    frame: Frame<W>,
    layout_is_fixed: bool,
    reencode: bool,
    started: bool,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(format: Arc<dyn SourceFormat>, layout: Layout, out: W) -> Self {
        let frame = Frame { out: io::BufWriter::new(out), layout, envelope: Fields::new(), held: None, records: 0 };
        let (losses, ids) = Default::default();
        Self { format, losses, ids, frame, layout_is_fixed: false, reencode: false, started: false }
    }

    /// Fixes the layout. Otherwise it is the format's own, unless the first runs are written as they
    /// came, and came in another. Fix it when runs of many Sources go into one file.
    pub fn layout(mut self, layout: Layout) -> Self {
        if !self.started {
            (self.frame.layout, self.layout_is_fixed) = (layout, true);
        }
        self
    }

    /// Encodes every run afresh, so that a file which was only leniently readable comes out valid.
    pub fn reencode(self) -> Self {
        Self { reencode: true, ..self }
    }

    /// Gives the losses of the last call to `write` the key of their first run, which is found from its index.
    #[cfg(feature = "dataset")]
    pub(crate) fn name_runs(&mut self, run_key: impl Fn(usize) -> String) {
        for loss in &mut self.losses {
            loss.first_run_key.get_or_insert_with(|| run_key(loss.first_run_index));
        }
    }

    /// Writes runs of one Source. Give a parent and its children in one call, so that the format can
    /// nest them.
    pub fn write(&mut self, runs: &[Trajectory]) -> Result<(), WriteError> {
        let (mut done, mut at) = (0, 0);
        while at < runs.len() && !self.reencode {
            let stands_alone = !self.started && at == 0 && !self.layout_is_fixed;
            match intact(&runs[at..], self.format.name()) {
                Some((kept, count)) if kept.envelope.is_some() && !stands_alone => {
                    Loss::note(&mut self.losses, &runs[at].run, SHARED_FILE);
                    at += count;
                }
                Some((kept, count)) => {
                    self.encode(&runs[done..at])?;
                    self.copy(kept)?;
                    at += count;
                    done = at;
                }
                None => at += 1,
            }
        }
        self.encode(&runs[done..])
    }

    /// Ends the file, flushes it, and lists what it could not carry.
    pub fn finish(mut self) -> Result<Vec<Loss>, WriteError> {
        self.frame.close()?;
        self.frame.out.flush()?;
        Ok(self.losses)
    }

    fn encode(&mut self, runs: &[Trajectory]) -> Result<(), WriteError> {
        if runs.is_empty() {
            return Ok(());
        }
        self.started = true;
        let mut written = Ok(());
        let mut sink = |record: Json| {
            if written.is_ok() {
                written = self.frame.push(&record);
            }
        };
        let encoded = self.format.write(runs, &mut Encoder::new(runs, &mut sink, &mut self.losses, &mut self.ids));
        written?;
        encoded.map_err(|cause| WriteError::Format { format: self.format.name(), cause })
    }

    fn copy(&mut self, kept: &Kept) -> io::Result<()> {
        let usual = self.frame.layout;
        if !std::mem::replace(&mut self.started, true) && !self.layout_is_fixed {
            self.frame.layout = kept.layout.unwrap_or(usual);
        }
        if let Some(envelope) = &kept.envelope {
            self.frame.envelope = envelope.clone();
        }
        kept.records.iter().try_for_each(|record| self.frame.push(record))?;
        if kept.envelope.is_some() {
            self.frame.close()?;
            (self.frame.layout, self.frame.records) = (Layout::Lines, 0);
        }
        Ok(())
    }
}

struct Frame<W: Write> {
    out: io::BufWriter<W>,
    layout: Layout,
    envelope: Fields,
    /// The first record, until it is known whether it stays alone.
    held: Option<Json>,
    records: u64,
}

impl<W: Write> Frame<W> {
    fn push(&mut self, record: &Json) -> io::Result<()> {
        self.records += 1;
        match (self.layout, self.records) {
            (Layout::Lines, _) => return writeln!(self.out, "{record}"),
            (Layout::OneOrArray, 1) => self.held = Some(record.clone()),
            (_, 1) => {
                self.open()?;
                write!(self.out, "\n{record}")?;
            }
            _ => {
                if let Some(first) = self.held.take() {
                    write!(self.out, "[\n{first}")?;
                }
                write!(self.out, ",\n{record}")?;
            }
        }
        Ok(())
    }

    fn open(&mut self) -> io::Result<()> {
        if let Layout::Wrapped(key) = self.layout {
            self.out.write_all(b"{")?;
            for (key, value) in self.envelope.iter() {
                write!(self.out, "{}:{value},", Json::of(&key))?;
            }
            write!(self.out, "{}:", Json::of(key))?;
        }
        self.out.write_all(b"[")
    }

    fn close(&mut self) -> io::Result<()> {
        if let Some(only) = self.held.take() {
            return writeln!(self.out, "{only}");
        }
        if self.layout != Layout::Lines && self.records == 0 {
            self.open()?;
        }
        match self.layout {
            Layout::Lines => Ok(()),
            Layout::Wrapped(_) => self.out.write_all(b"\n]}\n"),
            Layout::Array | Layout::OneOrArray => self.out.write_all(b"\n]\n"),
        }
    }
}
