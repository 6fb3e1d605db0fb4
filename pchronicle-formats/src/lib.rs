//! Readers and writers of agent trajectory formats for pChronicle.
#![allow(dead_code)]

mod atif;
mod calls;
mod facts;
mod family;
mod media;
mod openai;
mod schema;

pub use atif::Atif;
use pchronicle_core::format::Registry;

/// A registry of all the formats in this crate.
pub fn registry() -> Registry {
    Registry::new().with(Atif)
}
