//! Read-only SQL over the tables, through DataFusion.

mod dates;
mod failure;
mod guard;
mod parameters;
mod provider;
mod query;
mod session;
mod stream;

#[cfg(feature = "cluster")]
pub mod cluster;

pub use query::Query;
pub use stream::QueryStream;
