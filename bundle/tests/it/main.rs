//! The Bundle, through its public API.

mod catalog;
mod delivery;
mod fixture;
mod recording;
mod verification;
