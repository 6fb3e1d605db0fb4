//! The stage while its Attempt runs.

mod baseline;
mod capture;
mod copy;
mod layer;
mod listing;
mod overlay;
mod owners;
mod reserve;
mod session;
mod unchanged;

pub(crate) use capture::Capture;
pub(crate) use session::{Inheritance, Session};
