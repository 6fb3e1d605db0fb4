//! Checks for implementations of this crate's traits. Call them in a test.

pub use crate::format::conformance::source_format;
