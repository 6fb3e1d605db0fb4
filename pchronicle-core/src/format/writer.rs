use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use super::SourceFormat;
use super::original::{Kept, intact};
use crate::json::{Fields, Json};
use crate::model::{Run, Trajectory};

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

/// A kind of fact that the output does not carry as the runs had it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// What was dropped, changed or made up.
    pub what: String,
    /// How often.
    pub count: u64,
    /// The [`index`](Run::index) of the first run that it happened to.
    pub first_run: usize,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            1 => write!(f, "{} (in run {})", self.what, self.first_run),
            count => write!(f, "{} ({count} times, first in run {})", self.what, self.first_run),
        }
    }
}

/// Why runs could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The format is unknown, or is only read.
    #[error("`{format}` cannot be written; the formats that can are {}", writable.join(", "))]
    NotWritable {
        /// The name that was asked for.
        format: String,
        /// The names that would do.
        writable: Vec<&'static str>,
    },
    /// The underlying writer failed.
    #[error("writing failed: {0}")]
    Io(#[from] io::Error),
}

/// Where a [`SourceFormat`] puts the records that it encodes, and what they cannot carry.
pub struct Encoder<'a> {
    sink: &'a mut dyn FnMut(Json),
    losses: &'a mut Vec<Loss>,
    ids: &'a mut UniqueIds,
}

impl Encoder<'_> {
    /// Adds a record to the file.
    pub fn record(&mut self, record: impl Into<Json>) {
        (self.sink)(record.into());
    }

    /// Notes a loss. Equal descriptions are counted together, so leave values out of them.
    pub fn lose(&mut self, run: &Run, what: &str) {
        match self.losses.iter_mut().find(|loss| loss.what == what) {
            Some(loss) => loss.count += 1,
            None => self.losses.push(Loss { what: what.to_owned(), count: 1, first_run: run.index }),
        }
    }

    /// The ids that this file has used so far.
    pub fn ids(&mut self) -> &mut UniqueIds {
        self.ids
    }
}

/// Ids that must not repeat.
#[derive(Debug, Default)]
pub struct UniqueIds(HashMap<String, u64>);

impl UniqueIds {
    /// `id` the first time that it is asked for, then `id#2`, `id#3` and so on.
    pub fn claim(&mut self, id: &str) -> String {
        let mut unique = id.to_owned();
        while self.0.contains_key(&unique) {
            let uses = self.0.entry(id.to_owned()).or_default();
            *uses += 1;
            unique = format!("{id}#{uses}");
        }
        self.0.insert(unique.clone(), 1);
        unique
    }
}

/// Streams runs into one file. It is complete only after [`finish`](Self::finish).
///
/// Runs that were read from this format and are unchanged are written as they came. All others are
/// encoded in the format's strict form.
#[must_use = "the file is complete only after `finish`"]
pub struct Writer<W: Write> {
    format: Arc<dyn SourceFormat>,
    losses: Vec<Loss>,
    ids: UniqueIds,
    frame: Frame<W>,
    layout_is_fixed: bool,
    strict: bool,
    started: bool,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(format: Arc<dyn SourceFormat>, layout: Layout, out: W) -> Self {
        let frame = Frame { out: io::BufWriter::new(out), layout, envelope: Fields::new(), held: None, records: 0 };
        let (losses, ids) = Default::default();
        Self { format, losses, ids, frame, layout_is_fixed: false, strict: false, started: false }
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
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// Writes runs of one Source. Give a parent and its children in one call, so that the format can
    /// nest them.
    pub fn write(&mut self, runs: &[Trajectory]) -> Result<(), WriteError> {
        let (mut done, mut at) = (0, 0);
        while at < runs.len() {
            let first = !self.started && at == 0;
            let usable = |kept: &Kept| {
                let fits = kept.envelope.is_none() || (first && !self.layout_is_fixed);
                fits && !self.strict && kept.formats.contains(&self.format.name())
            };
            match intact(&runs[at..], usable) {
                Some((kept, count)) => {
                    self.encode(&runs[done..at])?;
                    self.copy(kept)?;
                    at += count;
                    done = at;
                }
                None => at += 1,
            }
        }
        Ok(self.encode(&runs[done..])?)
    }

    /// Ends the file, flushes it, and lists what it could not carry.
    pub fn finish(mut self) -> Result<Vec<Loss>, WriteError> {
        self.frame.close()?;
        self.frame.out.flush()?;
        Ok(self.losses)
    }

    fn encode(&mut self, runs: &[Trajectory]) -> io::Result<()> {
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
        self.format.write(runs, &mut Encoder { sink: &mut sink, losses: &mut self.losses, ids: &mut self.ids });
        written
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
