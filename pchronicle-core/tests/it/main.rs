//! Datasets, through their public API. Most tests run on each kind of storage; see `on_every_store`.

#[macro_use]
mod fixture;

mod agent_folders;
mod agent_logs;
mod capture;
#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "report")]
mod comparisons;
mod copies;
mod crashes;
mod damage;
mod erasure;
#[cfg(feature = "report")]
mod failures;
mod formats;
mod history;
mod ingest;
mod labels;
mod links;
mod log_pieces;
mod outside;
mod redaction;
mod repair;
mod revisions;
#[cfg(feature = "s3")]
mod seaweed;
mod sources;
mod sql;
#[cfg(feature = "training")]
mod training;
