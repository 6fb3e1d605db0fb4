//! Read-only SQL over the tables, through DataFusion.

mod budget;
mod checkpoint;
mod complexity;
mod dates;
mod failure;
mod functions;
mod guard;
mod param;
mod provider;
mod query;
mod rows;
mod session;
mod stream;
mod threads;
mod using;

#[cfg(feature = "cluster")]
pub mod cluster;

pub use param::Param;
pub use query::Query;
pub use stream::QueryStream;
