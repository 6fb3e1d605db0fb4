//! What a Source's bytes mean: the [`SourceFormat`] trait, and the [`Registry`] that detects, reads,
//! validates and writes with it.
//!
//! The shared [`Input`] decompresses, decodes, splits and repairs records, so a format only maps
//! JSON to the [model](crate::model). [`crate::conformance::source_format`] checks
//! an implementation. None of this needs a feature.
//!
//! A log with one message a line, read and written:
//!
//! ```
//! use pchronicle_core::bundle::BoxError;
//! use pchronicle_core::format::{Detection, Encoder, Input, Layout, Output, ReadError, Record, SourceFormat};
//! use pchronicle_core::format::{ReadOptions, Registry};
//! use pchronicle_core::model::{Speaker, Step, Trajectory};
//! use serde_json::json;
//!
//! struct ChatLog;
//!
//! impl SourceFormat for ChatLog {
//!     fn name(&self) -> &'static str {
//!         "chat-log"
//!     }
//!
//!     fn detect(&self, record: &Record<'_>) -> Detection {
//!         record.value.get("said").exists().into()
//!     }
//!
//!     fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
//!         let run = out.new_run();
//!         while let Some(record) = input.next(out)? {
//!             let [said, bot, at] = record.value.pick(["said", "bot", "at"]);
//!             if !said.exists() {
//!                 out.error(record.value, "a line needs `said`; skipped");
//!                 continue;
//!             }
//!             out.keep(&record);
//!             let mut step = Step::new(if out.flag(bot) == Some(true) { Speaker::Agent } else { Speaker::User }, said);
//!             step.timestamp = out.time(at);
//!             out.steps(&run, vec![step]);
//!         }
//!         out.end_run(run);
//!         Ok(())
//!     }
//!
//!     fn layout(&self) -> Option<Layout> {
//!         Some(Layout::Lines)
//!     }
//!
//!     fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
//!         for (position, Trajectory { run, steps, .. }) in runs.iter().enumerate() {
//!             if out.parent_of(position).is_some() {
//!                 out.lose(run, "the link to a parent");
//!             }
//!             for step in steps {
//!                 if !step.tool_calls.is_empty() {
//!                     out.lose(run, "a step's tool calls");
//!                 }
//!                 let bot = step.source == Speaker::Agent;
//!                 out.record(json!({"said": step.message.text, "bot": bot, "at": step.timestamp}));
//!             }
//!         }
//!         Ok(())
//!     }
//! }
//!
//! let log = r#"{"said": "Hi", "at": "2026-01-31 15:04", "client": "web"}
//!              {"said": "Hello", "bot": true}"#;
//! pchronicle_core::conformance::source_format(ChatLog, &[log]);
//!
//! let read = Registry::new().with(ChatLog).read_all("chat.jsonl", log.as_bytes(), &ReadOptions::new())?;
//! assert_eq!(read.trajectories[0].run.task.as_deref(), Some("Hi"));
//! # Ok::<(), ReadError>(())
//! ```
//!
//! Where each record holds whole runs, hand them out with [`Output::document`] instead. [`Output`] lists the ways.

pub(crate) mod conformance;
mod diagnostic;
mod encoder;
mod files;
mod input;
mod options;
mod original;
mod output;
mod registry;
mod time;
mod values;
mod writer;

pub use diagnostic::{Diagnostic, ReadError, ReadErrorKind, Severity};
#[doc(hidden)]
pub use encoder::UniqueIds;
pub use encoder::{Encoder, Loss};
pub use files::{FileRole, ListedFile, LogStore};
pub use input::{Input, Place, Record};
pub use options::{ReadLimits, ReadOptions};
pub use original::Collector;
pub(crate) use original::Original;
pub use output::{Item, Output};
pub use registry::{Contents, ReadReport, Registry};
pub use writer::{Layout, WriteError, Writer};

use std::io;
use std::path::Path;
use std::sync::Arc;

use bundle::BoxError;

use crate::model::Trajectory;

/// A trajectory format. Three methods make a reader; the others add validation and writing.
///
/// The [module's page](self) has a whole example.
pub trait SourceFormat: Send + Sync + 'static {
    /// The name in the `format` column and in exports, such as `atif`.
    fn name(&self) -> &'static str;

    /// Whether a Source that has this record near its start is in this format.
    fn detect(&self, record: &Record<'_>) -> Detection;

    /// Reads every record of `input`. A bad record is reported to `out`, and reading goes on.
    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError>;

    /// Raise this whenever the same bytes would be read into other runs or steps. A Dataset then
    /// reads the format's Sources again at their next refresh, or in a `rebuild` if their files are gone.
    /// In an older Snapshot, a run whose place now holds another session or task is an error to load.
    fn version(&self) -> u32 {
        0
    }

    /// For a format that is not JSON: whether a Source that opens with this text is in it.
    /// Read it with [`Input::next_line`].
    ///
    /// In a folder, an ingest opens only files with the extensions of JSON. Give it any others by name, with `paths`.
    fn detect_text(&self, _opening: &str) -> Detection {
        Detection::No
    }

    /// Marks the files that this format knows by their places, among all that an ingest found under `root`.
    /// This is how a program's settings and credentials are told from its logs.
    fn survey(&self, _root: &str, _files: &mut [ListedFile<'_>]) {}

    /// Opens the file as a database of this format's logs, or gives `None` if it is not one. It is asked
    /// about each file that is named outright, and each that is marked as a [`FileRole::Store`].
    fn open_store(&self, _path: &Path) -> io::Result<Option<Box<dyn LogStore>>> {
        Ok(None)
    }

    /// The key of a root object whose array holds the records. The array is then streamed, and
    /// the members beside it come as records of their own, at [`Place::Envelope`].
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

    /// Encodes related runs of one Source as valid records, and tells `out` what they cannot carry.
    /// An error ends the writing. Called only if there is a [`layout`](Self::layout).
    fn write(&self, _runs: &[Trajectory], _out: &mut Encoder<'_>) -> Result<(), BoxError> {
        Err("it has a `layout` and no `write`".into())
    }
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        impl<F: SourceFormat + ?Sized> SourceFormat for $pointer<F> {
            fn name(&self) -> &'static str {
                (**self).name()
            }

            fn detect(&self, record: &Record<'_>) -> Detection {
                (**self).detect(record)
            }

            fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
                (**self).read(input, out)
            }

            fn version(&self) -> u32 {
                (**self).version()
            }

            fn detect_text(&self, opening: &str) -> Detection {
                (**self).detect_text(opening)
            }

            fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
                (**self).survey(root, files);
            }

            fn open_store(&self, path: &Path) -> io::Result<Option<Box<dyn LogStore>>> {
                (**self).open_store(path)
            }

            fn wrapper_key(&self) -> Option<&'static str> {
                (**self).wrapper_key()
            }

            fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
                (**self).validate(input, out)
            }

            fn layout(&self) -> Option<Layout> {
                (**self).layout()
            }

            fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
                (**self).write(runs, out)
            }
        }
    )*};
}

forward!(Box, Arc);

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
