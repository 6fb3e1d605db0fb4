//! Runs an agent inside a Linux boundary and leaves a Run Bundle.

pub mod driver;
pub mod policy;

pub use bundle;
