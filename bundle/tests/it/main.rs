//! The Bundle, through its public API.

mod catalog;
mod delivery;
mod fixture;
mod harness;
mod provisional;
mod recording;
mod secrets;
mod usage;
mod verification;
