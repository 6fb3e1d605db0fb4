//! Makes git inside a Run behave as it does for the user outside, without their credentials.

pub(super) mod credentials;
pub(crate) mod folders;
mod repository;
pub(super) mod rules;
mod safeguards;
mod settings;
