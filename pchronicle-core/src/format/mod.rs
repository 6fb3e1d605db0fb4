//! What a Source's bytes mean: the [`SourceFormat`] trait, and the [`Registry`] that detects, reads,
//! validates and writes with it.
//!
//! The shared [`Input`] decompresses, decodes, splits and repairs records, so a format only maps
//! JSON to the [model](crate::model). [`conformance`] checks an implementation.

pub mod conformance;
mod diagnostic;
mod input;
mod options;
mod original;
mod output;
mod registry;
mod time;
mod writer;

pub use diagnostic::{Diagnostic, ReadError, ReadErrorKind, Severity};
pub use input::{Input, Place, Record};
pub use options::{ReadLimits, ReadOptions};
pub use original::Collector;
pub(crate) use original::Original;
pub use output::{Item, Output};
pub use registry::{Contents, ReadReport, Registry};
pub use writer::{Encoder, Layout, Loss, UniqueIds, WriteError, Writer};

use crate::model::Trajectory;

/// A trajectory format. Three methods make a reader; the others add validation and writing.
pub trait SourceFormat: Send + Sync + 'static {
    /// The name in the `format` column and in exports, such as `atif`.
    fn name(&self) -> &'static str;

    /// Whether a Source that has this record near its start is in this format.
    fn detect(&self, record: &Record<'_>) -> Detection;

    /// Reads every record of `input`. A bad record is reported to `out`, and reading goes on.
    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError>;

    /// For a format that is not JSON: whether a Source that opens with this text is in it.
    fn detect_text(&self, _opening: &str) -> Detection {
        Detection::No
    }

    /// The key of a root object whose array holds the records. The array is then streamed.
    fn wrapper_key(&self) -> Option<&'static str> {
        None
    }

    /// Reports each breach of the format's strict rules. By default, whatever reading reports.
    fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        self.read(input, out)
    }

    /// How written records are put together, or `None` if the format is only read.
    fn layout(&self) -> Option<Layout> {
        None
    }

    /// Encodes related runs as valid records, and tells `out` what they cannot carry.
    /// Called only if there is a [`layout`](Self::layout).
    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) {
        for trajectory in runs {
            out.lose(&trajectory.run, "the whole run: the format has no writer");
        }
    }
}

/// A format's verdict on a Source.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detection {
    /// Not this format, as far as this record shows.
    No,
    /// This format.
    Yes,
    /// A version or a look-alike that must not be read as this format, and why.
    Unsupported(String),
}

impl From<bool> for Detection {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}
