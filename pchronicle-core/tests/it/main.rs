//! Datasets, through their public API. Most tests run on each kind of storage; see `on_every_store`.

#[macro_use]
mod fixture;

mod capture;
#[cfg(feature = "cluster")]
mod cluster;
mod crashes;
mod damage;
mod erasure;
mod history;
mod ingest;
mod links;
mod outside;
mod revisions;
#[cfg(feature = "s3")]
mod seaweed;
mod sources;
mod sql;
