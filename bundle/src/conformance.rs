//! Checks for your own implementations of this crate's traits. Call them from a test: each panics with
//! a description of the first breach.

#[cfg(feature = "archive")]
mod codec;
mod sink;

#[cfg(feature = "archive")]
pub use codec::bundle_codec;
pub use sink::event_sink;
