use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use super::{
    Collector, Detection, Diagnostic, Input, Item, Output, Place, ReadError, ReadErrorKind, ReadOptions, Severity,
    SourceFormat, WriteError, Writer,
};
use crate::json::{Kind, Node};
use crate::model::Trajectory;

/// Logs may open with many records that say nothing of their format.
const DETECTION_RECORDS: usize = 256;

/// The formats that a host reads and writes. Cloning is cheap.
#[derive(Clone, Default)]
pub struct Registry {
    formats: Vec<Arc<dyn SourceFormat>>,
}

/// How reading a Source went.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadReport {
    /// The name of its format.
    pub format: &'static str,
    /// How many runs it holds.
    pub runs: u64,
    /// How many values were repaired or doubted.
    pub warnings: u64,
    /// How many records were left out.
    pub errors: u64,
    /// Whether it ends in the middle of a record, as a log does while it is written.
    pub unfinished: bool,
}

/// A whole Source, in memory.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Contents {
    /// How reading went.
    pub report: ReadReport,
    /// The runs, in the order of their indexes.
    pub trajectories: Vec<Trajectory>,
    /// What was repaired, doubted or left out.
    pub diagnostics: Vec<Diagnostic>,
}

type Pass = fn(&dyn SourceFormat, &mut Input<'_>, &mut Output<'_>) -> Result<(), ReadError>;

impl Registry {
    /// A registry with no format in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a format, in place of any with its name. Detection asks the latest addition first.
    #[must_use]
    pub fn with(mut self, format: impl SourceFormat) -> Self {
        self.formats.retain(|known| known.name() != format.name());
        self.formats.insert(0, Arc::new(format));
        self
    }

    /// The formats, in the order of detection.
    pub fn formats(&self) -> impl Iterator<Item = &dyn SourceFormat> {
        self.formats.iter().map(|format| &**format)
    }

    /// The format with this name.
    pub fn get(&self, name: &str) -> Option<&dyn SourceFormat> {
        self.formats().find(|format| format.name() == name)
    }

