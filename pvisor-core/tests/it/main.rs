//! Each promise is tried both ways: the forbidden action fails, and the same action works when it is allowed.

mod commands;
mod contracts;
mod file_tools;
mod files;
mod fixture;
#[cfg(feature = "governance")]
mod governance;
mod guest_terminal;
mod host_terminal;
mod isolation;
mod landlocked;
mod lifecycle;
mod limits;
mod losses;
#[cfg(feature = "governance")]
mod oversight;
#[cfg(feature = "policy-file")]
mod policy_file;
mod profiles;
mod programs;
mod renames;
mod rules;
mod secrets;
mod streams;
#[cfg(feature = "user-settings")]
mod user_settings;
