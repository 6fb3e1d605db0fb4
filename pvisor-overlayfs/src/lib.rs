//! A staged workspace for pVisor: review, apply or drop what an agent changed.
//!
//! Give a Run an [`OverlayFs`]. Its commands then work on a kernel overlay or a copy, and their changes end up
//! in the Bundle. A [`Stage`] opens them there, in any later process.
//!
//! ```
//! use pvisor_overlayfs::pvisor_core::{Outcome, Run};
//! use pvisor_overlayfs::{OverlayFs, Selection, Stage};
//!
//! # #[tokio::main] async fn main() -> Result<(), bundle::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let (workspace, bundle_dir) = (folder.path().join("project"), folder.path().join("bundle"));
//! # std::fs::create_dir(&workspace)?;
//! let attempt = Run::builder(bundle_dir).filesystem(OverlayFs::new(&workspace)).start().await?;
//! attempt.command("sh").args(["-c", "echo Hello > hello.txt; echo 1 > scratch"]).output().await?;
//! let bundle = attempt.finish(Outcome::Succeeded).await?;
//! assert!(!workspace.join("hello.txt").exists());
//!
//! let stage = Stage::open(&bundle)?;
//! println!("{}", stage.review()?);
//! stage.apply(Selection::paths(["hello.txt"]))?;
//! stage.drop()?; // the rest
//! assert!(workspace.join("hello.txt").exists() && !workspace.join("scratch").exists());
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Stage a workspace | [`OverlayFs::new`], [`Backend`] |
//! | Start a Run from another's changes | [`OverlayFs::fork`], together with [`Run::fork`](pvisor_core::Run::fork) |
//! | See what changed | [`Stage::review`], [`Review`], [`Change`], [`Stage::write_patch`] |
//! | Accept it | [`Stage::apply`], [`Stage::apply_governed`], [`Selection`], [`Conflict`], [`Flag`], [`Stage::undo`] |
//! | Apply it to another checkout | [`Stage::open_at`] |
//! | Throw it away | [`Stage::drop`] |
//! | See what it costs | [`Stage::checkpoints`], [`Stage::disk_usage`] |
//!
//! The feature `html` adds `Stage::write_html`, the review as one self-contained page.
//!
//! # Without a Run
//!
//! A test or a benchmark can play the executor's part. It cannot mount an overlay, so it is given a copy to
//! work in. Nothing is confined.
//!
//! ```
//! use pvisor_overlayfs::bundle::{Identity, Outcome, Recorder};
//! use pvisor_overlayfs::pvisor_core::driver::{Abilities, Backing, Context, FsDriver, StageRequest};
//! use pvisor_overlayfs::{OverlayFs, Stage};
//!
//! # #[tokio::main] async fn main() -> Result<(), bundle::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let (workspace, bundle_dir) = (folder.path().join("project"), folder.path().join("bundle"));
//! # std::fs::create_dir(&workspace)?;
//! let recorder = Recorder::create(bundle_dir, Identity::new())?;
//! let request = StageRequest::new(vec![workspace.canonicalize()?]);
//! let staging = OverlayFs::new(&workspace).prepare(Context::new(recorder.clone()), request).await?;
//! if let Backing::Folder(copy) = &staging.layers(Abilities::new()).await?[0].backing {
//!     std::fs::write(copy.join("hello.txt"), "Hello\n")?;
//! }
//! staging.finish(None).await?;
//! let bundle = recorder.seal(Outcome::Succeeded)?;
//! assert_eq!(Stage::open(&bundle)?.review()?.changes.len(), 1);
//! # Ok(()) }
//! ```

mod apply;
mod autorun;
mod clock;
mod conflict;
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
mod moves;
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

pub use bundle;
pub use pvisor_core;
#[doc(no_inline)]
pub use pvisor_core::driver::CheckpointId;

pub use apply::{Applied, Held, Recovery};
pub use conflict::{Conflict, ConflictKind};
pub use drift::Drift;
pub use driver::OverlayFs;
pub use error::{Error, Result};
pub use flags::Flag;
pub use git::summary::{Commit, Committed, RefChange, Repository};
pub use record::Backend;
pub use review::{Change, ChangeKind, Entry, EntryKind, Ignored, Lines, Review};
pub use selection::Selection;
pub use stage::{Root, Stage};
pub use usage::{Checkpoint, DiskUsage};
