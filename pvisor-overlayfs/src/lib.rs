//! A staged workspace for pVisor: review, apply or drop what an agent changed.
//!
//! [`OverlayFs`] is the driver that a Run is given. The Attempt works on a kernel overlay or a copy,
//! and its changes end up in the Bundle. A [`Stage`] opens them there, in any later process.
//!
//! ```
//! use bundle::{Identity, Outcome, Recorder};
//! use pvisor_core::driver::{Abilities, Backing, Context, FsDriver, StageRequest};
//! use pvisor_overlayfs::{OverlayFs, Selection, Stage};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
//! # let folder = tempfile::tempdir()?;
//! # let workspace = folder.path().canonicalize()?.join("project");
//! # std::fs::create_dir(&workspace)?;
//! // `Run::builder(..).filesystem(OverlayFs::new(..))` does this part, with a real agent.
//! let recorder = Recorder::create(folder.path().join("bundle"), Identity::new())?;
//! let request = StageRequest::new(vec![workspace.clone()]);
//! let staging = OverlayFs::new(&workspace).prepare(Context::new(recorder.clone()), request).await?;
//! if let Backing::Folder(copy) = &staging.layers(Abilities::default()).await?[0].backing {
//!     std::fs::write(copy.join("hello.txt"), "Hello\n")?;
//! }
//! staging.finish(None).await?;
//! let bundle = recorder.seal(Outcome::Succeeded)?;
//!
//! let stage = Stage::open(&bundle)?;
//! println!("{}", stage.review()?);
//! assert!(!workspace.join("hello.txt").exists());
//! stage.apply(Selection::paths(["hello.txt"]))?;
//! assert!(workspace.join("hello.txt").exists());
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Stage a workspace, or fork a Run | [`OverlayFs`], [`Backend`] |
//! | See what changed | [`Stage::review`], [`Review`], [`Change`], [`Stage::write_patch`] |
//! | Accept it | [`Stage::apply`], [`Stage::apply_governed`], [`Selection`], [`Conflict`], [`Flag`], [`Stage::undo`] |
//! | Throw it away | [`Stage::drop`] |
//! | See what it costs | [`Stage::checkpoints`], [`Stage::usage`] |
//!
//! The feature `html` adds the review as one self-contained page.

mod apply;
mod clock;
mod contents;
mod drift;
mod driver;
mod effects;
mod error;
mod flags;
mod git;
mod history;
mod live;
mod lock;
mod node;
mod path;
mod printable;
mod record;
mod renames;
mod review;
mod selection;
mod stage;
mod survey;
mod tree;
mod usage;

pub use apply::{Applied, Recovery};
pub use drift::Drift;
pub use driver::OverlayFs;
pub use error::{Error, Result};
pub use flags::Flag;
pub use git::summary::{Commit, RefChange, Repository};
pub use record::Backend;
pub use review::{Change, ChangeKind, Entry, EntryKind, Ignored, Lines, Review};
pub use selection::Selection;
pub use stage::Stage;
pub use survey::{Conflict, ConflictKind};
pub use usage::{Checkpoint, DiskUsage};