    /// Names a Source's format from the start of its content. `name` is used in messages only.
    pub fn detect(&self, name: &str, reader: impl Read) -> Result<&'static str, ReadError> {
        let (name, options) = (Arc::from(name), ReadOptions::new());
        let mut input = Input::open(Arc::clone(&name), reader, options.limits)?;
        Ok(self.choose(&name, &mut input, &options)?.name())
    }

    /// Reads a Source, handing each piece to `sink`, which may stop the reading.
    ///
    /// `name` is the Source's path or URL, for messages and links; nothing is opened. `reader` needs no
    /// buffering. A bad record is a [`Diagnostic`]. An error is about the whole Source, and may come
    /// after some of its pieces.
    pub fn read(
        &self,
        name: &str,
        reader: impl Read,
        options: &ReadOptions,
        mut sink: impl FnMut(Item) -> ControlFlow<()>,
    ) -> Result<ReadReport, ReadError> {
        let (report, first_error) =
            self.pass(name, Box::new(reader), options, &mut sink, |format, input, out| format.read(input, out))?;
        match first_error {
            _ if report.runs > 0 => Ok(report),
            Some(cause) => Err(ReadError::malformed(cause)),
            None => Err(ReadError::new(&name.into(), ReadErrorKind::NoRuns(report.format))),
        }
    }

    /// Reads a whole Source into memory.
    pub fn read_all(&self, name: &str, reader: impl Read, options: &ReadOptions) -> Result<Contents, ReadError> {
        let (mut collector, mut trajectories, mut diagnostics) = (Collector::new(), Vec::new(), Vec::new());
        let report = self.read(name, reader, options, |item| {
            match item {
                Item::Diagnostic(diagnostic) => diagnostics.push(diagnostic),
                item => trajectories.extend(collector.push(item).into_iter().flatten()),
            }
            ControlFlow::Continue(())
        })?;
        Ok(Contents { report, trajectories, diagnostics })
    }

    /// Checks a Source against its format's strict rules. It is valid if the list is empty.
    pub fn validate(&self, name: &str, reader: impl Read, options: &ReadOptions) -> Result<Vec<Diagnostic>, ReadError> {
        let mut faults = Vec::new();
        let mut sink = |item| {
            if let Item::Diagnostic(fault) = item {
                faults.push(Diagnostic { severity: Severity::Error, ..fault });
            }
            ControlFlow::Continue(())
        };
        self.pass(name, Box::new(reader), options, &mut sink, |format, input, out| format.validate(input, out))?;
        Ok(faults)
    }

    /// Starts a file in the named format.
    pub fn writer<W: Write>(&self, format: &str, out: W) -> Result<Writer<W>, WriteError> {
        let writable = self.formats.iter().filter_map(|format| Some((format, format.layout()?)));
        match writable.clone().find(|(known, _)| known.name() == format) {
            Some((format, layout)) => Ok(Writer::new(format.clone(), layout, out)),
            None => Err(WriteError::NotWritable {
                format: format.to_owned(),
                writable: writable.map(|(format, _)| format.name()).collect(),
            }),
        }
    }

    fn pass(
        &self,
        name: &str,
        reader: Box<dyn Read + '_>,
        options: &ReadOptions,
        sink: &mut dyn FnMut(Item) -> ControlFlow<()>,
        pass: Pass,
    ) -> Result<(ReadReport, Option<Diagnostic>), ReadError> {
        let name = Arc::from(name);
        let mut input = Input::open(Arc::clone(&name), reader, options.limits)?;
        let format = self.choose(&name, &mut input, options)?;
        input.wrappers = format.wrapper_key().into_iter().collect();
        input.begin_reading();
        let mut out = Output::new(Arc::clone(&name), options, sink);
        out.format = format.name();
        pass(format, &mut input, &mut out)?;
        out.close();
        out.check().map_err(|kind| ReadError::new(&name, kind))?;
        let [_, warnings, errors] = out.counts;
        Ok((
            ReadReport { format: format.name(), runs: out.runs, warnings, errors, unfinished: input.unfinished },
            out.first_error,
        ))
    }

    fn choose(
        &self,
        name: &Arc<str>,
        input: &mut Input<'_>,
        options: &ReadOptions,
    ) -> Result<&dyn SourceFormat, ReadError> {
        if let Some(wanted) = &options.format {
            return self.get(wanted).ok_or_else(|| ReadError::new(name, ReadErrorKind::UnknownFormat(wanted.clone())));
        }
        let ask = |question: &dyn Fn(&dyn SourceFormat) -> Detection, line| {
            self.formats().find_map(|format| match question(format) {
                Detection::No => None,
                Detection::Yes => Some(Ok(format)),
                Detection::Unsupported(why) => {
                    Some(Err(ReadError { line, ..ReadError::new(name, ReadErrorKind::Unsupported(why)) }))
                }
            })
        };
        if let Some(verdict) = ask(&|format| format.detect_text(input.opening()), None) {
            return verdict;
        }
        input.wrappers = self.formats().filter_map(SourceFormat::wrapper_key).collect();
        let mut discard = |_| ControlFlow::Continue(());
        let mut out = Output::new(name.clone(), options, &mut discard);
        let mut stranger = None;
        for _ in 0..DETECTION_RECORDS {
            let Some(record) = input.next(&mut out)? else { break };
            if let Some(verdict) = ask(&|format| format.detect(&record), Some(record.line)) {
                // Most Sources are known by their first record, which then need not be parsed twice.
                input.repeat =
                    stranger.is_none() && out.counts == [0; 3] && !matches!(record.place, Place::Envelope { .. });
                return verdict;
            }
            stranger = stranger.or_else(|| Some((record.line, describe(record.value))));
        }
        let is_json = input.opening().trim_start().starts_with(['{', '[']);
        let unrecognized = |line, why| ReadError { line, ..ReadError::new(name, ReadErrorKind::Unrecognized(why)) };
        Err(match (out.first_error, stranger) {
            (Some(_), _) if !is_json && !input.opening().is_empty() => {
                unrecognized(Some(1), "it is not JSON".to_owned())
            }
            (Some(cause), None) => ReadError::malformed(cause),
            (Some(cause), Some((line, _))) if cause.line <= Some(line) => ReadError::malformed(cause),
            (_, Some((line, what))) => unrecognized(Some(line), what),
            (None, None) => ReadError::new(name, ReadErrorKind::Empty),
        })
    }
}

fn describe(value: Node<'_>) -> String {
    if value.kind() != Kind::Object || value.is_empty() {
        return format!("the first record is {value}");
    }
    let keys: Vec<_> =
        value.entries().take(8).map(|(key, _)| format!("{:?}", &key[..key.floor_char_boundary(40)])).collect();
    format!(
        "the first record is an object with the keys {}{}",
        keys.join(", "),
        if value.len() > 8 { ", …" } else { "" }
    )
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.formats().map(SourceFormat::name)).finish()
    }
}
