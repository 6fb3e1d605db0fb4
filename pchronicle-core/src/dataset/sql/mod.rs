//! Read-only SQL over the tables, through DataFusion.

mod dates;
mod failure;
mod guard;
mod param;
mod provider;
mod query;
mod rows;
mod session;
mod stream;
mod using;

#[cfg(feature = "cluster")]
pub mod cluster;

pub use param::Param;
pub use query::Query;
pub use stream::QueryStream;
