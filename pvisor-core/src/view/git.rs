//! Makes git inside a Run behave as it does for the user outside, without their credentials.

pub(crate) mod folders;
mod repository;
mod rules;
mod settings;
