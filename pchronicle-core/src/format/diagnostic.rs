use std::sync::Arc;
use std::{fmt, io};

/// How much a [`Diagnostic`] matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// An unusual spelling was understood, such as a number inside a string.
    Info,
    /// A record was kept, with a repair or without a value that made no sense.
    Warning,
    /// A record was left out.
    Error,
}

impl Severity {
    /// `info`, `warning` or `error`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
}

/// Something that a reader repaired, doubted or left out.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The name of the Source.
    pub source_name: Arc<str>,
    /// The line, from 1.
    pub line: Option<u64>,
    /// The offset in the decompressed text, as UTF-8.
    pub byte_offset: Option<u64>,
    /// The JSON path of the value, such as `$.steps[2].timestamp`.
    pub path: Option<String>,
    /// How much it matters.
    pub severity: Severity,
    /// The cause, and what was done.
    pub message: String,
}

impl Diagnostic {
    /// A diagnostic about a whole Source.
    pub(crate) fn new(source: impl Into<Arc<str>>, severity: Severity, message: impl Into<String>) -> Self {
        Self {
            source_name: source.into(),
            line: None,
            byte_offset: None,
            path: None,
            severity,
            message: message.into(),
        }
    }

    /// The message, after the JSON path if there is one.
    pub(crate) fn detail(&self) -> String {
        match &self.path {
            Some(path) => format!("{path}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

fn locate(source: &str, line: Option<u64>) -> String {
    let source = bundle::text::line(source);
    line.map_or_else(|| source.clone(), |line| format!("{source}:{line}"))
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}: {}",
            locate(&self.source_name, self.line),
            self.severity.as_str(),
            bundle::text::line(self.detail())
        )
    }
}

/// Why a Source as a whole could not be read. A format makes one with [`Output::refuse`](super::Output::refuse).
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", locate(source_name, *line), bundle::text::line(kind.to_string()))]
#[non_exhaustive]
pub struct ReadError {
    /// The name of the Source.
    pub source_name: Arc<str>,
    /// The line, from 1.
    pub line: Option<u64>,
    /// The offset in the decompressed text, as UTF-8.
    pub byte_offset: Option<u64>,
    /// The cause.
    pub kind: ReadErrorKind,
}

impl ReadError {
    pub(super) fn new(name: &Arc<str>, kind: ReadErrorKind) -> Self {
        Self { source_name: name.clone(), line: None, byte_offset: None, kind }
    }

    /// The first error stands for the Source, when nothing in it could be read.
    pub(super) fn malformed(cause: Diagnostic) -> Self {
        let kind = ReadErrorKind::Malformed(cause.detail());
        Self { source_name: cause.source_name, line: cause.line, byte_offset: cause.byte_offset, kind }
    }
}

/// The cause of a [`ReadError`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadErrorKind {
    /// The underlying reader failed. Trying again may work.
    #[error("reading failed: {0}")]
    Io(io::Error),
    /// The compressed data is corrupt.
    #[error("the compressed data is damaged: {0}")]
    Damaged(io::Error),
    /// There is nothing in the Source.
    #[error("the file is empty: it holds no record")]
    Empty,
    /// The format is known, and no record belongs to a run.
    #[error("this {0} file holds no run, only bookkeeping")]
    NoRuns(&'static str),
    /// No record could be read.
    #[error("{0}")]
    Malformed(String),
    /// No registered format claims the Source.
    #[error("not a trajectory in a known format: {0}")]
    Unrecognized(String),
    /// A known format in a version, encoding or variant that is not read.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// One of the [`ReadLimits`](super::ReadLimits) was passed.
    #[error("over the limit of {limit} {what}")]
    #[non_exhaustive]
    Limit {
        /// What is limited, in words for a message.
        what: &'static str,
        /// The limit in force.
        limit: u64,
    },
    /// The options name a format that is not registered.
    #[error("no format is named `{0}`")]
    UnknownFormat(String),
    /// The caller's callback asked to stop.
    #[error("reading was stopped by the caller")]
    Stopped,
}
