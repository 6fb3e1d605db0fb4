//! Checks for your implementations of this crate's traits. Call them from a test.
//!
//! Each is named after its trait, has an example, and panics with a description of the breach.

#[cfg(feature = "dataset")]
pub use crate::dataset::source::conformance::source;
pub use crate::format::conformance::source_format;
