//! Turns agent trajectories into Datasets that answer SQL.
//!
//! Files, Run Bundles and captured events go into a [`Dataset`], in a folder or an object store.
//! Each change publishes an immutable [`Snapshot`], whose tables are plain Parquet.
//!
//! ```
//! # #[cfg(feature = "dataset")]
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use pchronicle_core::Dataset;
//!
//! # let folder = tempfile::tempdir()?;
//! # let (history, logs) = (folder.path().join("history"), folder.path().join("run.json"));
//! # std::fs::write(&logs, r#"{"schema_version": "ATIF-v1.7", "agent": {"name": "demo", "version": "1"},
//! #     "steps": [{"step_id": 1, "source": "user", "message": "Hello"}]}"#)?;
//! let dataset = Dataset::open_or_create(&history).await?.with_formats(pchronicle_formats::registry());
//! let report = dataset.ingest().path(&logs).await?;
//! assert!(report.set_aside.is_empty());
//!
//! let query = report.snapshot.sql("SELECT agent_name, step_count FROM runs WHERE task = $1");
//! let rows: Vec<(String, u64)> = query.bind("Hello").rows().await?;
//! assert_eq!(rows, [("demo".to_owned(), 1)]);
//! # Ok(()) }
//! # #[cfg(not(feature = "dataset"))] fn main() {}
//! ```
//!
//! | To | Start at | Feature |
//! |---|---|---|
//! | Add and refresh Sources | [`Dataset::ingest`] | `dataset` (default) |
//! | Capture Runs as they happen | [`Dataset::event_sink`], [`Dataset::follow`] | `dataset` |
//! | Write SQL | [`Tables::sql`], and the columns in [`schema`] | `dataset` |
//! | Ask questions without SQL, and export | [`Dataset::snapshot`], then [`Tables`] | `dataset` |
//! | Query files, and write nothing to disk | [`Location::memory`] | `dataset` |
//! | Filter, clean, redact or augment | [`Snapshot::revise`], [`Recipe`] | `dataset` |
//! | Accept, reject, score or tag runs | [`Snapshot::label`], [`Label`] | `dataset` |
//! | Make dashboards, trajectory pages and comparisons | [`report`] | `report` |
//! | Export training data | [`training`] | `training` |
//! | Compact, collect, verify, erase | [`Dataset`] | `dataset` |
//! | Read from a place of your own | [`source`], [`conformance`] | `dataset` |
//! | Keep a Dataset in S3 | [`Location::s3`] | `s3` |
//! | Run SQL on many machines | `cluster` | `cluster` |
//! | Read or write a format of your own | [`format`](mod@format), [`model`], [`json`], [`conformance`] | none |
//! | Turn a Run's events into steps | [`projection`] | none |
//!
//! Every type at this crate's root needs the feature `dataset`. Without it, this crate compiles neither
//! Arrow nor DataFusion.

// The table above links to what the features add.
#![cfg_attr(not(all(feature = "report", feature = "training", feature = "s3")), allow(rustdoc::broken_intra_doc_links))]

pub mod conformance;
#[cfg(feature = "dataset")]
mod dataset;
pub mod format;
pub mod json;
pub mod model;
pub mod projection;

#[cfg(feature = "dataset")]
#[doc(no_inline)]
pub use futures::Stream;
pub use {bundle, serde_json};

#[cfg(feature = "dataset")]
pub use {arrow, datafusion, dataset::*, object_store};
