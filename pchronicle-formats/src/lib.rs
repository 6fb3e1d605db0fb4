//! Readers and writers of agent trajectory formats for pChronicle.

use pchronicle_core::format::Registry;

/// A registry of all the formats in this crate.
pub fn registry() -> Registry {
    Registry::new()
}
