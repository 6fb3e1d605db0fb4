//! Storage and SQL.
//!
//! From the bottom up: `store` holds sealed files, `encode` makes them from rows, a `manifest`
//! lists those of a Snapshot, and a `writer` publishes a manifest in the `log`. On top of these,
//! `ingest`, `events`, `revision` and `upkeep` change a Dataset, and `sql`, `browse` and `export` read it.
//! A `label` lies beside the tables, and `report` and `training` are built on both.

mod background;
mod batch;
mod browse;
mod catalog;
mod copies;
mod encode;
mod error;
mod events;
mod export;
mod fingerprint;
mod id;
mod ingest;
#[cfg(any(feature = "report", feature = "training"))]
mod kin;
mod label;
mod links;
mod load;
mod log;
mod manifest;
#[cfg(any(feature = "report", feature = "training"))]
mod markdown;
mod normalize;
mod open;
mod pin;
mod progress;
#[cfg(feature = "report")]
pub mod report;
mod revision;
mod rewrite;
#[doc = include_str!("schema.md")]
pub mod schema {}
mod shared;
mod snapshot;
pub mod source;
mod sql;
mod store;
mod table;
mod tables;
#[cfg(feature = "training")]
pub mod training;
mod upkeep;
mod writer;

pub use browse::{FamilyTotals, Hit, RunFilter, RunInfo};
pub use catalog::{SourceInfo, SourceStatus};
pub use error::{Error, Missing, Result};
pub use events::{DatasetSink, Follow};
pub use export::{Export, Exported};
pub use id::{RevisionId, SnapshotId, SourceId};
pub use ingest::{Ingest, IngestReport, Obstacle, SetAside};
pub use label::{Label, LabelInfo, LabelVerdict};
pub use log::SnapshotKind;
pub use open::Dataset;
pub use progress::{Cancel, Job, Phase, Progress};
pub use revision::{Recipe, Revision, RevisionInfo, RevisionLineage};
pub use snapshot::{Changed, Diff, Snapshot, SnapshotDiff, SnapshotInfo};
#[cfg(feature = "cluster")]
pub use sql::cluster;
pub use sql::{Param, Query, QueryStream};
pub use store::location::Location;
#[cfg(feature = "s3")]
pub use store::location::S3Access;
pub use table::Table;
pub use tables::{ParquetFile, Tables};
pub use upkeep::{Compaction, Erasure, GarbageCollection, Lost, Repair, SnapshotRetention, Tombstone};
