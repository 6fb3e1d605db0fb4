//! The Run Bundle, and the records that pVisor and pChronicle share.
//!
//! A Bundle is the private folder that one Attempt leaves behind. A [`Recorder`] writes it, and a
//! [`Bundle`] reads and verifies it, in any later process.
//!
//! ```
//! use bundle::{Bundle, Identity, Outcome, Recorder};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("bundle");
//! let recorder = Recorder::create(&path, Identity::new().task("Say hello"))?;
//! recorder.add_artifact("greeting.txt", None, &b"hello"[..])?;
//! recorder.seal(Outcome::Succeeded)?;
//!
//! let bundle = Bundle::open(&path)?;
//! assert!(bundle.verify()?.is_intact());
//! assert_eq!(bundle.artifacts()?[0].bytes, 5);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The package is `pvisor-bundle`. Every other crate of pVisor and pChronicle re-exports it as `bundle`.
//!
//! | To | Start at | Feature |
//! |---|---|---|
//! | Read what an Attempt did | [`Bundle::effects`], [`Bundle::evidence`], [`Bundle::artifacts`], [`exchange`] | |
//! | Check, list or clean up Bundles | [`Bundle::verify`], [`Bundle::list`], [`Retention`] | |
//! | Speak to a model in no provider's shape | [`transcript`] | |
//! | Read a coding agent's prompts, tool results and scripts | [`harness`] | |
//! | Show an agent's text in a terminal | [`text`] | |
//! | Send captured events somewhere | [`EventSink`], [`conformance::event_sink`] | |
//! | Record from a driver | [`Recorder`], [`Record`], [`Attachment`] | |
//! | Move a Bundle as one file | `archive`, `BundleCodec` | `archive` |

#[cfg(feature = "archive")]
pub mod archive;
mod attachment;
mod blobs;
mod catalog;
pub mod conformance;
mod delivery;
mod digest;
mod effect;
mod error;
mod event;
mod evidence;
pub mod exchange;
pub mod harness;
mod id;
#[doc(hidden)]
pub mod internal;
mod journal;
mod layout;
pub mod lifecycle;
mod manifest;
mod provisional;
mod reader;
mod recorder;
mod recovery;
mod run_record;
mod secrets;
mod settlement;
pub mod text;
mod timestamp;
pub mod transcript;
pub mod usage;
mod verify;

pub use async_trait::async_trait;
pub use cap_std;
pub use serde_json;

#[cfg(feature = "archive")]
pub use archive::BundleCodec;
pub use attachment::Attachment;
pub use blobs::Artifact;
pub use catalog::{Listed, Retention};
pub use delivery::{Delivery, EventSink, Rejection};
pub use digest::Digest;
pub use effect::{Connection, Effect, EffectState};
pub use error::{BoxError, Error, Result};
pub use event::{Event, Record};
pub use evidence::{Claim, Dimension, Evidence, Level};
pub use id::{AttemptId, RunId};
pub use lifecycle::{Identity, Limit, Lineage, Outcome, Relation};
pub use manifest::Manifest;
pub use provisional::{Provisional, ProvisionalGuard};
pub use reader::Bundle;
pub use recorder::Recorder;
pub use timestamp::Timestamp;
pub use verify::{Fault, FaultSite, Verification};
